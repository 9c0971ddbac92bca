"""What an instruction set supplies, and the generic LLVM vectors that every other one starts from."""

from collections.abc import Sequence
from dataclasses import dataclass

from mxtile.cpu.jit.flow import Pointer, Variable, branch, stack, when
from mxtile.cpu.jit.vector import F32, I16, I32, Value, fma, gather_lanes, maximum


@dataclass(frozen=True)
class Core:
    """A dot instruction: each 32-bit lane gains the dot product of `depth` pairs of narrower values."""

    name: str
    depth: int
    integer: bool = False
    offset: int = 0  # added to integer weights, for an instruction that wants them unsigned


BYTE_DOT = Core("uint8 x int8", 4, integer=True, offset=128)
SHORT_DOT = Core("int16", 2, integer=True, offset=128)
BF16_DOT = Core("bfloat16", 2)
FLOAT_FMA = Core("float32", 1)


@dataclass(frozen=True, eq=False)
class Portable:
    name: str = "portable"
    features: tuple[str, ...] = ()  # as LLVM names them

    lanes = 4  # of 32 bits
    integer_core = SHORT_DOT
    bf16_core = FLOAT_FMA
    registers = 16
    vectors = 4  # of columns, in a tile of sums
    few_rows = 2  # in a tile that decodes its weights as it goes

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
        return total + (products[0::2] + products[1::2])

    def table_size(self, bits: int) -> int:
        """The most entries of this width that `lookup` takes."""
        return 16 if bits == 8 else 0

    def lookup(self, table: Sequence[int], indices: Value) -> Value:
        """table[indices % len(table)] for one register; entries are as wide as the indices."""
        # LLVM recognises this pattern as the architecture's byte shuffle.
        entries, indices = indices.type(table), indices & 15
        return gather_lanes([entries[indices[lane]] for lane in range(indices.lanes)])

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


Isa = Portable
