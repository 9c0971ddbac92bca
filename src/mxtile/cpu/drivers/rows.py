"""Quantizing and dequantizing whole matrices."""

from mxtile.cpu.drivers.native import add, call, read
from mxtile.cpu.drivers.tile import moved
from mxtile.cpu.jobs import CLAIMED, JOB, RowsJob, batch_rows
from mxtile.formats.strips import ceil_div


def work(base: int) -> None:
    job = read(RowsJob, base + JOB)
    batch, across = 4 * batch_rows(job.width), ceil_div(job.columns, job.width)
    while True:
        item = add(base + CLAIMED, 1)
        row, column = item // across * batch, item % across * job.width
        if row >= job.rows:
            return
        rows, columns = min(batch, job.rows - row), min(job.width, job.columns - column)
        call(job.kernel, rows, columns, moved(job.source, row, column), moved(job.target, row, column))
