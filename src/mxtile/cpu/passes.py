"""A kernel run over all the rows of a tensor, on the team."""

from collections.abc import Sequence
from math import prod

import torch

from mxtile.cpu import team
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.compiler import driver
from mxtile.cpu.jobs import HEADER, RowsJob
from mxtile.cpu.memory import scratch
from mxtile.cpu.operands import NO_ROWS
from mxtile.cpu.records import Rows
from mxtile.formats.strips import LINE, ceil_div, round_up

_WIDEST = 1 << 16  # values in a work item, where a row can be divided
_FLOATS_HELD = 4096  # outputs of an epilogue that wait for the kernel, in the first cache
_THREAD_VALUES = 1 << 15  # the fewest that are worth a thread


class Pass:
    """All of the job that does not depend on addresses, so that calls on one shape can share it.

    Rows may be divided at even multiples of `unit`, if that is not 0. With a `band`, each call takes that many of
    the target's `height` rows.
    With an `epilogue` kernel the source holds sums, and the kernel reads the epilogue's float32 outputs.
    """

    def __init__(
        self, isa: Isa, kernel: int, shape: Sequence[int], unit: int = 0, band: int = 0, epilogue: int = 0
    ) -> None:
        rows, columns = prod(shape[:-1]), shape[-1]
        width = min(columns, round_up(_WIDEST, 2 * unit)) if unit and not epilogue else columns
        step = (band or ceil_div(_FLOATS_HELD, columns)) if epilogue else 0
        float_bytes = round_up(4 * columns, LINE) | LINE  # a power of two would crowd a few cache sets
        job = RowsJob(kernel, rows, columns, width, NO_ROWS, NO_ROWS, band, epilogue, step, float_bytes)
        at = RowsJob._fields.index("source")
        self._before, self._after = job[:at], job[at + 2 :]
        self._driver, self._thread_bytes = driver("rows", isa), step * float_bytes
        self._most_threads = ceil_div(rows * columns, max(_THREAD_VALUES, step * columns))

    def __call__(self, source: Rows[int], target: Rows[int]) -> None:
        if threads := min(torch.get_num_threads(), self._most_threads):
            space = scratch.reserve(HEADER + threads * self._thread_bytes)
            space.post((self._before, source, target, self._after))
            team.run(self._driver, space.address, threads)
