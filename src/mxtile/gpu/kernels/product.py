"""The product kernel: schedule × main loop × epilogue, for dense, batched and grouped products and the MoE layer."""

import triton
import triton.language as tl

from mxtile.gpu.kernels.finish import evaluate, scaled, source_columns
from mxtile.gpu.kernels.loads import code_pointers, factors_at, scale_offsets, scales_at
from mxtile.gpu.kernels.mainloop import accumulate
from mxtile.gpu.kernels.numerics import inline, widen
from mxtile.gpu.kernels.records import RUN_WORDS, Boxes, Job, Operand, Panel, Place, Run, Tile
from mxtile.gpu.kernels.stores import store
from mxtile.gpu.kernels.tiles import count, place, region
from mxtile.schedule.tiles import Tiling

ENTRY = tl.constexpr(RUN_WORDS)


@inline
def _weights(job: Job, tile: Tile, P: tl.constexpr, INDEX: tl.constexpr) -> Panel:
    """A gate and its up must end in one thread: they take a panel each, or eight rows of one in turn."""
    E: tl.constexpr = P.epilogue
    lanes = tl.arange(0, P.block.n)
    if not E.gated:
        column, half = tile.column + INDEX * P.block.n, 0
    elif P.block.panels == 2:
        column, half = tile.column, INDEX
    else:
        column, half, lanes = tile.column, lanes // 8 % 2, lanes // 16 * 8 + lanes % 8
    first, columns = tl.minimum(column, job.n - 1), tl.minimum(column + lanes, job.n - 1)
    rows = source_columns(columns, half, job.n, E)
    row = source_columns(first, INDEX if E.gated else 0, job.n, E)
    return Panel(tile.run.w_matrix, row, rows, tl.full((P.block.n,), 1, tl.int1), job.w_length)


@inline
def _end_scales(x: Operand, L: tl.constexpr, AT_END: tl.constexpr, panel: Panel) -> tl.tensor:
    """What the main loop has left out."""
    scales = tl.full(panel.rows.shape, 1.0, tl.float32)
    if AT_END and x.scales is not None:
        scales = scales_at(x, L, scale_offsets(x, L, panel.matrix, panel.rows, panel.row * 0), True, False)
    if x.factors is not None:
        scales *= factors_at(x, panel.matrix, panel.rows, True)
    return scales


@inline
def _bias(job: Job, tile: Tile, right: Panel) -> tl.tensor:
    return tl.load(job.bias + tile.run.bias_row.to(tl.int64) * job.bias_stride + right.rows)


@inline
def _values(sums: tl.tensor, job: Job, tile: Tile, left: Panel, right: Panel, P: tl.constexpr) -> tl.tensor:
    A: tl.constexpr = P.a
    W: tl.constexpr = P.w
    if job.out.codes.dtype.element_ty == tl.int32:
        x = sums if job.bias is None else sums + _bias(job, tile, right)[None, :]
    else:
        by_row = _end_scales(job.a, A, P.pairing.a_scaling == "end", left)
        by_column = _end_scales(job.w, W, P.pairing.w_scaling == "end", right)
        x = scaled(sums, by_row, by_column, None if job.bias is None else _bias(job, tile, right))
    return x


@inline
def _write(first: tl.tensor, second: tl.tensor, job: Job, tile: Tile, P: tl.constexpr, SHIFT: tl.constexpr) -> None:
    """The activation of these values, from `SHIFT` columns into the tile."""
    ACTIVATION: tl.constexpr = P.epilogue.activation
    OUT: tl.constexpr = P.output
    x = first if ACTIVATION is None else evaluate(ACTIVATION, first, second)
    present, columns = tl.arange(0, x.shape[0]) < tile.rows, tile.column + SHIFT + tl.arange(0, x.shape[1])
    rows = tile.run.out_row + tile.row + tl.arange(0, x.shape[0])
    if P.routing == "scattered":
        rows = tl.load(job.routes + rows, present, 0)
    # Said in a way that shows the compiler how the end is aligned.
    end = tl.minimum(count(tile.column + tile.columns, P.grid.align_n) * P.grid.align_n, job.out_length)
    at = Place(tile.row * 0, rows, present, tile.column + SHIFT, end, job.out_length)
    if P.epilogue.accumulates:
        pointers = code_pointers(job.out, at.matrix, rows[:, None], columns[None, :])
        earlier = tl.load(pointers, present[:, None] & (columns < end)[None, :], 0)
        x += earlier if x.dtype == tl.int32 else widen(earlier)
    if OUT.staged != "" or OUT.layout.scale is not None:
        x = tl.where((columns < job.n)[None, :], x, 0.0)
    store(x, None, None, job.out, at, job.n, OUT)


