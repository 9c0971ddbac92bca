"""The innermost loops: a few rows by a few registers of columns, over a range of K."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, Variable, at, forget_memory, index, loop
from mxtile.cpu.jit.vector import F32, I16, I32, U16, Value, fma, minimum, where
from mxtile.cpu.kernels.pairing import ROW_HEADER, Pairing
from mxtile.cpu.kernels.rows import prefetch as prefetch_bytes
from mxtile.cpu.kernels.weights import Step, Weights
from mxtile.cpu.records import TOTALS_STRIDE, Ahead
from mxtile.formats.strips import LINE


class Prefetcher:
    """Walks some memory in `count` steps. Each stream takes its share of the runs, one after another.

    Steps shorter than a line repeat it, which costs less than a branch.
    """

    def __init__(self, ahead: Ahead[Value], count: Value, streams: int = 1) -> None:
        share, self.stride, self.gap = (ahead.runs + streams - 1) // streams, ahead.stride, ahead.stride - ahead.size
        self.starts = [at(ahead.start) + share * ahead.stride * stream for stream in range(streams)]
        self.pace = minimum((ahead.size * share + count - 1) // count, LINE)
        self.position, self.end = Variable(index(0)), Variable(ahead.size)

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            for start in self.starts:
                (start + self.position.value).prefetch()
            self.position.value += self.pace
        done = self.position.value >= self.end.value
        self.position.value += where(done, self.gap, 0)
        self.end.value += where(done, self.stride, 0)


class _InMemory:
    """A total for which no register is left."""

    def __init__(self, home: Pointer, like: Value) -> None:
        self._home, self._like = home, like

    @property
    def value(self) -> Value:
        return self._home.load(self._like.type, self._like.lanes)

    @value.setter
    def value(self, value: Value) -> None:
        self._home.store(value)


@dataclass
class Microkernel:
    """Each step of K sums bare products in registers, then scales those sums and adds them to the totals."""

    isa: Isa
    pairing: Pairing
    folded: bool
    vectors: int
    table: Pointer
    totals: Pointer
    columns: Value

    @property
    def step(self) -> int:
        return self.pairing.step(self.folded)

    @property
    def width(self) -> int:
        return self.vectors * self.isa.lanes

    def run(
        self, weights: Weights, first: Value, rows: int, start: Value, stop: Value, prefetch: Callable[[], None]
    ) -> None:
        isa, offsets, nests = self.isa, range(0, self.width, self.isa.lanes), self.pairing.nests
        inputs = [self._row(first + r) for r in range(rows)]
        # Decoded weights come from the first cache, which leaves time to fetch the next tile's inputs into it.
        later = [self._row(first + rows + r) for r in range(rows)] if weights.cached and self.vectors > 1 else []
        zeros = (I32 if self.pairing.exact else F32)(0, isa.lanes)
        in_registers = (2 * rows + (1 if weights.cached else 4)) * self.vectors + 2 <= isa.registers and not nests

        def add_step(totals: Sequence[Variable | _InMemory], column: Value, number: Value) -> None:
            for row in later:
                prefetch_bytes(row + self._position(number), self.step * self.pairing.value_bytes)
            steps = [weights.step(number, column + c) for c in offsets]
            length = minimum(stop - number * self.step, self.step) if self.step > weights.unroll else index(self.step)
            sums = self._sums(inputs, steps, number, length, weights.unroll, prefetch)
            if not in_registers:
                forget_memory()
            shortfall = None if self.pairing.shortfall == 1 else F32(self.pairing.shortfall, isa.lanes)
            scales = [step.scale() if self.pairing.b_rescaled else shortfall for step in steps]
            if self.folded and self.pairing.core.integer:
                sums, scales = [*map(_lowered, sums, cycle(scales))], [None] * self.vectors
            _add(totals, sums, self._scales(inputs, scales, number, self.pairing.a_rescaled and not nests))

        def add_record(totals: Sequence[Variable | _InMemory], column: Value, record: Value) -> None:
            count, sums = self.pairing.a_step // self.step, [Variable(zeros) for _ in totals]
            for number in loop(record * count, minimum((record + 1) * count, stop // self.step), never_empty=True):
                add_step(sums, column, number)
            _add(
                totals, [each.value for each in sums], self._scales(inputs, [None] * self.vectors, record * count, True)
            )

        add, size = (add_record, self.pairing.a_step) if nests else (add_step, self.step)
        for column in loop(0, self.columns, self.width, never_empty=True):
            corner = self.totals + (first * TOTALS_STRIDE + column * 4)
            homes = [_InMemory(corner + (r * TOTALS_STRIDE + 4 * c), zeros) for r in range(rows) for c in offsets]
            totals = [Variable(home.value) if in_registers else home for home in homes]
            for number in loop(start // size, (stop + size - 1) // size, never_empty=True):
                add(totals, column, number)
            if in_registers:
                for home, total in zip(homes, totals):
                    home.value = total.value

    def _row(self, index: Value) -> Pointer:
        return (self.table + index * 8).follow() + ROW_HEADER

    def _position(self, number: Value) -> Value:
        """Of a step's values in a staged row."""
        record, part = self._record(number)
        return record + part * self.step * self.pairing.value_bytes

    def _record(self, number: Value) -> tuple[Value, Value]:
        """Where a step's record starts in a staged row, and which of the record's steps it is."""
        per_record = self.pairing.a_step // self.step
        return number // per_record * self.pairing.record_bytes, number % per_record

    def _sums(
        self,
        inputs: list[Pointer],
        steps: list[Step],
        number: Value,
        length: Value,
        unroll: int,
        prefetch: Callable[[], None],
    ) -> list[Value]:
        isa, pairing, (record, part) = self.isa, self.pairing, self._record(number)
        offsets = [step.offset() if pairing.b_offsets else None for step in steps]
        sums = isa.sums(pairing.core, [[self._initial(row + record, part, each) for each in offsets] for row in inputs])
        for within in loop(0, length, unroll, never_empty=True):
            prefetch()
            position = self._position(number) + within * pairing.value_bytes
            words = zip(*(step.words(within, unroll) for step in steps))
            sums.add(words, [row + position for row in inputs], unroll // pairing.core.depth)
        return sums.values()

    def _initial(self, record: Pointer, part: Value, offset: Value | None) -> Value:
        """Sums start at the term that cancels the weights' offset."""
        pairing, lanes = self.pairing, self.isa.lanes
        if not pairing.corrections:
            return (I32 if pairing.core.integer else F32)(0, lanes)
        correction = (record + pairing.corrections_at(self.step) + part * 4).load(I32).splat(lanes)
        if offset is not None and pairing.core.halves:
            return (correction.view(I16) * (offset * 0x10001).view(I16)).view(I32)
        return correction if offset is None else correction * offset

    def _scales(
        self, inputs: list[Pointer], scales: list[Value | None], number: Value, by_row: bool
    ) -> Iterator[Value | None]:
        """For each row and register: the columns' scales, times the row's if asked."""
        for row in inputs:
            if by_row:
                own = (row + self._record(number)[0] + self.pairing.scale_at).load(F32).splat(self.isa.lanes)
                yield from (own if scale is None else scale * own for scale in scales)
            else:
                yield from scales


def _lowered(total: Value, by: Any) -> Value:
    """An integer as a float with a smaller exponent. That leaves the multipliers to the dots; zero stays zero."""
    return total.to(F32).view(U16).generic("usub.sat", by.view(U16)).view(F32)


def _add(totals: Sequence[Variable | _InMemory], terms: list[Value], scales: Iterator[Value | None]) -> None:
    for total, term, scale in zip(totals, terms, scales):
        before = total.value
        term = term if term.type == before.type else term.to(F32)
        total.value = before + term if scale is None else fma(term, scale, before)
