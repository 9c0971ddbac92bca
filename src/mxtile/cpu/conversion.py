"""Quantizing, dequantizing, packing, and the epilogue alone. Tensors have two axes or more, and are not transposed."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from mxtile import reference
from mxtile.cpu import isa as isas
from mxtile.cpu import operands, product, team
from mxtile.cpu.jit.compiler import driver, kernel
from mxtile.cpu.jobs import HEADER, Blocking, PackJob, RowsJob
from mxtile.cpu.kernels import quantize as kernels
from mxtile.cpu.kernels.finish import Epilogue, finish_rows
from mxtile.cpu.kernels.maxima import finite_maxima
from mxtile.cpu.kernels.quantize import Recipe
from mxtile.cpu.kernels.rows import LANES
from mxtile.cpu.memory import Record, allocate, scratch
from mxtile.cpu.operands import NO_ROWS, Owners
from mxtile.cpu.records import Rows
from mxtile.epilogue import Activation
from mxtile.formats import Format
from mxtile.formats.elements import FP32, Element
from mxtile.formats.strips import LINE, STRIP, ceil_div, round_up
from mxtile.problems import Finish, Quantization
from mxtile.reference import scales
from mxtile.reference.products import then_quantize
from mxtile.tensor import PackedTensor, QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, PLAIN
from mxtile.tensor.relayout import transposable

_WIDEST = 1 << 16  # values in a work item, where a row can be divided
_ANY_PIECE = 64  # a multiple of the values that any kernel converts at once
_TALLEST = 256  # rows in a block whose scale the kernel chooses
_FLOATS_HELD = 4096  # outputs of an epilogue that wait to be quantized, in the first cache


class _Source(NamedTuple):
    """Rows to convert. With an `epilogue` kernel they are sums, and the conversion reads its float32 outputs."""

    shape: tuple[int, ...]
    rows: Rows[int]
    epilogue: int = 0


def _empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """On huge pages if too large for malloc to recycle: faulting in small ones takes longer than a conversion."""
    if (size := prod(shape) * dtype.itemsize) < 1 << 25:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return allocate(size).view(dtype).view(*shape)


def _run(name: str, job: tuple, values: int, thread_bytes: int = 0) -> None:
    if values:
        threads = min(torch.get_num_threads(), ceil_div(values, 1 << 15))
        code, space = driver(name, isas.current()), scratch.reserve(HEADER + threads * thread_bytes)
        space.post(job)
        team.run(code, space.address, threads)


def _convert(code: int, source: _Source, target: Rows[int], unit: int = 0, band: int = 0) -> None:
    """Rows may be divided at even multiples of `unit`, if that is not 0. Each `band` of them goes in one call."""
    rows, columns = prod(source.shape[:-1]), source.shape[-1]
    width = min(columns, round_up(_WIDEST, 2 * unit)) if unit and not source.epilogue else columns
    step = (band or ceil_div(_FLOATS_HELD, columns)) if source.epilogue else 0
    float_bytes = round_up(4 * columns, LINE) | LINE  # a power of two would crowd a few cache sets
    job = RowsJob(code, rows, columns, width, source.rows, target, band, source.epilogue, step, float_bytes)
    _run("rows", job, rows * columns, step * float_bytes)


def _kernel_chooses(how: Quantization, shape: Sequence[int]) -> bool:
    """It picks the scales of blocks that start on a byte and fit the cache."""
    format, (height, width) = how.format, how.format.extent(*shape[-2:])
    if how.scales is not None or (format.element.bits == 4 and width % 2 and width < shape[-1]):
        return False
    if how.asymmetric and how.global_scale is not None:
        return False
    by_row = how.global_scale is not None and how.global_scale.ndim > len(shape) - 2
    return height == 1 or (height <= _TALLEST and width >= LANES and how.rule != "mse" and not by_row)


def _global_scale(source: _Source, element: Element, format: Format) -> torch.Tensor:
    by_row = torch.empty(source.shape[:-1], dtype=torch.float32, device="cpu")
    _convert(
        kernel(finite_maxima, isas.current(), element), source, NO_ROWS._replace(codes=by_row.data_ptr(), stride=4)
    )
    return scales.global_scale_for(format, by_row.amax(-1))


@lru_cache(1024)
def _planes(format: Format, shape: tuple[int, ...]) -> list[tuple[torch.Size, torch.dtype]]:
    return [(t.shape, t.dtype) for t in QuantizedTensor.empty(format, shape, "meta").tensors()]


def _quantize(source: _Source, element: Element, how: Quantization) -> QuantizedTensor:
    """Given scales must already be NaN for blocks that are not finite."""
    format, shape, given = how.format, source.shape, how.scales is not None
    codes, grid = _planes(format, shape)
    q = QuantizedTensor(
        format,
        shape,
        _empty(*codes),
        how.scales if given else _empty(*grid),
        _empty(grid[0], torch.int8) if how.asymmetric else how.zero_points,
        _global_scale(source, element, format) if how.lacks_global_scale else how.global_scale,
    )
    height, width = (1, _ANY_PIECE) if given else format.extent(*shape[-2:])
    recipe = Recipe("given" if given else how.rule, how.rounding, tall=height > 1)
    owners: Owners = []
    code = kernel(kernels.quantize, isas.current(), element, q.encoding, recipe)
    _convert(code, source, operands.rows_of(q, owners), width, height if recipe.tall else 0)
    return q


def quantize(x: torch.Tensor, how: Quantization) -> QuantizedTensor:
    if not x.numel():
        return reference.quantize(x, how)
    if not _kernel_chooses(how, x.shape):
        how = scales.settled(x, how)
        how = how._replace(scales=scales.choose(x, how))
    owners: Owners = []
    return _quantize(_Source(x.shape, operands.plain_rows(x, owners)), FLOATS[x.dtype], how)


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in FLOATS or not q.numel():
        return reference.dequantize(q, dtype)
    owners: Owners = []
    out, code = _empty(q.shape, dtype), kernel(kernels.dequantize, isas.current(), q.encoding, FLOATS[dtype])
    _convert(code, _Source(q.shape, operands.rows_of(q.unpack(), owners)), operands.plain_rows(out, owners), _ANY_PIECE)
    return out


def _finished(
    sums: torch.Tensor,
    row_scales: torch.Tensor | None,
    column_scales: torch.Tensor | None,
    how: Finish,
    out: Element,
    owners: Owners,
) -> _Source:
    bias = None if how.bias is None else PLAIN[how.bias.dtype]
    epilogue = Epilogue(PLAIN[sums.dtype], out, row_scales is not None, column_scales is not None, bias, how.activation)
    by_row, by_column, offsets = (operands.address(t, owners) for t in (row_scales, column_scales, how.bias))
    rows = operands.plain_rows(sums, owners)._replace(factors=by_row, scales=by_column, zeros=offsets)
    return _Source((*sums.shape[:-1], how.columns(sums.shape[-1])), rows, kernel(finish_rows, isas.current(), epilogue))


def finish(
    sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
) -> torch.Tensor:
    assert isinstance(how.out, torch.dtype)
    owners: Owners = []
    shape, rows, code = _finished(sums, row_scales, column_scales, how, PLAIN[how.out], owners)
    out = _empty(shape, how.out)
    _convert(code, _Source(shape, rows), operands.plain_rows(out, owners))
    return out


def finish_quantized(
    sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
) -> QuantizedTensor:
    """For a global scale the epilogue runs twice, which is faster than keeping its outputs."""
    assert isinstance(how.out, Format)
    owners: Owners = []
    source, quantization = _finished(sums, row_scales, column_scales, how, FP32, owners), Quantization(how.out)
    if _kernel_chooses(quantization, source.shape):
        return _quantize(source, FP32, quantization)
    return then_quantize(finish, quantize)(sums, row_scales, column_scales, how)


def pack(q: QuantizedTensor, sections: int) -> QuantizedTensor:
    encoding, (rows, k) = q.encoding, q.shape[-2:]
    sections = sections if rows // sections % STRIP else 1
    if isinstance(q, PackedTensor) and q.sections == sections:
        return q
    # Strips repeat a block's scale for each of its rows, which would swell narrow, tall blocks.
    if not q.numel() or (0 < encoding.block < 16 and q.format.extent(rows, k)[0] > 1):
        return q
    q = q.unpack()
    owners: Owners = []
    count, size = (*q.shape[:-2], sections * ceil_div(rows // sections, STRIP)), sum(encoding.planes(k))
    strips = allocate(prod(count) * size).view(*count, size)
    folds, scale = torch.empty(count, dtype=torch.uint8, device="cpu"), q.global_scale
    scale = None if scale is None else scale.clone()
    packed = PackedTensor(q.format, q.shape, strips, folds, scale, sections, encoding.zero_points)
    reading, writing = (product.layout(isas.current(), t, encoding, sections, Blocking(*[k] * 6)) for t in (q, packed))
    places = {"strips": strips.data_ptr(), "folds": folds.data_ptr(), "source": operands.rows_of(q, owners)}
    record = Record(writing._replace(pack=reading.pack, **places))  # type: ignore[arg-type]
    _run("pack", PackJob(record.address, prod(q.shape[:-2]) * sections), q.numel())
    return packed


def usable(w: QuantizedTensor, activation: Activation | None) -> QuantizedTensor:
    """Weights [..., N, K] in a layout that the main loop reads. Packed ones change only if a half starts mid-strip."""
    if w.transposed:
        return transposable(w.unpack())
    return pack(w, activation.halves if activation else 1) if isinstance(w, PackedTensor) else w
