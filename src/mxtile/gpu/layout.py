"""How values are stored and written. Like every dataclass that a kernel takes, these are fixed when it is compiled."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

from mxtile.formats.elements import Element, Integer, Minifloat, Plain, PowerOfTwo


@dataclass(frozen=True)
class Number:
    """An element type, as the constants that its family's code needs. Any other family goes through a table."""

    family: str  # "plain", "integer", "minifloat", "power" or "table"
    bits: int
    name: str = ""  # of a plain type
    largest: float = 0.0
    max_exponent: int = 0
    lowest: int = 0
    step: float = 1.0
    sign_bit: int = 0
    mantissa_bits: int = 0
    bias: int = 0
    special: int = 0  # the first magnitude that is not finite, if any


@cache
def number(element: Element) -> Number:
    if isinstance(element, Plain):
        return Number("plain", element.bits, element.name)
    if isinstance(element, PowerOfTwo):
        return Number("power", element.bits)
    size: dict[str, Any] = {"bits": element.bits, "largest": element.max, "max_exponent": element.max_exponent}
    if isinstance(element, Integer):
        return Number("integer", **size, lowest=element.lowest, step=element.step)
    if isinstance(element, Minifloat):
        special = next((code for code, value in enumerate(element.values) if not math.isfinite(value)), 0)
        fields = {name: getattr(element, name) for name in ("sign_bit", "mantissa_bits", "bias")}
        return Number("minifloat", **size, **fields, special=special)
    return Number("table", **size)


@dataclass(frozen=True)
class Layout:
    """How a stack of matrices is stored."""

    element: Number
    scale: Number | None = None
    block_rows: int = 1  # rows and columns that share a scale; 0 for all
    block: int = 0
    nibbles_down: bool = False  # a byte of 4-bit codes holds two rows, not two columns
    part: str = "whole"  # of each scale that counts: or its "exponent", or its "mantissa"


@dataclass(frozen=True)
class Order:
    """The order of K in which weights come out of their 32-bit words without moving between threads.

    A tensor core gives each of four threads `lanes` adjacent values in turn. Here each thread decodes its own quarter
    of a `group` of values, and a word gives `registers` registers, where register r holds values r, r + registers and
    so on. A sum does not care about the order, so the inputs are put in this one and the weights stay as they are.
    """

    group: int
    registers: int
    lanes: int

    @property
    def per_word(self) -> int:
        return self.registers * self.lanes

    @property
    def words(self) -> int:
        """Of each thread, in a group."""
        return self.group // (4 * self.per_word)


@dataclass(frozen=True)
class Output:
    """What is done with float32 values on their way to memory."""

    layout: Layout  # its element is what they are rounded to, in blocks if it has a scale
    rule: str = "floor"  # or "given": the scales are there already
    rounding: str = "nearest"
    own_factors: bool = False  # each row picks its global scale
    staged: str = ""  # the type in which a product reads them, if they are not stored as codes
    folded: bool = False  # staged values include their scales
    terms: int = 1  # staged values are sums of this many bfloat16 numbers, a row's length apart
    order: Order | None = None

    @property
    def padding(self) -> int:
        """Staged rows are filled with zeros to a multiple of this."""
        return self.order.group if self.order else 16 if self.staged else 1
