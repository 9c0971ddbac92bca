"""The loop over K."""

import triton.language as tl

from mxtile.gpu.kernels.elements import split
from mxtile.gpu.kernels.loads import code_pointers, scale_offsets, scales_at, values_at
from mxtile.gpu.kernels.numerics import dot, fma_now, inline, narrow, wait_for_dots
from mxtile.gpu.kernels.records import Boxes, Operand, Panel
from mxtile.gpu.kernels.tiles import count
from mxtile.gpu.kernels.words import decoded


@inline
def _direct(
    x: Operand, box: tl.tensor, panel: Panel, k: tl.tensor, STEP: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    """A step of codes that the tensor cores take as they are, from `SHIFT` lengths along their rows."""
    if box is not None and box.block_shape[0] == panel.rows.shape[0]:
        row = panel.matrix * tl.cast(x.matrix_stride // x.row_stride, tl.int32) + panel.row
        tile = box.load([row, k + SHIFT * panel.length])
    else:
        columns = (k + tl.arange(0, STEP))[None, :]
        pointers = code_pointers(x, panel.matrix, panel.rows[:, None], columns + SHIFT * panel.length)
        tile = tl.load(pointers, panel.present[:, None] & (columns < panel.length), 0.0)
    return tile


@inline
def _inputs(a: Operand, box: tl.tensor, panel: Panel, k: tl.tensor, P: tl.constexpr) -> tl.tuple:
    TERMS: tl.constexpr = P.pairing.a_terms
    terms = [_direct(a, box, panel, k, P.block.step, 0)]
    for term in tl.static_range(1, TERMS):
        terms += [_direct(a, box, panel, k, P.block.step, term)]
    return terms


@inline
def _weights(w: Operand, box: tl.tensor, panel: Panel, k: tl.tensor, P: tl.constexpr) -> tl.tuple:
    if P.pairing.reading == "direct":
        terms = (_direct(w, box, panel, k, P.block.step, 0),)
    elif P.pairing.reading == "words":
        terms = (decoded(w, P, panel.matrix, panel.rows, k, panel.length),)
    else:
        L: tl.constexpr = P.w
        columns = (k + tl.arange(0, P.block.step))[None, :]
        scaled: tl.constexpr = P.pairing.w_scaling == "before"
        values = values_at(w, L, panel.matrix, panel.rows[:, None], columns, columns < panel.length, scaled)
        terms = (narrow(values, tl.int8),) if P.pairing.dot == "int8" else split(values, P.pairing.w_terms)
    return terms


@inline
def _dot(inputs: tl.tensor, weights: tl.tensor, totals: tl.tensor, P: tl.constexpr) -> tl.tensor:
    return dot(inputs, weights, totals) if P.block.inputs_left else dot(weights, inputs, totals)


@inline
def _input_scales(a: Operand, panel: Panel, k: tl.tensor, P: tl.constexpr) -> tl.tensor:
    L: tl.constexpr = P.a
    scales = 1.0
    if P.pairing.a_scaling == "step":
        rows = panel.rows[:, None] if P.block.inputs_left else panel.rows[None, :]
        scales = scales_at(a, L, scale_offsets(a, L, panel.matrix, rows, k), True, False)
    return scales


@inline
def _weight_scales(w: Operand, panel: Panel, k: tl.tensor, P: tl.constexpr) -> tl.tensor:
    L: tl.constexpr = P.w
    scales = 1.0
    if P.pairing.w_scaling == "step":
        rows = panel.row if P.one_w_scale else panel.rows[None, :] if P.block.inputs_left else panel.rows[:, None]
        scales = scales_at(w, L, scale_offsets(w, L, panel.matrix, rows, k), True, False)
    return scales


@inline
def _step(
    totals: tl.tensor, inputs: tl.tuple, weights: tl.tuple, by_input: tl.tensor, by_weight: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    PAIRING: tl.constexpr = P.pairing
    # With two loops that both leave dots in flight, ptxas 12.8 makes every dot wait for the one before.
    SHORT: tl.constexpr = inputs[0].shape[0] < P.block.m and PAIRING.reading == "words" and not PAIRING.integer_totals
    PROMOTED: tl.constexpr = PAIRING.promoted or SHORT
    sums = tl.full(totals.shape, 0, tl.int32 if PAIRING.dot == "int8" else tl.float32) if PROMOTED else totals
    # Terms whose product is under 2^-24 of the whole are left out.
    for i in tl.static_range(len(inputs)):
        for j in tl.static_range(len(weights)):
            if i + j == 1 or i + j == 2:
                sums = _dot(inputs[i], weights[j], sums, P)
    if PAIRING.guarded:
        sums = tl.where(tl.abs(sums) < float("inf"), sums, 0.0)
    sums = _dot(inputs[0], weights[0], sums, P)
    if PROMOTED and PAIRING.integer_totals:
        sums = totals + sums.to(tl.int32)
    elif PROMOTED:
        sums = fma_now(sums.to(tl.float32), by_input * by_weight, totals)
    elif P.hopper and PAIRING.reading != "direct":
        wait_for_dots()
    return sums


@inline
def accumulate(
    a: Operand,
    left: Panel,
    w: Operand,
    right: tl.tuple,
    boxes: Boxes,
    start: tl.tensor,
    depth: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """For each panel of weights, its sums with the inputs: [inputs, rows of weights]."""
    M: tl.constexpr = left.rows.shape[0]
    STEP: tl.constexpr = P.block.step
    TYPE: tl.constexpr = tl.int32 if P.pairing.integer_totals else tl.float32
    first = tl.full((M, P.block.n) if P.block.inputs_left else (P.block.n, M), 0, TYPE)
    second = first
    begin, end = start // STEP, count(start + depth, STEP)
    tl.assume(begin < end)
    # The compiler fetches what feeds a dot several steps ahead. Scales that come after the dot are fetched here.
    next_input, next_weight = _input_scales(a, left, start, P), [_weight_scales(w, panel, start, P) for panel in right]
    for step in range(begin, end):
        k, ahead = tl.cast(step, tl.int32) * STEP, tl.minimum(step + 1, end - 1) * STEP
        by_input, by_weight = next_input, next_weight
        next_input = _input_scales(a, left, ahead, P)
        next_weight = [_weight_scales(w, panel, ahead, P) for panel in right]
        inputs = _inputs(a, boxes.a, left, k, P)
        first = _step(first, inputs, _weights(w, boxes.w, right[0], k, P), by_input, by_weight[0], P)
        if P.block.panels == 2:
            second = _step(second, inputs, _weights(w, boxes.w, right[1], k, P), by_input, by_weight[1], P)
    return (first, second) if P.block.panels == 2 else (first if P.block.inputs_left else tl.trans(first),)
