"""Rows of floats to codes and scales."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Index, Pointer, Short, index, loop, stack, sweep, when
from mxtile.cpu.jit.vector import F32, I8, I32, U8, U32, Type, Value, concatenate, maximum, minimum, where
from mxtile.cpu.kernels import maxima, numerics, scales
from mxtile.cpu.kernels.encode import encode
from mxtile.cpu.kernels.rows import LANES, WIDEST_PIECE, Row, wide
from mxtile.cpu.records import Rows
from mxtile.formats.elements import E8M0, FP32, Element, Minifloat
from mxtile.formats.strips import Encoding, ceil_div, round_up

_LEAD = 2048  # bytes by which prefetching is more than a tile ahead
_UNROLLED = 128  # the longest block whose loops are unrolled
_TILE_VALUES, _TILE_BLOCKS = 2048, 128  # a tile is read twice, and stays in the first cache


@dataclass(frozen=True)
class Recipe:
    rule: str = "floor"  # "given" reads the target's scales and zero points; any other writes them
    rounding: str = "nearest"
    row_global: bool = False  # whether to choose a global scale for each row, instead of reading it
    tall: bool = False  # whether all the rows of a call share their blocks
    cached: bool = False  # whether the source is a thread's buffer, past which prefetching would disturb the next one's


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
            floats, codes = quantizer.ends(r)
            codes.factor.store(scales.global_scale(encoding, maxima.largest(floats, columns, only_finite=True)))
    if recipe.rule == "given":
        for r in loop(0, rows):
            _with_given_scales(*quantizer.ends(r), recipe.rounding, columns)
    else:
        quantizer.by_tiles(rows, columns)


def _with_given_scales(source: Row, target: Row, rounding: str, columns: Value) -> None:
    isa, lanes = target.isa, wide(target.isa)

    def piece(k: Value, count: Value | None) -> None:
        source.prefetch(k, lanes, 2 * _LEAD)
        zeros = numerics.split(target.zero_points(k, count, lanes)) if target.encoding.zero_points else None
        divisors = numerics.split(scales.divisor(target.scales(k, count, lanes) * target.global_scale()))
        pair = numerics.decode_pair(isa, source.encoding.element, source.stored(k, count, lanes))
        pair = [numerics.or_zero(x / divisor) for x, divisor in zip(pair, divisors)]
        target.store_codes(k, encode(isa, target.encoding.element, pair, rounding, zero_points=zeros), count)

    sweep(0, columns, lanes, piece)


def global_scales(
    isa: Isa, encoding: Encoding, rows: Value, columns: Value, source: Rows[Value], target: Rows[Value]
) -> None:
    """One scale for each row of float32 maxima. It goes to the target, and replaces all of them."""
    for r in loop(0, rows):
        row = Row(isa, Encoding(FP32), source, r)
        scale = scales.global_scale(encoding, maxima.largest(row, columns, only_finite=True))
        Row(isa, Encoding(FP32), target, r).start.store(scale)
        for column in loop(0, columns):
            row.address(column).store(scale)


class _Run(NamedTuple):
    """A block's values in one row of a tile, or several small blocks that fill a vector. All counts from the tile."""

    source: Row
    target: Row
    row: Value
    slot: Value  # the first block's number
    start: Value
    length: Index | Short


