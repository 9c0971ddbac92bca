"""Quantizing, dequantizing, packing, and the epilogue alone. Tensors have two axes or more, and are not transposed."""

from collections.abc import Sequence
from math import prod

import torch

from mxtile import reference
from mxtile.cpu import isa as isas
from mxtile.cpu import operands, product, team
from mxtile.cpu.jit.compiler import driver, kernel
from mxtile.cpu.jobs import HEADER, Blocking, PackJob, RowsJob
from mxtile.cpu.kernels import quantize as kernels
from mxtile.cpu.kernels.finish import Epilogue, finish_rows
from mxtile.cpu.memory import Record, allocate, scratch
from mxtile.cpu.operands import Owners
from mxtile.epilogue import Activation
from mxtile.formats.elements import E8M0, FP32
from mxtile.formats.strips import STRIP, ceil_div
from mxtile.problems import Finish, Quantization
from mxtile.reference import scales
from mxtile.tensor import PackedTensor, QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, PLAIN
from mxtile.tensor.relayout import transposable

_WIDEST = 1 << 16  # values in a work item, where a row can be divided


def _empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """On huge pages if too large for malloc to recycle: faulting in small ones takes longer than a conversion."""
    if (size := prod(shape) * dtype.itemsize) < 1 << 25:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return allocate(size).view(dtype).view(*shape)


def _run(name: str, job: tuple, values: int) -> None:
    if values:
        code, space = driver(name, isas.current()), scratch.reserve(HEADER)
        space.post(job)
        team.run(code, space.address, min(torch.get_num_threads(), ceil_div(values, 1 << 15)))


def _convert(
    code: int, source: QuantizedTensor | torch.Tensor, target: QuantizedTensor | torch.Tensor, unit: int
) -> None:
    """Rows may be divided at even multiples of `unit`."""
    owners: Owners = []
    ends = [
        operands.plain_rows(t, owners) if isinstance(t, torch.Tensor) else operands.rows_of(t, owners)
        for t in (source, target)
    ]
    rows, columns = prod(source.shape[:-1]), source.shape[-1]
    width = min(columns, ceil_div(_WIDEST, 2 * unit) * 2 * unit)
    _run("rows", RowsJob(code, rows, columns, width, *ends), rows * columns)


def quantize(x: torch.Tensor, how: Quantization) -> QuantizedTensor:
    format = how.format
    if not x.numel():
        return reference.quantize(x, how)
    q, rule, (height, width) = (
        QuantizedTensor.empty(format, x.shape, "cpu", how.global_scale),
        how.rule,
        format.extent(*x.shape[-2:]),
    )
    q = q.holding([_empty(q.codes.shape, q.codes.dtype), *q.tensors()[1:]])
    # The kernel picks the scales of blocks that lie in one row and start on a byte.
    in_row = height == 1 and (format.element.bits == 8 or width % 2 == 0 or width == x.shape[-1])
    if how.scales is not None or not in_row or not (format.scale in (E8M0, FP32) or format.two_level):
        q = QuantizedTensor(format, x.shape, q.codes, scales.choose(x, how), how.zero_points, how.global_scale)
        rule, width = "given", 64
    code = kernel(kernels.quantize, isas.current(), FLOATS[x.dtype], q.encoding, rule, how.rounding, False)
    _convert(code, x, q, width)
    return q


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in FLOATS or not q.numel():
        return reference.dequantize(q, dtype)
    out = _empty(q.shape, dtype)
    _convert(kernel(kernels.dequantize, isas.current(), q.encoding, FLOATS[dtype]), q.unpack(), out, 64)
    return out


def finish(
    sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
) -> torch.Tensor:
    assert isinstance(how.out, torch.dtype)
    rows, columns = len(sums), how.columns(sums.shape[1])
    out = _empty((rows, columns), how.out)
    bias = None if how.bias is None else PLAIN[how.bias.dtype]
    factors = row_scales is not None, column_scales is not None
    code = kernel(
        finish_rows, isas.current(), Epilogue(PLAIN[sums.dtype], PLAIN[how.out], *factors, bias, how.activation)
    )
    owners: Owners = []
    by_row, by_column, offsets = (operands.address(t, owners) for t in (row_scales, column_scales, how.bias))
    source = operands.plain_rows(sums, owners)._replace(factors=by_row, scales=by_column, zeros=offsets)
    _run("rows", RowsJob(code, rows, columns, columns, source, operands.plain_rows(out, owners)), rows * columns)
    return out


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
