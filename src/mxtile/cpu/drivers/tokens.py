"""The small steps between a decoder's products, which work token by token and stage the next products' inputs."""

from mxtile.cpu.drivers.native import add, call, read
from mxtile.cpu.drivers.tile import convert, plain
from mxtile.cpu.jobs import CLAIMED, Conversion, batch_rows
from mxtile.cpu.step_jobs import Staging, TokensJob
from mxtile.formats.strips import ceil_div

_STAGING_BYTES = 8 * (len(Conversion._fields) + len(Staging._fields) - 1)


def work(counters: int, address: int, scratch: int, tokens: int, thread: int, threads: int) -> None:
    job = read(TokensJob, address)
    own = scratch + thread * job.thread_bytes
    batch = min(batch_rows(job.columns), ceil_div(tokens, threads))
    first = add(counters + CLAIMED, batch)
    while first < tokens:
        count = min(batch, tokens - first)
        if job.kernel:
            call(job.kernel, first, count, job.details)
        for number in range(job.input_count):
            staging = read(Staging, job.inputs + number * _STAGING_BYTES)
            target = plain(staging.staged, staging.stride, first, 0)
            convert(staging.conversion, count, job.columns, plain(job.source, job.stride, first, 0), target, own)
        first = add(counters + CLAIMED, batch)
