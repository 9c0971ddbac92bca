"""Any kernel that works along rows, over whole matrices."""

from mxtile.cpu.drivers.native import add, call, read
from mxtile.cpu.drivers.tile import moved, plain
from mxtile.cpu.jobs import CLAIMED, RowsJob, RowsPlan, batch_rows
from mxtile.cpu.records import Rows
from mxtile.formats.strips import ceil_div

_JOB_BYTES = 8 * (len(RowsPlan._fields) + 2 * len(Rows._fields))


def work(counters: int, job: int, scratch: int, rows: int, thread: int, threads: int) -> None:
    plan, source, target = read(RowsJob, job)
    details = job + _JOB_BYTES
    height = target.height if plan.band else rows
    batch = plan.band if plan.band else 4 * batch_rows(plan.width)
    down = ceil_div(height, batch)
    across = ceil_div(plan.columns, plan.width)
    floats = plain(scratch + thread * plan.step * plan.float_bytes, plan.float_bytes, 0, 0)
    while True:
        item = add(counters + CLAIMED, 1)
        within = item // across % down * batch
        row = item // across // down * height + within
        if row >= rows:
            return
        stop = row + min(batch, height - within)
        column = item % across * plan.width
        columns = min(plan.width, plan.columns - column)
        while row < stop:
            count = min(plan.step or batch, stop - row)
            piece = moved(source, row, column)
            if plan.epilogue:
                call(plan.epilogue, count, columns, piece, floats, details)
                piece = floats
            call(plan.kernel, count, columns, piece, moved(target, row, column), details)
            row += count
