"""AVX-512, with VNNI byte dots, VBMI byte tables and BF16 dots where the processor has them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from mxtile.cpu.isa.avx2 import Avx2
from mxtile.cpu.isa.cores import BF16_DOT, FLOAT_FMA, Core
from mxtile.cpu.jit.flow import Pointer
from mxtile.cpu.jit.vector import BFLOAT, F32, Value, intrinsic


@dataclass(frozen=True, eq=False)
class Avx512(Avx2):
    lanes = 16
    registers = 32
    vectors = 4
    few_rows = (4, 4, 4)
    more_byte_rows = (2, 2, 2, 2, 2)
    streams = 1  # Zen 5 reads several more slowly
    multiply_adds: ClassVar = {8: "avx512.pmaddubs.w.512", 16: "avx512.pmaddw.d.512"}
    byte_shuffle = "avx512.pshuf.b.512"

    def bf16_core(self) -> Core:
        return BF16_DOT if "avx512bf16" in self.features else FLOAT_FMA

    def opening_rows(self, core: Core) -> int:
        return 3

    def tile_rows(self, core: Core) -> int:
        """Three leave room to keep the totals in registers too. A bfloat16 dot takes too long for so few sums."""
        return 6 if core == BF16_DOT else 3

    def dot(self, core: Core, total: Value, weights: Value, inputs: Value) -> Value:
        if core == BF16_DOT:
            name = "llvm.x86.avx512bf16.dpbf16ps.512"
            return intrinsic(name, F32, 16, total, weights.view(BFLOAT), inputs.view(BFLOAT))
        return super().dot(core, total, weights, inputs)

    def to_bfloat16(self, x: Value) -> Value:
        return intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", BFLOAT, 32, x[16:], x[:16]).bits()

    def table_size(self, bits: int) -> int:
        return 16 if bits == 8 and "avx512vbmi" not in self.features else 1024 // bits

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        type, lanes = indices.type, indices.lanes
        entries = [*table] * max(1, lanes // len(table))  # repeated, so that an index's high bits do not matter
        if self.table_size(type.bits) < lanes:
            return super().lookup(table, indices)
        if len(entries) == lanes:
            name = {8: "qi", 16: "hi", 32: "si"}[type.bits]
            return intrinsic(f"llvm.x86.avx512.permvar.{name}.512", type, lanes, type(entries), indices)
        name = {8: "qi", 16: "hi", 32: "d"}[type.bits]
        low, high = type(entries[:lanes]), type(entries[lanes:])
        return intrinsic(f"llvm.x86.avx512.vpermi2var.{name}.512", type, lanes, low, indices, high)

    def load_part(self, source: Pointer, zeros: Value, count: Value) -> Value:
        return source.load_masked(zeros.type, zeros.lanes, count)

    def store_part(self, target: Pointer, value: Value, count: Value) -> None:
        target.store_masked(value, count)
