"""The inputs of "auto": int8 in blocks, with each block's few massive values listed beside it as they are.

One such value would set its block's scale, and round all its neighbours to zero. So staging takes it out, the main
loop multiplies the rest, and `add_massive` makes up the difference.
"""

from functools import reduce
from operator import add

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, Variable, at, index, loop, repeat, stack, when
from mxtile.cpu.jit.vector import F32, I8, I32, I64, U8, U32, Value, concatenate, fma, iota, maximum, minimum, where
from mxtile.cpu.kernels import scales
from mxtile.cpu.kernels.numerics import INFINITY, NAN
from mxtile.cpu.kernels.pairing import LIST_BYTES, POSITIONS_AT, ROW_HEADER, Pairing
from mxtile.cpu.kernels.rows import LANES, less, load_floats, prefetch
from mxtile.cpu.kernels.stage import piece_width, store_integers
from mxtile.cpu.kernels.weights import Packed
from mxtile.cpu.records import GROUP, PANEL, TOTALS_STRIDE, Panel, Rows
from mxtile.formats.elements import Element
from mxtile.formats.presets import MASSIVE_RATIO, MOST_MASSIVE

_BATCH = 16  # blocks whose maxima are found before any is encoded, so that their latencies overlap
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def _largest(vectors: list[Value]) -> Value:
    """Return the largest magnitude. As integers, NaN is larger than infinity."""
    return reduce(maximum, (abs(vector).view(I32) for vector in vectors)).reduce("smax").view(F32)


def _is_massive(magnitude: Value, block: list[Value]) -> Value:
    near = reduce(add, ((abs(vector) * MASSIVE_RATIO >= magnitude).to(I32) for vector in block))
    return (near.reduce("add") <= MOST_MASSIVE) & (magnitude.view(I32) < INFINITY)


def _load_block(source: Pointer, size: int) -> list[Value]:
    return [(source + 4 * i).load(F32, LANES) for i in range(0, size, LANES)]


def _take_massive(block: Pointer, size: int, listed: Pointer) -> Value:
    """Move the massive values of a block that has some to its list, largest first, and return how many there were."""
    original = _load_block(block, size)
    count = Variable(index(0))
    for again in repeat():
        left = _load_block(block, size)
        top = _largest(left)
        matches = [where(abs(vector).equals(top), iota(LANES) + i * LANES, size) for i, vector in enumerate(left)]
        position = reduce(minimum, matches).reduce("smin").to(I64)
        (listed + count.value * 4).store((block + position * 4).load(F32))
        (listed + POSITIONS_AT + count.value).store(position.to(U8))
        (block + position * 4).store(F32(0))
        count.value += 1
        again(_is_massive(_largest(_load_block(block, size)), original))
    return count.value


def stage_auto(
    isa: Isa,
    element: Element,
    pairing: Pairing,
    rows: Value,
    columns: Value,
    source: Rows[Value],
    target: Rows[Value],
    k: Value,
) -> None:
    """Quantize and stage floats, for staged rows of length `k`. The target's column is a multiple of GROUP."""
    size = pairing.a_step
    first = target.column // size
    blocks = (columns + GROUP - 1) // GROUP * (GROUP // size)
    floats = stack(4 * size * _BATCH)
    tops = stack(4 * _BATCH)

    def measure(values: Pointer, row: Pointer, number: Value, slot: Value) -> None:
        prefetch(values + columns * element.size(1), element.size(size))  # the next row
        held = floats + slot * (4 * size)
        inside = columns - number * size
        for is_whole, count in ((inside >= size, None), (inside < size, inside)):
            with when(is_whole, likely=count is None):
                for i in range(0, size, LANES):
                    (held + 4 * i).store(load_floats(isa, element, values + element.size(i), less(count, i)))
        block = _load_block(held, size)
        top = _largest(block)
        counted = row + pairing.counts_at(k) + first + number
        counted.store(U8(0))
        (tops + slot * 4).store(top)
        with when(_is_massive(top, block), likely=False):
            listed = row + pairing.lists_at(k) + (first + number) * LIST_BYTES
            counted.store(_take_massive(held, size, listed).to(U8))
            (tops + slot * 4).store(_largest(_load_block(held, size)))

    def encode(record: Pointer, slot: Value) -> None:
        top = (tops + slot * 4).load(F32)
        scale = where(top.view(I32) < INFINITY, top / 127.0, U32(NAN).view(F32))
        steps = [vector / scales.divisor(scale) for vector in _load_block(floats + slot * (4 * size), size)]
        # Only a subnormal scale is coarse enough to leave a quotient out of range.
        codes = [(minimum(maximum(each, -128.0), 127.0) + _ROUNDER).view(I32).to(I8) for each in steps]
        per_piece = piece_width(pairing) // LANES
        pieces = [concatenate(codes[i : i + per_piece]) for i in range(0, len(codes), per_piece)]
        store_integers(pairing, pieces, record)
        (record + pairing.scale_at).store(scale)

    for r in loop(0, rows):
        values = at(source.codes) + (source.row + r) * source.stride + source.column * element.size(1)
        row = at(target.codes) + (target.row + r) * target.stride
        for start in loop(0, blocks, _BATCH):
            batch = minimum(blocks - start, _BATCH)
            for slot in loop(0, batch, never_empty=True):
                measure(values + (start + slot) * element.size(size), row, start + slot, slot)
            for slot in loop(0, batch, never_empty=True):
                encode(row + ROW_HEADER + (first + start + slot) * pairing.record_bytes, slot)


def add_massive(
    isa: Isa,
    pairing: Pairing,
    rows: Value,
    table: Pointer,
    panel: Panel[Value],
    k: Value,
    start: Value,
    stop: Value,
    totals: Pointer,
) -> None:
    """Add each row's massive values between `start` and `stop`, times the panel's weights, to its totals."""
    size = pairing.a_step
    weights = Packed(isa, pairing, folded=False, panel=panel, lines=1)
    first = start // size
    last = (stop + size - 1) // size

    def add_block(row: Pointer, block: Value, sums: Pointer) -> None:
        listed = row + pairing.lists_at(k) + block * LIST_BYTES
        for entry in loop(0, (row + pairing.counts_at(k) + block).load(U8).to(I64)):
            value = (listed + entry * 4).load(F32)
            position = block * size + (listed + POSITIONS_AT + entry).load(U8).to(I64)
            for column in range(0, PANEL, isa.lanes):
                total = sums + 4 * column
                total.store(fma(weights.values(position, index(column)), value, total.load(F32, isa.lanes)))

    for r in loop(0, rows, never_empty=True):
        row = (table + r * 8).follow()
        for base in loop(first, last, 32, never_empty=True):
            # Lanes past the last block hold other bytes of the row.
            counts = (row + pairing.counts_at(k) + base).load(U8, 32)
            is_inside = iota(32, U8) < minimum(last - base, 32).to(U8)
            pending = Variable(((counts > 0) & is_inside).view(U32)[0])
            with when(pending.value > 0, likely=False):
                for again in repeat():
                    add_block(row, base + pending.value.lowest_bit().to(I64), totals + r * TOTALS_STRIDE)
                    pending.value &= pending.value - 1
                    again(pending.value > 0)
