"""What an instruction set supplies, and the generic LLVM vectors that every other one starts from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from mxtile.cpu.isa.cores import FLOAT_FMA, SHORT_DOT, Core
from mxtile.cpu.jit.flow import Pointer, Variable, branch, stack, when
from mxtile.cpu.jit.vector import F32, I16, I32, U16, U32, Value, fma, gather_lanes, maximum, where


@dataclass(frozen=True, eq=False)
class Portable:
    name: str = "portable"
    features: tuple[str, ...] = ()  # as LLVM names them

    lanes = 4  # of 32 bits
    registers = 16
    vectors = 4  # of columns, in a tile of sums
    few_rows: ClassVar[tuple[int, ...]] = (4, 4)  # the vectors of columns for 1, 2, ... rows that need no other tile
    more_byte_rows: ClassVar[tuple[int, ...]] = ()  # what follows `few_rows` where int8 weights meet byte dots
    streams = 1  # of weights that are prefetched side by side, for one row

    def integer_core(self, weight_bits: int = 8) -> Core:
        return SHORT_DOT

    def bf16_core(self) -> Core:
        return FLOAT_FMA

    def opening_rows(self, core: Core) -> int:
        """In the tile that decodes weights for the rows after it. No more than `few_rows` covers."""
        return 2

    def tile_rows(self, core: Core) -> int:
        """In a tile whose weights are already decoded."""
        return 2

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or "sse2" not in self.features

    def dot(self, core: Core, total: Value, weights: Value, inputs: Value) -> Value:
        """`weights` and `inputs` are 32-bit lanes of the core's values."""
        if core == FLOAT_FMA:
            return fma(weights.view(F32), inputs.view(F32), total)
        products = weights.view(I16).to(I32) * inputs.view(I16).to(I32)
        return self.in_turn(total + (products[0::2] + products[1::2]))

    def dots(self, core: Core, totals: Sequence[Value], weights: Sequence[Value], inputs: Value) -> list[Value]:
        """One row's inputs times each register of columns. Cores that take several instructions override this."""
        return [self.dot(core, total, word, inputs) for total, word in zip(totals, weights)]

    def in_turn(self, total: Value) -> Value:
        """Left alone, LLVM regroups integer additions into trees and defers whole rows. Both spill on x86."""
        return total.opaque("v", ordered=True) if "sse2" in self.features else total

    def widen(self, core: Core, total: Value) -> Value:
        """What a run of dots has summed, as one number in each lane."""
        return total

    def to_bfloat16(self, x: Value) -> Value:
        """Round 32 finite floats for the bfloat16 core. Ties may go either way."""
        return ((x.view(U32) + 0x8000) >> 16).to(U16)

    def broadcasts(self, source: Pointer, count: int) -> Iterator[Value]:
        """Consecutive words, each in every lane."""
        return ((source + 4 * j).load(U32).splat(self.lanes) for j in range(count))

    def arrange(self, core: Core, words: Iterator[Value]) -> Iterator[Value]:
        """Consecutive words of weights, in the form that `sums` takes."""
        return words

    def sums(self, core: Core, initial: list[list[Value]]) -> "Sums":
        return Sums(self, core, initial)

    def table_size(self, bits: int) -> int:
        """The most entries of this width that `lookup` takes."""
        return 16 if bits == 8 else 0

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        """table[indices % len(table)] for one register; entries are as wide as the indices."""
        # LLVM recognises this pattern as the architecture's byte shuffle.
        entries, indices = indices.type(table), indices & 15
        return gather_lanes([entries[indices[lane]] for lane in range(indices.lanes)])

    def lookup_or_zero(self, table: Sequence[int], indices: Value) -> Value:
        """As `lookup` for sixteen bytes, but 0 where the index has its top bit set."""
        return where(indices < 128, self.lookup(table, indices), 0)

    def load_part(self, source: Pointer, zeros: Value, count: Value) -> Value:
        """A vector like `zeros` whose first `count` lanes are read. No later byte is touched."""
        size, result = zeros.type.bits // 8, Variable(zeros)

        def whole() -> None:
            result.value = source.load(zeros.type, zeros.lanes)

        def part() -> None:
            buffer = stack(size * zeros.lanes)
            buffer.store(zeros)
            buffer.copy_from(source, maximum(count, 0) * size)
            result.value = buffer.load(zeros.type, zeros.lanes)

        branch(count >= zeros.lanes, whole, part, likely=True)
        return result.value

    def store_part(self, target: Pointer, value: Value, count: Value) -> None:
        """Write the first `count` lanes."""
        size = value.type.bits // 8

        def part() -> None:
            with when(count > 0):
                buffer = stack(size * value.lanes)
                buffer.store(value)
                target.copy_from(buffer, count * size)

        branch(count >= value.lanes, lambda: target.store(value), part, likely=True)


class Sums:
    """Rows by registers of columns, held in registers."""

    def __init__(self, isa: Portable, core: Core, initial: list[list[Value]]) -> None:
        self.isa, self.core, self.sums = isa, core, [[Variable(value) for value in row] for row in initial]

    def add(self, words: Iterator[Sequence[Value]], inputs: list[Pointer], count: int) -> None:
        """`count` words of each row of inputs, times as many of each register of columns."""
        rows = [self.isa.broadcasts(row, count) for row in inputs]
        for columns in words:
            for x, sums in zip(map(next, rows), self.sums):
                for total, value in zip(sums, self.isa.dots(self.core, [each.value for each in sums], columns, x)):
                    total.value = value

    def values(self) -> list[Value]:
        return [self.isa.widen(self.core, total.value) for row in self.sums for total in row]


Isa = Portable
