"""Passes over memory, which copy matrices from one layout to another: quantizing, dequantizing and staging."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from mxtile.formats.strips import round_up
from mxtile.gpu import machine
from mxtile.gpu.kernels.records import Operand
from mxtile.gpu.kernels.rows import convert
from mxtile.gpu.layout import Layout, Output
from mxtile.gpu.operands import Matrices, Target
from mxtile.schedule.tiles import count

TILE_COLUMNS = 256
_TILE_VALUES = 2048
_ROW_COLUMNS = 1024  # a program that walks along whole rows takes fewer of them, in longer strides


@dataclass(frozen=True)
class Conversion:
    """A copy from one layout to another, in tiles of `rows` by `columns`."""

    source: Layout
    scaled: bool  # whether block scales are multiplied in, and global scales after them
    factored: bool
    output: Output
    rows: int
    columns: int

    @property
    def whole_blocks(self) -> bool:
        """Whether a tile is all that is needed to quantize it."""
        layout = self.output.layout
        return (
            not layout.scale or self.output.rule == "given" or (layout.block > 0 and self.columns % layout.block == 0)
        )

    @property
    def whole_rows(self) -> bool:
        """Whether a program takes its rows from end to end, instead of one tile."""
        return self.output.own_factors or not self.whole_blocks


class Pass(NamedTuple):
    """A launch of `kernels.rows.convert`. `Pass()` does nothing."""

    programs: int = 0
    source: Operand | None = None
    out: Operand | None = None
    m: int = 0
    n: int = 0
    length: int = 0
    conversion: Conversion | None = None

    @property
    def arguments(self) -> tuple[Any, ...]:
        return self[1:]

    def run(self) -> None:
        if self.out is not None:
            machine.launch(convert, self.programs, self.out.codes, *self.arguments)


@cache
def _conversion(source: Layout, scaled: bool, factored: bool, output: Output, values: int) -> Conversion:
    tiled = Conversion(source, scaled, factored, output, values // TILE_COLUMNS, TILE_COLUMNS)
    return replace(tiled, rows=values // _ROW_COLUMNS, columns=_ROW_COLUMNS) if tiled.whole_rows else tiled


def make_pass(source: Matrices, target: Target, scaled: bool = True, factored: bool = True) -> Pass:
    values = _TILE_VALUES * machine.pass_rows(target.operand.codes.device, source.rows)
    c = _conversion(source.layout, scaled, factored, target.output, values)
    length = round_up(source.columns, target.output.padding)
    programs = source.stacked * count(source.rows, c.rows) * (1 if c.whole_rows else count(length, c.columns))
    return Pass(programs, source.operand, target.operand, source.rows, source.columns, length, c)
