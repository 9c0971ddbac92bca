"""Packing whole matrices."""

from mxtile.cpu.drivers.native import add, call, read, set_byte
from mxtile.cpu.drivers.tile import first_strip, source_at
from mxtile.cpu.jobs import CLAIMED, JOB, PackJob, Product
from mxtile.cpu.records import Ahead, Panel
from mxtile.formats.strips import STRIP

_BATCH = 8  # strips claimed at once


def work(base: int) -> None:
    job = read(PackJob, base + JOB)
    p = read(Product, job.product)
    rows, strips = p.height // p.halves, p.matrix_strips // p.halves
    while True:
        first = add(base + CLAIMED, _BATCH)
        if first >= job.sections * strips:
            return
        for item in range(first, min(first + _BATCH, job.sections * strips)):
            matrix, half, column = item // strips // p.halves, item // strips % p.halves, item % strips * STRIP
            strip = first_strip(p, matrix, half, column)
            start = p.strips + strip * p.strip_bytes
            panel = Panel(start + p.codes_at, start, start + p.zeros_at, p.strip_bytes, min(STRIP, rows - column))
            at = source_at(p, matrix, half, column)
            ahead = Ahead(at.codes + (at.row + STRIP) * at.stride, at.stride, at.stride, STRIP)
            set_byte(p.folds + strip, call(p.pack, at, p.k, 0, p.k, panel, ahead))
