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
    few_rows = 3
    multiply_adds: ClassVar = {8: "avx2.pmadd.ub.sw", 16: "avx2.pmadd.wd"}  # by the width of their operands

    def integer_core(self, weight_bits: int = 8) -> Core:
        if any("vnni" in feature for feature in self.features):
            return BYTE_DOT
        return NIBBLE_DOT if weight_bits == 4 else SHORT_DOT

    def tile_rows(self, core: Core) -> int:
        return 4 if core == NIBBLE_DOT else 5 if core == SHORT_DOT else 6

    def _multiply_add(self, a: Value, b: Value) -> Value:
        """The sums of neighbouring products, twice as wide as the operands."""
        wide = I16 if a.type.bits == 8 else I32
        return intrinsic(f"llvm.x86.{self.multiply_adds[a.type.bits]}", wide, a.lanes // 2, a, b)

    def dot(self, core: Core, total: Value, weights: Value, inputs: Value) -> Value:
        if core == BYTE_DOT:
            name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
            return intrinsic(name, I32, self.lanes, total, weights.view(I32), inputs.view(I32))
        if core == NIBBLE_DOT:
            return self.in_turn(total.view(I16) + self._multiply_add(weights.view(U8), inputs.view(U8))).view(I32)
        if core == SHORT_DOT:
            return self.in_turn(total + self._multiply_add(weights.view(I16), inputs.view(I16)))
        return super().dot(core, total, weights, inputs)

    def widen(self, core: Core, total: Value) -> Value:
        return self._multiply_add(total.view(I16), I16(1, 2 * self.lanes)) if core == NIBBLE_DOT else total

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        return intrinsic("llvm.x86.avx2.pshuf.b", U8, 32, U8([*table] * 2), indices & 15)
