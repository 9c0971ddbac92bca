"""AVX2: 256-bit registers, with integer products in 16-bit pairs so that they never saturate."""

from collections.abc import Sequence
from dataclasses import dataclass

from mxtile.cpu.isa.portable import SHORT_DOT, Core, Portable
from mxtile.cpu.jit.vector import I16, I32, U8, Value, intrinsic


@dataclass(frozen=True, eq=False)
class Avx2(Portable):
    lanes = 8
    vectors = 2
    few_rows = 3

    def tile_rows(self, core: Core) -> int:
        return 5 if core.integer else 6

    def dot(self, core: Core, total: Value, weights: Value, inputs: Value) -> Value:
        if core == SHORT_DOT:
            return total + intrinsic("llvm.x86.avx2.pmadd.wd", I32, 8, weights.view(I16), inputs.view(I16))
        return super().dot(core, total, weights, inputs)

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        return intrinsic("llvm.x86.avx2.pshuf.b", U8, 32, U8([*table] * 2), indices & 15)
