"""AVX2, with and without AVX-VNNI's byte dots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from mxtile.cpu.isa.cores import BYTE_DOT, NIBBLE_DOT, SHORT_DOT, Core
from mxtile.cpu.isa.portable import Portable
from mxtile.cpu.jit.vector import I16, I32, U8, Value, intrinsic


@dataclass(frozen=True, eq=False)
class Avx2(Portable):
    lanes = 8
    vectors = 2
    few_rows: ClassVar[tuple[int, ...]] = (4, 2, 2, 2, 2)
    streams = 4  # Zen 3 reads one stream at two thirds of its speed
    multiply_adds: ClassVar = {8: "avx2.pmadd.ub.sw", 16: "avx2.pmadd.wd"}  # by the width of their operands
    byte_shuffle = "avx2.pshuf.b"

    def integer_core(self, weight_bits: int = 8) -> Core:
        if any("vnni" in feature for feature in self.features):
            return BYTE_DOT
        return NIBBLE_DOT if weight_bits == 4 else SHORT_DOT

    def opening_rows(self, core: Core) -> int:
        return 3 if core.integer else 4  # it takes eight sums to keep the float multipliers busy

    def tile_rows(self, core: Core) -> int:
        return 5 if core in (NIBBLE_DOT, SHORT_DOT) else 6  # their products need a register too

    def _multiply_add(self, a: Value, b: Value) -> Value:
        """The sums of neighbouring products, twice as wide as the operands."""
        wide = I16 if a.type.bits == 8 else I32
        return intrinsic(f"llvm.x86.{self.multiply_adds[a.type.bits]}", wide, a.lanes // 2, a, b)

    def dot(self, core: Core, total: Value, weights: Value, inputs: Value) -> Value:
        if core == BYTE_DOT:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
            return intrinsic(name, I32, self.lanes, total, weights.view(I32), inputs.view(I32))
        return super().dot(core, total, weights, inputs)

    def dots(self, core: Core, totals: Sequence[Value], weights: Sequence[Value], inputs: Value) -> list[Value]:
        if core not in (NIBBLE_DOT, SHORT_DOT):
            return super().dots(core, totals, weights, inputs)
        # All the products come before their additions, which then take fewer of the multipliers' turns.
        narrow = U8 if core == NIBBLE_DOT else I16
        products = [self.in_turn(self._multiply_add(word.view(narrow), inputs.view(narrow))) for word in weights]
        return [self.in_turn(total.view(p.type) + p).view(I32) for total, p in zip(totals, products)]

    def widen(self, core: Core, total: Value) -> Value:
        return self._multiply_add(total.view(I16), I16(1, 2 * self.lanes)) if core.halves else total

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        return self.lookup_or_zero(table, indices & 15)

    def lookup_or_zero(self, table: Sequence[int], indices: Value) -> Value:
        entries = U8([*table] * (indices.lanes // 16))
        return intrinsic(f"llvm.x86.{self.byte_shuffle}", U8, indices.lanes, entries, indices)
