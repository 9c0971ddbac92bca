"""The epilogue: accumulators to outputs, through scales, bias and activation."""

from dataclasses import dataclass

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, at, loop, sweep
from mxtile.cpu.jit.vector import F32, F64, I32, Value
from mxtile.cpu.kernels import functions, numerics
from mxtile.cpu.kernels.rows import less, load, load_floats, prefetch, store, wide
from mxtile.cpu.records import Accumulators, Rows, Scaling
from mxtile.epilogue import Activation
from mxtile.formats.elements import FP32, INT32, Element


@dataclass(frozen=True)
class Epilogue:
    totals: Element
    out: Element
    row_factors: bool = False
    column_factors: bool = False
    bias: Element | None = None  # INT32 is added before the factors, a float after
    activation: Activation | None = None
    accumulate: bool = False  # onto what the output holds
    prefetches: bool = False  # whether to prefetch the next row, for sums that come from memory


def finish(
    isa: Isa, epilogue: Epilogue, rows: Value, columns: Value, tile: Accumulators[Value], out: Pointer, stride: Value
) -> None:
    """`columns` counts outputs: a gated activation reads twice as many."""
    for r in loop(0, rows):
        sweep(0, columns, wide(isa), _Row(isa, epilogue, tile, r, out + r * stride).write)


def finish_rows(
    isa: Isa, epilogue: Epilogue, rows: Value, columns: Value, sums: Rows[Value], out: Rows[Value], details: Pointer
) -> None:
    """Run the epilogue alone, on whole rows. `details` is a Scaling record."""
    scaling: Scaling[Value] = details.read(Scaling)
    tile = Accumulators(
        totals=sums.codes + sums.row * sums.stride,
        stride=sums.stride,
        second_totals=columns,
        second_column=columns,
        row_factors=scaling.row_factors + sums.row * 4,
        column_factors=scaling.column_factors,
        bias=scaling.bias,
    )
    finish(isa, epilogue, rows, columns, tile, at(out.codes) + out.row * out.stride, out.stride)


class _Row:
    def __init__(self, isa: Isa, epilogue: Epilogue, tile: Accumulators[Value], row: Value, out: Pointer) -> None:
        self.isa, self.epilogue, self.tile, self.out = isa, epilogue, tile, out
        self.lanes = wide(isa)
        self.totals = at(tile.totals) + row * tile.stride
        self.factor = (at(tile.row_factors) + row * 4).load(F32) if epilogue.row_factors else F32(1)

    def write(self, column: Value, count: Value | None) -> None:
        isa, epilogue = self.isa, self.epilogue
        target = self.out + column * epilogue.out.size(1)
        if epilogue.out == INT32:
            terms = [self.totals + column * 4] + [at(self.tile.bias) + column * 4] * bool(epilogue.bias)
            terms += [target] * epilogue.accumulate
            return store(isa, target, sum((load(isa, t, I32, self.lanes, count) for t in terms), I32(0)), count)
        x = self._activated(column, count)
        if epilogue.accumulate:
            x += load_floats(isa, epilogue.out, target, count, self.lanes)
        store(isa, target, numerics.narrow(isa, epilogue.out, x), count)

    def _activated(self, column: Value, count: Value | None) -> Value:
        activation, tile = self.epilogue.activation, self.tile
        if activation and activation.pairs_adjacent:
            twice = None if count is None else count * 2
            low, high = (self._scaled(column * 2 + i, column * 2 + i, less(twice, i)) for i in (0, self.lanes))
            parts = [low.shuffle(range(i, 2 * self.lanes, 2), high) for i in (0, 1)]
        else:
            parts = [self._scaled(column, column, count)]
            if activation and activation.gated:
                parts.append(self._scaled(column + tile.second_totals, column + tile.second_column, count))
        return activation.apply(functions, *parts) if activation else parts[0]

    def _scaled(self, position: Value, column: Value, count: Value | None) -> Value:
        isa, epilogue = self.isa, self.epilogue
        source = self.totals + position * epilogue.totals.size(1)
        bias = at(self.tile.bias) + column * (epilogue.bias or FP32).size(1)
        if epilogue.prefetches:
            prefetch(source + self.tile.stride, epilogue.totals.size(self.lanes))
        x = load_floats(isa, epilogue.totals, source, count, self.lanes)
        if epilogue.bias == INT32:
            exact = load(isa, source, I32, self.lanes, count) if epilogue.totals == INT32 else x
            x = (exact.to(F64) + load(isa, bias, I32, self.lanes, count).to(F64)).to(F32)
        factor = self.factor
        if epilogue.column_factors:
            factor *= load(isa, at(self.tile.column_factors) + column * 4, F32, self.lanes, count)
        x *= factor
        if epilogue.bias is None or epilogue.bias == INT32:
            return x
        return x + load_floats(isa, epilogue.bias, bias, count, self.lanes)
