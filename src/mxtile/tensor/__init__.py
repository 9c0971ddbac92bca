"""Quantized tensors, in the checkpoint layout or packed."""

from mxtile.tensor.packed import PackedTensor
from mxtile.tensor.quantized import QuantizedTensor

__all__ = ["PackedTensor", "QuantizedTensor"]
