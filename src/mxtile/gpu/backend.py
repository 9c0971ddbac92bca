"""The GPU's operators."""

from mxtile.gpu.conversion import dequantize, finish, finish_quantized, pack, quantize
from mxtile.gpu.matmul import linear, matmul
from mxtile.gpu.moe import FusedExperts as experts
from mxtile.gpu.moe import combine

__all__ = ["combine", "dequantize", "experts", "finish", "finish_quantized", "linear", "matmul", "pack", "quantize"]
