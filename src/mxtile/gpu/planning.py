"""Choosing a product's block and schedule from the cost model. Nothing is timed, so a call always gets the same."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import lcm
from typing import NamedTuple

import numpy as np

from mxtile.formats.strips import round_up
from mxtile.gpu import blocks
from mxtile.gpu.blocks import Kind
from mxtile.gpu.records import Block, Order
from mxtile.schedule import cost
from mxtile.schedule.options import Schedule, Shape
from mxtile.schedule.resolve import resolve
from mxtile.schedule.tiles import Tiling, count, item_count

ALIGN_N = 16  # tiles start on whole vectors of output
_WHOLE = Schedule(order="swizzle", band=8)  # a round of tiles covers a patch that is about square
_PARTS = 2, 3, 4, 6, 8, 12, 16, 32  # of K. One program adds them all, so more are seldom better.


class Plan(NamedTuple):
    block: Block
    schedule: Schedule
    cycles: float


def order(kind: Kind, block: Block) -> Order | None:
    if kind.pairing.reading != "words":
        return None
    lanes = 4 if kind.pairing.dot == "int8" else 2
    return Order(min(block.step, 128), 32 // kind.w.element.bits // lanes, lanes)


def tiling(kind: Kind, block: Block, schedule: Schedule, shape: Shape, align_n: int = ALIGN_N) -> Tiling:
    device = blocks.device(kind, block)
    align = 1, lcm(align_n, ALIGN_N), max(block.step, 128)
    return resolve(replace(schedule, tile=schedule.tile or device.tile), shape, device._replace(align=align))


def holds_blocks(kind: Kind, plan: Plan, size: int) -> bool:
    """Whether every accumulator of a plan covers whole runs of this many columns."""
    schedule = plan.schedule
    widths = [plan.block.width(kind.gated), *(pair[1] for pair in (schedule.tile, schedule.edge_n) if pair)]
    return all(width % size == 0 for width in widths)


def _can_split(block: Block) -> bool:
    """Adding up parts takes the registers of two accumulators."""
    return block.panels == 1 and block.m * block.n <= 128 * 128


def _schedules(given: Schedule | None, may_split: bool) -> Iterator[Schedule]:
    """Cutting tiles along M or N gains nothing here, since a part takes the same accumulator as the whole."""
    if given is None:
        yield _WHOLE
        if may_split:
            yield from (replace(_WHOLE, split_k="tail", k_parts=parts) for parts in _PARTS)
    elif given.split_k and not given.k_parts:
        yield from (replace(given, k_parts=parts) for parts in _PARTS)
    else:
        yield given


def _plans(kind: Kind, block: Block, shape: Shape, given: Schedule | None, may_split: bool) -> Iterator[Plan]:
    """A tile takes as long with few rows as with all that its accumulator holds."""
    tile_m = given.tile[0] if given and given.tile else block.m
    heights = np.array(shape.groups or [shape.m])
    down, rest = -int((-heights // tile_m).sum()), heights % tile_m
    short = np.count_nonzero((rest > 0) & (rest <= block.short_m))
    rows, reuse = block.m - (block.m - block.short_m) * short / down, down / np.count_nonzero(heights)
    # Groups are dealt like one matrix with as many tiles, which is quicker to resolve.
    alike = Shape(down * tile_m, shape.n, shape.k) if shape.groups else shape
    for schedule in _schedules(given, may_split and _can_split(block)):
        t = tiling(kind, block, schedule, alike)
        device, whole = blocks.device(kind, block, reuse, item_count(t)), t.tiles - t.cut
        cycles = sum(
            count(items, t.workers) * cost.item_cycles(device, rows, device.tile[1], round_up(k, block.step))
            for items, k in ((whole, t.k), (item_count(t) - whole, t.part_k or t.k))
        )
        if t.parts_k > 1:
            cycles += blocks.sum_cycles(block, t.parts_k, count(t.cut, t.workers))
        yield Plan(block, schedule, cycles)


def plans(kind: Kind, shape: Shape, schedule: Schedule | None, may_split: bool) -> list[Plan]:
    """Those that suit the caller's schedule, if there is one. Fastest first."""
    found: list[Plan] = []
    refusal = None
    for block in blocks.candidates(kind):
        if schedule and schedule.split_k and not _can_split(block):
            continue
        if block.m >= 4 * max(shape.m, 8) and not (schedule and schedule.tile):
            continue
        # Only groups have enough short tiles to repay compiling the kernel's body twice.
        block = block if shape.groups else replace(block, short_m=0)
        try:
            found += _plans(kind, block, shape, schedule, may_split)
        except ValueError as error:
            refusal = error
    if not found:
        assert refusal
        raise refusal
    return sorted(found, key=lambda plan: plan.cycles)


@lru_cache(4096)
def choose(kind: Kind, shape: Shape, schedule: Schedule | None, may_split: bool) -> Plan:
    return plans(kind, shape, schedule, may_split)[0]


def _in_outputs(schedule: Schedule, kind: Kind) -> Schedule:
    """The width of a layer's tile counts rows of weights, which a gate halves."""
    tile = schedule.tile
    return replace(schedule, tile=(tile[0], count(tile[1], 2))) if tile and kind.gated else schedule


@lru_cache(4096)
def choose_layer(
    kinds: tuple[Kind, Kind], experts: int, hidden: int, inter: int, routes: int, schedule: Schedule | None
) -> tuple[Plan, Plan]:
    """For a MoE layer's two products, which share their rows of tiles.

    Only the GPU knows how many rows each expert has, so this assumes routes drawn at random.
    """
    busy = max(1, round(experts * (1 - (1 - 1 / experts) ** routes)))
    mean, spread = routes / busy, (routes / experts * (1 - 1 / experts)) ** 0.5
    groups = tuple(max(1, round(mean + spread * (4 * (i + 0.5) / busy - 2))) for i in range(busy))
    firsts, seconds = (
        plans(kind, Shape(max(groups), n, k, 1, groups), _in_outputs(schedule or _WHOLE, kind), False)
        for kind, n, k in zip(kinds, (inter, hidden), (hidden, inter))
    )
    given = schedule is not None and schedule.tile is not None
    pairs = [(first, second) for first in firsts for second in seconds if given or first.block.m == second.block.m]
    return min(pairs, key=lambda pair: pair[0].cycles + pair[1].cycles)
