"""Reading and writing along a row of a matrix in the checkpoint layout.

`count` is how many lanes are inside the row: None for all, and possibly negative. No byte past them is touched.
"""

from collections.abc import Callable
from functools import partial

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Index, Pointer, Variable, at, first_lanes, when
from mxtile.cpu.jit.vector import F32, I64, U8, U16, U32, Type, Value, concatenate, interleave, iota, minimum, where
from mxtile.cpu.kernels import numerics
from mxtile.cpu.records import Rows
from mxtile.formats.elements import INT8, Element
from mxtile.formats.strips import LINE, Encoding

LANES = 16  # of float32, whatever the registers hold: LLVM splits wider vectors
WIDEST_PIECE = 4 * LANES  # a multiple of the values that any kernel converts at once
_Piece = tuple[Value, Value | None, int]  # column, count and lanes
_Read = Callable[[Value], Value]


def wide(isa: Isa) -> int:
    """Lanes for a long chain of operations, whose latency one register's worth would not hide."""
    return max(4 * isa.lanes, 2 * LANES)


def load(isa: Isa, source: Pointer, type: Type, lanes: int, count: Value | None) -> Value:
    return source.load(type, lanes) if count is None else isa.load_part(source, type(0, lanes), count)


def store(isa: Isa, target: Pointer, value: Value, count: Value | None) -> None:
    return target.store(value) if count is None else isa.store_part(target, value, count)


def prefetch(start: Pointer, size: int) -> None:
    for line in range(0, size, LINE):
        (start + line).prefetch()


def less(count: Value | None, used: int) -> Value | None:
    return None if count is None else count - used


def load_floats(isa: Isa, element: Element, source: Pointer, count: Value | None, lanes: int = LANES) -> Value:
    return numerics.decode(isa, element, load(isa, source, Type("u", element.bits), lanes, count).to(U32))


def store_floats(isa: Isa, element: Element, target: Pointer, values: Value, count: Value | None = None) -> None:
    store(isa, target, numerics.narrow(isa, element, values), count)


def across(vector: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """Combine all the lanes into a scalar, always in the same order."""
    while (half := vector.lanes // 2) > 1:
        vector = combine(vector[:half], vector[half:])
    return combine(vector[0], vector[1])


class Row:
    """Row `offset` from a position. Columns count from that position too."""

    def __init__(self, isa: Isa, encoding: Encoding, rows: Rows[Value], offset: Index) -> None:
        self.isa, self.encoding, self._rows = isa, encoding, rows
        row = rows.row + offset
        self.start = at(rows.codes) + row * rows.stride + self._bytes(rows.column)
        self.factor = at(rows.factors) + row * 4
        scale_row = Variable(row)
        with when(rows.block_rows > 1):
            per_matrix = (rows.height + rows.block_rows - 1) // rows.block_rows
            scale_row.value = row // rows.height * per_matrix + row % rows.height // rows.block_rows
        self._first_block = scale_row.value * rows.blocks

    def address(self, column: Index) -> Pointer:
        """Of an even column, if codes are 4-bit."""
        return self.start + self._bytes(column)

    def _bytes(self, codes: Index) -> Index:
        bits = self.encoding.element.bits
        return codes * (bits // 8) if bits >= 8 else codes // 2

    def prefetch(self, column: Value, lanes: int, ahead: Index) -> None:
        """As many bytes as these lanes take, `ahead` bytes after them."""
        prefetch(self.address(column) + ahead, self.encoding.element.size(lanes))

    def stored(self, column: Value, count: Value | None, lanes: int) -> Value:
        """One code per lane, or two if they are 4-bit."""
        bits = self.encoding.element.bits
        if bits > 4:
            return load(self.isa, self.address(column), Type("u", bits), lanes, count)
        return load(self.isa, self.address(column), U8, lanes // 2, None if count is None else (count + 1) >> 1)

    def codes(self, column: Value, count: Value | None, lanes: int = LANES) -> Value:
        """One per lane, in the narrowest type; those outside the row are 0."""
        raw = self.stored(column, count, lanes)
        return raw if raw.lanes == lanes else _inside(interleave(raw & 15, raw >> 4), count)

    def store_codes(self, column: Value, codes: Value, count: Value | None) -> None:
        """`codes` are bytes, with no bit set above the element's."""
        if self.encoding.element.bits == 8:
            return store(self.isa, self.address(column), codes, count)
        pairs = _inside(codes, count).view(U16)
        nibbles = (pairs | pairs >> 4).to(U8)
        store(self.isa, self.address(column), nibbles, None if count is None else (count + 1) >> 1)

    def _block(self, column: Value) -> Value:
        """The index of a column's block; columns past the row take the last one."""
        size = self.encoding.block
        return self._first_block + (minimum((column + self._rows.column) // size, self._rows.blocks - 1) if size else 0)

    def scale_address(self, column: Value) -> Pointer:
        assert self.encoding.scale
        return at(self._rows.scales) + self._block(column) * self.encoding.scale.size(1)

    def zero_address(self, column: Value) -> Pointer:
        return at(self._rows.zeros) + self._block(column)

    def _by_block(self, plane: Value, element: Element, piece: _Piece, read: _Read) -> Value:
        """What `read` makes of each lane's item of a per-block array: a scalar where all lanes share it."""
        (column, count, lanes), type = piece, Type("u", element.bits)
        first = at(plane) + self._block(column) * element.size(1)
        if self.encoding.block % lanes == 0:
            return read(first.load(type).to(U32))
        if self.encoding.block == 1:
            return read(load(self.isa, first, type, lanes, count).to(U32))
        if lanes > LANES:
            parts = ((column + i, less(count, i), LANES) for i in range(0, lanes, LANES))
            return concatenate([self._by_block(plane, element, part, read).splat(LANES) for part in parts])
        return read(at(plane).gather(type, self._block(iota(LANES, I64) + column)).to(U32))

    def scale_codes(self, column: Value, count: Value | None, read: _Read = lambda x: x, lanes: int = LANES) -> Value:
        assert self.encoding.scale
        return self._by_block(self._rows.scales, self.encoding.scale, (column, count, lanes), read)

    def zero_codes(self, column: Value, count: Value | None, read: _Read = lambda x: x, lanes: int = LANES) -> Value:
        return self._by_block(self._rows.zeros, INT8, (column, count, lanes), read)

    def scales(self, column: Value, count: Value | None = None, lanes: int = LANES) -> Value:
        scale = self.encoding.scale
        return self.scale_codes(column, count, partial(numerics.decode, self.isa, scale), lanes) if scale else F32(1)

    def zero_points(self, column: Value, count: Value | None, lanes: int = LANES) -> Value:
        return self.zero_codes(column, count, partial(numerics.decode, self.isa, INT8), lanes)

    def global_scale(self) -> Value:
        return self.factor.load(F32) if self.encoding.global_scale else F32(1)

    def elements(self, column: Value, count: Value | None, lanes: int = LANES) -> Value:
        """Values before any scale. Lanes outside the row are 0."""
        x = numerics.decode(self.isa, self.encoding.element, self.codes(column, count, lanes).to(U32))
        return _inside(x - self.zero_points(column, count, lanes), count) if self.encoding.zero_points else x

    def values(self, column: Value, count: Value | None, lanes: int = LANES) -> Value:
        x = self.elements(column, count, lanes)
        return _inside(x * self.scales(column, count, lanes) * self.global_scale(), count) if self.encoding.scale else x


def _inside(x: Value, count: Value | None) -> Value:
    return x if count is None else where(first_lanes(count, x.lanes), x, 0)
