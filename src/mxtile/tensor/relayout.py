"""The same values in another arrangement of codes and scales."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from mxtile.formats.elements import FP32, Element
from mxtile.tensor import parts
from mxtile.tensor.dtypes import bits, dtype_of
from mxtile.tensor.quantized import QuantizedTensor


def spread(element: Element, codes: torch.Tensor, count: int) -> torch.Tensor:
    """Stored codes, one to an item."""
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[..., :count] if element.bits == 4 else codes


def gather(element: Element, codes: torch.Tensor) -> torch.Tensor:
    """The inverse of `spread`."""
    if element.bits == 4:
        even = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
        codes = even[..., 0::2] | even[..., 1::2] << 4
    return codes.contiguous().view(dtype_of(element))


def reshaped(q: QuantizedTensor, shape: Sequence[int]) -> QuantizedTensor:
    """Regroup the rows of a tensor that is not transposed. No block may span rows that end up in two matrices."""
    grid, scale = parts.scales_shape(q.format, shape), q.global_scale
    if scale is not None and scale.ndim:
        scale = parts.row_factors(scale, q.shape).reshape(shape[:-1])
    scales, zero_points = (None if t is None else t.reshape(grid) for t in (q.scales, q.zero_points))
    return QuantizedTensor(q.format, shape, q.codes.reshape(*shape[:-1], q.codes.shape[-1]), scales, zero_points, scale)


def transposable(q: QuantizedTensor) -> QuantizedTensor:
    """A global scale that differs between stored rows is merged into float32 scales, one row of them for each."""
    stored, format = q.stored, q.format
    if q.global_scale is None or q.global_scale.ndim < q.ndim - 1:
        return q
    rows = torch.arange(stored.shape[-2], device=q.device) // format.extent(*stored.shape[-2:])[0]
    scales = stored.scales.float()[..., rows, :] * parts.row_factors(q.global_scale, stored.shape).unsqueeze(-1)
    zero_points = None if stored.zero_points is None else stored.zero_points[..., rows, :]
    merged = QuantizedTensor(
        replace(format, block=(1, format.block[1]), scale=FP32), stored.shape, stored.codes, scales, zero_points
    )
    return merged.mT if q.transposed else merged


def in_rows(q: QuantizedTensor) -> QuantizedTensor:
    """Neither packed nor transposed."""
    q = q.unpack()
    if not q.transposed:
        return q
    q = transposable(q)
    element, stored = q.format.element, q.stored
    codes = gather(element, bits(spread(element, stored.codes, stored.shape[-1])).mT)
    format = replace(q.format, block=(q.format.block[1], q.format.block[0]))
    return QuantizedTensor(format, q.shape, codes, q.scales, q.zero_points, q.global_scale)


def columns(q: QuantizedTensor, start: int, stop: int) -> QuantizedTensor:
    """A slice of the last axis of a tensor that is not transposed. It starts on a block and on a byte."""
    element, block = q.format.element, q.encoding.block
    blocks = slice(start // block, -(-stop // block)) if block else slice(None)
    scales, zero_points = (None if t is None else t[..., blocks] for t in (q.scales, q.zero_points))
    codes = q.codes[..., element.items(start) : element.items(stop)]
    return QuantizedTensor(q.format, (*q.shape[:-1], stop - start), codes, scales, zero_points, q.global_scale)
