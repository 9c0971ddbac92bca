"""A kernel run over all the rows of a tensor, on the team."""

from collections.abc import Sequence
from math import prod

import torch

from mxtile.cpu.isa import Isa
from mxtile.cpu.jobs import RowsPlan
from mxtile.cpu.launch import Driver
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
        columns = shape[-1]
        self._rows = prod(shape[:-1])
        self._plan = plan = RowsPlan(
            kernel=kernel,
            columns=columns,
            width=min(columns, round_up(_WIDEST, 2 * unit)) if unit and not epilogue else columns,
            band=band,
            epilogue=epilogue,
            step=(band or ceil_div(_FLOATS_HELD, columns)) if epilogue else 0,
            float_bytes=round_up(4 * columns, LINE) | LINE,  # a power of two would crowd a few cache sets
        )
        self._driver = Driver("rows", isa)
        self._thread_bytes = plan.step * plan.float_bytes
        self._most_threads = ceil_div(self._rows * columns, max(_THREAD_VALUES, plan.step * columns))

    def __call__(self, source: Rows[int], target: Rows[int], details: Sequence[int] = ()) -> None:
        """`details` is the record of a kernel or epilogue that has one of its own."""
        if threads := min(torch.get_num_threads(), self._most_threads):
            job = *self._plan, *source, *target, *details
            self._driver.run(job, self._rows, threads, threads * self._thread_bytes)
