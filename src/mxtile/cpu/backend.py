"""The CPU's operators."""

from mxtile.cpu.conversion import dequantize, finish, pack, quantize
from mxtile.cpu.matmul import linear, matmul
from mxtile.cpu.moe import FusedExperts as experts

__all__ = ["dequantize", "experts", "finish", "linear", "matmul", "pack", "quantize"]
