"""Floats to codes and scales, and back."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Index, Pointer, index, loop, stack, sweep, when
from mxtile.cpu.jit.vector import F32, I8, I32, U32, Type, Value, concatenate, maximum, minimum, where
from mxtile.cpu.kernels import maxima, numerics, scales
from mxtile.cpu.kernels.rows import LANES, Row, store, wide
from mxtile.cpu.records import Rows
from mxtile.formats.elements import E8M0, Element
from mxtile.formats.strips import Encoding, ceil_div, round_up

_UNROLLED = 128  # the longest block whose loops are unrolled
_TILE_VALUES, _TILE_BLOCKS = 2048, 128  # a tile is read twice, and stays in the first cache


@dataclass(frozen=True)
class Recipe:
    rule: str = "floor"  # "given" reads the target's scales and zero points; any other writes them
    rounding: str = "nearest"
    row_global: bool = False  # whether to choose a global scale for each row, instead of reading it
    tall: bool = False  # whether all the rows of a call share their blocks


def dequantize(
    isa: Isa,
    encoding: Encoding,
    element: Element,
    rows: Value,
    columns: Value,
    source: Rows[Value],
    target: Rows[Value],
) -> None:
    for r in loop(0, rows):
        row, out = Row(isa, encoding, source, r), Row(isa, Encoding(element), target, r)

        def piece(k: Value, count: Value | None, row: Row = row, out: Row = out) -> None:
            store(isa, out.address(k), numerics.narrow(isa, element, row.values(k, count)), count)

        sweep(0, columns, LANES, piece)


def quantize(
    isa: Isa,
    element: Element,
    encoding: Encoding,
    recipe: Recipe,
    rows: Value,
    columns: Value,
    source: Rows[Value],
    target: Rows[Value],
) -> None:
    quantizer = _Quantizer(isa, element, encoding, recipe, source, target)
    if recipe.row_global:
        for r in loop(0, rows):
            _choose_global_scale(*quantizer.ends(r), columns)
    if recipe.rule == "given":
        for r in loop(0, rows):
            _with_given_scales(*quantizer.ends(r), recipe.rounding, columns)
    else:
        quantizer.by_tiles(rows, columns)


def _with_given_scales(source: Row, target: Row, rounding: str, columns: Value) -> None:
    isa, lanes = target.isa, wide(target.isa)

    def piece(k: Value, count: Value | None) -> None:
        zero = target.zero_points(k, count, lanes) if target.encoding.zero_points else None
        x = source.values(k, count, lanes) / scales.divisor(target.scales(k, count, lanes) * target.global_scale())
        target.store_codes(k, numerics.encode(isa, target.encoding.element, numerics.or_zero(x), rounding, zero), count)

    sweep(0, columns, lanes, piece)


def _choose_global_scale(source: Row, target: Row, columns: Value) -> None:
    assert target.encoding.scale
    scale = maxima.largest_finite(source, columns) / (target.encoding.element.max * target.encoding.scale.max)
    target.factor.store(where(scale > 0.0, scale, 1.0))


class _Run(NamedTuple):
    """A block's values in one row of a tile, or several small blocks that fill a vector. All counts from the tile."""

    source: Row
    target: Row
    row: Value
    block: Value  # the first one's number in its row
    slot: Value  # and in the tile
    start: Value
    length: Index


