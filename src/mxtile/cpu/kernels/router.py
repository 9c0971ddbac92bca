"""Choosing each token's experts, as `mxtile.route` does. Of equal scores, the first is taken."""

import math
from collections.abc import Callable

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Index, Pointer, Variable, at, first_lanes, index, loop, stack, sweep, when
from mxtile.cpu.jit.vector import F32, I32, I64, Value, iota, maximum, minimum, where
from mxtile.cpu.kernels import functions
from mxtile.cpu.kernels.residual import reader
from mxtile.cpu.kernels.rows import LANES, across
from mxtile.cpu.step_jobs import Choice
from mxtile.formats.elements import FP32, Element
from mxtile.formats.strips import round_up
from mxtile.problems import Routing

_LOWEST = -3.4e38  # minus infinity is kept for what is taken or dropped, so that ids differ whatever the logits
_TINY = 2.0**-126


def _rank(x: Value) -> Value:
    return where(x.equals(x), maximum(x, _LOWEST), math.inf)


def _take_best(ranks: Pointer, start: Index, size: int) -> tuple[Value, Value]:
    """Return the position and the value of the largest of these ranks, and strike it out."""
    best = Variable(F32(-math.inf, LANES))
    positions = Variable(I32(0, LANES))
    for offset in loop(0, size, LANES, never_empty=True):
        each = (ranks + (offset + start) * 4).load(F32, LANES)
        is_better = (each > best.value) & first_lanes(size - offset, LANES) if size % LANES else each > best.value
        best.value = where(is_better, each, best.value)
        positions.value = where(is_better, iota(LANES) + offset.to(I32), positions.value)
    top = across(best.value, maximum)
    position = across(where(best.value.equals(top), positions.value, size - 1), minimum).to(I64) + start
    # A whole vector is stored, because the next search could not load one that a scalar store had just changed.
    line = ranks + position // LANES * (4 * LANES)
    line.store(where(iota(LANES).equals((position % LANES).to(I32)), -math.inf, line.load(F32, LANES)))
    return position, top


def choose(
    isa: Isa, routing: Routing, experts: int, bias: Element | None, first: Value, tokens: Value, details: Pointer
) -> None:
    choice: Choice[Value] = details.read(Choice)
    size = 4 * (round_up(experts, LANES) + LANES)
    scores, ranks, copies, group_ranks = (stack(size) for _ in range(4))
    is_grouped = routing.top_groups < routing.groups

    def over_experts(body: Callable[[Value, Value | None], object]) -> None:
        sweep(0, index(experts), LANES, body)

    def score(logits: Pointer) -> None:
        read = reader(isa, FP32, logits, LANES)
        top = Variable(F32(-math.inf, LANES))
        total = Variable(F32(0, LANES))

        def inside(x: Value, count: Value | None, otherwise: float) -> Value:
            return x if count is None else where(first_lanes(count, LANES), x, otherwise)

        def find_top(column: Value, count: Value | None) -> None:
            top.value = maximum(top.value, inside(read(column, count), count, -math.inf))

        def add_up(column: Value, count: Value | None) -> None:
            total.value += inside(functions.exp(read(column, count) - largest), count, 0.0)

        def write(column: Value, count: Value | None) -> None:
            x = read(column, count)
            if routing.scoring == "softmax":
                each = functions.exp(x - largest) / denominator
            else:
                each = functions.sigmoid(x) if routing.scoring == "sigmoid" else functions.softplus(x).generic("sqrt")
            (scores + column * 4).store(each)
            # Scores saturate and underflow, so logits rank better wherever they give the same order.
            rank = each if bias or is_grouped else x
            if bias:
                rank += reader(isa, bias, at(choice.correction_bias), LANES)(column, count)
            (ranks + column * 4).store(_rank(rank))

        if routing.scoring == "softmax":
            over_experts(find_top)
            largest = across(top.value, maximum)
            over_experts(add_up)
            denominator = across(total.value)
        over_experts(write)

    def drop_groups() -> None:
        members = experts // routing.groups
        copies.copy_from(ranks, index(size))
        for group in loop(0, routing.groups):
            total = Variable(F32(0))
            for _ in loop(0, routing.group_top_k):
                total.value += _take_best(copies, group * members, members)[1]
            (group_ranks + group * 4).store(_rank(total.value))
        for _ in loop(0, routing.top_groups):
            _take_best(group_ranks, 0, routing.groups)
        for group in loop(0, routing.groups):
            with when((group_ranks + group * 4).load(F32) > -math.inf):
                (ranks + group * (4 * members)).store(F32(-math.inf, members))

    for token in loop(first, first + tokens):
        score(at(choice.logits) + token * (4 * experts))
        if is_grouped:
            drop_groups()
        ids = at(choice.ids) + token * (8 * routing.top_k)
        weights = at(choice.weights) + token * (4 * routing.top_k)
        total = Variable(F32(0))
        for slot in loop(0, routing.top_k):
            expert = _take_best(ranks, 0, experts)[0]
            weight = (scores + expert * 4).load(F32)
            (ids + slot * 8).store(expert)
            (weights + slot * 4).store(weight)
            total.value += weight
        factor = routing.scale / maximum(total.value, _TINY) if routing.renormalize else F32(routing.scale)
        for slot in loop(0, routing.top_k):
            (weights + slot * 4).store((weights + slot * 4).load(F32) * factor)
