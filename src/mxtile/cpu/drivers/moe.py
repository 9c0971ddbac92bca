"""A whole MoE layer: sort, stage, both products and the combine, from one queue with no barrier between experts."""

from mxtile.cpu.drivers.native import add, call, clear, native, read, wait, word, write
from mxtile.cpu.drivers.tile import accumulate, claim, convert, finish, k_block, moved, nothing, panel_memory, plain
from mxtile.cpu.jobs import (
    CLAIMED,
    CLOSING,
    FINISHED,
    PREPARING,
    READY,
    RESULT,
    TABLE,
    TOTALS,
    Layer,
    MoeJob,
    MoeScratch,
    Product,
    Run,
    batch_rows,
    moe_scratch,
)
from mxtile.cpu.records import TOTALS_STRIDE, Ahead, Routes, Rows
from mxtile.formats.strips import ceil_div
from mxtile.schedule.tiles import count, region

_RUN = 64  # bytes between Run records
_CLAIM = 8  # the most tiles claimed at once
_TILES = RESULT + 8  # how many there are in all
_ROUTES = RESULT + 16  # the record for the combine


def work(counters: int, address: int, scratch: int, tokens: int, thread: int, threads: int) -> None:
    job = read(MoeJob, address)
    layer = read(Layer, job.layer)
    at = moe_scratch(scratch, layer, threads, tokens, job.top_k)
    own = at.threads + thread * layer.thread_bytes
    hidden = layer.second.n

    # Item 0 sorts the routes while the others quantize each token, once.
    batch = batch_rows(hidden)
    preparations = 1 + ceil_div(tokens, batch)
    item = add(counters + PREPARING, 1)
    while item < preparations:
        if item == 0:
            if _sort(counters, job, tokens, layer.experts, at):
                write(counters + _TILES, _deal(job.layer, threads, at))
                weights = job.weights + job.first * job.top_k * layer.weight_bytes
                write(counters + _ROUTES, Routes(top_k=job.top_k, positions=at.positions, weights=weights))
        else:
            token = (item - 1) * batch
            rows = min(batch, tokens - token)
            target = plain(at.x, layer.x_bytes, token, 0)
            if job.quantized:
                call(layer.input.stage, rows, hidden, moved(read(Rows, job.x), job.first + token, 0), target)
            else:
                convert(layer.input, rows, hidden, plain(job.x, layer.token_bytes, job.first + token, 0), target, own)
        add(counters + READY, 1)
        item = add(counters + PREPARING, 1)
    wait(counters + READY, preparations, layer.relax)
    if word(counters + RESULT):
        return

    tiles = word(counters + _TILES)
    run = at.runs
    done = 0
    item, stop = claim(counters + CLAIMED, tiles, threads, _CLAIM)
    while item < tiles:
        while item >= word(run):
            run += _RUN
        # Knowing the next tile lets this one prefetch its weights. At the very end, claiming early would idle others.
        following = item + 1
        then = nothing(own)
        if following == stop and tiles - item > threads:
            following, stop = claim(counters + CLAIMED, tiles - stop, threads, _CLAIM)
        if following < min(stop, tiles):
            then = _weights_of(job.layer, run, following)
        _tile(job.layer, at, run, item, then, own)
        done += 1
        item = following
        if item == stop:
            item, stop = claim(counters + CLAIMED, tiles - stop, threads, _CLAIM)
    add(counters + FINISHED, done)

    batch = batch_rows(hidden * job.top_k)
    outputs = plain(at.y, layer.y_bytes, 0, 0)
    token = add(counters + CLOSING, batch)
    while token < tokens:
        wait(counters + FINISHED, tiles, layer.relax)
        target = plain(job.out + job.first * layer.token_bytes, layer.token_bytes, token, 0)
        call(layer.combine, min(batch, tokens - token), hidden, outputs, target, counters + _ROUTES)
        token = add(counters + CLOSING, batch)


