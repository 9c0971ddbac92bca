"""Codes to float32 and back, one per 32-bit lane."""

import math
from bisect import bisect_right
from functools import cache
from itertools import pairwise

import numpy as np

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import constant_array
from mxtile.cpu.jit.vector import F16, F32, I32, U8, U16, U32, Value, maximum, minimum, where
from mxtile.formats import elements
from mxtile.formats.elements import Element, Integer, Minifloat, PowerOfTwo, Tapered

SIGN, INFINITY, NAN = 0x80000000, 0x7F800000, 0x7FC00000
_HALF = Minifloat("fp16", 16, "float16", 5, 10, bias=15, specials="ieee")


@cache
def float_table(element: Element) -> tuple[int, ...]:
    """The float32 bits of each code, without the repeats that unused high bits make."""
    size = 2 << element.sign_bit if isinstance(element, Minifloat) else 1 << element.bits
    return tuple(np.array(element.values[:size], np.float32).view(np.uint32).tolist())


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
    if codes.lanes == isa.lanes and len(float_table(element)) <= isa.table_size(32):
        return isa.lookup(float_table(element), codes).view(F32)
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
    return where(x.equals(x), _encode_minifloat(_HALF, x, 65536.0, "nearest"), 0x7E00).to(U16)


def encode(element: Element, x: Value, rounding: str = "nearest", zero_point: Value | None = None) -> Value:
    """The nearest code, saturating; NaN gives 0. Bits above a code's own are arbitrary."""
    x = where(x.equals(x), x, 0.0)
    if isinstance(element, Integer):
        zero = F32(0) if zero_point is None else zero_point
        steps = minimum(maximum(x * (1 / element.step), element.lowest - zero), element.max / element.step - zero)
        # Adding 1.5 · 2^23 leaves the nearest integer in the low bits.
        rounded = steps + 1.5 * 2**23
        return (rounded if zero_point is None else rounded + zero_point).view(U32)
    if isinstance(element, Minifloat):
        return _encode_minifloat(element, x, element.max, rounding)
    assert isinstance(element, Tapered)
    first, table = _tapered_table(element)
    slot = maximum(minimum(abs(x), element.max).view(I32) >> 19, first) - first
    codes = constant_array(U8(table)).gather(U8, slot).to(U32)
    return where(codes.equals(0), codes, codes | x.view(U32) >> 31 << 7)


def _encode_minifloat(element: Minifloat, x: Value, largest: float, rounding: str) -> Value:
    mantissa, lowest = element.mantissa_bits, (128 - element.bias) << 23
    magnitude = minimum(abs(x), largest)
    binade = maximum(magnitude.view(I32) & INFINITY, lowest)
    if rounding == "nearest":
        # A float whose last place is this binade's step: adding it rounds, and counts the steps.
        anchor = binade + ((23 - mantissa) << 23)
        steps = (magnitude + anchor.view(F32)).view(I32) - anchor
    else:
        exact = magnitude * (((254 + mantissa) << 23) - binade).view(F32)
        steps = exact.to(I32)
        fraction = exact - steps.to(F32)
        steps += (fraction >= 0.5 if rounding == "away" else (fraction > 0.0) & (x < 0.0)).to(I32)
    return (steps + ((binade - lowest) >> (23 - mantissa))).view(U32) | x.view(U32) >> 31 << element.sign_bit


@cache
def _tapered_table(element: Element) -> tuple[int, list[int]]:
    """Rounding ties away depends on a float's exponent and top four mantissa bits only: the code for each of those."""
    values, codes = zip(*sorted((v, code) for code, v in enumerate(element.values[:128]) if math.isfinite(v)))
    midpoints = [(a + b) / 2 for a, b in pairwise(values)]
    first, last = (np.array([midpoints[0] / 2, element.max], np.float32).view(np.uint32) >> 19).tolist()
    starts = (np.arange(first, last + 1, dtype=np.uint32) << 19).view(np.float32)
    return first, [codes[bisect_right(midpoints, start)] for start in starts]
