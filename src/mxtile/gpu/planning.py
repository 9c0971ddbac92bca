"""Choosing a product's block and schedule from the cost model. Nothing is timed, so a call always gets the same."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from math import lcm
from typing import NamedTuple

from mxtile.gpu import blocks, cost
from mxtile.gpu.blocks import Block, Kind
from mxtile.gpu.layout import Order
from mxtile.schedule.options import Device, Schedule, Shape
from mxtile.schedule.resolve import resolve
from mxtile.schedule.tiles import Tiling, count

_ALIGN_N = 16  # tiles start on whole vectors of output
WHOLE = Schedule(order="swizzle", band=8)  # a round of tiles covers a patch that is about square
_PARTS = 2, 3, 4, 6, 8, 12, 16, 32  # of K. One program adds them all, so more are seldom better.


class Plan(NamedTuple):
    kind: Kind
    block: Block
    schedule: Schedule

    @property
    def order(self) -> Order | None:
        """In which the inputs must be staged."""
        if self.kind.pairing.reading != "words":
            return None
        lanes = 4 if self.kind.pairing.dot == "int8" else 2
        return Order(min(self.block.step, 128), 32 // self.kind.w.element.bits // lanes, lanes)

    @property
    def width(self) -> int:
        return self.block.width(self.kind.gated)

    def holds_runs(self, columns: int) -> bool:
        """Whether every accumulator can cover whole runs of this many columns."""
        given = [pair[1] for pair in (self.schedule.tile, self.schedule.edge_n) if pair]
        return all(width % columns == 0 for width in (self.width, *given))

    def tiling(self, shape: Shape, run: int = 1) -> Tiling:
        """Whose tiles start at multiples of `run` columns."""
        kind, block, schedule = self
        tile, align = block.tile(kind.gated), (1, lcm(run, _ALIGN_N), max(block.step, 128))
        device = Device(kind.machine.processors * block.resident, tile, tile, align)
        return resolve(replace(schedule, tile=schedule.tile or tile), shape, device)


def _schedules(given: Schedule | None, may_split: bool) -> Iterator[Schedule]:
    """Cutting tiles along M or N gains nothing here, since a part takes the same accumulator as the whole."""
    if given is None:
        yield WHOLE
        if may_split:
            yield from (replace(WHOLE, split_k="tail", k_parts=parts) for parts in _PARTS)
    elif given.split_k and not given.k_parts:
        yield from (replace(given, k_parts=parts) for parts in _PARTS)
    else:
        yield given


def _blocks(kind: Kind, shape: Shape, given: Schedule | None) -> Iterator[Block]:
    for block in blocks.candidates(kind):
        cannot_split = given and given.split_k and not block.can_split
        too_tall = block.m >= 4 * max(shape.m, 8) and not (given and given.tile)
        if not (cannot_split or too_tall):
            # Only groups have enough short tiles to repay compiling the kernel's body twice.
            yield block if shape.groups else replace(block, short_m=0)


def _priced(kind: Kind, shape: Shape, given: Schedule | None, may_split: bool) -> dict[Plan, float]:
    """The cycles of each plan that suits the caller's schedule, if there is one."""
    cycles, refusals = {}, []
    for block in _blocks(kind, shape, given):
        tile_m = given.tile[0] if given and given.tile else block.m
        rows = cost.tile_rows(block, tile_m, shape)
        # Groups are dealt like one matrix with as many tiles, which is quicker to resolve.
        alike = Shape(rows.number * tile_m, shape.n, shape.k) if shape.groups else shape
        for schedule in _schedules(given, may_split and block.can_split):
            plan = Plan(kind, block, schedule)
            try:
                cycles[plan] = cost.cycles(kind, block, plan.tiling(alike), rows)
            except ValueError as error:
                refusals.append(error)
    if not cycles:
        raise refusals[-1]  # the largest block's
    return cycles


@lru_cache(4096)
def choose(kind: Kind, shape: Shape, schedule: Schedule | None) -> Plan:
    cycles = _priced(kind, shape, schedule, may_split=True)
    return min(cycles, key=cycles.__getitem__)


def _in_outputs(schedule: Schedule, kind: Kind) -> Schedule:
    """The width of a layer's tile counts rows of weights, which a gate halves."""
    tile = schedule.tile
    return replace(schedule, tile=(tile[0], count(tile[1], 2))) if tile and kind.gated else schedule


def _typical_groups(experts: int, routes: int) -> tuple[int, ...]:
    """The rows of the experts that routes drawn at random would reach, spread over two deviations each way."""
    busy = max(1, round(experts * (1 - (1 - 1 / experts) ** routes)))
    mean, spread = routes / busy, (routes / experts * (1 - 1 / experts)) ** 0.5
    return tuple(max(1, round(mean + spread * (4 * (i + 0.5) / busy - 2))) for i in range(busy))


@lru_cache(4096)
def choose_layer(
    kinds: tuple[Kind, Kind], experts: int, hidden: int, inter: int, routes: int, schedule: Schedule | None
) -> tuple[Plan, Plan]:
    """For a MoE layer's two products, which share their rows of tiles. Only the GPU knows the real groups."""
    groups = _typical_groups(experts, routes)
    firsts, seconds = (
        _priced(kind, Shape(max(groups), n, k, 1, groups), _in_outputs(schedule or WHOLE, kind), may_split=False)
        for kind, n, k in zip(kinds, (inter, hidden), (hidden, inter))
    )
    given = schedule is not None and schedule.tile is not None
    pairs = [(first, second) for first, second in product(firsts, seconds) if given or first.block.m == second.block.m]
    return min(pairs, key=lambda pair: firsts[pair[0]] + seconds[pair[1]])
