"""The GPU's operators. Attention has no Triton kernel."""

from mxtile.gpu.conversion import dequantize, finish, finish_quantized, pack, quantize
from mxtile.gpu.matmul import linear, matmul
from mxtile.gpu.moe import FusedExperts as experts
from mxtile.gpu.moe import combine
from mxtile.reference import attention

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
