"""Reading an operand in any layout. `rows` and `columns` broadcast against each other, and offsets take 64 bits."""

import triton.language as tl

from mxtile.gpu.kernels.elements import decode
from mxtile.gpu.kernels.numerics import bits_of, float_of, inline
from mxtile.gpu.kernels.records import Operand


@inline
def code_pointers(x: Operand, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    starts = x.codes + matrix.to(tl.int64) * x.matrix_stride + rows.to(tl.int64) * x.row_stride
    return starts + columns.to(tl.int64) * x.column_stride


@inline
def scale_offsets(x: Operand, L: tl.constexpr, matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    down = rows // L.block_rows if L.block_rows else rows * 0
    across = columns // L.block if L.block else columns * 0
    starts = matrix.to(tl.int64) * x.scale_matrix_stride + down.to(tl.int64) * x.scale_row_stride
    return starts + across.to(tl.int64) * x.scale_column_stride


@inline
def _small(x: Operand, pointers: tl.tensor, mask: tl.tensor, AHEAD: tl.constexpr) -> tl.tensor:
    """Asynchronous copies move four bytes or more, so to be fetched ahead a smaller item brings its whole word.

    Its place in the word is looked up, not computed: Triton keeps a decode in the tensor cores' own layout only if
    everything in it comes from loads and constants.
    """
    TYPE: tl.constexpr = pointers.dtype.element_ty
    if AHEAD and x.shifts is not None and TYPE.primitive_bitwidth < 32:
        address = pointers.to(tl.int64)
        word = tl.load((address & -4).to(tl.pointer_type(tl.uint32)), mask, 0)
        item = word >> tl.load(x.shifts + (address & 3)).to(tl.uint32)
        items = item.to(tl.uint8 if TYPE.primitive_bitwidth == 8 else tl.uint16).to(TYPE, bitcast=True)
    else:
        items = tl.load(pointers, mask, 0)
    return items


@inline
def scale_values(stored: tl.tensor, L: tl.constexpr) -> tl.tensor:
    """float32, and times the step of integer elements."""
    SCALE: tl.constexpr = L.scale
    scales = decode(stored, SCALE, None)
    if L.element.step != 1.0:
        scales *= L.element.step
    if L.part != "whole":
        exponents = tl.minimum(tl.maximum(bits_of(scales) >> 23 & 255, 1), 253)
        scales = float_of(exponents << 23) if L.part == "exponent" else scales * float_of((254 - exponents) << 23)
    return scales


@inline
def scales_at(x: Operand, L: tl.constexpr, offsets: tl.tensor, mask: tl.tensor, AHEAD: tl.constexpr) -> tl.tensor:
    return scale_values(_small(x, x.scales + offsets, mask, AHEAD), L)


@inline
def zeros_at(x: Operand, offsets: tl.tensor, mask: tl.tensor, AHEAD: tl.constexpr) -> tl.tensor:
    return _small(x, x.zeros + offsets, mask, AHEAD).to(tl.int32)


@inline
def factors_at(x: Operand, matrix: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(x.factors + matrix.to(tl.int64) * x.factor_stride + rows // x.factor_rows, mask, 1.0)


@inline
def values_at(
    x: Operand,
    L: tl.constexpr,
    matrix: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    SCALED: tl.constexpr,
) -> tl.tensor:
    """float32 elements less their zero points, times their block scales if `SCALED`; zero outside the mask."""
    E: tl.constexpr = L.element
    if E.bits != 4:
        codes = tl.load(code_pointers(x, matrix, rows, columns), mask, 0)
    elif L.nibbles_down:
        codes = tl.load(code_pointers(x, matrix, rows >> 1, columns), mask, 0).to(tl.int32) >> (rows & 1) * 4 & 15
    else:
        codes = tl.load(code_pointers(x, matrix, rows, columns >> 1), mask, 0).to(tl.int32) >> (columns & 1) * 4 & 15
    values = decode(codes, E, x.table)
    if x.zeros is not None:
        values -= zeros_at(x, scale_offsets(x, L, matrix, rows, columns), mask, False).to(tl.float32)
    if SCALED and x.scales is not None:
        values *= scales_at(x, L, scale_offsets(x, L, matrix, rows, columns), mask, False)
    return values
