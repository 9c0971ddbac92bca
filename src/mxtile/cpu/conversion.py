"""Quantizing, dequantizing, packing, and the epilogue alone. Tensors have two axes or more, and are not transposed."""

from functools import lru_cache
from itertools import accumulate
from math import prod

import torch

from mxtile import reference
from mxtile.cpu import isa as isas
from mxtile.cpu import operands
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.compiler import kernel
from mxtile.cpu.kernels.dequantize import dequantize as dequantize_rows
from mxtile.cpu.kernels.finish import Epilogue, finish_rows
from mxtile.cpu.kernels.pack import pack_strips
from mxtile.cpu.kernels.rows import WIDEST_PIECE
from mxtile.cpu.memory import allocate, empty
from mxtile.cpu.operands import Owners
from mxtile.cpu.passes import Pass
from mxtile.cpu.quantizer import kernel_chooses, maxima, quantize_rows
from mxtile.cpu.records import Scaling, Strips
from mxtile.epilogue import Activation
from mxtile.formats import Format
from mxtile.formats.elements import FP32, Element
from mxtile.formats.strips import STRIP, Encoding, ceil_div
from mxtile.problems import Finish, Quantization
from mxtile.reference import scales
from mxtile.reference.products import then_quantize
from mxtile.tensor import PackedTensor, QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, PLAIN
from mxtile.tensor.relayout import transposable


def quantize(x: torch.Tensor, how: Quantization) -> QuantizedTensor:
    shape, owners = x.shape, Owners()
    if 0 in shape:
        return reference.quantize(x, how)
    isa, source, element = isas.current(), operands.plain_rows(x, owners), FLOATS[x.dtype]
    if not kernel_chooses(how, shape):
        how = scales.settled(x, how)
        # To the choice of scales, a block of whole rows is the same as a block of their maxima.
        whole_rows = how.format.grid(*shape[-2:])[1] == 1 and how.rule != "mse"
        how = how._replace(scales=scales.choose(maxima(isa, source, element, shape, False) if whole_rows else x, how))
    return quantize_rows(isa, source, element, shape, how)


@lru_cache(1024)
def _dequantizer(isa: Isa, encoding: Encoding, element: Element, shape: tuple[int, ...]) -> Pass:
    return Pass(isa, kernel(dequantize_rows, isa, encoding, element), shape, WIDEST_PIECE)


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    shape, owners = q.shape, Owners()
    if dtype not in FLOATS or 0 in shape:
        return reference.dequantize(q, dtype)
    out, convert = empty(shape, dtype), _dequantizer(isas.current(), q.encoding, FLOATS[dtype], shape)
    convert(operands.rows_of(q.unpack(), owners), operands.plain_at(out.data_ptr(), shape[-1] * dtype.itemsize))
    return out


def _epilogue(
    isa: Isa,
    sums: torch.Tensor,
    row_scales: torch.Tensor | None,
    column_scales: torch.Tensor | None,
    how: Finish,
    out: Element,
    owners: Owners,
) -> tuple[int, Scaling[int]]:
    """Return the epilogue kernel and the record of its inputs."""
    bias = None if how.bias is None else PLAIN[how.bias.dtype]
    factors = row_scales is not None, column_scales is not None
    epilogue = Epilogue(PLAIN[sums.dtype], out, *factors, bias, how.activation, prefetches=True)
    scaling = Scaling(
        row_factors=operands.address(row_scales, owners),
        column_factors=operands.address(column_scales, owners),
        bias=operands.address(how.bias, owners),
    )
    return kernel(finish_rows, isa, epilogue), scaling


def finish(
    sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
) -> torch.Tensor:
    assert isinstance(how.out, torch.dtype)
    isa, shape, owners = isas.current(), (len(sums), how.columns(sums.shape[1])), Owners()
    code, scaling = _epilogue(isa, sums, row_scales, column_scales, how, PLAIN[how.out], owners)
    out = empty(shape, how.out)
    Pass(isa, code, shape)(operands.plain_rows(sums, owners), operands.plain_rows(out, owners), scaling)
    return out


def finish_quantized(
    sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
) -> QuantizedTensor:
    """For a global scale the epilogue runs twice, which is faster than keeping its outputs."""
    assert isinstance(how.out, Format)
    shape, quantization = (*sums.shape[:-1], how.columns(sums.shape[-1])), Quantization(how.out)
    if not kernel_chooses(quantization, shape):
        return then_quantize(finish, quantize)(sums, row_scales, column_scales, how)
    isa, owners = isas.current(), Owners()
    code, scaling = _epilogue(isa, sums, row_scales, column_scales, how, FP32, owners)
    return quantize_rows(isa, operands.plain_rows(sums, owners), FP32, shape, quantization, code, scaling)


@lru_cache(1024)
def _packer(isa: Isa, encoding: Encoding, shape: tuple[int, ...]) -> Pass:
    return Pass(isa, kernel(pack_strips, isa, encoding), shape, band=8 * STRIP)


def pack(q: QuantizedTensor, sections: int) -> QuantizedTensor:
    encoding, (rows, k) = q.encoding, q.shape[-2:]
    sections = sections if rows // sections % STRIP else 1
    if isinstance(q, PackedTensor) and q.sections == sections:
        return q
    # Strips repeat a block's scale for each of its rows, which would swell narrow, tall blocks.
    if not q.numel() or (0 < encoding.block < 16 and q.format.extent(rows, k)[0] > 1):
        return q
    q, owners, height = q.unpack(), Owners(), rows // sections
    zeros_at, codes_at, size = accumulate(encoding.planes(k))
    count = *q.shape[:-2], sections * ceil_div(height, STRIP)
    strips, folds = allocate(prod(count) * size).view(*count, size), empty(count, torch.uint8)
    start = strips.data_ptr()
    target = Strips(codes=start + codes_at, scales=start, zeros=start + zeros_at, stride=size, folds=folds.data_ptr())
    positions = operands.NO_ROWS._replace(height=height)
    _packer(isas.current(), encoding, q.shape)(operands.rows_of(q, owners), positions, target)
    scale = None if q.global_scale is None else q.global_scale.clone()
    return PackedTensor(q.format, q.shape, strips, folds, scale, sections, encoding.zero_points)


def usable(w: QuantizedTensor, activation: Activation | None) -> QuantizedTensor:
    """Weights [..., N, K] in a layout that the main loop reads. Packed ones change only if a half starts mid-strip."""
    if w.transposed:
        return transposable(w.unpack())
    return pack(w, activation.halves if activation else 1) if isinstance(w, PackedTensor) else w
