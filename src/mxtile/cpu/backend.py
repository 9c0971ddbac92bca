"""The CPU's operators."""

from mxtile.cpu.conversion import dequantize, pack, quantize
from mxtile.cpu.moe import FusedExperts as experts

__all__ = ["dequantize", "experts", "pack", "quantize"]
