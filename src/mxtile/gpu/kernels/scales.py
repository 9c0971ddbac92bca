"""Choosing scales, to the bit as `reference.scales` does. Values come as [rows, blocks, values of a block]."""

import triton.language as tl

from mxtile.gpu.kernels.elements import decode, encode, power_of_two
from mxtile.gpu.kernels.numerics import float_of, inline

INFINITE = tl.constexpr(0x7F800000)


@inline
def magnitudes(x: tl.tensor) -> tl.tensor:
    """As integers they keep their order, and NaN is the greatest."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@inline
def over(x: tl.tensor, DIVISOR: tl.constexpr) -> tl.tensor:
    return tl.div_rn(x, tl.full(x.shape, DIVISOR, tl.float32))


@inline
def inverse(exponents: tl.tensor) -> tl.tensor:
    return power_of_two((254 - exponents) & 255)


@inline
def _squared_error(
    x: tl.tensor, exponents: tl.tensor, floor: tl.tensor, OUT: tl.constexpr, table: tl.tensor
) -> tl.tensor:
    E: tl.constexpr = OUT.layout.element
    ROUNDING: tl.constexpr = OUT.rounding
    values = x * inverse(exponents)
    error = values - decode(encode(values, E, ROUNDING, table, None), E, table) * E.step
    error *= inverse(107 + E.max_exponent + floor - exponents)
    return tl.sum((error * error).to(tl.int64), 2, keep_dims=True)


@inline
def _exponents(x: tl.tensor, greatest: tl.tensor, OUT: tl.constexpr, table: tl.tensor) -> tl.tensor:
    floor = tl.minimum(tl.maximum((greatest >> 23) - OUT.layout.element.max_exponent, 0), 254)
    best, above = floor, tl.minimum(floor + 1, 254)
    if OUT.rule == "ceil":
        best = tl.where(float_of(greatest) * inverse(floor) > OUT.layout.element.largest, above, floor)
    elif OUT.rule == "mse":
        below = tl.maximum(floor - 1, 0)
        least, error = _squared_error(x, floor, floor, OUT, table), _squared_error(x, above, floor, OUT, table)
        best = tl.where(error < least, above, floor)
        best = tl.where(_squared_error(x, below, floor, OUT, table) < tl.minimum(error, least), below, best)
    return best


@inline
def choose(x: tl.tensor, greatest: tl.tensor, factors: tl.tensor, OUT: tl.constexpr, table: tl.tensor) -> tl.tensor:
    """The scales to store, for blocks with these `greatest` magnitudes."""
    SCALE: tl.constexpr = OUT.layout.scale
    finite = greatest < INFINITE
    if SCALE.family == "power":
        chosen = tl.where(finite, _exponents(x, greatest, OUT, table), 255).to(tl.uint8)
    elif SCALE.family == "minifloat":
        exact = tl.div_rn(over(float_of(greatest), OUT.layout.element.largest), factors)
        chosen = tl.where(finite, encode(exact, SCALE, "nearest", None, None), (1 << SCALE.sign_bit) - 1).to(tl.uint8)
    else:
        exact = over(float_of(greatest), OUT.layout.element.largest)
        chosen = float_of(tl.where(finite, exact.to(tl.int32, bitcast=True), 0x7FC00000))
    return chosen
