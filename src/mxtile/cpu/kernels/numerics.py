"""Decoding elements to float32, and rounding float32 to narrower floats."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from itertools import pairwise
from operator import xor

import numpy as np

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import constant_array
from mxtile.cpu.jit.vector import (
    BOOL,
    F16,
    F32,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    Type,
    Value,
    concatenate,
    fma,
    interleave,
    maximum,
    minimum,
    where,
)
from mxtile.formats import elements
from mxtile.formats.elements import Element, Integer, Minifloat, PowerOfTwo, Tapered

Pair = Sequence[Value]  # the even columns, then the odd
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
    if not codes.lanes and not isinstance(element, Integer):
        return (constant_array(U32(float_table(element))) + (codes % len(float_table(element))).to(I64) * 4).load(F32)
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


def decode_pair(isa: Isa, element: Element, raw: Value) -> Pair:
    """Stored bytes as two vectors. Neighbours share a lane until the last step, which saves moving them apart."""
    if element.bits == 32:
        return split(decode(isa, element, raw.view(U32)))
    if element == elements.FP16:
        return split(decode(isa, element, raw.view(U16).to(U32)))
    if element == elements.BF16:
        return (raw.view(U32) << 16).view(F32), (raw.view(U32) & 0xFFFF0000).view(F32)
    if isinstance(element, Tapered):
        high, low = bfloat_bytes(isa, float_table(element), raw.view(U8))
        return decode_pair(isa, elements.BF16, interleave(low, high))
    both, shifts = raw.view(Type("u", 2 * element.bits)), (0, element.bits)
    if isinstance(element, Minifloat) and isa.converts_float16 and len(float_table(element)) > isa.table_size(32):
        return [float16_bits(element, both.to(U16), shift).to(F32) * float16_shortfall(element) for shift in shifts]
    return [decode(isa, element, both.to(U32) >> shift) for shift in shifts]


def bfloat_bytes(isa: Isa, table: Sequence[int], codes: Value) -> tuple[Value, Value]:
    """The high and the low byte of each code's bfloat16, from float32 bits. In a table of 256, bit 7 is the sign."""
    high, low = (lookup_bytes(isa, [bits >> shift & 255 for bits in table[:128]], codes) for shift in (24, 16))
    if len(table) < 256:
        return high, low
    nan = codes.equals(128) & BOOL(table[128] != SIGN)  # in place of -0
    return where(nan, 255, high | codes & 128), where(nan, 255, low)


def float16_bits(element: Minifloat, codes: Value, position: int) -> Value:
    """The code at this bit of each 16-bit lane, moved to where float16 has its fields.

    That is its value over `float16_shortfall`.
    """
    last, spare = 1 << 10 - element.mantissa_bits, 5 - element.exponent_bits
    # Counted up by one, only NaN has no magnitude. Counted down again, it borrows, and so fills the exponent.
    count = last * (element.specials == "nan")
    halves = (codes.view(I16) << 15 - element.sign_bit - position) + (count << spare) >> spare
    return ((halves & (0x8000 | (last << element.sign_bit) - last)) - count).view(F16)


def float16_shortfall(element: Minifloat) -> float:
    return 2.0 ** (_HALF.bias - element.bias)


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


def or_zero(x: Value) -> Value:
    """NaN becomes 0."""
    return where(x.equals(x), x, 0.0)


def split(x: Value) -> Pair:
    return (x[0::2], x[1::2]) if x.lanes else (x, x)


def low_halves(pair: Pair) -> Value:
    """The low 16 bits of each lane, in the columns' order."""
    even, odd = (x.view(U32) for x in pair)
    return (even & 0xFFFF | odd << 16).view(U16)


def high_halves(pair: Pair) -> Value:
    even, odd = (x.view(U32) for x in pair)
    return (even >> 16 | odd & 0xFFFF0000).view(U16)


def narrow(isa: Isa, element: Element, x: Value) -> Value:
    """Round to a plain float type, as a cast does. The result has the type's width."""
    if element == elements.FP32:
        return x
    if element == elements.BF16:
        return (where(x.equals(x), to_bfloat(x), NAN) >> 16).to(U16)
    if isa.converts_float16:
        return x.to(F16).view(U16)
    codes = nearest_minifloat(_HALF, split(minimum(abs(x), 65536.0)))  # which is infinity's code
    return where(x.equals(x), codes | (x.view(U32) >> 16).to(U16) & 0x8000, 0x7E00)


def to_bfloat(x: Value) -> Value:
    """Rounded in the high half of each lane. A NaN stays one if its low half is zero."""
    bits = x.view(U32)
    return bits + 0x7FFF + (bits >> 16 & 1)


def binade(element: Minifloat, magnitude: Value) -> Value:
    """The power of two at or below it, or the type's least normal value."""
    return (maximum(magnitude.view(I32), (128 - element.bias) << 23) & INFINITY).view(F32)


def nearest_minifloat(element: Minifloat, magnitudes: Pair) -> Value:
    """16-bit codes, as if the type's exponent had no upper limit."""
    mantissa = element.mantissa_bits
    # Adding a float whose last place is this binade's step rounds, and leaves the count of steps in the low bits.
    # That float also brings the difference between its exponent and the type's.
    offset = -((128 - element.bias + 23 - mantissa) << mantissa) % 0x10000
    sums = [fma(binade(element, x), (2**23 + offset) / 2**mantissa, x) for x in magnitudes]
    exponents = high_halves(sums)
    return low_halves(sums) + (exponents >> 7 - mantissa if mantissa < 7 else exponents << mantissa - 7)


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
