"""The same codes and scales as other libraries hold them. No value changes on the way."""

from math import prod
from typing import Any

import numpy as np
import torch

from mxtile.formats import FORMATS, Format, get_format
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.relayout import gather, spread

_MXFP4 = FORMATS["mxfp4"]
_GGUF_BLOCK = 17  # bytes: a scale, then values j and j + 16 in the low and high halves of byte j
_TORCHAO_ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}


def _whole_blocks(q: QuantizedTensor, formats: list[str], library: str) -> Format:
    if not isinstance(q, QuantizedTensor):
        raise TypeError(f"q must be a QuantizedTensor, got {type(q).__name__}")
    format, columns = q.format, q.stored.shape[-1]
    if format.name not in formats or q.global_scale is not None:
        raise ValueError(f"q must be {' or '.join(formats)} with no global scale for {library}, got {format}")
    if format.block[0] != 1 or not format.block[1] or columns % format.block[1]:
        raise ValueError(f"{library} needs whole blocks in each row; got {columns} columns in blocks of {format.block}")
    return format


def from_torchao(tensor: Any) -> QuantizedTensor:
    """From an `MXTensor`. Memory is shared, except for swizzled scales."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.utils import from_blocked

    if not isinstance(tensor, MXTensor):
        raise TypeError(f"tensor must be torchao's MXTensor, got {type(tensor).__name__}")
    name = next((name for name, element in _TORCHAO_ELEMENTS.items() if element == tensor.elem_dtype), None)
    if name is None:
        raise ValueError(f"tensor has elements of type {tensor.elem_dtype}, which mxtile has no format for")
    transposed = tensor.ndim > 1 and tensor.qdata.stride(-2) < tensor.qdata.stride(-1)
    codes, scales = (t.mT if transposed else t for t in (tensor.qdata, tensor.scale))
    format = get_format(name, (1, tensor.block_size))
    blocks = codes.shape[-1] * 8 // format.element.bits // tensor.block_size
    if tensor.is_swizzled_scales:
        scales = from_blocked(scales, prod(codes.shape[:-1]), blocks)
    q = QuantizedTensor.from_parts(codes, scales.reshape(*codes.shape[:-1], blocks), format)
    return q.mT if transposed else q


def to_torchao(q: QuantizedTensor, dtype: torch.dtype = torch.bfloat16) -> Any:
    """An `MXTensor` that stands for values of this type."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.quantization.quantize_.common import KernelPreference

    format = _whole_blocks(q, list(_TORCHAO_ELEMENTS), "torchao")
    if q.transposed and q.ndim != 2:
        raise ValueError(f"torchao transposes only matrices, got a transposed tensor of shape {list(q.shape)}")
    stored = q.stored.unpack()
    parts = stored.codes.contiguous(), stored.scales.contiguous()
    tensor = MXTensor(
        *parts, _TORCHAO_ELEMENTS[format.name], format.block[1], dtype, KernelPreference.EMULATED, None, False
    )
    return tensor.t() if q.transposed else tensor


def from_gguf(data: Any) -> QuantizedTensor:
    """From an MXFP4 tensor of `gguf.GGUFReader`, or from its bytes: an array [..., N, 17 K / 32] of uint8."""
    if hasattr(data, "tensor_type"):
        if data.tensor_type.name != "MXFP4":
            raise ValueError(f"{data.name} must be MXFP4, got {data.tensor_type.name}")
        data = data.data
    if not isinstance(data, np.ndarray) or data.dtype != np.uint8:
        raise TypeError(f"data must be a GGUF tensor or an array of uint8, got {getattr(data, 'dtype', type(data))}")
    if not data.ndim or data.shape[-1] % _GGUF_BLOCK:
        raise ValueError(f"data must have rows of whole {_GGUF_BLOCK}-byte blocks, got shape {list(data.shape)}")
    blocks = torch.tensor(np.ascontiguousarray(data)).unflatten(-1, (data.shape[-1] // _GGUF_BLOCK, _GGUF_BLOCK))
    nibbles = torch.cat([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1).flatten(-2)
    return QuantizedTensor.from_parts(gather(_MXFP4.element, nibbles), blocks[..., 0].contiguous(), _MXFP4)


def to_gguf(q: QuantizedTensor) -> np.ndarray:
    """Bytes for `GGUFWriter.add_tensor(name, data, raw_dtype=GGMLQuantizationType.MXFP4)`."""
    if _whole_blocks(q, ["mxfp4"], "GGUF") != _MXFP4 or q.transposed:
        raise ValueError(f"GGUF needs blocks of 32 along the last axis, got {q!r}{', transposed' * q.transposed}")
    q = q.unpack().to("cpu")
    scales = q.scales.view(torch.uint8)
    if (scales == 255).any():
        raise ValueError("q has blocks that are NaN, which GGUF would read as huge numbers")
    nibbles = spread(_MXFP4.element, q.codes, q.shape[-1]).unflatten(-1, (scales.shape[-1], 2, 16))
    return torch.cat([scales[..., None], nibbles[..., 0, :] | nibbles[..., 1, :] << 4], -1).flatten(-2).numpy()
