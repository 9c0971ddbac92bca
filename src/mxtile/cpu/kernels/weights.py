"""The main loop's two sources of weights: packed strips, and a chunk of them already decoded into the first cache."""

from collections.abc import Iterator
from functools import reduce
from itertools import islice
from math import gcd, log2
from typing import Protocol

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, at, index
from mxtile.cpu.jit.vector import F32, I32, U8, U16, U32, Value, fma, maximum, minimum
from mxtile.cpu.kernels import decode, numerics
from mxtile.cpu.kernels.pairing import FOLD_BITS, Pairing
from mxtile.cpu.records import GROUP, PANEL, Panel
from mxtile.formats.elements import E8M0
from mxtile.formats.strips import K_ALIGN, LINE, STRIP


class Step(Protocol):
    """One register of columns, over the values of K between two rescales."""

    def scale(self) -> Value:
        """For folded integers, what to take from a float's bits instead of multiplying it by the scale."""

    def offset(self) -> Value:
        """How far the integer words lie above the weights, where zero points make that differ by column."""

    def words(self, within: Value, count: int) -> Iterator[Value]:
        """For `count` values, starting `within` the step. Each is emitted as it is taken, which spares registers."""


class Weights(Protocol):
    unroll: int  # values of K in one pass of the innermost loop
    cached: bool  # whether the words are ready in the first cache, so that supplying them takes few registers

    def step(self, number: Value, column: Value) -> Step: ...


def largest_exponent(exponents: Value) -> Value:
    """The largest of each lane's four bytes, in all four."""
    return reduce(
        lambda x, bits: maximum(x.view(U8), (x << bits | x >> 32 - bits).view(U8)).view(U32), (16, 8), exponents
    )


def _power_of_two(codes: Value, unit: float) -> Value:
    """E8M0 times a unit. The last code reads as infinity, which the subtraction turns into NaN."""
    # Compared in halves, or LLVM turns the maximum into a test and a blend.
    power = maximum((codes << 23 & numerics.INFINITY).view(U16), U32(1 << 22, codes.lanes).view(U16)).view(F32)
    return fma(power, -(1 - unit), power)