class _Quantizer:
    """A tile of blocks takes three passes: their maxima, their scales a register at a time, and their codes."""

    def __init__(
        self, isa: Isa, element: Element, encoding: Encoding, recipe: Recipe, source: Rows[Value], target: Rows[Value]
    ) -> None:
        assert encoding.scale
        self.isa, self.floats, self.encoding, self.recipe = isa, element, encoding, recipe
        self.source, self.target, self.scale, block = source, target, encoding.scale, encoding.block
        shared = block > 1 and wide(isa) % block == 0 and recipe.rule != "mse"
        self.lanes = wide(isa) if shared or block % wide(isa) == 0 else 2 * LANES
        self.sharing = self.lanes // block if shared else 1  # blocks in a run
        self.capacity = min(_TILE_BLOCKS, round_up(ceil_div(_TILE_VALUES, block or _TILE_VALUES), LANES))
        self.keys = [maxima.positive, maxima.negative] if encoding.zero_points else [maxima.magnitude]
        self.maxima = [maxima.Maxima(isa, element, self.capacity, self.lanes // self.sharing) for _ in self.keys]
        self.codes, self.factors, self.zeros = (stack(4 * self.capacity) for _ in range(3))

    def ends(self, row: Value, column: Index = 0) -> tuple[Row, Row]:
        source, target = (at._replace(column=at.column + column) for at in (self.source, self.target))
        return Row(self.isa, Encoding(self.floats), source, row), Row(self.isa, self.encoding, target, row)

    def by_tiles(self, rows: Value, columns: Value) -> None:
        tall, block = self.recipe.tall, self.encoding.block
        width = maximum(minimum(columns, self.capacity * block) if block else columns, 1)
        if tall or self.encoding.global_scale:  # which may differ from row to row
            height = rows if tall else index(1)
        else:
            height = maximum(minimum(index(self.capacity) // self._slots(width), index(_TILE_VALUES) // width), 1)
        ahead = where(width < columns, width * self.floats.size(1), height * self.source.stride)
        for top in loop(0, rows, height):
            for left in loop(0, columns, width):
                down, across = minimum(height, rows - top), minimum(width, columns - left)
                for run in self._runs(top, down, left, across):
                    self._measure(run)
                global_scale = self.ends(top)[1].global_scale()
                for slot in loop(0, self._slots(across) * (1 if tall else down), self.isa.lanes, never_empty=True):
                    self._choose(slot, global_scale)
                for run in self._runs(top, down, left, across):
                    self._encode(run, ahead)

    def _slots(self, columns: Value) -> Value:
        """The blocks in a row of a tile, in whole runs."""
        size = self.encoding.block * self.sharing
        return (columns + size - 1) // size * self.sharing if size else index(1)

    def _runs(self, top: Value, rows: Value, left: Value, columns: Value) -> Iterator[_Run]:
        """Like `loop`, but the body is emitted for a whole run, and again for a short one."""
        size = self.encoding.block * self.sharing
        for r in loop(0, rows, never_empty=True):
            ends, first = self.ends(top + r, left), r * (0 if self.recipe.tall else self._slots(columns))
            whole, rest = (columns // size, columns % size) if size else (index(0), columns)
            for j in loop(0, whole) if size else ():
                block = j * self.sharing
                yield _Run(*ends, r, block, first + block, j * size, size if size <= _UNROLLED else index(size))
            with when(rest > 0):
                block = whole * self.sharing
                yield _Run(*ends, r, block, first + block, whole * size, rest)

    def _measure(self, run: _Run) -> None:
        for each, tops in zip(self.maxima, maxima.by_lane(run.source, self.keys, run.start, run.length, self.lanes)):
            each.put(run.slot, tops, run.row > 0 if self.recipe.tall else None)

    def _choose(self, slot: Value, global_scale: Value) -> None:
        isa, element, tops = self.isa, self.encoding.element, [each.get(slot) for each in self.maxima]
        if self.scale == E8M0:
            codes = scales.exponents(isa, element, tops[0], self.recipe.rule == "ceil")
            factors = scales.inverse(isa, codes)
        else:
            if self.encoding.zero_points:
                codes, zeros = scales.asymmetric(isa, element, self.scale, *tops)
                (self.zeros + slot * 4).store(zeros)
            else:
                codes = scales.symmetric(isa, element, self.scale, tops[0], global_scale)
            factors = scales.divisor(numerics.decode(isa, self.scale, codes.to(U32)) * global_scale)
        (self.codes + slot * self.scale.size(1)).store(codes)
        (self.factors + slot * 4).store(factors)

    def _by_lane(self, floats: Pointer, run: _Run) -> Value:
        blocks = [(floats + (run.slot + i) * 4).load(F32) for i in range(self.sharing)]
        return concatenate([each.splat(self.lanes // self.sharing) for each in blocks])

    def _encode(self, run: _Run, ahead: Value) -> None:
        """Meanwhile it prefetches the next tile, `ahead` bytes on."""
        isa, element, rounding, size = self.isa, self.encoding.element, self.recipe.rounding, self.scale.size(1)
        source, target, block = run.source, run.target, self.encoding.block
        blocks = None if self.sharing == 1 or isinstance(run.length, int) else (run.length + block - 1) // block
        codes = (self.codes + run.slot * size).load(Type("u", self.scale.bits), self.sharing)
        factor, zero = self._by_lane(self.factors, run), None
        if self.recipe.rule == "mse":
            codes = scales.best_neighbour(source, element, rounding, codes[0], run.start, run.length)
            factor = scales.inverse(isa, codes)
        store(isa, target.scale_address(index(0)) + run.block * size, codes, blocks)
        if self.encoding.zero_points:
            zeros = (self.zeros + run.slot * 4).load(F32, self.sharing).to(I32).to(I8)
            store(isa, target.zero_address(index(0)) + run.block, zeros, blocks)
            zero = self._by_lane(self.zeros, run)

        def piece(k: Value, count: Value | None) -> None:
            source.prefetch(k, self.lanes, ahead)
            x = source.values(k, count, self.lanes)
            # Only a block whose factor is NaN can give NaN.
            x = where(factor.equals(factor), x * factor if self.scale == E8M0 else x / factor, 0.0)
            target.store_codes(k, numerics.encode(isa, element, x, rounding, zero), count)

        sweep(run.start, run.length, self.lanes, piece)
