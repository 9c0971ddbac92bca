"""The passes that quantize tensors of one shape, and the tensors that they fill."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import torch

from mxtile.cpu import operands
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.compiler import kernel
from mxtile.cpu.kernels.maxima import row_maxima
from mxtile.cpu.kernels.quantize import Recipe, global_scales, quantize
from mxtile.cpu.kernels.rows import LANES, WIDEST_PIECE
from mxtile.cpu.memory import empty
from mxtile.cpu.operands import Owners
from mxtile.cpu.passes import Pass
from mxtile.cpu.records import Rows
from mxtile.formats import Format
from mxtile.formats.elements import Element
from mxtile.formats.strips import Encoding
from mxtile.problems import Quantization
from mxtile.tensor import QuantizedTensor

_TALLEST = 256  # rows in a block whose scale the kernel chooses


def kernel_chooses(how: Quantization, shape: tuple[int, ...]) -> bool:
    """It picks the scales of blocks that start on a byte and fit the cache."""
    format, (height, width) = how.format, how.format.extent(shape[-2], shape[-1])
    if how.scales is not None or (format.element.bits == 4 and width % 2 and width < shape[-1]):
        return False
    if how.asymmetric and how.global_scale is not None:
        return False
    by_row = how.global_scale is not None and how.global_scale.ndim > len(shape) - 2
    return height == 1 or (height <= _TALLEST and width >= LANES and how.rule != "mse" and not by_row)


def maxima(
    isa: Isa,
    source: Rows[int],
    element: Element,
    shape: tuple[int, ...],
    only_finite: bool,
    epilogue: int = 0,
    scaling: Sequence[int] = (),
) -> torch.Tensor:
    """Each row's largest magnitude, as float32 [..., N, 1]."""
    out = empty((*shape[:-1], 1), torch.float32)
    _maxima_pass(isa, element, shape, only_finite, epilogue)(source, operands.plain_at(out.data_ptr(), 4), scaling)
    return out


def quantize_rows(
    isa: Isa,
    source: Rows[int],
    element: Element,
    shape: tuple[int, ...],
    how: Quantization,
    epilogue: int = 0,
    scaling: Sequence[int] = (),
) -> QuantizedTensor:
    """Scales must be given unless the `kernel_chooses` them, and must then be NaN for blocks that are not finite.

    With an `epilogue` kernel the source holds sums, and `scaling` is that kernel's record.
    """
    format, given, owners = how.format, how.scales is not None, Owners()
    codes, grid = _planes(format, shape)
    scales = how.scales if given else empty(*grid)
    zero_points = empty(grid[0], torch.int8) if how.asymmetric else how.zero_points
    global_scale, by_row = how.global_scale, None
    if how.lacks_global_scale:
        global_scale = empty(shape[:-2], torch.float32)
        by_row = maxima(isa, source, element, shape, only_finite=True, epilogue=epilogue, scaling=scaling)
        choose = _global_pass(isa, format, shape)
        choose(operands.plain_at(by_row.data_ptr(), 4 * shape[-2]), operands.plain_at(global_scale.data_ptr(), 4))
    q = QuantizedTensor(format, shape, empty(*codes), scales, zero_points, global_scale)
    encode = _pass(isa, element, format, shape, q.encoding, "given" if given else how.rule, how.rounding, epilogue)
    encode(source, operands.rows_of(q, owners, by_row), scaling)
    return q


@lru_cache(1024)
def _planes(format: Format, shape: tuple[int, ...]) -> list[tuple[tuple[int, ...], torch.dtype]]:
    return [(tuple(t.shape), t.dtype) for t in QuantizedTensor.empty(format, shape, "meta").tensors()]


@lru_cache(1024)
def _pass(
    isa: Isa,
    element: Element,
    format: Format,
    shape: tuple[int, ...],
    encoding: Encoding,
    rule: str,
    rounding: str,
    epilogue: int,
) -> Pass:
    height, width = (1, WIDEST_PIECE) if rule == "given" else format.extent(*shape[-2:])
    code = kernel(quantize, isa, element, encoding, Recipe(rule, rounding, tall=height > 1, cached=bool(epilogue)))
    return Pass(isa, code, shape, width, height if height > 1 else 0, epilogue)


@lru_cache(1024)
def _maxima_pass(isa: Isa, element: Element, shape: tuple[int, ...], only_finite: bool, epilogue: int) -> Pass:
    return Pass(isa, kernel(row_maxima, isa, element, only_finite, bool(epilogue)), shape, epilogue=epilogue)


@lru_cache(1024)
def _global_pass(isa: Isa, format: Format, shape: tuple[int, ...]) -> Pass:
    """To it, the maxima of a matrix's rows are one row."""
    return Pass(isa, kernel(global_scales, isa, operands.row_encoding(format)), (prod(shape[:-2]), shape[-2]))
