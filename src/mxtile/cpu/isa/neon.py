"""Arm NEON with the dot-product extension, and with i8mm and bf16 where the processor has them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mxtile.cpu.isa.cores import BF16_DOT, FLOAT_FMA, SIGNED_BYTE_DOT, Core
from mxtile.cpu.isa.portable import Portable, Sums
from mxtile.cpu.jit.flow import Pointer, Variable
from mxtile.cpu.jit.vector import BFLOAT, F32, I8, I32, U8, U32, Value, interleave, intrinsic

_ARM = "llvm.aarch64.neon"


@dataclass(frozen=True, eq=False)
class Neon(Portable):
    registers = 32

    def integer_core(self, weight_bits: int = 8) -> Core:
        return SIGNED_BYTE_DOT

    def bf16_core(self) -> Core:
        return BF16_DOT if "bf16" in self.features else FLOAT_FMA

    def tile_rows(self, core: Core) -> int:
        return 4

    def broadcasts(self, source: Pointer, count: int) -> Iterator[Value]:
        """Dots take one operand from any lane, so one load serves four words."""
        for first in range(0, count, 4):
            words = (source + 4 * first).load(U32, min(4, count - first))
            yield from (words.shuffle([lane] * 4) for lane in range(words.lanes))

    def dot(self, core: Core, total: Value, weights: Value, inputs: Value) -> Value:
        if core == SIGNED_BYTE_DOT:
            return intrinsic(f"{_ARM}.sdot.v4i32.v16i8", I32, 4, total, weights.view(I8), inputs.view(I8))
        if core == BF16_DOT:
            return intrinsic(f"{_ARM}.bfdot.v4f32.v8bf16", F32, 4, total, weights.view(BFLOAT), inputs.view(BFLOAT))
        return super().dot(core, total, weights, inputs)

    def _by_blocks(self, core: Core) -> bool:
        return core == SIGNED_BYTE_DOT and "i8mm" in self.features

    def arrange(self, core: Core, words: Iterator[Value]) -> Iterator[Value]:
        """For i8mm, two words of four columns become eight values of the first two columns, then of the last two."""
        if not self._by_blocks(core):
            return words
        return (half for both in map(interleave, words, words) for half in (both[:4], both[4:]))

    def sums(self, core: Core, initial: list[list[Value]]) -> Sums:
        return _Blocks(self, core, initial) if self._by_blocks(core) else super().sums(core, initial)

    def table_size(self, bits: int) -> int:
        return 64 if bits == 8 else 0

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        parts = [U8(table[i : i + 16]) for i in range(0, len(table), 16)]
        return intrinsic(f"{_ARM}.tbl{len(parts)}.v16i8", U8, 16, *parts, indices & len(table) - 1)

    def lookup_or_zero(self, table: Sequence[int], indices: Value) -> Value:
        return intrinsic(f"{_ARM}.tbl1.v16i8", U8, 16, U8(table), indices & 0x8F)


def _swap_halves(a: Value, b: Value) -> tuple[Value, Value]:
    """Two rows of four columns to two 2 × 2 blocks, and back."""
    return a.shuffle((0, 1, 4, 5), b), a.shuffle((2, 3, 6, 7), b)


class _Blocks(Sums):
    """One instruction multiplies two rows by two columns over eight values. An odd row is paired with itself."""

    def __init__(self, isa: Portable, core: Core, initial: list[list[Value]]) -> None:
        self.rows = len(initial)
        self.pairs = [(r, min(r + 1, self.rows - 1)) for r in range(0, self.rows, 2)]
        self.blocks = [
            [[Variable(block) for block in _swap_halves(a, b)] for a, b in zip(initial[r], initial[s])]
            for r, s in self.pairs
        ]

    def add(self, words: Iterator[Sequence[Value]], inputs: list[Pointer], count: int) -> None:
        for j, columns in enumerate(words):
            for pair, blocks in zip(self.pairs, self.blocks):
                first, second = ((inputs[r] + j // 2 * 8).load(I8, 8) for r in pair)
                x = first.shuffle(range(16), second)
                for word, both in zip(columns, blocks):
                    both[j % 2].value = intrinsic(
                        f"{_ARM}.smmla.v4i32.v16i8", I32, 4, both[j % 2].value, x, word.view(I8)
                    )

    def values(self) -> list[Value]:
        rows = [row for blocks in self.blocks for row in zip(*(_swap_halves(a.value, b.value) for a, b in blocks))]
        return [total for row in rows[: self.rows] for total in row]
