"""Codes to float32 values and back, for each family of elements."""

import triton.language as tl

from mxtile.gpu.kernels.numerics import bits_of, float_of, inline, narrow, widen

# A table holds the value of each code, then the code of each magnitude cut to its exponent and four mantissa bits.
TABLE_CODES, TABLE_SHIFT = tl.constexpr(256), tl.constexpr(19)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to an integer, and leaves that in the low bits


@inline
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    """E8M0. One more bit turns byte 0 from zero into 2^-127, and byte 255 from infinity into NaN."""
    exponent = exponent.to(tl.uint32)
    return float_of(exponent << 23 | tl.where((exponent + 1) & 254 == 0, 1 << 22, 0))


@inline
def decode(codes: tl.tensor, E: tl.constexpr, table: tl.tensor) -> tl.tensor:
    """Of codes held one to an item. Integers come without their step."""
    if E.family == "plain":
        values = widen(codes)
    elif E.family == "power":
        values = power_of_two(codes)
    elif E.family == "integer":
        values = (codes.to(tl.int32) << (32 - E.bits) >> (32 - E.bits)).to(tl.float32)
    elif E.family == "minifloat":
        codes = codes.to(tl.uint32)
        magnitude = codes & ((1 << E.sign_bit) - 1)
        bits = magnitude << (23 - E.mantissa_bits) | codes >> E.sign_bit << 31
        if E.special:
            bits = tl.where(magnitude >= E.special, bits | 0x7F800000, bits)
        values = float_of(bits) * 2.0 ** (127 - E.bias)
    else:
        values = tl.load(table + codes.to(tl.int32))
    return values


@inline
def _rounded(x: tl.tensor) -> tl.tensor:
    """The nearest even integer."""
    return (x + _ROUNDER).to(tl.int32, bitcast=True) - 0x4B400000


@inline
def _minifloat(x: tl.tensor, E: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    sign = (bits_of(x) >> 31).to(tl.int32)
    magnitude = tl.minimum(tl.abs(x), E.largest)
    exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 128 - E.bias)
    steps = magnitude * float_of((254 + E.mantissa_bits - exponent) << 23)
    if ROUNDING == "nearest":
        count = _rounded(steps)
    else:
        count = steps.to(tl.int32)
        rest = steps - count.to(tl.float32)
        count += (rest >= 0.5 if ROUNDING == "away" else (rest > 0) & (sign == 1)).to(tl.int32)
    return ((exponent - (128 - E.bias)) << E.mantissa_bits) + count | sign << E.sign_bit


@inline
def encode(x: tl.tensor, E: tl.constexpr, ROUNDING: tl.constexpr, table: tl.tensor, zeros: tl.tensor) -> tl.tensor:
    """int32 codes. Saturates, and NaN counts as 0."""
    x = tl.where(x == x, x, 0.0)
    if E.family == "integer":
        steps = _rounded(tl.minimum(tl.maximum(x * (1.0 / E.step), -512.0), 512.0))
        if zeros is not None:
            steps += zeros.to(tl.int32)
        codes = tl.minimum(tl.maximum(steps, E.lowest), (1 << (E.bits - 1)) - 1) & ((1 << E.bits) - 1)
    elif E.family == "minifloat":
        codes = _minifloat(x, E, ROUNDING)
    else:
        codes = tl.load(table + TABLE_CODES + (bits_of(x) >> TABLE_SHIFT).to(tl.int32)).to(tl.int32)
    return codes


@inline
def rounded_to(x: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The float32 values that a plain type keeps."""
    if E.name == "bf16":
        x = widen(narrow(x, tl.bfloat16))
    elif E.name == "fp16":
        x = widen(narrow(x, tl.float16))
    return x


@inline
def _high(x: tl.tensor) -> tl.tensor:
    return float_of(bits_of(x) & 0xFFFF0000)


@inline
def split(x: tl.tensor, TERMS: tl.constexpr) -> tl.tuple:
    """bfloat16 terms that add up to x, each with eight more of its bits. What is not finite stays in the first."""
    if TERMS == 1:
        terms = [narrow(x, tl.bfloat16)]
    else:
        finite = tl.abs(x) < float("inf")
        first, rest = narrow(tl.where(finite, _high(x), x), tl.bfloat16), tl.where(finite, x - _high(x), 0.0)
        if TERMS == 2:
            terms = [first, narrow(rest, tl.bfloat16)]
        else:
            terms = [first, narrow(_high(rest), tl.bfloat16), narrow(rest - _high(rest), tl.bfloat16)]
    return terms
