"""Reading and writing along a row of a matrix in the checkpoint layout.

`count` is how many lanes are inside the row: None for all, and possibly negative. No byte past them is touched.
"""

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Index, Pointer, Variable, at, when
from mxtile.cpu.jit.vector import F32, I64, U8, U16, U32, Type, Value, interleave, iota, minimum, where
from mxtile.cpu.kernels import numerics
from mxtile.cpu.records import Rows
from mxtile.formats.elements import Element
from mxtile.formats.strips import Encoding

LANES = 16  # of float32, whatever the registers hold: LLVM splits wider vectors


def load(isa: Isa, source: Pointer, type: Type, lanes: int, count: Value | None) -> Value:
    return source.load(type, lanes) if count is None else isa.load_part(source, type(0, lanes), count)


def store(isa: Isa, target: Pointer, value: Value, count: Value | None) -> None:
    return target.store(value) if count is None else isa.store_part(target, value, count)


def less(count: Value | None, used: int) -> Value | None:
    return None if count is None else count - used


def load_floats(isa: Isa, element: Element, source: Pointer, count: Value | None, lanes: int = LANES) -> Value:
    return numerics.decode(isa, element, load(isa, source, Type("u", element.bits), lanes, count).to(U32))


class Row:
    """Row `offset` from a position. Columns count from that position too."""

    def __init__(self, isa: Isa, encoding: Encoding, rows: Rows[Value], offset: Index) -> None:
        self.isa, self.encoding, self._rows = isa, encoding, rows
        row = rows.row + offset
        self.start = at(rows.codes) + row * rows.stride
        self.factor = at(rows.factors) + row * 4
        scale_row = Variable(row)
        with when(rows.block_rows > 1):
            per_matrix = (rows.height + rows.block_rows - 1) // rows.block_rows
            scale_row.value = row // rows.height * per_matrix + row % rows.height // rows.block_rows
        self._first_block = scale_row.value * rows.blocks

    def address(self, column: Index) -> Pointer:
        return self.start + (self._rows.column + column) * self.encoding.element.bits // 8

    def codes(self, column: Value, count: Value | None, lanes: int = LANES) -> Value:
        """One per lane, in the narrowest type; those outside the row are 0."""
        bits = self.encoding.element.bits
        if bits > 4:
            return load(self.isa, self.address(column), Type("u", bits), lanes, count)
        pairs = load(self.isa, self.address(column), U8, lanes // 2, None if count is None else (count + 1) >> 1)
        codes = interleave(pairs & 15, pairs >> 4)
        return codes if count is None else where(iota(lanes, I64) < count, codes, 0)

    def store_codes(self, column: Value, codes: Value, count: Value | None) -> None:
        if self.encoding.element.bits == 8:
            return store(self.isa, self.address(column), codes.to(U8), count)
        nibbles = codes & 15 if count is None else where(iota(codes.lanes, I64) < count, codes & 15, 0)
        pairs = nibbles.to(U8).view(U16)
        store(self.isa, self.address(column), (pairs | pairs >> 4).to(U8), None if count is None else (count + 1) >> 1)

    def _block(self, column: Value) -> Value:
        """The index of a column's block; columns past the row take the last one."""
        size = self.encoding.block
        return self._first_block + (minimum((column + self._rows.column) // size, self._rows.blocks - 1) if size else 0)

    def scale_address(self, column: Value) -> Pointer:
        assert self.encoding.scale
        return at(self._rows.scales) + self._block(column) * self.encoding.scale.size(1)

    def zero_address(self, column: Value) -> Pointer:
        return at(self._rows.zeros) + self._block(column)

    def _by_block(self, plane: Value, bits: int, column: Value, count: Value | None) -> Value:
        """Each lane's item of a per-block array: a scalar where all lanes share it."""
        type, first = Type("u", bits), at(plane) + self._block(column) * (bits // 8)
        if self.encoding.block % LANES == 0:
            return first.load(type).to(U32)
        if self.encoding.block == 1:
            return load(self.isa, first, type, LANES, count).to(U32)
        return at(plane).gather(type, self._block(iota(LANES, I64) + column)).to(U32)

    def scale_codes(self, column: Value, count: Value | None) -> Value:
        assert self.encoding.scale
        return self._by_block(self._rows.scales, self.encoding.scale.bits, column, count)

    def zero_codes(self, column: Value, count: Value | None) -> Value:
        return self._by_block(self._rows.zeros, 8, column, count)

    def scales(self, column: Value, count: Value | None = None) -> Value:
        scale = self.encoding.scale
        return numerics.decode(self.isa, scale, self.scale_codes(column, count)) if scale else F32(1)

    def zero_points(self, column: Value, count: Value | None) -> Value:
        return numerics.signed(self.zero_codes(column, count), 8).to(F32)

    def global_scale(self) -> Value:
        return self.factor.load(F32) if self.encoding.global_scale else F32(1)

    def elements(self, column: Value, count: Value | None) -> Value:
        """Values before any scale. Lanes outside the row are 0."""
        x = numerics.decode(self.isa, self.encoding.element, self.codes(column, count).to(U32))
        return _inside(x - self.zero_points(column, count), count) if self.encoding.zero_points else x

    def values(self, column: Value, count: Value | None) -> Value:
        x = self.elements(column, count)
        return _inside(x * self.scales(column, count) * self.global_scale(), count) if self.encoding.scale else x


def _inside(x: Value, count: Value | None) -> Value:
    return x if count is None else where(iota(x.lanes, I64) < count, x, 0.0)
