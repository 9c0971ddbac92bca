"""Quantizing, dequantizing and staging: one pass from any layout to any output."""

import triton
import triton.language as tl

from mxtile.gpu.kernels.loads import factors_at, values_at
from mxtile.gpu.kernels.numerics import float_of, inline
from mxtile.gpu.kernels.records import Operand, Place
from mxtile.gpu.kernels.scales import INFINITE, magnitudes, over
from mxtile.gpu.kernels.stores import store


@inline
def _read(source: Operand, at: Place, column: tl.tensor, end: tl.tensor, C: tl.constexpr) -> tl.tensor:
    L: tl.constexpr = C.source
    columns = (column + tl.arange(0, C.columns))[None, :]
    mask = at.present[:, None] & (columns < end)
    x = values_at(source, L, at.matrix, at.rows[:, None], columns, mask, C.scaled)
    if C.factored and source.factors is not None:
        x = tl.where(mask, x * factors_at(source, at.matrix, at.rows, at.present)[:, None], 0.0)
    return x


@inline
def _greatest(
    source: Operand, at: Place, start: tl.tensor, end: tl.tensor, C: tl.constexpr, ONLY_FINITE: tl.constexpr
) -> tl.tensor:
    """Each row's greatest magnitude in a run of columns."""
    greatest = tl.full((C.rows, C.columns), 0, tl.int32)
    for column in range(start, end, C.columns):
        sizes = magnitudes(_read(source, at, column, end, C))
        greatest = tl.maximum(greatest, tl.where(sizes < INFINITE, sizes, 0) if ONLY_FINITE else sizes)
    return tl.max(greatest, 1)


@inline
def _greatest_by_value(source: Operand, at: Place, n: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """For blocks that tiles cut through."""
    BLOCK: tl.constexpr = C.output.layout.block
    greatest = tl.full((C.rows, C.columns), 0, tl.int32)
    blocks = ((at.column + tl.arange(0, C.columns)) // BLOCK)[None, :]
    for block in range(at.column // BLOCK, (tl.minimum(at.column + C.columns, n) - 1) // BLOCK + 1):
        found = _greatest(source, at, block * BLOCK, tl.minimum((block + 1) * BLOCK, n), C, False)
        greatest = tl.where(blocks == block, found[:, None], greatest)
    return greatest


@inline
def convert_tile(
    program: tl.tensor, source: Operand, out: Operand, m: tl.tensor, n: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> None:
    """Of matrices [m, n], written as rows of `length`."""
    OUT: tl.constexpr = C.output
    across, down = 1 if C.whole_rows else (length + C.columns - 1) // C.columns, (m + C.rows - 1) // C.rows
    rows = program // across % down * C.rows + tl.arange(0, C.rows)
    at = Place(program // across // down, rows, rows < m, program % across * C.columns, length, length)
    factors = None
    if OUT.own_factors:
        factors = over(
            float_of(_greatest(source, at, 0, n, C, True)), OUT.layout.element.largest * OUT.layout.scale.largest
        )
        factors = tl.where(factors > 0, factors, 1.0)
        tl.store(out.factors + at.matrix.to(tl.int64) * out.factor_stride + rows, factors, at.present)
    elif out.factors is not None:
        factors = factors_at(out, at.matrix, rows, at.present)

    if C.whole_rows:
        of_rows = None if C.whole_blocks or OUT.layout.block else _greatest(source, at, 0, n, C, False)[:, None]
        for tile in range((length + C.columns - 1) // C.columns):
            part = Place(at.matrix, rows, at.present, at.column + tile * C.columns, length, length)
            greatest = of_rows if C.whole_blocks or of_rows is not None else _greatest_by_value(source, part, n, C)
            store(_read(source, part, part.column, n, C), greatest, factors, out, part, n, OUT)
    else:
        store(_read(source, at, at.column, n, C), None, factors, out, at, n, OUT)


@triton.jit(do_not_specialize=["m"])
def convert(source: Operand, out: Operand, m: tl.int32, n: tl.int32, length: tl.int32, C: tl.constexpr) -> None:
    convert_tile(tl.program_id(0), source, out, m, n, length, C)
