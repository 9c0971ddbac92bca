"""The largest magnitude in each block, or in each row.

Floats are compared as integers of their own width, which order as magnitudes do, with infinity and NaN above all.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Index, Short, Variable, loop, stack, sweep
from mxtile.cpu.jit.vector import I64, U32, Type, Value, maximum, where
from mxtile.cpu.kernels import numerics
from mxtile.cpu.kernels.rows import Row, wide
from mxtile.cpu.records import Rows
from mxtile.formats.elements import BF16, FP16, FP32, Element
from mxtile.formats.strips import Encoding

# A float's bits, as a signed integer, to those of the magnitude that counts. A negative result counts as zero.
Key = Callable[[Element, Value], Value]
_INFINITY: dict[Element, int] = {FP32: numerics.INFINITY, BF16: 0x7F80, FP16: 0x7C00}
_AHEAD = 4096  # bytes


def magnitude(element: Element, bits: Value) -> Value:
    return bits & (1 << element.bits - 1) - 1


def finite(element: Element, bits: Value) -> Value:
    size = magnitude(element, bits)
    return where(size < _INFINITY[element], size, 0)


def positive(_: Element, bits: Value) -> Value:
    return bits


def negative(element: Element, bits: Value) -> Value:
    return bits ^ -1 << element.bits - 1


def by_lane(
    row: Row, keys: Sequence[Key], start: Index, length: Index | Short, lanes: int, ahead: int = 0
) -> list[Value]:
    """For each key, the maximum in each lane over a run of a row. It prefetches `ahead` bytes on, if that is not 0."""
    element = row.encoding.element
    type = Type("i", element.bits)
    tops = [Variable(type(0, lanes)) for _ in keys]

    def piece(k: Value, count: Value | None) -> None:
        if ahead:
            row.prefetch(k, lanes, ahead)
        bits = row.codes(k, count, lanes).view(type)
        for key, top in zip(keys, tops):
            top.value = maximum(top.value, key(element, bits))

    sweep(start, length, lanes, piece)
    return [top.value for top in tops]


def largest(row: Row, columns: Value, only_finite: bool, ahead: int = 0) -> Value:
    (top,) = by_lane(row, [finite if only_finite else magnitude], I64(0), columns, wide(row.isa), ahead)
    return numerics.decode(row.isa, row.encoding.element, top.reduce("smax").to(U32))


def row_maxima(
    isa: Isa,
    element: Element,
    only_finite: bool,
    cached: bool,
    rows: Value,
    columns: Value,
    source: Rows[Value],
    target: Rows[Value],
) -> None:
    """One float32 for each whole row. Rows that are `cached` are not prefetched."""
    for r in loop(0, rows):
        top = largest(Row(isa, Encoding(element), source, r), columns, only_finite, 0 if cached else _AHEAD)
        Row(isa, Encoding(FP32), target, r).start.store(top)


class _Part(NamedTuple):
    words: Value
    blocks: list[int]  # the one that each word belongs to


class Maxima:
    """Numbered blocks of some `lanes`, each folded to a register or less. A register of them is reduced at once."""

    def __init__(self, isa: Isa, element: Element, blocks: int, lanes: int) -> None:
        self.isa, self.element, self.lanes, self.type = isa, element, lanes, Type("i", element.bits)
        self.size = min(element.size(lanes), 4 * isa.lanes)  # bytes for each block
        self.buffer = stack(blocks * self.size)

    def put(self, block: Value, piece: Value, merge: Value | None = None) -> None:
        """One block, or several side by side. Where `merge` holds, what was put for them before still counts."""
        run = self.lanes
        while self.element.size(run) > self.size:
            piece, run = _halved(piece, run), run // 2
        address = self.buffer + block * self.size
        if merge is not None:
            piece = where(merge, maximum(piece, address.load(self.type, piece.lanes)), piece)
        address.store(piece)

    def get(self, first: Value) -> Value:
        """float32, for a register of blocks. The lanes of those that were not put are arbitrary."""
        lanes, start = self.isa.lanes, self.buffer + first * self.size
        parts = [
            _Part((start + 4 * word).load(U32, lanes), [(word + i) * 4 // self.size for i in range(lanes)])
            for word in range(0, lanes * self.size // 4, lanes)
        ]
        # Shuffles within 128 bits are the cheapest, so they come while there are many registers.
        for stage in range(len(parts).bit_length() - 1):
            parts = [self._merged(a, b, stage < 2) for a, b in zip(parts[::2], parts[1::2])]
        ((words, blocks),) = parts
        if self.type.bits == 16:
            words = maximum(words.view(self.type), (words >> 16).view(self.type)).view(U32) & 0xFFFF
        return numerics.decode(self.isa, self.element, words.shuffle(map(blocks.index, range(lanes))))

    def _merged(self, a: _Part, b: _Part, near: bool) -> _Part:
        """The maxima of neighbouring words, or of neighbouring groups of four, from two registers."""
        lanes, blocks = self.isa.lanes, a.blocks + b.blocks
        if near:
            picks, apart = [i // 4 * 4 + i % 2 * 2 + i % 4 // 2 * lanes for i in range(lanes)], 1
        else:
            picks, apart = [i // 4 * 8 + i % 4 for i in range(lanes)], 4
        first, second = (a.words.shuffle((i + j for i in picks), b.words).view(self.type) for j in (0, apart))
        return _Part(maximum(first, second).view(U32), [blocks[i] for i in picks])


def _halved(x: Value, run: int) -> Value:
    """Each run of lanes to the larger of its two halves."""
    low, high = (x.shuffle(i for i in range(x.lanes) if i % run * 2 // run == half) for half in (0, 1))
    return maximum(low, high)
