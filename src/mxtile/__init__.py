"""Quantized matrix products and fused Mixture-of-Experts layers for PyTorch."""

from mxtile import exchange, migrations, nn, parallel, pickling, schedule
from mxtile.epilogue import GeGLU, ReLU2, SwiGLU
from mxtile.formats import FORMATS, Format, get_format
from mxtile.models import adapters, from_pretrained, model_methods, quantize_model
from mxtile.ops.attention import attention
from mxtile.ops.conversion import quantize
from mxtile.ops.dequant_swiglu import dequant_swiglu
from mxtile.ops.grouped import grouped_matmul
from mxtile.ops.linear import linear
from mxtile.ops.matmul import matmul
from mxtile.ops.moe import moe
from mxtile.ops.route import route
from mxtile.tensor import QuantizedTensor

pickling.register()
migrations.install()
adapters.install()
model_methods.install()

__all__ = [
    "FORMATS",
    "Format",
    "GeGLU",
    "QuantizedTensor",
    "ReLU2",
    "SwiGLU",
    "attention",
    "dequant_swiglu",
    "exchange",
    "from_pretrained",
    "get_format",
    "grouped_matmul",
    "linear",
    "matmul",
    "moe",
    "nn",
    "parallel",
    "quantize",
    "quantize_model",
    "route",
    "schedule",
]
