"""One work item of any product: the main loop over its panels, then the epilogue."""

from mxtile.cpu.drivers.native import add, byte, call, copy_float, native, read, word
from mxtile.cpu.jobs import BUFFER, FACTORS, FLOATS, SPARE, STRIPS, TABLE, Conversion, Product, batch_rows
from mxtile.cpu.records import PANEL, TILE, TOTALS_STRIDE, Accumulators, Ahead, Panel, Rows
from mxtile.formats.strips import K_ALIGN, LINE, STRIP, ceil_div, round_up

_MEMORY_BOUND_ROWS = 24


@native
def claim(counter: int, left: int, threads: int, most: int) -> tuple[int, int]:
    """Claim several items while many are left, which keeps their rows in one core's cache and the counter quiet."""
    size = max(1, min(left // (3 * threads), most))
    start = add(counter, size)
    return start, start + size


@native
def plain(address: int, stride: int, row: int, column: int) -> Rows[int]:
    zero = address * 0  # a literal would make this another type to Numba, and compile its users again
    return Rows(address + zero, stride + zero, zero, zero, zero, zero, zero + 1, zero + 1, row + zero, column + zero)


@native
def moved(r: Rows[int], row: int, column: int) -> Rows[int]:
    return Rows(
        r.codes,
        r.stride,
        r.scales,
        r.zeros,
        r.factors,
        r.blocks,
        r.height,
        r.block_rows,
        r.row + row,
        r.column + column,
    )


@native
def convert(c: Conversion, rows: int, columns: int, source: Rows[int], target: Rows[int], own: int) -> None:
    if not (c.quantize and c.stage):
        call(c.quantize + c.stage, rows, columns, source, target, c.k)
        return
    batch, stride = batch_rows(columns), 4 * round_up(columns, 16)
    codes, blocks = own + SPARE, ceil_div(columns, c.block) if c.block else 1
    factors = codes + batch * stride
    between = Rows(codes, stride, factors + 4 * batch, 0, factors, blocks, 1, 1, 0, 0)
    for row in range(0, rows, batch):
        count = min(batch, rows - row)
        call(c.quantize, count, columns, moved(source, row, 0), between)
        call(c.stage, count, columns, between, moved(target, row, 0))


@native
def first_strip(p: Product, matrix: int, half: int, column: int) -> int:
    return matrix * p.matrix_strips + half * (p.matrix_strips // 2) + column // STRIP


@native
def source_at(p: Product, matrix: int, half: int, column: int) -> Rows[int]:
    n = half * (p.height // 2) + column
    return moved(p.source, matrix * p.k, n) if p.transposed else moved(p.source, matrix * p.height + n, 0)


@native
def nothing(own: int) -> Ahead[int]:
    zero = own * 0
    return Ahead(own, zero, zero, zero)


@native
def k_block(p: Product, rows: int) -> int:
    return p.blocking.long_block if rows <= p.blocking.long_rows else p.blocking.k_block


@native
def panel_memory(product: int, matrix: int, rows: int, half: int, column: int, k: int, stop: int) -> Ahead[int]:
    """What a panel's block of K will read. `column` counts outputs."""
    p = read(Product, product)
    column, stop = column * p.adjacent, min(stop, k + k_block(p, rows), p.k)
    first, size = k * p.code_bits // 8, (stop - k) * p.code_bits // 8
    width = min(PANEL, p.height // p.halves - column)
    if p.strips:
        start, strips = p.strips + first_strip(p, matrix, half, column) * p.strip_bytes, ceil_div(width, STRIP)
        if stop - k == p.k:
            return Ahead(start, p.strip_bytes, p.strip_bytes, strips)
        return Ahead(start + p.codes_at + first * STRIP, size * STRIP, p.strip_bytes, strips)
    at = source_at(p, matrix, half, column)
    if p.transposed:
        return nothing(at.codes)
    return Ahead(at.codes + at.row * at.stride + first, size, at.stride, width)


@native
def accumulate(
    product: int,
    matrix: int,
    rows: int,
    column: int,
    columns: int,
    k: int,
    last: int,
    totals: int,
    own: int,
    then: Ahead[int],
) -> None:
    """Add the block of K that starts at `k`, of the staged rows in the thread's table times the weights.

    The item's K ends at `last`, and `then` is what the next item starts with.
    """
    p = read(Product, product)
    stop, step = min(k + k_block(p, rows), last), PANEL // p.adjacent
    chunk = p.blocking.short_chunk if rows <= _MEMORY_BOUND_ROWS else p.blocking.k_chunk
    for half in range(p.halves):
        for offset in range(0, columns, step):
            next_half, next_column, next_k = half, column + offset + step, k
            if offset + step >= columns:
                next_half, next_column = (half + 1) % p.halves, column
                next_k = k if next_half else stop
            ahead = panel_memory(product, matrix, rows, next_half, next_column, next_k, last) if next_k < last else then

            first, width = (column + offset) * p.adjacent, min(step, columns - offset) * p.adjacent
            sums = totals + 4 * (half * TILE // 2 + offset * p.adjacent)
            if p.multiply_row_major:
                call(
                    p.multiply_row_major,
                    rows,
                    own + TABLE,
                    source_at(p, matrix, half, first),
                    width,
                    k,
                    stop,
                    sums,
                    ahead,
                )
                continue
            if p.strips:
                strip = first_strip(p, matrix, half, first)
                start, folds = p.strips + strip * p.strip_bytes, 1
                panel = Panel(start + p.codes_at, start, start + p.zeros_at, p.strip_bytes, width)
                for i in range(ceil_div(width, STRIP)):
                    folds &= byte(p.folds + strip + i)
            else:
                # The addresses are those that K = 0 would have.
                start, block = own + STRIPS, k // p.block if p.block else 0
                codes = start + p.codes_at - k * p.code_bits // 32 * LINE
                scales, zeros = start - block * p.scale_bits // 32 * LINE, start + p.zeros_at - block // 4 * LINE
                panel = Panel(codes, scales, zeros, p.strip_bytes, width)
                # With few rows, packing takes most of the time, so it does most of the prefetching.
                share = ahead.runs * 7 // 8 if rows <= _MEMORY_BOUND_ROWS // 2 else ahead.runs // 4
                early = Ahead(ahead.start, ahead.size, ahead.stride, share)
                ahead = Ahead(ahead.start + share * ahead.stride, ahead.size, ahead.stride, ahead.runs - share)
                folds = call(p.pack, source_at(p, matrix, half, first), p.k, k, stop, panel, early)

            kernel = p.multiply_folded if folds else p.multiply
            call(kernel, rows, own + TABLE, panel, k, round_up(stop, K_ALIGN), chunk, sums, own + BUFFER, ahead)
            # The blocks of packed weights depend on the rows, and the order of a row's terms must not.
            if p.add_massive and (stop == last or not p.strips):
                call(p.add_massive, rows, own + TABLE, panel, p.k, 0 if p.strips else k, stop, sums)


@native
def finish(
    product: int,
    matrix: int,
    bias: int,
    rows: int,
    column: int,
    columns: int,
    totals: int,
    out: Rows[int],
    floats: Rows[int],
    own: int,
) -> None:
    """Write a tile to `out`, which is at its first row. Outputs that need whole rows go to `floats` instead."""
    p = read(Product, product)
    for r in range(rows):
        copy_float(own + FACTORS + 4 * r, word(own + TABLE + 8 * r))
    first = column * p.adjacent
    factors = p.column_factors + 4 * (matrix * p.height + first)
    bias += p.bias_size * first
    tile = Accumulators(totals, TOTALS_STRIDE, TILE // 2, p.height // 2, own + FACTORS, factors, bias)
    target = moved(floats if p.output.whole_rows else out, 0, column)
    converts = (p.output.quantize or p.output.stage) and not p.output.whole_rows
    direct = plain(own + FLOATS, 4 * TILE, 0, 0) if converts else target
    address = direct.codes + direct.row * direct.stride + direct.column * p.out_size
    call(p.finish, rows, columns, tile, address, direct.stride)
    if converts:
        convert(p.output, rows, columns, direct, target, own)
