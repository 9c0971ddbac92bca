"""Dense, batched and grouped products: stage the inputs, run a schedule's items, then quantize whole rows if asked."""

from mxtile.cpu.drivers.native import add, call, clear, native, peek, read, wait, word, write
from mxtile.cpu.drivers.tile import accumulate, convert, finish, k_block, moved, nothing, panel_memory, plain
from mxtile.cpu.jobs import (
    CLOSING,
    FINISHED,
    PREPARING,
    READY,
    TABLE,
    TOTALS,
    Group,
    MatmulJob,
    Product,
    Setup,
    batch_rows,
)
from mxtile.cpu.records import GROUP, TILE, TOTALS_STRIDE, Accumulators, Ahead
from mxtile.formats.strips import ceil_div, round_up
from mxtile.schedule.tiles import count, item_count, place, region

_GROUP = 8 * len(Group._fields)


def work(counters: int, address: int, scratch: int, rows: int, thread: int, threads: int) -> None:
    job = read(MatmulJob, address)
    s = read(Setup, job.setup)
    t = s.tiling
    wave = job.wave
    own = scratch + s.threads + thread * s.thread_bytes

    batch = batch_rows(t.k)
    preparations = 1 + (ceil_div(s.m, batch) if s.staged and wave.start == 0 else 0)
    item = add(counters + PREPARING, 1)
    while item < preparations:
        if item == 0:
            clear(scratch, 64 * s.counters)
        else:
            row = (item - 1) * batch
            target = plain(scratch + s.staged, s.staged_bytes, row, 0)
            convert(s.input, min(batch, s.m - row), t.k, moved(job.a, row, 0), target, own)
        add(counters + READY, 1)
        item = add(counters + PREPARING, 1)
    wait(counters + READY, preparations, s.relax)

    # A thread takes its own worker's items in order, then helps with the others'.
    done = 0
    for turn in range(t.workers):
        worker = (thread + turn) % t.workers
        queue = scratch + 64 * worker
        first = wave.start + worker
        while first + peek(queue) * t.workers < wave.stop:
            item = first + add(queue, 1) * t.workers
            if item < wave.stop:
                then = _weights_of(address, item + t.workers) if item + t.workers < wave.stop else nothing(own)
                _item(address, scratch, item, then, own)
                done += 1

    output = read(Product, job.product).output
    if output.whole_rows and wave.stop == item_count(t):
        add(counters + FINISHED, done)
        batch = batch_rows(t.n)
        row = add(counters + CLOSING, batch)
        while row < rows:
            wait(counters + FINISHED, wave.stop - wave.start, s.relax)
            floats = plain(scratch + s.floats, 4 * round_up(t.n, 16), row, 0)
            convert(output, min(batch, rows - row), t.n, floats, moved(job.out, row, 0), own)
            row = add(counters + CLOSING, batch)


@native
def _locate(address: int, item: int) -> tuple[Group, int, int, tuple[int, int, int, int, int, int, int]]:
    """An item's group, tile, part and region."""
    job = read(MatmulJob, address)
    s = read(Setup, job.setup)
    t, zero = s.tiling, item * 0
    tile, part = place(t, item, count(s.m, t.tile_m))
    group = Group(zero, zero, zero, s.m, zero, zero)
    if job.groups:
        low, high = zero, job.group_count
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if word(job.groups + _GROUP * middle) <= tile else (low, middle)
        group = read(Group, job.groups + _GROUP * low)
    return group, tile, part, region(t, group.rows, tile - group.first_tile, part, tile >= t.tiles - t.cut)


@native
def _weights_of(address: int, item: int) -> Ahead[int]:
    group, _, _, (_, _, rows, column, _, k, depth) = _locate(address, item)
    product = read(MatmulJob, address).product
    return panel_memory(product, group.matrix, rows, item * 0, column, k, k + depth)


@native
def _point(own: int, rows: int, first: int, stride: int) -> None:
    for i in range(rows):
        write(own + TABLE + 8 * i, first + i * stride)


@native
def _item(address: int, scratch: int, item: int, then: Ahead[int], own: int) -> None:
    job = read(MatmulJob, address)
    s = read(Setup, job.setup)
    t, p = s.tiling, read(Product, job.product)
    group, tile, part, (_, row, rows, column, columns, start, depth) = _locate(address, item)
    if rows == 0 or columns == 0:
        return
    slot = tile - job.wave.first_cut
    split = t.parts_k > 1 and slot >= 0
    first_part = scratch + s.partials + slot * t.parts_k * s.partial_bytes
    totals = first_part + part * s.partial_bytes if split else own + TOTALS
    staged = scratch + s.staged + (group.a_row + row) * s.staged_bytes if s.staged else own + s.own_staged

    clear(totals, rows * TOTALS_STRIDE)
    _point(own, rows, staged, s.staged_bytes)
    block = k_block(p, rows)
    for k in range(start, start + depth, block):
        if not s.staged:
            source, target = moved(job.a, group.a_row + row, k), plain(staged, s.staged_bytes, 0, 0)
            convert(s.input, rows, min(block, start + depth - k), source, target, own)
            _point(own, rows, staged - k // GROUP * s.group_bytes, s.staged_bytes)
        accumulate(job.product, group.matrix, rows, column, columns, k, start + depth, totals, own, then)
    _point(own, rows, staged, s.staged_bytes)

    if split:
        # Whoever finishes a tile's last part sums them all, in ascending K. So nobody waits.
        if add(scratch + 64 * (t.workers + slot), 1) < t.parts_k - 1:
            return
        totals, width = first_part, columns * p.adjacent if p.halves == 1 else TILE
        for later in range(first_part + s.partial_bytes, first_part + t.parts_k * s.partial_bytes, s.partial_bytes):
            call(s.add, rows, width, Accumulators(later, TOTALS_STRIDE, 0, 0, 0, 0, 0), totals, TOTALS_STRIDE)
    row += group.out_row
    floats = plain(scratch + s.floats, 4 * round_up(t.n, 16), row, 0)
    bias = job.bias + 4 * group.bias_row * p.height
    finish(job.product, group.matrix, bias, rows, column, columns, totals, moved(job.out, row, 0), floats, own)
