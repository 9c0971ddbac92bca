"""Attention, whose work items need nothing from one another."""

from mxtile.cpu.block_jobs import Attention
from mxtile.cpu.drivers.native import add, call, read
from mxtile.cpu.jobs import CLAIMED, JOB


def work(base: int) -> None:
    job = read(Attention, base + JOB)
    while True:
        item = add(base + CLAIMED, 1)
        if item >= job.item_count:
            return
        call(job.kernel, item, job)
