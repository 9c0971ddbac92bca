"""Before and after a MoE layer's products: sorting routes by expert, and summing them by token."""

import triton
import triton.language as tl

from mxtile.gpu.kernels.numerics import inline, narrow, widen
from mxtile.gpu.kernels.product import ENTRY
from mxtile.gpu.kernels.records import Operand
from mxtile.gpu.kernels.rows import convert_tile
from mxtile.gpu.kernels.tiles import count


@inline
def _sort(
    expert: tl.tensor,
    ids: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    routes: tl.tensor,
    runs: tl.tensor,
    TILE_M: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """One expert's routes and entries in the table of runs. Each program counts for itself, so none waits."""
    counts = tl.full((BINS,), 0, tl.int32)
    for start in range(0, slots, CHUNK):
        index = start + tl.arange(0, CHUNK)
        found = tl.load(ids + index, index < slots, -1)
        valid = (found >= 0) & (found < experts)
        counts += tl.histogram(tl.where(valid, found, 0).to(tl.int32), BINS, valid)
    bins = tl.arange(0, BINS)
    row, rows = tl.sum(tl.where(bins < expert, counts, 0)), tl.sum(tl.where(bins == expert, counts, 0))
    first = tl.sum(tl.where(bins < expert, count(counts, TILE_M), 0))
    if expert == experts - 1:
        tl.store(runs, first + count(rows, TILE_M))

    if rows > 0:
        # A `Run`: the expert's rows start at `row` in both the inputs and the output, and it names weights and bias.
        field = tl.arange(0, ENTRY)
        entry = tl.where(field == 0, first, tl.where(field == 1, rows, tl.where(field == 2, 0, row)))
        for tile in range(count(rows, TILE_M)):
            tl.store(runs + (first + tile + 1).to(tl.int64) * ENTRY + field, tl.where(field > 4, expert, entry))
        for start in range(0, slots, CHUNK):
            index = start + tl.arange(0, CHUNK)
            own = (tl.load(ids + index, index < slots, -1) == expert).to(tl.int32)
            tl.store(routes + row + tl.cumsum(own, 0) - 1, index, own == 1)
            row += tl.sum(own)


@triton.jit(do_not_specialize=["slots", "experts", "m"])
def dispatch(
    ids: tl.tensor,
    slots: tl.int32,
    experts: tl.int32,
    routes: tl.tensor,
    runs: tl.tensor,
    source: Operand,
    out: Operand,
    m: tl.int32,
    n: tl.int32,
    length: tl.int32,
    C: tl.constexpr,
    TILE_M: tl.constexpr,
    BINS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """The first programs sort the routes, and the others stage the tokens."""
    program = tl.program_id(0)
    if program < experts:
        _sort(program, ids, slots, experts, routes, runs, TILE_M, BINS, CHUNK)
    elif C is not None:
        convert_tile(program - experts, source, out, m, n, length, C)


@triton.jit(do_not_specialize=["tokens", "limit"])
def combine(
    outputs: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    n: tl.int32,
    limit: tl.int32,
    TOP_K: tl.constexpr,
    BY_SLOT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A slot counts if its `index` is from 0 to below `limit`. That is its row of `outputs`, unless `BY_SLOT`."""
    across = count(n, COLUMNS)
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for j in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        slots = rows * TOP_K + j
        found = tl.load(index + slots, rows < tokens, -1)
        used = (found >= 0) & (found < limit)
        values = tl.load(outputs + (slots if BY_SLOT else found) * n + columns, used & (columns < n), 0.0)
        total += widen(values) * widen(tl.load(weights + slots, used, 0.0))
    tl.store(out + rows * n + columns, narrow(total, out.dtype.element_ty), (rows < tokens) & (columns < n))
