"""Codes to float32 and back, one per 32-bit lane."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import pairwise
from operator import xor
from typing import NamedTuple

import numpy as np

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import constant_array
from mxtile.cpu.jit.vector import F16, F32, I32, U8, U16, U32, Type, Value, concatenate, fma, maximum, minimum, where
from mxtile.formats import elements
from mxtile.formats.elements import Element, Integer, Minifloat, PowerOfTwo, Tapered

SIGN, INFINITY, NAN = 0x80000000, 0x7F800000, 0x7FC00000
_HALF = Minifloat("fp16", 16, "float16", 5, 10, bias=15, specials="ieee")


@cache
def float_table(element: Element) -> tuple[int, ...]:
    """The float32 bits of each code, without the repeats that unused high bits make."""
    size = 2 << element.sign_bit if isinstance(element, Minifloat) else 1 << element.bits
    return tuple(np.array(element.values[:size], np.float32).view(np.uint32).tolist())


def _by_register(function: Callable[[Value], Value], x: Value, lanes: int) -> Value:
    """Apply a function of exactly `lanes` lanes to more or fewer."""
    if x.lanes < lanes:
        return function(x.shuffle(lane % x.lanes for lane in range(lanes)))[: x.lanes]
    return concatenate([function(x[i : i + lanes]) for i in range(0, x.lanes, lanes)])


def signed(codes: Value, bits: int) -> Value:
    """The low bits as a two's complement integer."""
    return (codes << (32 - bits)).view(I32) >> (32 - bits)


def decode(isa: Isa, element: Element, codes: Value) -> Value:
    """Bits above a code's own are ignored."""
    if element == elements.FP32:
        return codes.view(F32)
    if element == elements.INT32:
        return codes.view(I32).to(F32)
    if element == elements.BF16:
        return (codes << 16).view(F32)
    if element == elements.FP16:
        return codes.to(U16).view(F16).to(F32) if isa.converts_float16 else _decode_minifloat(_HALF, codes)
    if codes.lanes >= isa.lanes and len(float_table(element)) <= isa.table_size(32):
        return _by_register(lambda part: isa.lookup(float_table(element), part), codes, isa.lanes).view(F32)
    if isinstance(element, Integer):
        return signed(codes, element.bits).to(F32) * element.step
    if isinstance(element, PowerOfTwo):
        bits = (codes << 23) & INFINITY
        # The top mantissa bit turns both ends into what they stand for: 2^-127 and NaN.
        return where(bits - 1 >= INFINITY - 1, bits | 0x400000, bits).view(F32)
    if isinstance(element, Minifloat):
        return _decode_minifloat(element, codes)
    return constant_array(U32(float_table(element))).gather(F32, codes & 255)


def _decode_minifloat(element: Minifloat, codes: Value) -> Value:
    mantissa, count = element.mantissa_bits, 1 << element.sign_bit
    magnitude = (codes & (count - 1)).view(I32)
    normal = (magnitude << (23 - mantissa)) + ((127 - element.bias) << 23)
    if element.specials != "none":
        normal = where(
            magnitude >= count - (1 if element.specials == "nan" else 1 << mantissa), normal | INFINITY, normal
        )
    value = where(magnitude < 1 << mantissa, magnitude.to(F32) * element.value(1), normal.view(F32))
    return (value.view(U32) | (codes << (31 - element.sign_bit)) & SIGN).view(F32)


def narrow(isa: Isa, element: Element, x: Value) -> Value:
    """Round to a plain float type, as a cast does. The result has the type's width."""
    if element == elements.FP32:
        return x
    if element == elements.BF16:
        bits = x.view(U32)
        return (where(x.equals(x), bits + 0x7FFF + (bits >> 16 & 1), NAN) >> 16).to(U16)
    if isa.converts_float16:
        return x.to(F16).view(U16)
    # Saturating at 2^16 lands on infinity's code.
    return where(x.equals(x), _encode_minifloat(isa, _HALF, x, 65536.0, "nearest", U16), 0x7E00)


def or_zero(x: Value) -> Value:
    """NaN becomes 0."""
    return where(x.equals(x), x, 0.0)


def encode(isa: Isa, element: Element, x: Value, rounding: str = "nearest", zero_point: Value | None = None) -> Value:
    """The nearest code to each number, saturating, as a byte. A 4-bit code's high bits are arbitrary."""
    if isinstance(element, Integer):
        zero = F32(0) if zero_point is None else zero_point
        steps = minimum(maximum(x * (1 / element.step), element.lowest - zero), element.max / element.step - zero)
        # Adding 1.5 · 2^23 leaves the nearest integer in the low bits.
        rounded = steps + 1.5 * 2**23
        rounded = rounded if zero_point is None else rounded + zero_point
        return rounded.view(U32).to(U8)
    if isinstance(element, Minifloat):
        return _encode_minifloat(isa, element, x, element.max, rounding, U8)
    assert isinstance(element, Tapered)
    return _encode_tapered(isa, element, x)


