"""The packed layout of weights on a CPU.

A strip is 16 rows of a matrix with their 32-bit words interleaved: word j of all 16 rows fills line j, so one vector
load gives 16 output columns a word each. A strip holds its scales, then its zero points, then its codes, each
interleaved in the same way. No bit is changed, so one layout serves every format and instruction set.
"""

from typing import NamedTuple

from mxtile.formats.elements import Element

STRIP = 16  # rows
LINE = 4 * STRIP  # bytes
K_ALIGN = 32  # rows are padded with zeros to a multiple of this


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


class Encoding(NamedTuple):
    """All that a kernel knows of an operand's rows when it is compiled."""

    element: Element
    scale: Element | None = None
    block: int = 0  # values of a row that share a scale; 0 for all
    zero_points: bool = False
    global_scale: bool = False
    massive: bool = False  # whether massive values are listed beside the codes, as for the inputs of "auto"

    @property
    def integer_bound(self) -> int:
        """No element, less its zero point, is more units than this from zero."""
        return self.element.most_units * (2 if self.zero_points else 1)

    def blocks(self, k: int) -> int:
        return ceil_div(k, self.block) if self.block else 1

    def planes(self, k: int) -> tuple[int, int, int]:
        """Bytes of scales, zero points and codes in a strip of `k` columns."""
        k = round_up(k, K_ALIGN)
        scales = self.scale.size(self.blocks(k)) if self.scale else 0
        zeros = self.blocks(k) if self.zero_points else 0
        return ceil_div(scales, 4) * LINE, ceil_div(zeros, 4) * LINE, self.element.size(k) // 4 * LINE
