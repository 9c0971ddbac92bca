"""Which tensor-core arithmetic multiplies two encodings, without rounding either."""

import math
from dataclasses import dataclass
from functools import cache

from mxtile.formats.elements import BF16, E4M3, E5M2, E8M0, FP16, FP32, Element, Integer, Minifloat, Plain
from mxtile.formats.strips import Encoding

_PLAIN_BITS: dict[Element, int] = {BF16: 8, FP16: 11, FP32: 24}
_SHORTEST_STEP = 32  # of byte dots


@dataclass(frozen=True)
class Pairing:
    """How two operands meet on the tensor cores.

    An operand's scales are multiplied in "before" the dot, after each "step" along K, or at the "end".
    """

    dot: str  # "int8", "fp8", "fp16" or "bf16"
    reading: str  # of the weights: "direct" to the tensor cores, decoded from "words", or value by value ("gather")
    a_scaling: str
    w_scaling: str
    a_terms: int = 1  # bfloat16 numbers that add up to a value
    w_terms: int = 1
    step_divides: int = 0  # steps must divide this, unless it is 0
    integer_totals: bool = False
    promoted: bool = False  # each step is summed from zero, then added to the totals
    early_exponents: bool = False  # the exponents of the inputs' scales go in before the dot all the same
    guarded: bool = False  # an infinity may meet a low term that is zero

    @property
    def input_bytes(self) -> int:
        """Of one staged value."""
        return self.a_terms * (1 if self.dot in ("int8", "fp8") else 2)


@cache
def _significant_bits(element: Element) -> int:
    if isinstance(element, Plain):
        return _PLAIN_BITS[element]
    numerators = [abs(v.as_integer_ratio()[0]) for v in element.values if math.isfinite(v) and v]
    return max((n // (n & -n)).bit_length() for n in numerators)


def _terms(e: Encoding, scaled: bool) -> int:
    """bfloat16 numbers that it takes to hold a value; three hold all of a float32."""
    bits = _significant_bits(e.element) + e.zero_points
    if scaled and e.scale and e.scale != E8M0:
        bits += _significant_bits(e.scale)
    return min(3, -(-bits // 8))


def _scaling(e: Encoding, fold: bool) -> str:
    """Scales go in before the dot if that is exact and `fold` allows it, or if their blocks cut through steps."""
    if not e.scale or not e.block:
        return "end"
    return "before" if e.block % _SHORTEST_STEP or (fold and _terms(e, True) == 1) else "step"


def _suits_bytes(e: Encoding) -> bool:
    """Rescaling the sums more often than every 128 values costs more than a bfloat16 dot with the scales folded in."""
    return _scaling(e, fold=e.block % 128 != 0) != "before"


def _arithmetic(a: Encoding, w: Encoding, has_fp8: bool) -> str:
    both = a, w
    if all(map(_suits_bytes, both)):
        if all(isinstance(e.element, Integer) and e.integer_bound <= 128 for e in both):
            return "int8"
        if has_fp8 and all(e.element in (E4M3, E5M2) for e in both):
            return "fp8"
    return "fp16" if a.element == w.element == FP16 else "bf16"


def _reading(w: Encoding, dot: str, terms: int, in_words: bool) -> str:
    if dot in ("fp8", "fp16") or w.element == BF16 or (dot == "int8" and w.element.bits == 8):
        return "direct"
    one_scale_for_a_word = w.block * w.element.bits % 32 == 0
    if in_words and one_scale_for_a_word and terms == 1 and isinstance(w.element, Integer | Minifloat):
        return "words"
    return "gather"


def _may_be_infinite(element: Element) -> bool:
    return isinstance(element, Plain) or math.inf in element.values


@cache
def pair(a: Encoding, w: Encoding, k: int, in_words: bool, has_fp8: bool, most_a_terms: int = 3) -> Pairing:
    """`in_words` says that rows of weights are whole 32-bit words. Inputs are rounded to fit `most_a_terms`."""
    dot = _arithmetic(a, w, has_fp8)
    a_scaling, w_scaling = (_scaling(e, fold=dot == "bf16") for e in (a, w))
    a_terms, w_terms = (
        _terms(e, scaling == "before") if dot == "bf16" else 1 for e, scaling in ((a, a_scaling), (w, w_scaling))
    )
    stepped = [e.block for e, scaling in ((a, a_scaling), (w, w_scaling)) if scaling == "step"]
    reading = _reading(w, dot, w_terms, in_words)

    integers = all(isinstance(e.element, Integer) for e in (a, w)) and a_scaling == w_scaling == "end"
    integer_totals = integers and k * a.integer_bound * w.integer_bound < 2**31
    exact_a = a_terms <= most_a_terms
    a_terms = min(a_terms, most_a_terms)
    guarded = exact_a and (
        (a_terms > 1 and _may_be_infinite(w.element)) or (w_terms > 1 and _may_be_infinite(a.element))
    )
    # Tensor cores truncate as they add: to about 14 bits for FP8, and to fewer than float32 operands deserve.
    inexact = dot == "fp8" or max(a_terms, w_terms) == 3
    promoted = bool(stepped) or guarded or inexact or integer_totals != (dot == "int8")
    divides = math.gcd(*stepped, 128 if dot == "fp8" else 0)
    # Weights with their scales can be as large as float32 allows, and would overflow against inputs without theirs.
    early = w_scaling == "before" and a_scaling != "before" and a.scale is not None
    return Pairing(
        dot, reading, a_scaling, w_scaling, a_terms, w_terms, divides, integer_totals, promoted, early, guarded
    )
