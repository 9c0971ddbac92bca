"""How long a product takes in a given block and tiling, in cycles of an H100's multiprocessor."""

from typing import NamedTuple

import numpy as np

from mxtile.formats.strips import round_up
from mxtile.gpu.blocks import Block, Kind, stages
from mxtile.schedule.cost import item_cycles
from mxtile.schedule.options import Device, Shape
from mxtile.schedule.tiles import Tiling, count, item_count

_PRODUCTS = {"bf16": 1700, "fp16": 1700, "int8": 3400, "fp8": 3000}  # in a cycle
_DECODE_ROWS = {"direct": 0, "words": 40, "gather": 400}  # decoding costs as much as this many more rows
_STEP_CYCLES = 120
_MEMORY, _CACHE = 13, 40  # bytes that reach a multiprocessor in a cycle, when all of them read
_LATENCY = 1000  # cycles, of memory under load


class TileRows(NamedTuple):
    """The rows of tiles of one matrix, or of all the groups."""

    number: int
    height: float  # of the mean accumulator: a tile takes as long with few rows as with all that it holds
    reuse: float  # tiles that read the same weights, all but one of them from the cache


def tile_rows(block: Block, tile_m: int, shape: Shape) -> TileRows:
    heights = np.array(shape.groups or [shape.m])
    number, rest = -int((-heights // tile_m).sum()), heights % tile_m
    short = np.count_nonzero((rest > 0) & (rest <= block.short_m))
    return TileRows(number, block.m - (block.m - block.short_m) * short / number, number / np.count_nonzero(heights))


def cycles(kind: Kind, block: Block, t: Tiling, rows: TileRows) -> float:
    device, whole = _device(kind, block, rows.reuse, item_count(t)), t.tiles - t.cut
    total = sum(
        count(items, t.workers) * item_cycles(device, rows.height, device.tile[1], round_up(k, block.step))
        for items, k in ((whole, t.k), (item_count(t) - whole, t.part_k or t.k))
    )
    return total + _sum_cycles(block, t.parts_k, count(t.cut, t.workers)) if t.parts_k > 1 else total


def _device(kind: Kind, block: Block, reuse: float, items: int) -> Device:
    """The speeds of one program, for each column of output, when `items` share the multiprocessors."""
    pairing, rows_each, processors = kind.pairing, 2 if kind.gated else 1, kind.machine.processors
    rows, tile = block.n * block.panels, block.tile(kind.gated)
    sharing = min(block.resident, count(items, processors))
    in_flight = (stages(kind, block) - 1) * rows * kind.w.element.size(block.step)
    of_processor = min(_MEMORY * reuse * max(1, processors / items), _CACHE)
    bandwidth = min(of_processor / sharing, in_flight * min(reuse, 4) / _LATENCY)
    dots = sum(i + j < 3 for i in range(pairing.a_terms) for j in range(pairing.w_terms))
    # A step costs a barrier and its addresses, however little it multiplies. Four warps cannot fill a multiprocessor.
    overhead = _STEP_CYCLES * _PRODUCTS[pairing.dot] / (block.step * rows)
    share = 1 / max(sharing, 8 // block.warps)
    return Device(
        processors * block.resident,
        tile,
        tile,
        a_bytes=pairing.input_bytes * bandwidth * sharing / _CACHE,
        b_bytes=rows_each * kind.w.element.bits / 8,
        products_per_cycle=share * _PRODUCTS[pairing.dot] / (dots * rows_each),
        decode_rows=(_DECODE_ROWS[pairing.reading] + overhead) / dots,
        bytes_per_cycle=bandwidth,
        item_cycles=2 * _LATENCY + block.m * rows / (16 * share),
    )


def _sum_cycles(block: Block, parts: int, rounds: int) -> float:
    """Of clearing the counters, then for each round of tiles storing a part and reading them all back."""
    return 3 * _LATENCY + rounds * (parts + 1) * (4 * block.m * block.n / _CACHE + _LATENCY / 2)