def rounding_error(isa: Isa, element: Element, x: Value, rounding: str) -> Value:
    """How far each number is from the value of its code, with either sign."""
    if isinstance(element, Minifloat) and rounding == "nearest":
        magnitude = minimum(abs(x), element.max)
        anchor = _binade(element, magnitude) * 2.0 ** (23 - element.mantissa_bits)
        return abs(x) - (magnitude + anchor - anchor)
    return x - decode(isa, element, encode(isa, element, x, rounding).to(U32))


def _binade(element: Minifloat, magnitude: Value) -> Value:
    """The power of two at or below it, or the type's least normal value."""
    return maximum(magnitude.view(I32) & INFINITY, (128 - element.bias) << 23).view(F32)


def _encode_minifloat(isa: Isa, element: Minifloat, x: Value, largest: float, rounding: str, type: Type) -> Value:
    mantissa, magnitude = element.mantissa_bits, minimum(abs(x).view(I32), F32(largest).view(I32)).view(F32)
    binade = _binade(element, magnitude)
    if rounding == "nearest":
        # Adding a float whose last place is this binade's step rounds, and leaves the count of steps in the low bits.
        # That float also brings the low byte of the offset between float32's exponent and the type's.
        high, low = divmod(-((128 - element.bias + 23 - mantissa) << mantissa), 256)
        steps = fma(binade, 2.0 ** (23 - mantissa) + low * 2.0**-mantissa, magnitude).view(I32)
        codes = steps + (steps >> 23 - mantissa) + 256 * high
    else:
        exact = magnitude * (((254 + mantissa) << 23) - binade.view(I32)).view(F32)
        steps = exact.to(I32)
        fraction = exact - steps.to(F32)
        steps += (fraction >= 0.5 if rounding == "away" else (fraction > 0.0) & (x < 0.0)).to(I32)
        codes = steps + (binade.view(I32) - ((128 - element.bias) << 23) >> 23 - mantissa)
    sign = 1 << element.sign_bit
    return (codes.view(U32) | x.view(U32) >> 31 - element.sign_bit & sign).to(type)


def _encode_tapered(isa: Isa, element: Tapered, x: Value) -> Value:
    """Rounding ties away depends on a float's exponent and top four mantissa bits only."""
    tables = _tapered_tables(element)
    top = (x.view(U32) >> 16).to(U16)
    slot = minimum(top & 0x7FFF, tables.largest).generic("usub.sat", tables.least) >> 3
    binade, fraction = (slot >> 4).to(U8), slot.to(U8) & 15
    steps = lookup_bytes(isa, tables.steps, lookup_bytes(isa, tables.kinds, binade) | fraction)
    codes = lookup_bytes(isa, tables.codes, lookup_bytes(isa, tables.ranks, binade) + steps)
    return where(codes.equals(0), codes, codes | (top >> 8).to(U8) & 128)


class _TaperedTables(NamedTuple):
    """A magnitude's rank among the values is that of its binade's start, plus some steps within the binade."""

    least: int  # the bfloat16 bits at which the first binade starts; all of it rounds to zero
    largest: int
    ranks: list[int]  # by binade
    kinds: list[int]  # by binade: where its sixteen entries of `steps` start
    steps: list[int]
    codes: list[int]  # by rank


@cache
def _tapered_tables(element: Element) -> _TaperedTables:
    values, codes = zip(*sorted((v, code) for code, v in enumerate(element.values[:128]) if math.isfinite(v)))
    midpoints = [(a + b) / 2 for a, b in pairwise(values)]
    least, largest = (np.array([midpoints[0] / 2, element.max], np.float32).view(np.uint32) >> 16).tolist()
    starts = (np.arange(least, largest + 128, 8, dtype=np.uint32) << 16).view(np.float32)
    ranks = np.searchsorted(midpoints, starts, "right").reshape(-1, 16)
    steps, kinds = np.unique(ranks - ranks[:, :1], axis=0, return_inverse=True)
    by_binade = ranks[:, 0].tolist(), (kinds.ravel() * 16).tolist()
    return _TaperedTables(least, largest, *by_binade, steps.ravel().tolist(), list(codes))


def lookup_bytes(isa: Isa, table: Sequence[int], indices: Value) -> Value:
    """table[index] for any number of bytes. Bits of an index above those that the table needs are ignored."""
    size = max(16, 1 << (len(table) - 1).bit_length())
    entries = [*table] + [0] * (size - len(table))
    if size <= isa.table_size(8):
        return _by_register(partial(isa.lookup, entries), indices, 4 * isa.lanes)
    # In rows of sixteen, an entry is the XOR of the changes from row to row, up to its own.
    rows = [[0] * 16, *(entries[i : i + 16] for i in range(0, size, 16))]
    changes = {16 * i: [*map(xor, *pair)] for i, pair in enumerate(pairwise(rows)) if pair[0] != pair[1]}

    def look_up(part: Value) -> Value:
        return reduce(xor, (isa.lookup_or_zero(change, part - start) for start, change in changes.items()))

    return _by_register(look_up, indices & size - 1, 4 * isa.lanes)
