"""Schedules as functions of non-negative integers. Python runs them as they are, and back ends compile them.

Work items are numbered through all the matrices of a batch or a ragged group, and worker w takes items w, w + W and
so on. So each matrix starts at the worker after the one on which the last ended.
"""

from typing import NamedTuple

ROW_MAJOR, SWIZZLE, WINDOWED, RESIDENT_A = range(4)


class Tiling(NamedTuple):
    """A schedule with every choice made."""

    workers: int
    tiles: int  # in all matrices
    n: int
    k: int
    tile_m: int
    tile_n: int
    order: int
    band: int  # tile columns in a swizzled band, or tile rows in a window
    even_m: int = 0  # whether each matrix's rows are spread evenly over its tiles
    edge_m: int = 1  # the last tiles that share what is left of the rows,
    edge_m_size: int = 0  # and the size of all but the very last
    edge_n: int = 1
    edge_n_size: int = 0
    cut: int = 0  # the last tiles that are cut into parts
    parts_m: int = 1
    parts_n: int = 1
    parts_k: int = 1
    align_m: int = 1
    align_n: int = 1
    part_k: int = 0  # the length of all but the last part of K


def count(size: int, tile: int) -> int:
    return (size + tile - 1) // tile


def item_count(t: Tiling) -> int:
    return t.tiles + t.cut * (t.parts_m * t.parts_n * t.parts_k - 1)


def place(t: Tiling, item: int, rows_of_tiles: int) -> tuple[int, int]:
    """An item's tile, and which of the tile's parts it is (0 for a whole tile).

    Parts of K go ahead of the last whole round, so that their sums are ready by the time that round ends.
    """
    whole, parts = t.tiles - t.cut, t.parts_m * t.parts_n * t.parts_k
    first = whole - min(whole, t.workers) if t.parts_k > 1 else whole
    tile, part, later = item, 0, item - first
    if later >= t.cut * parts:
        tile = item - t.cut * parts
    elif later >= 0:
        # With a resident A, neighbouring workers keep their own rows, and the parts lie that far apart.
        apart = rows_of_tiles if t.order == RESIDENT_A and t.parts_n > 1 else 1
        tile, part = whole + later // (apart * parts) * apart + later % apart, later // apart % parts
    return tile, part


def coordinates(order: int, band: int, tile: int, rows: int, columns: int) -> tuple[int, int]:
    """A tile's row and column in a grid of tiles. A GPU has 32 bits for this, so no product may exceed their count."""
    row, column = tile // columns, tile % columns
    if order == RESIDENT_A:
        row, column = tile % rows, tile // rows
    elif order == SWIZZLE:
        # Bands of columns, down one and up the next.
        in_band = min(band, columns) * rows
        stripe, inside = tile // in_band, tile % in_band
        width = min(band, columns - stripe * band)
        row, column = inside // width, stripe * band + inside % width
        if stripe % 2 == 1:
            row = rows - 1 - row
    elif order == WINDOWED:
        # Windows of rows, along one and back along the next. The last takes the rows left over.
        last, in_window = max(rows // band, 1) - 1, min(band, rows) * columns
        window = min(tile // in_window, last)
        inside, height = tile - window * in_window, band
        if window == last:
            height = rows - last * band
        row, column = window * band + inside % height, inside // height
        if window % 2 == 1:
            column = columns - 1 - column
    return row, column


def span(index: int, total: int, size: int, edge: int, edge_size: int) -> tuple[int, int]:
    """A tile's start and length along an axis whose last `edge` tiles are `edge_size` long, bar the very last."""
    tiles = count(total, size)
    thin = max(index - (tiles - edge), 0)
    start = (index - thin) * size + thin * edge_size
    length = edge_size if index >= tiles - edge else size
    return start, total - start if index == tiles - 1 else length


def piece(start: int, length: int, parts: int, part: int, align: int) -> tuple[int, int]:
    """One of the near-equal parts of a span. Alignment can leave the last ones empty."""
    size = count(count(length, parts), align) * align
    skipped = min(part * size, length)
    return start + skipped, min(size, length - skipped)


def region(t: Tiling, m: int, tile: int, part: int, is_cut: bool) -> tuple[int, int, int, int, int, int, int]:
    """(tile row, row, rows, column, columns, k, k length) of a tile of one matrix with `m` rows, or of its part."""
    rows_of_tiles = count(m, t.tile_m)
    i, j = coordinates(t.order, t.band, tile, rows_of_tiles, count(t.n, t.tile_n))
    row, rows = span(i, m, t.tile_m, t.edge_m, t.edge_m_size)
    if t.even_m:
        row, rows = piece(0, m, rows_of_tiles, i, t.align_m)
    column, columns = span(j, t.n, t.tile_n, t.edge_n, t.edge_n_size)
    k, depth = 0, t.k
    if is_cut:
        row, rows = piece(row, rows, t.parts_m, part % t.parts_m, t.align_m)
        column, columns = piece(column, columns, t.parts_n, part // t.parts_m % t.parts_n, t.align_n)
        if t.parts_k > 1:
            k = part * t.part_k
            depth = min(t.part_k, t.k - k)
    return i, row, rows, column, columns, k, depth
