"""The main loop: staged rows times one panel of packed weights, added to a tile of totals.

Few rows decode the weights in registers. More rows decode a chunk of K once, then sweep it. Both add the same
terms in the same order, so a row's result does not depend on the rows beside it.
"""

from collections.abc import Callable

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Index, Pointer, Variable, branch, loop, when
from mxtile.cpu.jit.vector import F32, I32, U32, Value, fma, minimum
from mxtile.cpu.kernels.pairing import ROW_HEADER, Pairing
from mxtile.cpu.kernels.weights import Decoded, Packed, Weights
from mxtile.cpu.records import GROUP, PANEL, TOTALS_STRIDE, Panel


def multiply(
    isa: Isa,
    pairing: Pairing,
    folded: bool,
    rows: Value,
    table: Pointer,
    panel: Panel[Value],
    start: Value,
    stop: Value,
    chunk: Value,
    totals: Pointer,
    buffer: Pointer,
    ahead: Pointer,
    ahead_bytes: Value,
) -> None:
    """`table` holds each row's address. K runs from `start` to `stop`, `chunk` values at a time through `buffer`.

    Meanwhile the bytes at `ahead`, which the next call will need, are drawn into the cache at an even pace.
    """
    packed = Packed(isa, pairing, folded, panel)
    tile_rows, vectors = isa.tile
    kernel = _Microkernel(isa, pairing, pairing.step(folded), table, totals, panel.columns)
    passes = PANEL // (vectors * isa.lanes)

    def in_registers() -> None:
        prefetch = _prefetcher(ahead, ahead_bytes, (stop - start) // packed.unroll * passes)
        for count in range(1, isa.few_rows + 1):
            with when(rows.equals(count)):
                kernel.run(packed, 0, count, start, stop, prefetch)

    def through_buffer() -> None:
        tiles = (rows + tile_rows - 1) // tile_rows
        unroll = Decoded(isa, pairing, folded, buffer, start).unroll
        prefetch = _prefetcher(ahead, ahead_bytes, (stop - start) // unroll * passes * tiles)
        for first in loop(start, stop, chunk):
            last = minimum(first + chunk, stop)
            decoded = Decoded(isa, pairing, folded, buffer, first)
            _decode(isa, packed, decoded, first, last)
            for row in loop(0, rows, tile_rows):
                for count in range(1, tile_rows + 1):
                    with when(minimum(rows - row, tile_rows).equals(count)):
                        kernel.run(decoded, row, count, first, last, prefetch)

    branch(rows <= isa.few_rows, in_registers, through_buffer)


def _prefetcher(first: Pointer, size: Value, calls: Value) -> Callable[[], None]:
    done, pace = Variable(size * 0), (size // calls + 63) // 64 * 64

    def prefetch() -> None:
        limit = minimum(done.value + pace, size)
        for offset in loop(done.value, limit, 64):
            (first + offset).prefetch()
        done.value = limit

    return prefetch


def _decode(isa: Isa, packed: Packed, decoded: Decoded, start: Value, stop: Value) -> None:
    for column in loop(0, PANEL, isa.lanes):
        for k in loop(start, stop, decoded.size):
            source, target = packed.step(k, column), decoded.step(k, column)
            target.copy_header(source)
            for within in loop(0, minimum(stop - k, decoded.size), packed.unroll):
                target.copy_words(source, within, packed.unroll)


class _Microkernel:
    def __init__(self, isa: Isa, pairing: Pairing, step: int, table: Pointer, totals: Pointer, columns: Value) -> None:
        self.isa, self.pairing, self.step = isa, pairing, step
        self.table, self.totals, self.columns = table, totals, columns

    def run(
        self, weights: Weights, first: Index, rows: int, start: Value, stop: Value, prefetch: Callable[[], None]
    ) -> None:
        isa, pairing = self.isa, self.pairing
        vectors = isa.tile[1]
        inputs = [(self.table + (first + r) * 8).follow() + ROW_HEADER for r in range(rows)]
        for column in loop(0, self.columns, vectors * isa.lanes):
            for k in loop(start, stop, self.step):
                group, inside = k // GROUP * pairing.group_bytes, k % GROUP
                steps = [weights.step(k, column + v * isa.lanes) for v in range(vectors)]
                offsets = [step.offset() if pairing.b_offsets else None for step in steps]
                sums = [[Variable(self._initial(row + group, inside, offset)) for offset in offsets] for row in inputs]

                for within in loop(0, minimum(stop - k, self.step), weights.unroll):
                    prefetch()
                    position = group + (inside + within) * pairing.value_bytes
                    for j, words in enumerate(zip(*(step.words(within, weights.unroll) for step in steps))):
                        for row, row_sums in zip(inputs, sums):
                            x = (row + position + 4 * j).load(U32).splat(isa.lanes)
                            for word, total in zip(words, row_sums):
                                total.value = isa.dot(pairing.core, total.value, word, x)

                scales = [step.scale() if pairing.b_rescaled else None for step in steps]
                for r, row in enumerate(inputs):
                    address = row + group + pairing.scales_at + inside // pairing.a_step * 4
                    row_scale = address.load(F32).splat(isa.lanes) if pairing.a_rescaled else None
                    for v, scale in enumerate(scales):
                        target = self.totals + (first + r) * TOTALS_STRIDE + (column + v * isa.lanes) * 4
                        self._add(target, sums[r][v].value, [s for s in (scale, row_scale) if s is not None])

    def _initial(self, group: Pointer, inside: Value, offset: Value | None) -> Value:
        """Sums start at the term that cancels the weights' offset."""
        pairing, lanes = self.pairing, self.isa.lanes
        if not pairing.corrections:
            return (I32 if pairing.core.integer else F32)(0, lanes)
        correction = (group + pairing.corrections_at(self.step) + inside // self.step * 4).load(I32).splat(lanes)
        return correction if offset is None else correction * offset

    def _add(self, target: Pointer, sums: Value, scales: list[Value]) -> None:
        if not self.pairing.exact:
            sums = sums.to(F32) if self.pairing.core.integer else sums
        total = target.load(sums.type, sums.lanes)
        target.store(
            fma(sums, scales[0] * scales[1] if len(scales) == 2 else scales[0], total) if scales else total + sums
        )
