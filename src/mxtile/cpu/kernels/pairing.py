"""How two encodings meet: the dot instruction, where each scale is applied, and the layout of staged inputs."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import gcd
from typing import TypeVar

from mxtile.cpu.isa import Isa
from mxtile.cpu.isa.cores import FLOAT_FMA, HALVES_STEP, SHORT_DOT, Core
from mxtile.cpu.jit.vector import Value
from mxtile.cpu.kernels.numerics import float16_shortfall
from mxtile.cpu.records import GROUP
from mxtile.formats.elements import BF16, E8M0, Minifloat
from mxtile.formats.presets import MOST_MASSIVE
from mxtile.formats.strips import Encoding, ceil_div, round_up

FOLD_BITS = 3
FOLDED_FP4 = 8, 131  # the E8M0 bytes at which lowering a sum's exponent can neither underflow nor need to raise it
ROW_HEADER = 64  # a staged row starts with its float32 factor, on a cache line of its own
POSITIONS_AT = 4 * MOST_MASSIVE  # a list of massive values has them as float32, then their positions as bytes
LIST_BYTES = POSITIONS_AT + MOST_MASSIVE
Length = TypeVar("Length", int, Value)


def fold_span(weights: Encoding) -> int:
    """By how many powers of two a group's four scales may differ for decoding to absorb them; 0 if it never can.

    A group then needs one rescale instead of four. Doubled FP4 has three bits to spare in a byte, and bfloat16 has
    exponents to spare. Packing checks each strip against this.
    """
    if (weights.scale, weights.block, weights.zero_points) != (E8M0, 32, False) or not isinstance(
        weights.element, Minifloat
    ):
        return 0
    return FOLD_BITS if weights.element.bits == 4 else 32


@dataclass(frozen=True)
class Pairing:
    """Inputs `a` times weights `b`.

    A dot core multiplies bare elements and rescales its sums every `step` values; scales that are constant along K
    wait for the epilogue. The float32 core multiplies dequantized values instead, so it takes any block shape.

    A staged row of `a` is a header, then a record for every `a_step` values: those values in the order that decoding
    yields the weights, their scale, and for unsigned weights the terms that cancel their offset. If massive values
    are kept apart, a byte for each record then counts them, and a list for each record holds them.
    """

    a: Encoding
    b: Encoding
    core: Core
    exact: bool = False  # totals are int32
    through_float16: bool = False  # the processor's conversion from float16 decodes the weights

    @cached_property
    def dots(self) -> bool:
        return self.core != FLOAT_FMA

    def _rescaled(self, operand: Encoding) -> bool:
        return self.dots and operand.scale is not None and operand.block > 0

    @cached_property
    def a_rescaled(self) -> bool:
        return self._rescaled(self.a)

    @cached_property
    def b_rescaled(self) -> bool:
        return self._rescaled(self.b)

    @cached_property
    def b_offsets(self) -> bool:
        return self.core.integer and self.b.zero_points

    def unit(self, operand: Encoding) -> float:
        """What 1 stands for in the values that the core multiplies."""
        return (operand.element.unit or 1.0) if self.core.integer else 1.0

    @cached_property
    def shortfall(self) -> float:
        """The factor that sums lack where the weights' exponents were read with float16's bias."""
        element = self.b.element
        return float16_shortfall(element) if self.through_float16 and isinstance(element, Minifloat) else 1.0

    @cached_property
    def a_normalised(self) -> bool:
        """Whether rows of extreme size are brought nearer to 1, lest sums overflow before small scales apply."""
        return self.dots and self.a.element == BF16 and self.b.scale is not None

    @cached_property
    def row_factors(self) -> bool:
        spans = self.a.scale is not None and not self.a.block
        return self.dots and (spans or self.a.global_scale or self.a_normalised)

    @cached_property
    def column_scales(self) -> bool:
        """Whether the weights' scales wait for the epilogue."""
        return self.dots and self.b.scale is not None and not self.b.block

    @cached_property
    def a_step(self) -> int:
        return gcd(GROUP, self.a.block) if self.dots else GROUP

    @cached_property
    def folds(self) -> bool:
        span = fold_span(self.b)
        fits = span == FOLD_BITS and not self.core.halves if self.core.integer else span > 0
        return self.dots and self.a_step > 32 and fits

    @cached_property
    def nests(self) -> bool:
        """Whether sums meet a record's scale only at its end. Weight scales must be narrow, or they could overflow."""
        return self.a_rescaled and isinstance(self.b.scale, Minifloat) and self.step() < self.a_step

    def step(self, folded: bool = False) -> int:
        longest = gcd(self.a_step, HALVES_STEP) if self.core.halves else self.a_step
        return gcd(longest, self.b.block) if self.dots and not folded else longest

    @cached_property
    def corrections(self) -> tuple[int, ...]:
        """The steps for which a record holds sums of its values."""
        if not (self.core.offset or self.b_offsets):
            return ()
        return (self.step(), self.step(True)) if self.folds else (self.step(),)

    @cached_property
    def value_bytes(self) -> int:
        return 4 // self.core.depth

    @cached_property
    def scale_at(self) -> int:
        return self.a_step * self.value_bytes

    def corrections_at(self, step: int | None) -> int:
        """Where the sums for a step start in a record; for None, where they all end."""
        before = self.corrections[: None if step is None else self.corrections.index(step)]
        return self.scale_at + 4 * (self.a_rescaled + sum(self.a_step // s for s in before))

    @cached_property
    def record_bytes(self) -> int:
        return self.corrections_at(None)

    @cached_property
    def group_bytes(self) -> int:
        return GROUP // self.a_step * self.record_bytes

    def value_at(self, i: int) -> int:
        return i // self.a_step * self.record_bytes + i % self.a_step * self.value_bytes

    def counts_at(self, k: Length) -> Length:
        """Return where the records of a row of length `k` end, which is where its counts of massive values start."""
        return (k + (GROUP - 1)) // GROUP * self.group_bytes + ROW_HEADER

    def lists_at(self, k: Length) -> Length:
        """Return where the lists of massive values start."""
        return self.counts_at(k) + (k + (GROUP - 1)) // GROUP * (GROUP // self.a_step)

    def row_bytes(self, k: int) -> int:
        """An odd number of cache lines, so that rows spread over the cache's sets."""
        size = self.lists_at(k) + ceil_div(k, self.a_step) * LIST_BYTES if self.a.massive else self.counts_at(k)
        return round_up(size, 64) | 64


def _core(isa: Isa, a: Encoding, b: Encoding) -> Core:
    if a.block % 16 or b.block % 16:
        return FLOAT_FMA
    if a.element.unit and b.element.unit:
        return isa.integer_core(b.element.bits) if a.integer_bound <= 128 else SHORT_DOT
    return isa.bf16_core() if all(e.bits <= 8 or e == BF16 for e in (a.element, b.element)) else FLOAT_FMA


@lru_cache(4096)
def pair(isa: Isa, a: Encoding, b: Encoding, k: int) -> Pairing:
    core = _core(isa, a, b)
    rescaled = any(e.scale and e.block for e in (a, b))
    exact = core.integer and not rescaled and k * a.integer_bound * b.integer_bound < 2**31
    no_table = isinstance(b.element, Minifloat) and 1 << b.element.sign_bit > isa.table_size(8)
    return Pairing(a, b, core, exact, core == FLOAT_FMA and no_table and isa.converts_float16)
