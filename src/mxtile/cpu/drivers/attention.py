"""Attention, whose work items need nothing from one another."""

from mxtile.cpu.block_jobs import Attention
from mxtile.cpu.drivers.native import add, call, read
from mxtile.cpu.jobs import CLAIMED


def work(counters: int, address: int, scratch: int, rows: int, thread: int, threads: int) -> None:
    job = read(Attention, address)
    while True:
        item = add(counters + CLAIMED, 1)
        if item >= job.item_count:
            return
        call(job.kernel, item, job, scratch)
