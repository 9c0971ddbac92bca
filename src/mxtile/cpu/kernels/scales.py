"""Choosing blocks' scales from their largest magnitudes, as `reference.scales` does. Each lane is a block."""

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Index, Short, Variable, sweep, when
from mxtile.cpu.jit.vector import F32, I32, I64, U8, U32, Value, fma, interleave, maximum, minimum, where
from mxtile.cpu.kernels import numerics
from mxtile.cpu.kernels.encode import encode, rounding_error
from mxtile.cpu.kernels.numerics import INFINITY, NAN
from mxtile.cpu.kernels.rows import LANES, Row
from mxtile.formats.elements import BF16, E8M0, FP16, FP32, Element, Integer, Minifloat
from mxtile.formats.strips import Encoding

_PIECE = 2 * LANES
_LOW_BITS = 24
_LARGEST: dict[Element, float] = {FP32: (2 - 2**-23) * 2.0**127, BF16: (2 - 2**-7) * 2.0**127, FP16: 65504.0}


def divisor(scale: Value) -> Value:
    """Dividing, unlike multiplying by a reciprocal, is right for tiny scales. A zero scale gives zero codes."""
    return where(scale.equals(0.0), U32(INFINITY).view(F32), scale)


def inverse(isa: Isa, byte: Value) -> Value:
    """Of an E8M0 scale; NaN for NaN."""
    return numerics.decode(isa, E8M0, 254 - byte.to(U32))


def values(isa: Isa, scale: Element, codes: Value) -> Value:
    if isinstance(scale, Minifloat):
        return interleave(*numerics.decode_pair(isa, scale, codes))
    return numerics.decode(isa, scale, codes.to(U32))


def global_scale(encoding: Encoding, amax: Value) -> Value:
    assert encoding.scale
    scale = amax / (encoding.element.max * encoding.scale.max)
    return where(scale > 0.0, scale, 1.0)


def _is_finite(magnitude: Value) -> Value:
    return magnitude.view(I32) < INFINITY


def exponents(isa: Isa, element: Element, amax: Value, ceil: bool) -> Value:
    """E8M0 bytes."""
    byte = minimum(maximum((amax.view(I32) >> 23) - element.max_exponent, 0), 254)
    if ceil:
        byte = where(amax * inverse(isa, byte) > element.max, minimum(byte + 1, 254), byte)
    return where(_is_finite(amax), byte, 255).to(U8)


def best_neighbour(
    row: Row, element: Element, rounding: str, floor: Value, start: Value, length: Index | Short
) -> Value:
    """The E8M0 byte beside `floor` with the least squared error over one block.

    Errors are in fixed point, so that the order of the sum cannot make back ends disagree.
    """
    isa, middle = row.isa, floor.to(I32)
    candidates = [middle, minimum(middle + 1, 254), maximum(middle - 1, 0)]
    totals = [Variable(I64(0, 4)) for _ in candidates]

    def piece(k: Value, count: Value | None) -> None:
        x = row.values(k, count, _PIECE)
        for byte, total in zip(candidates, totals):
            weight = ((byte - middle + (127 + 20 - element.max_exponent)) << 23).view(F32)
            error = rounding_error(isa, element, x * inverse(isa, byte), rounding) * weight
            # Few processors convert vectors of floats to 64-bit integers, so each square goes in two exact parts.
            high = (error * error * 2.0**-_LOW_BITS).to(I32)
            low = fma(high.to(F32), -(2.0**_LOW_BITS), error * error).to(I32)
            total.value += (_folded(high).to(I64) << _LOW_BITS) + _folded(low).to(I64)

    best = Variable(floor)
    with when(floor < 255, likely=True):
        # A length that is short of the caller's vector may still be several of these pieces.
        sweep(start, length.lanes if isinstance(length, Short) else length, _PIECE, piece)
        least, *others = (total.value.reduce("add") for total in totals)
        for byte, error in zip(candidates[1:], others):
            best.value, least = where(error < least, byte.to(U8), best.value), minimum(error, least)
    return best.value


def _folded(x: Value) -> Value:
    """Summed into four lanes."""
    return x if x.lanes == 4 else _folded(x[: x.lanes // 2] + x[x.lanes // 2 :])


def _narrowed(isa: Isa, scale: Element, x: Value) -> Value:
    return values(isa, scale, numerics.narrow(isa, scale, minimum(x, _LARGEST[scale])).bits())


def _or_nan(isa: Isa, scale: Element, x: Value, amax: Value) -> Value:
    return numerics.narrow(isa, scale, where(_is_finite(amax), x, U32(NAN).view(F32))).bits()


def symmetric(isa: Isa, element: Element, scale: Element, amax: Value, global_scale: Value) -> Value:
    """The codes of float scales."""
    x = amax / element.max
    if isinstance(scale, Minifloat):
        codes = encode(isa, scale, numerics.split(numerics.or_zero(x / global_scale)), "nearest")
        return where(_is_finite(amax), codes, 0x7F)
    return _or_nan(isa, scale, minimum(x, _LARGEST[scale]), amax)


def asymmetric(isa: Isa, element: Element, scale: Element, above: Value, below: Value) -> tuple[Value, Value]:
    """The codes of float scales, and float32 zero points, from how far each block reaches on either side of zero."""
    assert isinstance(element, Integer)
    steps = element.max - element.lowest
    x = _narrowed(isa, scale, above / steps + below / steps)
    zero_points = numerics.or_zero((below / divisor(x)).generic("roundeven") + element.lowest)
    amax = maximum(above.view(I32), below.view(I32)).view(F32)
    return _or_nan(isa, scale, x, amax), minimum(zero_points, element.max)
