"""Layers with quantized weights."""

from mxtile.nn.experts import Experts
from mxtile.nn.linear import Linear
from mxtile.nn.moe import MoE

__all__ = ["Experts", "Linear", "MoE"]
