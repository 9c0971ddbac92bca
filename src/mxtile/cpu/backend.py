"""The CPU's operators."""

from mxtile.cpu.attention import attention
from mxtile.cpu.conversion import dequantize, finish, finish_quantized, pack, quantize
from mxtile.cpu.matmul import linear, matmul
from mxtile.cpu.moe import FusedExperts as experts
from mxtile.cpu.moe import combine

__all__ = [
    "attention",
    "combine",
    "dequantize",
    "experts",
    "finish",
    "finish_quantized",
    "linear",
    "matmul",
    "pack",
    "quantize",
]