class _Quantizer:
    """A tile of blocks takes three passes: their maxima, their scales a register at a time, and their codes."""

    def __init__(
        self, isa: Isa, element: Element, encoding: Encoding, recipe: Recipe, source: Rows[Value], target: Rows[Value]
    ) -> None:
        assert encoding.scale
        self.isa, self.floats, self.encoding, self.recipe = isa, element, encoding, recipe
        self.source, self.target, self.scale, block = source, target, encoding.scale, encoding.block
        widest = min(8 * isa.lanes, WIDEST_PIECE)
        shared = block > 1 and widest % block == 0 and recipe.rule != "mse"
        self.lanes = widest if shared or block % widest == 0 else 2 * LANES
        self.sharing = self.lanes // block if shared else 1  # blocks in a run
        self.batch = wide(isa) if isinstance(self.scale, Minifloat) else isa.lanes  # scales chosen at once
        fitting = round_up(ceil_div(_TILE_VALUES, block or _TILE_VALUES), self.batch)
        self.capacity = _TILE_BLOCKS if recipe.tall else min(_TILE_BLOCKS, fitting)  # tall tiles never fit
        self.keys = [maxima.positive, maxima.negative] if encoding.zero_points else [maxima.magnitude]
        self.maxima = [maxima.Maxima(isa, element, self.capacity, self.lanes // self.sharing) for _ in self.keys]
        self.codes, self.zero_codes = stack(4 * self.capacity), stack(self.capacity)
        self.factors, self.masks, self.zeros = (stack(4 * self.capacity) for _ in range(3))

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
        ahead = where(width < columns, width * self.floats.size(1), height * self.source.stride) + _LEAD
        for top in loop(0, rows, height):
            for left in loop(0, columns, width):
                down, across = minimum(height, rows - top), minimum(width, columns - left)
                for run in self._runs(top, down, left, across):
                    self._measure(run)
                global_scale = self.ends(top)[1].global_scale()
                for slot in loop(0, self._slots(across) * (1 if tall else down), self.batch, never_empty=True):
                    self._choose(slot, global_scale)
                for run in self._runs(top, down, left, across) if self.recipe.rule == "mse" else ():
                    self._refine(run)
                self._store_scales(top, index(1) if tall else down, left, across)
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
                yield _Run(*ends, r, first + j * self.sharing, j * size, size if size <= _UNROLLED else index(size))
            with when(rest > 0):
                length = Short(rest) if size == self.lanes else rest
                yield _Run(*ends, r, first + whole * self.sharing, whole * size, length)

    def _measure(self, run: _Run) -> None:
        for each, tops in zip(self.maxima, maxima.by_lane(run.source, self.keys, run.start, run.length, self.lanes)):
            each.put(run.slot, tops, run.row > 0 if self.recipe.tall else None)

    def _choose(self, slot: Value, global_scale: Value) -> None:
        isa, element = self.isa, self.encoding.element
        tops = [concatenate([each.get(slot + i) for i in range(0, self.batch, isa.lanes)]) for each in self.maxima]
        if self.scale == E8M0:
            codes = scales.exponents(isa, element, tops[0], self.recipe.rule == "ceil")
            factors = scales.inverse(isa, codes)
        else:
            if self.encoding.zero_points:
                codes, zeros = scales.asymmetric(isa, element, self.scale, *tops)
                (self.zeros + slot * 4).store(zeros)
                (self.zero_codes + slot).store(zeros.to(I32).to(I8))
            else:
                codes = scales.symmetric(isa, element, self.scale, tops[0], global_scale)
            factors = scales.divisor(scales.values(isa, self.scale, codes) * global_scale)
        (self.codes + slot * self.scale.size(1)).store(codes)
        # A block that is not finite is encoded as zeros.
        (self.factors + slot * 4).store(where(factors.equals(factors), factors, 1.0))
        (self.masks + slot * 4).store(where(factors.equals(factors), U32(0xFFFFFFFF), 0))

    def _by_lane(self, items: Pointer, type: Type, run: _Run, lanes: int) -> Value:
        """Each block's item, in its share of the lanes."""
        blocks = [(items + (run.slot + i) * 4).load(type) for i in range(self.sharing)]
        return concatenate([each.splat(lanes // self.sharing) for each in blocks])

    def _refine(self, run: _Run) -> None:
        code, element = self.codes + run.slot, self.encoding.element
        best = scales.best_neighbour(run.source, element, self.recipe.rounding, code.load(U8), run.start, run.length)
        code.store(best)
        (self.factors + run.slot * 4).store(scales.inverse(self.isa, minimum(best, 254)))

    def _store_scales(self, top: Value, rows: Value, left: Value, columns: Value) -> None:
        block, size = self.encoding.block, self.scale.size(1)
        count = (columns + block - 1) // block if block else index(1)
        for r in loop(0, rows, never_empty=True):
            target, first = self.ends(top + r, left)[1], r * self._slots(columns)
            target.scale_address(index(0)).copy_from(self.codes + first * size, count * size)
            if self.encoding.zero_points:
                target.zero_address(index(0)).copy_from(self.zero_codes + first, count)

    def _encode(self, run: _Run, ahead: Value) -> None:
        """Meanwhile it prefetches `ahead` bytes on."""
        isa, element, rounding = self.isa, self.encoding.element, self.recipe.rounding
        source, target, half = run.source, run.target, self.lanes // 2
        factor = self._by_lane(self.factors, F32, run, half)
        mask = self._by_lane(self.masks, U32, run, self.floats.size(self.lanes) // 4)
        zero = [self._by_lane(self.zeros, F32, run, half)] * 2 if self.encoding.zero_points else None

        def scaled(x: Value) -> Value:
            return x * factor if self.scale == E8M0 else x / factor

        def piece(k: Value, count: Value | None) -> None:
            if not self.recipe.cached:
                source.prefetch(k, self.lanes, ahead)
            pair = numerics.decode_pair(isa, self.floats, source.stored(k, count, self.lanes).view(U32) & mask)
            target.store_codes(k, encode(isa, element, pair, rounding, scaled, zero), count)

        sweep(run.start, run.length, self.lanes, piece)
