"""Any kernel that works along rows, over whole matrices."""

from mxtile.cpu.drivers.native import add, call, read
from mxtile.cpu.drivers.tile import moved, plain
from mxtile.cpu.jobs import CLAIMED, HEADER, JOB, THREADS, RowsJob, batch_rows
from mxtile.formats.strips import ceil_div


def work(base: int) -> None:
    job = read(RowsJob, base + JOB)
    height, batch = (job.target.height, job.band) if job.band else (job.rows, 4 * batch_rows(job.width))
    down, across = ceil_div(height, batch), ceil_div(job.columns, job.width)
    floats = plain(base + HEADER + add(base + THREADS, 1) * job.step * job.float_bytes, job.float_bytes, 0, 0)
    while True:
        item = add(base + CLAIMED, 1)
        within, column = item // across % down * batch, item % across * job.width
        row = item // across // down * height + within
        if row >= job.rows:
            return
        stop, columns = row + min(batch, height - within), min(job.width, job.columns - column)
        while row < stop:
            rows, source = min(job.step or batch, stop - row), moved(job.source, row, column)
            if job.epilogue:
                call(job.epilogue, rows, columns, source, floats)
                source = floats
            call(job.kernel, rows, columns, source, moved(job.target, row, column))
            row += rows
