"""Quantizing and dequantizing. Tensors here have at least two axes, and are not transposed."""

import torch
import torch.nn.functional as F

from mxtile.formats import Format
from mxtile.formats.presets import AUTO_INT8, MASSIVE_RATIO, MOST_MASSIVE
from mxtile.problems import Quantization
from mxtile.reference import codes, scales
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import dtype_of
from mxtile.tensor.parts import row_factors
from mxtile.tensor.relayout import gather, spread


def quantize(x: torch.Tensor, how: Quantization) -> QuantizedTensor:
    format, how = how.format, scales.settled(x, how)
    assert format.scale
    chosen = scales.choose(x, how)
    scale = scales.per_value(format, codes.decode(format.scale, chosen), x.shape)
    if how.global_scale is not None:
        scale = scale * row_factors(how.global_scale, x.shape).unsqueeze(-1)
    zero = 0 if how.zero_points is None else scales.per_value(format, how.zero_points, x.shape)
    encoded = codes.encode(format.element, x.float() / scales.divisor(scale), how.rounding, zero)
    return QuantizedTensor(format, x.shape, gather(format.element, encoded), chosen, how.zero_points, how.global_scale)


def quantize_rows(x: torch.Tensor, format: Format) -> QuantizedTensor:
    """Each row on its own, as products quantize their inputs and outputs."""
    if format.scale is None:
        return QuantizedTensor(format, x.shape, x.to(dtype_of(format.element)))
    scale = scales.global_scale(format, x, by_row=True) if format.two_level else None
    return quantize(x, Quantization(format, global_scale=scale))


def as_input(x: torch.Tensor, format: Format, dtype: torch.dtype) -> torch.Tensor:
    """Return the values that a product multiplies, once it has quantized each row of x to its input format."""
    if format != AUTO_INT8:
        return dequantize(quantize_rows(x, format), dtype)
    block = format.block[1]
    assert block
    magnitudes = F.pad(x.float().abs(), (0, -x.shape[-1] % block)).unflatten(-1, (-1, block))
    ordinary = magnitudes.topk(MOST_MASSIVE + 1).values[..., -1:]
    is_finite = magnitudes.isfinite().all(-1, keepdim=True)
    is_massive = (is_finite & (magnitudes > ordinary * MASSIVE_RATIO)).flatten(-2)[..., : x.shape[-1]]
    rest = dequantize(quantize_rows(x.masked_fill(is_massive, 0), format), dtype)
    return torch.where(is_massive, x.to(dtype), rest)


def elements(q: QuantizedTensor) -> torch.Tensor:
    """float32 values before any scale."""
    format, zero_points = q.format, q.zero_points
    values = codes.decode(format.element, spread(format.element, q.codes, q.shape[-1]))
    return values if zero_points is None else values - scales.per_value(format, zero_points, q.shape)


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    format = q.format
    values = elements(q).to(torch.promote_types(dtype, torch.float32))
    if format.scale:
        values = values * scales.per_value(format, codes.decode(format.scale, q.scales), q.shape)
    if q.global_scale is not None:
        values = values * row_factors(q.global_scale, q.shape).unsqueeze(-1)
    return values.to(dtype)


def pack(q: QuantizedTensor, sections: int) -> QuantizedTensor:
    return q
