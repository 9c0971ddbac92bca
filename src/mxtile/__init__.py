"""Quantized matrix products and fused Mixture-of-Experts layers for PyTorch."""

from mxtile import nn
from mxtile.epilogue import GeGLU, ReLU2, SwiGLU
from mxtile.formats import FORMATS, Format, get_format
from mxtile.models import from_pretrained
from mxtile.ops.conversion import quantize
from mxtile.ops.moe import moe
from mxtile.tensor import QuantizedTensor
