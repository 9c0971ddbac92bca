"""Float32 to the codes of 4- and 8-bit elements.

Values come as pairs of even and odd columns. Results then merge into 16-bit lanes without crossing a 32-bit one, and
the later steps take half as many registers.
"""

import math
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.vector import F32, I8, I16, I32, U8, U16, U32, Value, maximum, minimum, where
from mxtile.cpu.kernels import numerics
from mxtile.cpu.kernels.numerics import Pair, high_halves, lookup_bytes, low_halves
from mxtile.formats.elements import Element, Integer, Minifloat, Tapered

Scaling = Callable[[Value], Value]  # by a positive factor


def encode(
    isa: Isa,
    element: Element,
    pair: Pair,
    rounding: str,
    scaled: Scaling = lambda x: x,
    zero_points: Pair | None = None,
) -> Value:
    """The nearest code to each scaled number, saturating, as bytes in the columns' order. NaN gives any code."""
    if isinstance(element, Integer):
        steps = [_integer(element, scaled(x), zero) for x, zero in zip(pair, zero_points or (F32(0), F32(0)))]
        return (low_halves(steps) & (1 << element.bits) - 1).to(U8)
    magnitudes = [scaled((x.view(I32) & 0x7FFFFFFF).view(F32)) for x in pair]
    signs = _saturated(high_halves(pair).view(I16)).view(U8)
    if isinstance(element, Tapered):
        codes = _tapered(isa, element, high_halves(magnitudes))
        return where(codes.equals(0), codes, codes | signs & 128)
    assert isinstance(element, Minifloat)
    if rounding == "nearest":
        halves = numerics.nearest_minifloat(element, magnitudes)
    else:
        halves = low_halves([_directed(element, *each, rounding) for each in zip(magnitudes, pair)])
    codes = minimum(_saturated(halves.view(I16)), element.values.index(element.max)).view(U8)
    return codes | (signs.view(U16) >> 7 - element.sign_bit).view(U8) & 1 << element.sign_bit


def rounding_error(isa: Isa, element: Element, x: Value, rounding: str) -> Value:
    """How far each number is from the value of its code, with either sign."""
    if isinstance(element, Minifloat) and rounding == "nearest":
        magnitude = minimum(abs(x), element.max)
        anchor = numerics.binade(element, magnitude) * 2.0 ** (23 - element.mantissa_bits)
        return abs(x) - (magnitude + anchor - anchor)
    if isinstance(element, Integer):
        return x - (_integer(element, x, F32(0)) - _UNITS) * element.step
    return x - numerics.decode(isa, element, encode(isa, element, numerics.split(x), rounding).to(U32))


_UNITS = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


def _integer(element: Integer, x: Value, zero: Value) -> Value:
    steps = minimum(maximum(x * (1 / element.step), element.lowest - zero), element.max / element.step - zero)
    return steps + _UNITS + where(zero.equals(0.0), -0.0, zero)  # adding a constant -0 costs nothing


def _saturated(halves: Value) -> Value:
    return minimum(maximum(halves, -128), 127).to(I8)


def _directed(element: Minifloat, magnitude: Value, x: Value, rounding: str) -> Value:
    """The code of a magnitude, with ties "away" from zero, or rounding x to the "floor"."""
    mantissa, magnitude = element.mantissa_bits, minimum(magnitude.view(U32), F32(element.max).view(U32)).view(F32)
    binade = numerics.binade(element, magnitude).view(I32)
    exact = magnitude * (((254 + mantissa) << 23) - binade).view(F32)
    steps = exact.to(I32)
    fraction = exact - steps.to(F32)
    steps += (fraction >= 0.5 if rounding == "away" else (fraction > 0.0) & (x < 0.0)).to(I32)
    return steps + (binade - ((128 - element.bias) << 23) >> 23 - mantissa)


def _tapered(isa: Isa, element: Tapered, top: Value) -> Value:
    """Rounding ties away depends on a magnitude's exponent and top four mantissa bits only."""
    tables = _tapered_tables(element)
    slot = minimum(top, tables.largest).generic("usub.sat", tables.least) >> 3
    binade, fraction = (slot >> 4).to(U8), (slot & 15).to(U8)
    steps = lookup_bytes(isa, tables.steps, lookup_bytes(isa, tables.kinds, binade) | fraction)
    return lookup_bytes(isa, tables.codes, lookup_bytes(isa, tables.ranks, binade) + steps)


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
