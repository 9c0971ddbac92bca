"""Quantizing, dequantizing, packing, and the epilogue alone, on matrices that are not transposed."""

import torch

from mxtile import reference
from mxtile.formats.elements import E8M0, FP32
from mxtile.gpu import machine, operands
from mxtile.gpu.epilogue import epilogue_of
from mxtile.gpu.kernels.finish import finish_rows
from mxtile.gpu.passes import TILE_COLUMNS, make_pass
from mxtile.problems import Finish, Quantization
from mxtile.reference import scales
from mxtile.reference.products import then_quantize
from mxtile.schedule.tiles import count
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, bits

_TILE = 8, 256  # of the epilogue alone


def _kernel_chooses(how: Quantization, height: int, block: int) -> bool:
    """It picks the scales of blocks that lie in one row, if it would not have to go over a row for each."""
    in_tile = block > 0 and TILE_COLUMNS % block == 0
    simple = how.format.scale in (E8M0, FP32) or how.format.two_level
    return how.scales is None and simple and height == 1 and (in_tile or (block == 0 and how.rule != "mse"))


def quantize(x: torch.Tensor, how: Quantization) -> QuantizedTensor:
    format, how = how.format, scales.settled(x, how)
    if not x.numel():
        return reference.quantize(x, how)
    q, rule = QuantizedTensor.empty(format, x.shape, x.device), how.rule
    chosen = q.scales
    if not _kernel_chooses(how, format.extent(*x.shape[-2:])[0], q.encoding.block):
        chosen, rule = scales.choose(x, how), "given"
    q = QuantizedTensor(format, x.shape, q.codes, chosen, how.zero_points, how.global_scale)
    make_pass(operands.matrices(operands.wrapped(x)), operands.target(q, rule, how.rounding)).run()
    return q


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype not in FLOATS or not q.numel():
        return reference.dequantize(q, dtype)
    values = torch.empty(q.shape, dtype=dtype, device=q.device)
    make_pass(operands.matrices(q), operands.target(values)).run()
    return values


def pack(q: QuantizedTensor, sections: int) -> QuantizedTensor:
    """The checkpoint layout is the fast one, provided that rows are contiguous and aligned."""
    q = q.unpack()
    return q.holding([_aligned(tensor) for tensor in q.tensors()])


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return bits(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def finish(
    sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
) -> torch.Tensor:
    assert isinstance(how.out, torch.dtype)
    machine.check_size("the length of a row", sums.shape[1])
    m, n, epilogue = len(sums), how.columns(sums.shape[1]), epilogue_of(how.activation)
    sums = (sums if sums.stride(1) == 1 else sums.contiguous()).resolve_neg()
    out = sums.new_empty((m, n), dtype=how.out)
    vectors = [t if t is None else t.resolve_neg().contiguous() for t in (row_scales, column_scales, how.bias)]
    rows, columns = _TILE[0] * machine.pass_rows(sums.device, m), _TILE[1]
    programs = count(m, rows) * count(n, columns)
    machine.launch(finish_rows, programs, out, sums, sums.stride(0), *vectors, out, m, n, epilogue, rows, columns)
    return out


finish_quantized = then_quantize(finish, quantize)
