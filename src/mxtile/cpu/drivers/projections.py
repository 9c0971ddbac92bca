"""Several dense products of staged inputs, from one queue. An item is a panel of columns for a tile of rows."""

from mxtile.cpu.drivers.native import clear, native, read, word, write
from mxtile.cpu.drivers.tile import accumulate, claim, finish, k_block, nothing, panel_memory, plain
from mxtile.cpu.jobs import CLAIMED, TABLE, TOTALS, Product
from mxtile.cpu.records import PANEL, TILE, TOTALS_STRIDE, Ahead
from mxtile.cpu.step_jobs import Projection, ProjectionsJob
from mxtile.formats.strips import ceil_div

_PROJECTION_BYTES = 8 * len(Projection._fields)
_CLAIM = TILE // PANEL  # the most panels claimed at once, which is what the totals hold


def work(counters: int, address: int, scratch: int, rows: int, thread: int, threads: int) -> None:
    job = read(ProjectionsJob, address)
    own = scratch + thread * job.thread_bytes
    items = rows * 0
    for number in range(job.projection_count):
        down, across = _grid(job.projections + number * _PROJECTION_BYTES)
        items += down * across

    item, stop = claim(counters + CLAIMED, items, threads, _CLAIM)
    while item < items:
        projection, row, height, column, left = _locate(job.projections, item)
        panels = min(stop - item, left)
        # Knowing the next item lets this one prefetch its weights. At the very end, claiming early would idle others.
        following = item + panels
        then = nothing(own)
        if following == stop and items - stop >= threads:
            following, stop = claim(counters + CLAIMED, items - stop, threads, _CLAIM)
        if following < min(stop, items):
            then = _weights_of(job.projections, following)
        _tile(projection, row, height, column, panels, then, own)
        item = following
        if item == stop:
            item, stop = claim(counters + CLAIMED, items - stop, threads, _CLAIM)


@native
def _grid(address: int) -> tuple[int, int]:
    """Return a projection's tiles of rows, and its panels."""
    projection = read(Projection, address)
    tallest = read(Product, projection.product).blocking.rows
    return ceil_div(word(projection.rows_at), tallest), ceil_div(projection.columns, PANEL)


@native
def _locate(address: int, item: int) -> tuple[int, int, int, int, int]:
    """Return an item's projection, its first row and its rows, its first column, and the panels from there on."""
    down, across = _grid(address)
    while item >= down * across:
        item -= down * across
        address += _PROJECTION_BYTES
        down, across = _grid(address)
    rows = word(read(Projection, address).rows_at)
    row = item // across * rows // down
    height = (item // across + 1) * rows // down - row
    return address, row, height, item % across * PANEL, across - item % across


@native
def _weights_of(projections: int, item: int) -> Ahead[int]:
    address, _, rows, column, _ = _locate(projections, item)
    product = read(Projection, address).product
    zero = item * 0
    return panel_memory(product, zero, rows, zero, column, zero, read(Product, product).k)


@native
def _tile(address: int, row: int, rows: int, column: int, panels: int, then: Ahead[int], own: int) -> None:
    projection = read(Projection, address)
    p = read(Product, projection.product)
    columns = min(panels * PANEL, projection.columns - column)
    matrix = row * 0
    for i in range(rows):
        write(own + TABLE + 8 * i, projection.staged + (row + i) * projection.staged_stride)
    clear(own + TOTALS, rows * TOTALS_STRIDE)
    for k in range(0, p.k, k_block(p, rows)):
        accumulate(projection.product, matrix, rows, column, columns, k, p.k, own + TOTALS, own, then)
    out = plain(projection.out, projection.out_stride, row, 0)
    finish(projection.product, matrix, projection.bias, rows, column, columns, own + TOTALS, out, out, own)
