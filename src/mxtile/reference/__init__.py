"""Every operator in plain PyTorch: the definition of the results, and the back end for other devices."""

from mxtile.reference.attention import attention
from mxtile.reference.conversion import dequantize, pack, quantize
from mxtile.reference.moe import combine, experts
from mxtile.reference.products import finish, finish_quantized, linear, matmul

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
