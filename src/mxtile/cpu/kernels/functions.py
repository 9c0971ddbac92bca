"""Elementary functions on float32 vectors: the `Math` that activations are written in."""

import math
from collections.abc import Sequence

from mxtile.cpu.jit.vector import F32, F64, I32, Value, fma, maximum, minimum, where

clamp_max, clamp_min = minimum, maximum
_LN2_HIGH = 0.693359375  # few bits, so that its multiples are exact
_ANCHOR = 1.5 * 2**23 + 127  # adding it rounds, and leaves a biased exponent in the low bits
_ANCHOR_64 = 1.5 * 2**52  # adding it rounds a float64


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Highest power first."""
    total = x.type(coefficients[0], x.lanes)
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total


def _reduce(x: Value) -> tuple[Value, Value]:
    """(p, q) with exp(x) = p·(1 + q) and p a power of two, which is infinite from x = 88.4."""
    x = minimum(maximum(x, -87.0), 89.0)
    shifted = fma(x, 1 / math.log(2), _ANCHOR)
    n = shifted - _ANCHOR
    r = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, x))
    return (shifted.view(I32) << 23).view(F32), _polynomial(r, [1 / math.factorial(i) for i in range(6, 0, -1)]) * r


def exp(x: Value) -> Value:
    power, rest = _reduce(x)
    return power * (rest + 1.0)


def exp2_of_negative(x: Value, degree: int) -> Value:
    """Return 2^x for x up to 0: exactly 1 there, and exactly 0 from -127 down. Degree 4 is good to 6e-5, 6 to 2e-7."""
    x = maximum(x, -127.0)
    shifted = x + _ANCHOR
    fraction = x - (shifted - _ANCHOR)
    coefficients = [math.log(2) ** i / math.factorial(i) for i in range(degree, -1, -1)]
    return (shifted.view(I32) << 23).view(F32) * _polynomial(fraction, coefficients)


def softplus(x: Value) -> Value:
    """Return log(1 + e^x), from the series of log(1 + t) = 2·atanh(t / (2 + t))."""
    small = exp(-abs(x))
    z = small / (small + 2.0)
    return fma(_polynomial(z * z, [2 / n for n in range(15, 0, -2)]), z, maximum(x, 0.0))


def cos_and_sin(angle: Value) -> tuple[Value, Value]:
    """Whole turns are taken off in float64, so that large angles lose nothing."""
    turns = angle.to(F64) * (1 / math.tau)
    x = (turns - (turns + _ANCHOR_64 - _ANCHOR_64)) * math.tau
    cos = _polynomial(x * x, [(-1) ** i / math.factorial(2 * i) for i in range(11, -1, -1)])
    sin = _polynomial(x * x, [(-1) ** i / math.factorial(2 * i + 1) for i in range(10, -1, -1)]) * x
    return cos.to(F32), sin.to(F32)


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(-x) + 1.0)


def tanh(x: Value) -> Value:
    power, rest = _reduce(minimum(x, 20.0) * 2.0)
    grown = fma(power, rest, power - 1.0)  # exp(2x) - 1, accurate near zero
    return grown / (grown + 2.0)


def erf(x: Value) -> Value:
    """Abramowitz and Stegun's formula 7.1.26, good to 1.5e-7."""
    t = 1.0 / fma(abs(x), 0.3275911, 1.0)
    tail = _polynomial(t, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)) * t * exp(-(x * x))
    return where(x < 0.0, tail - 1.0, 1.0 - tail)