@inline
def _finish(sums: tl.tuple, job: Job, tile: Tile, left: Panel, right: tl.tuple, P: tl.constexpr) -> None:
    first = _values(sums[0], job, tile, left, right[0], P)
    if P.block.panels == 2 and P.epilogue.gated:
        _write(first, _values(sums[1], job, tile, left, right[1], P), job, tile, P, 0)
    elif P.epilogue.gated:
        M: tl.constexpr = first.shape[0]
        pairs = tl.permute(tl.reshape(first, M, P.width // 8, 2, 8), 0, 1, 3, 2)
        gate, up = tl.split(tl.reshape(pairs, M, P.width, 2))
        _write(gate, up, job, tile, P, 0)
    else:
        _write(first, None, job, tile, P, 0)
        if P.block.panels == 2:
            _write(_values(sums[1], job, tile, left, right[1], P), None, job, tile, P, P.width)


@inline
def _partial(job: Job, slot: tl.tensor, P: tl.constexpr, M: tl.constexpr) -> tl.tensor:
    """Pointers to one part's sums."""
    inside = tl.arange(0, M)[:, None] * P.block.n + tl.arange(0, P.block.n)[None, :]
    return job.partials + slot.to(tl.int64) * (P.block.m * P.block.n) + inside


@inline
def _hand_in(sums: tl.tensor, job: Job, tile: Tile, parts: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Whether this was the last of its tile's parts to finish. That one adds them all, so nobody waits."""
    tl.store(_partial(job, tile.slot * parts + tile.part, P, sums.shape[0]), sums)
    tl.debug_barrier()
    return tl.atomic_add(job.arrivals + tile.slot, 1, sem="acq_rel", scope="gpu") % parts == parts - 1


@inline
def _sum_of_parts(sums: tl.tensor, job: Job, tile: Tile, parts: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """In ascending K. The loads pass this multiprocessor's own cache, which does not see what others write."""
    total = tl.full(sums.shape, 0, sums.dtype)
    for part in range(parts):
        total += tl.load(_partial(job, tile.slot * parts + part, P, sums.shape[0]), cache_modifier=".cg")
    return total


@inline
def _run_tile(job: Job, boxes: Boxes, tile: Tile, parts: tl.tensor, P: tl.constexpr, M: tl.constexpr) -> None:
    a_rows = tile.run.a_row + tile.row + tl.minimum(tl.arange(0, M), tile.rows - 1)
    if P.routing == "gathered":
        a_rows = tl.load(job.routes + a_rows) // job.top_k
    left = Panel(tile.run.a_matrix, tile.run.a_row + tile.row, a_rows, tl.arange(0, M) < tile.rows, job.a_length)
    right = [_weights(job, tile, P, 0)]
    if P.block.panels == 2:
        right += [_weights(job, tile, P, 1)]
    sums = accumulate(job.a, left, job.w, right, boxes, tile.k, tile.depth, P)

    if P.splits_k:
        total, last = sums[0], tile.slot < 0
        if tile.slot >= 0:
            last = _hand_in(total, job, tile, parts, P)
            if last:
                total = _sum_of_parts(total, job, tile, parts, P)
        if last:
            _finish((total,), job, tile, left, right, P)
    else:
        _finish(sums, job, tile, left, right, P)


@inline
def _locate(item: tl.tensor, t: Tiling, job: Job, m: tl.tensor, first_cut: tl.tensor, P: tl.constexpr) -> Tile:
    across, zero = count(t.n, t.tile_n), item * 0
    number, part = place(t, item, count(m, t.tile_m))
    if job.runs is None:
        run = Run(zero, m, zero, zero, zero, zero, zero)
    else:
        entry = job.runs + (number // across + 1).to(tl.int64) * ENTRY
        first, rows, a_matrix, a_row = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)
        run = Run(first, rows, a_matrix, a_row, tl.load(entry + 4), tl.load(entry + 5), tl.load(entry + 6))
    is_cut = P.cuts and number >= t.tiles - t.cut
    _, row, rows, column, columns, k, depth = region(t, run.rows, number - run.first * across, part, is_cut)
    aligned = (zero + column) // P.grid.align_n * P.grid.align_n
    return Tile(run, row, rows, aligned, columns, zero + k, depth, number - first_cut, part)


@triton.jit(do_not_specialize=["m", "tiles", "cut", "parts_k", "part_k", "start", "stop", "first_cut"])
def product(
    job: Job,
    a_box: tl.tensor,
    w_box: tl.tensor,
    m: tl.int32,
    k: tl.int32,
    tiles: tl.int32,
    cut: tl.int32,
    parts_k: tl.int32,
    part_k: tl.int32,
    start: tl.int32,
    stop: tl.int32,
    first_cut: tl.int32,
    workers: tl.int32,
    P: tl.constexpr,
) -> None:
    """Items `start` to `stop` of a tiling. With routing, only the table of runs knows how many there are."""
    T: tl.constexpr = P.grid
    if P.routing != "":
        tiles = tl.load(job.runs) * count(job.out_length, T.tile_n)
        stop = tiles
    t = Tiling(
        workers, tiles, job.out_length, k, T.tile_m, T.tile_n, T.order, T.band, 0, T.edge_m, T.edge_m_size,
        T.edge_n, T.edge_n_size, cut if P.cuts else 0, T.parts_m, T.parts_n, parts_k if P.splits_k else 1,
        T.align_m, T.align_n, part_k,
    )  # fmt: skip
    # What the compiler would hoist out of this loop would hold registers all through the main one.
    for item in tl.range(start + tl.program_id(0), stop, workers, disable_licm=True):
        tile = _locate(tl.cast(item, tl.int32), t, job, m, first_cut, P)
        rows = tl.where(tile.columns > 0, tile.rows, 0)
        if rows > P.block.short_m:
            _run_tile(job, Boxes(a_box, w_box), tile, parts_k, P, P.block.m)
        if P.block.short_m and rows > 0 and rows <= P.block.short_m:
            _run_tile(job, Boxes(a_box, w_box), tile, parts_k, P, P.block.short_m)