class Packed:
    cached = False

    def __init__(self, isa: Isa, pairing: Pairing, folded: bool, panel: Panel[Value], lines: int) -> None:
        """The innermost loop takes up to this many lines of each strip."""
        self.isa, self.pairing, self.folded, self.panel = isa, pairing, folded, panel
        self.unroll = min(pairing.step(folded), K_ALIGN, 32 * lines // pairing.b.element.bits)

    def step(self, number: Value, column: Value) -> Step:
        return _PackedStep(self, number * self.pairing.step(self.folded), column)

    def values(self, k: Value, column: Value) -> Value:
        """Return one weight of each column in a register, without the factors that the epilogue applies."""
        return _PackedStep(self, k, column).first_values()


class _PackedStep:
    def __init__(self, weights: Packed, k: Value, column: Value) -> None:
        self.isa, self.pairing, self.k, panel = weights.isa, weights.pairing, k, weights.panel
        self.encoding = self.pairing.b
        # A short panel repeats its last strip; the epilogue ignores those columns.
        offset = minimum(column // STRIP, (panel.columns - 1) // STRIP) * panel.stride + column % STRIP * 4
        self.codes, self.scales, self.zeros = (at(plane) + offset for plane in panel[:3])
        self.shifts = None
        if weights.folded:
            exponents = self._line(self.scales, k // GROUP)
            self.top = largest_exponent(exponents)
            below = self.top.view(U8) - exponents.view(U8)
            # Integers shift up from the smallest scale allowed. Floats come down from the largest.
            integer = self.pairing.core.integer
            self.shifts = (U8(FOLD_BITS, below.lanes).generic("usub.sat", below) if integer else below).view(U32)

    def _line(self, plane: Pointer, line: Value) -> Value:
        return (plane + line * LINE).load(U32, self.isa.lanes)

    def _of_block(self, plane: Pointer, bits: int, k: Value) -> Value:
        position = k // self.encoding.block * bits if self.encoding.block else index(0)
        return self._line(plane, position // 32) >> (position % 32).to(U32)

    def _scale_at(self, k: Value) -> Value:
        assert self.encoding.scale
        return numerics.decode(self.isa, self.encoding.scale, self._of_block(self.scales, self.encoding.scale.bits, k))

    def _zero_at(self, k: Value) -> Value:
        return numerics.signed(self._of_block(self.zeros, 8, k), 8)

    def scale(self) -> Value:
        unit = self.pairing.unit(self.encoding)
        if self.shifts is None and self.encoding.scale == E8M0:
            return _power_of_two(self._of_block(self.scales, 8, self.k), unit)
        if self.shifts is None:
            return self._scale_at(self.k) * unit
        if not self.pairing.core.integer:
            return numerics.decode(self.isa, E8M0, self.top)
        return ((127 + FOLD_BITS - round(log2(unit)) - (self.top & 255)) << 23).view(F32)

    def first_values(self) -> Value:
        element = self.encoding.element
        position = self.k * element.bits
        values = numerics.decode(self.isa, element, self._line(self.codes, position // 32) >> (position % 32).to(U32))
        if self.encoding.zero_points:
            values -= self._zero_at(self.k).to(F32)
        return values * (self._scale_at(self.k) if self.pairing.b_rescaled else 1 / self.pairing.unit(self.encoding))

    def offset(self) -> Value:
        return self._zero_at(self.k) + self.pairing.core.offset

    def words(self, within: Value, count: int) -> Iterator[Value]:
        core, element, k = self.pairing.core, self.encoding.element, self.k + within
        per_line = 32 // element.bits
        lines = (self._line(self.codes + k // per_line * LINE, index(j)) for j in range(count // per_line))
        shift = None if self.shifts is None else self.shifts >> (k % GROUP // 32 * 8).to(U32) & 255
        if core.integer:
            decoded = (word for raw in lines for word in decode.integer_words(self.isa, core, element, raw, shift))
            return self.isa.arrange(core, decoded)
        if self.pairing.through_float16:
            return self._dequantized(decode.through_float16(element, [*lines]), k, count)
        zero = self._zero_at(self.k).to(F32) if self.encoding.zero_points and self.pairing.dots else None
        lowered = shift is not None
        words = (word for raw in lines for word in decode.float_words(self.isa, core, element, raw, zero, lowered))
        if shift is not None:
            return map(decode.lowering(shift), words)
        return words if self.pairing.dots else self._dequantized(words, k, count)

    def _dequantized(self, words: Iterator[Value], k: Value, count: int) -> Iterator[Value]:
        run = gcd(self.encoding.block, count)  # values that surely share a block
        for j in range(0, count, run):
            zero = self._zero_at(k + j).to(F32) if self.encoding.zero_points else 0.0
            scale = self._scale_at(k + j) if self.encoding.scale else 1.0
            yield from (((word.view(F32) - zero) * scale).view(U32) for word in islice(words, run))


class Decoded:
    """A buffer of rows of PANEL words. Each step has its scales, its offsets, then its weights."""

    cached = True

    def __init__(self, isa: Isa, pairing: Pairing, folded: bool, buffer: Pointer, start: Value) -> None:
        self.isa, self.pairing, self.buffer, self.start = isa, pairing, buffer, start
        self.size = pairing.step(folded)
        self.unroll = min(self.size, 8 * pairing.core.depth)
        self.header = pairing.b_rescaled + pairing.b_offsets

    def step(self, number: Value, column: Value) -> "_DecodedStep":
        rows = (number - self.start // self.size) * (self.header + self.size // self.pairing.core.depth)
        return _DecodedStep(self, self.buffer + rows * (4 * PANEL) + column * 4)


class _DecodedStep:
    def __init__(self, weights: Decoded, start: Pointer) -> None:
        self.pairing, self.lanes, self.header, self.start = weights.pairing, weights.isa.lanes, weights.header, start

    def scale_address(self) -> Pointer:
        return self.start

    def offset_address(self) -> Pointer:
        return self.start + (self.header - 1) * (4 * PANEL)

    def word_address(self, within: Value, j: int) -> Pointer:
        return self.start + within * (4 * PANEL // self.pairing.core.depth) + (self.header + j) * (4 * PANEL)

    def scale(self) -> Value:
        return self.scale_address().load(F32, self.lanes)

    def offset(self) -> Value:
        return self.offset_address().load(I32, self.lanes)

    def words(self, within: Value, count: int) -> Iterator[Value]:
        return (self.word_address(within, j).load(U32, self.lanes) for j in range(count // self.pairing.core.depth))


class Keeping:
    """Packed weights that leave all they yield in a buffer."""

    cached = False

    def __init__(self, packed: Packed, decoded: Decoded) -> None:
        self.packed, self.decoded, self.unroll = packed, decoded, packed.unroll

    def step(self, number: Value, column: Value) -> Step:
        return _KeepingStep(self.packed.step(number, column), self.decoded.step(number, column))


class _KeepingStep:
    def __init__(self, source: Step, target: _DecodedStep) -> None:
        self.source, self.target = source, target

    def scale(self) -> Value:
        return _kept(self.source.scale(), self.target.scale_address())

    def offset(self) -> Value:
        return _kept(self.source.offset(), self.target.offset_address())

    def words(self, within: Value, count: int) -> Iterator[Value]:
        return (
            _kept(word, self.target.word_address(within, j)) for j, word in enumerate(self.source.words(within, count))
        )


def _kept(value: Value, address: Pointer) -> Value:
    address.store(value)
    return value
