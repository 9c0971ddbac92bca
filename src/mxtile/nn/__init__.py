"""Layers with quantized weights."""

from mxtile.nn.experts import Experts

__all__ = ["Experts"]
