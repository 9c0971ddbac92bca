"""The main loop: staged rows times one panel of packed weights, added to a tile of totals.

The first few rows decode the weights in registers. If there are more, they leave each chunk of K decoded in a buffer,
which the other rows then sweep. Every row adds the same terms in the same order, whatever rows are beside it.
"""

from functools import partial
from math import ceil

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, branch, index, loop, when
from mxtile.cpu.jit.vector import Value, minimum
from mxtile.cpu.kernels.microkernel import Microkernel, Prefetcher
from mxtile.cpu.kernels.pairing import Pairing
from mxtile.cpu.kernels.weights import Decoded, Keeping, Packed, Weights
from mxtile.cpu.records import Ahead, Panel
from mxtile.formats.elements import INT8
from mxtile.formats.strips import LINE, STRIP, ceil_div


def multiply(
    isa: Isa,
    pairing: Pairing,
    folded: bool,
    width: int,
    rows: Value,
    table: Pointer,
    panel: Panel[Value],
    start: Value,
    stop: Value,
    chunk: Value,
    totals: Pointer,
    buffer: Pointer,
    ahead: Ahead[Value],
) -> None:
    """`table` holds each row's address. K runs from `start` to `stop`, `chunk` values at a time through `buffer`.

    Meanwhile `ahead`, which the next call will need, is drawn into the cache at an even pace. No panel has more
    than `width` columns.
    """

    # Integer bytes take next to no decoding, so a buffer saves more rows nothing.
    few_rows = isa.few_rows + (isa.more_byte_rows if pairing.core.depth == 4 and pairing.b.element == INT8 else ())

    def tile(vectors: int) -> Microkernel:
        return Microkernel(isa, pairing, folded, min(vectors, width // isa.lanes), table, totals, panel.columns)

    def lines(kernel: Microkernel, weights: Weights) -> float:
        """What a pass of the innermost loop covers."""
        return sum(pairing.b.planes(4096)) / 4096 / LINE * kernel.width / STRIP * weights.unroll

    def passes(kernel: Microkernel, weights: Weights) -> Value:
        return (stop - start) // weights.unroll * ceil_div(width, kernel.width)

    def few() -> None:
        packed = Packed(isa, pairing, folded, panel, 2)  # short passes prefetch at a steadier pace
        for count, kernel in enumerate(map(tile, few_rows), 1):
            with when(rows.equals(count)):
                streams = ceil_div(min(isa.streams, width // STRIP), count)  # more rows leave memory more time
                each = ceil(lines(kernel, packed) / streams)
                prefetcher = Prefetcher(ahead, passes(kernel, packed) * each, streams)
                kernel.run(packed, index(0), count, start, stop, partial(prefetcher.advance, each))

    def many() -> None:
        kernel, packed = tile(isa.vectors), Packed(isa, pairing, folded, panel, 4)
        opening_rows = isa.opening_rows(pairing.core)
        tile_rows = min(8, isa.tile_rows(pairing.core) * isa.vectors // kernel.vectors)
        # Even when only one tile follows the first, between them they cover the next panel.
        swept, tiles = Decoded(isa, pairing, folded, buffer, start), (rows - opening_rows - 1) // tile_rows + 1
        opening, sweeping = int(lines(kernel, packed) * 0.75) + 1, min(int(lines(kernel, swept) * 0.25) + 1, 8)
        prefetcher = Prefetcher(ahead, passes(kernel, packed) * opening + passes(kernel, swept) * tiles * sweeping)
        for first in loop(start, stop, chunk, never_empty=True):
            last, decoded = minimum(first + chunk, stop), Decoded(isa, pairing, folded, buffer, first)
            keeping = Keeping(packed, decoded)
            kernel.run(keeping, index(0), opening_rows, first, last, partial(prefetcher.advance, opening))
            for row in loop(opening_rows, rows, tile_rows, never_empty=True):
                for count in range(1, tile_rows + 1):
                    with when(minimum(rows - row, tile_rows).equals(count)):
                        kernel.run(decoded, row, count, first, last, partial(prefetcher.advance, sweeping))

    branch(rows <= len(few_rows), few, many)
