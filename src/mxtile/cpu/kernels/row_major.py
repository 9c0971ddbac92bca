"""The main loop for float weights that are not packed, such as a model's own dense layers and routers.

Packing a panel takes longer than reading it from memory, so this loop reads the rows where they are. Its lanes run
along K, and are summed at the end of each block. Every output adds the same terms in the same order.
"""

from collections.abc import Callable
from functools import partial

from mxtile.cpu.isa import Isa
from mxtile.cpu.isa.cores import FLOAT_FMA
from mxtile.cpu.jit.flow import Pointer, Variable, at, branch, loop, sweep, when
from mxtile.cpu.jit.vector import F32, U16, U32, Value, minimum
from mxtile.cpu.kernels.microkernel import Prefetcher
from mxtile.cpu.kernels.pairing import ROW_HEADER, Pairing
from mxtile.cpu.kernels.rows import load, load_floats
from mxtile.cpu.records import TOTALS_STRIDE, Ahead, Rows
from mxtile.formats.strips import LINE, ceil_div

_TILE_ROWS = 3


def _sums(vectors: list[Value]) -> Value:
    """Return a vector whose lane i is the sum of vector i."""
    count = len(vectors)
    while len(vectors) > 1:
        even, odd = (range(first, 2 * vectors[0].lanes, 2) for first in (0, 1))
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in zip(vectors[::2], vectors[1::2])]
    total = vectors[0]
    while total.lanes > count:
        total = total[0::2] + total[1::2]
    return total


def multiply_row_major(
    isa: Isa,
    pairing: Pairing,
    rows: Value,
    table: Pointer,
    weights: Rows[Value],
    columns: Value,
    start: Value,
    stop: Value,
    totals: Pointer,
    ahead: Ahead[Value],
) -> None:
    """Add the staged rows in `table` times `columns` rows of weights to the totals, while prefetching `ahead`."""
    element = pairing.b.element
    core = pairing.core
    tile_columns = min(isa.registers // 4, isa.lanes)
    step = isa.lanes * core.depth  # values of K in a register
    lines = ceil_div(tile_columns * element.size(step), LINE)  # that a pass of the innermost loop reads
    passes = (columns + tile_columns - 1) // tile_columns * ((stop - start + step - 1) // step)

    def tile(row: Value, height: int, column: Value, prefetch: Callable[[], None]) -> None:
        inputs = [(table + (row + r) * 8).follow() + ROW_HEADER for r in range(height)]
        # A short panel repeats its last row; the epilogue ignores those columns.
        numbers = [weights.row + minimum(column + c, columns - 1) for c in range(tile_columns)]
        sources = [at(weights.codes) + number * weights.stride for number in numbers]
        sums = [[Variable(F32(0, isa.lanes)) for _ in sources] for _ in inputs]

        def add(k: Value, count: Value | None) -> None:
            prefetch()
            values = [(each + k * pairing.value_bytes).load(U32, isa.lanes) for each in inputs]
            for c, source in enumerate(sources):
                if core == FLOAT_FMA:
                    word = load_floats(isa, element, source + k * element.size(1), count, step).view(U32)
                else:
                    word = load(isa, source + k * 2, U16, step, count).view(U32)
                for line, x in zip(sums, values):
                    line[c].value = isa.dot(core, line[c].value, word, x)

        sweep(start, stop - start, step, add)
        for r, line in enumerate(sums):
            home = totals + (row + r) * TOTALS_STRIDE + column * 4
            home.store(home.load(F32, tile_columns) + _sums([each.value for each in line]))

    def run(tiles: Value, each: int) -> None:
        prefetcher = Prefetcher(ahead, passes * tiles * each)
        for column in loop(0, columns, tile_columns, never_empty=True):
            for row in loop(0, rows, _TILE_ROWS, never_empty=True):
                for height in range(1, _TILE_ROWS + 1):
                    with when(minimum(rows - row, _TILE_ROWS).equals(height)):
                        tile(row, height, column, partial(prefetcher.advance, each))

    # Between them, the tiles of rows cover the next panel.
    tiles = (rows + _TILE_ROWS - 1) // _TILE_ROWS
    branch(tiles < 3, partial(run, tiles, lines), partial(run, tiles, ceil_div(lines, 3)))
