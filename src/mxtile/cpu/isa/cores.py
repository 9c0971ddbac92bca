"""Dot instructions, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Core:
    """Each 32-bit lane gains the dot product of `depth` pairs of narrower values."""

    name: str
    depth: int
    integer: bool = False
    offset: int = 0  # added to integer weights, for an instruction that wants them unsigned
    halves: bool = False  # each half of a lane sums its own products, in 16 bits


BYTE_DOT = Core("uint8 x int8", 4, integer=True, offset=128)
SIGNED_BYTE_DOT = Core("int8", 4, integer=True)
SHORT_DOT = Core("int16", 2, integer=True, offset=128)
BF16_DOT = Core("bfloat16", 2)
FLOAT_FMA = Core("float32", 1)

# For 4-bit weights, each half of a lane can sum its own two products in 16 bits. A pair of products is too small to
# saturate. The sums may wrap on the way, but without the offset, 16 products of at most 15 × 128 fit.
NIBBLE_DOT = Core("uint8 x int8 in halves", 4, integer=True, offset=16, halves=True)
HALVES_STEP = 32  # the most values of K between two widenings