@native
def _sort(counters: int, job: MoeJob, tokens: int, experts: int, at: MoeScratch) -> bool:
    """Give each route a row, expert by expert. An id out of range leaves its slot, plus one, as the job's result."""
    clear(at.ends, 8 * (experts + 1))
    for slot in range(tokens * job.top_k):
        expert = word(job.ids + 8 * (job.first * job.top_k + slot))
        if expert < -1 or expert > experts:
            write(counters + RESULT, slot + 1)
            return False
        if expert == experts:
            expert = -1
        write(at.positions + 8 * slot, expert)
        write(at.ends + 8 * (expert + 1), word(at.ends + 8 * (expert + 1)) + 1)
    start = 0
    for expert in range(experts):
        rows = word(at.ends + 8 * (expert + 1))
        write(at.ends + 8 * expert, start)
        start += rows
    for token in range(tokens):
        for slot in range(token * job.top_k, (token + 1) * job.top_k):
            expert = word(at.positions + 8 * slot)
            if expert >= 0:
                row = word(at.ends + 8 * expert)
                write(at.ends + 8 * expert, row + 1)
                write(at.positions + 8 * slot, row)
                write(at.tokens + 8 * row, token)
    return True


@native
def _deal(address: int, threads: int, at: MoeScratch) -> int:
    """Order the experts' products into runs of tiles, and count the tiles.

    An expert's second product follows its first at a distance, so that it rarely has to wait.
    """
    layer = read(Layer, address)
    tiles, row, counters, run, oldest = 0, 0, at.counters, at.runs, at.runs
    for expert in range(layer.experts + 1):
        last = expert == layer.experts
        rows = 0 if last else word(at.ends + 8 * expert) - row
        if rows:
            tile_rows = count(rows, layer.first.tile_m)
            stop = tiles + tile_rows * count(layer.first.n, layer.first.tile_n)
            write(run, Run(stop, tiles, 0, expert, row, rows, counters))
            clear(counters, 64 * tile_rows)
            tiles, row, counters, run = stop, row + rows, counters + 64 * tile_rows, run + _RUN
        while oldest < run:
            first = read(Run, oldest)
            if not first.second:
                if not last and tiles - first.stop < 2 * _CLAIM * (threads - 1):
                    break
                stop = tiles + count(first.rows, layer.first.tile_m) * count(layer.second.n, layer.second.tile_n)
                write(run, Run(stop, tiles, 1, first.expert, first.row, first.rows, first.counters))
                tiles, run = stop, run + _RUN
            oldest += _RUN
    return tiles


@native
def _weights_of(address: int, run: int, item: int) -> Ahead[int]:
    while item >= word(run):
        run += _RUN
    layer, r = read(Layer, address), read(Run, run)
    product = layer.down if r.second else layer.gate_up
    column = region(layer.second if r.second else layer.first, r.rows, item - r.start, 0, False)[3]
    return panel_memory(product, r.expert, r.rows, r.expert * 0, column, column * 0, read(Product, product).k)


@native
def _tile(address: int, at: MoeScratch, run: int, item: int, then: Ahead[int], own: int) -> None:
    layer, r = read(Layer, address), read(Run, run)
    product = layer.down if r.second else layer.gate_up
    p = read(Product, product)
    tile_row, row, rows, column, columns, _, _ = region(
        layer.second if r.second else layer.first, r.rows, item - r.start, 0, False
    )
    row += r.row
    counter, needed = r.counters + 64 * tile_row, count(layer.first.n, layer.first.tile_n)
    if r.second:
        wait(counter, needed + read(Product, layer.gate_up).output.whole_rows, layer.relax)
    for i in range(rows):
        staged = (
            at.h + (row + i) * layer.h_bytes if r.second else at.x + word(at.tokens + 8 * (row + i)) * layer.x_bytes
        )
        write(own + TABLE + 8 * i, staged)

    clear(own + TOTALS, rows * TOTALS_STRIDE)
    for k in range(0, p.k, k_block(p, rows)):
        accumulate(product, r.expert, rows, column, columns, k, p.k, own + TOTALS, own, then)
    out = plain(at.y, layer.y_bytes, row, 0) if r.second else plain(at.h, layer.h_bytes, row, 0)
    floats = plain(at.floats, layer.float_bytes, row, 0)
    bias = (layer.down_bias if r.second else layer.gate_up_bias) + 4 * r.expert * p.height
    finish(product, r.expert, bias, rows, column, columns, own + TOTALS, out, floats, own)
    if not r.second and add(counter, 1) == needed - 1 and p.output.whole_rows:
        convert(p.output, rows, layer.first.n, floats, out, own)
        add(counter, 1)
