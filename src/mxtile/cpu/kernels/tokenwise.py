"""The small steps of a transformer block. At one token, each costs PyTorch a dozen calls."""

import math
from collections.abc import Callable

from mxtile.cpu.block_jobs import Heads
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, Variable, loop, stack, sweep
from mxtile.cpu.jit.vector import F32, I64, Value, fma, maximum, where
from mxtile.cpu.kernels import functions, numerics
from mxtile.cpu.kernels.rows import LANES, less, load_floats, store
from mxtile.formats.elements import Element


def across(vector: Value, combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """All the lanes, combined into a scalar."""
    while (half := vector.lanes // 2) > 1:
        vector = combine(vector[:half], vector[half:])
    return combine(vector[0], vector[1])


def store_floats(isa: Isa, element: Element, target: Pointer, values: Value, count: Value | None = None) -> None:
    store(isa, target, numerics.narrow(isa, element, values), count)


def _dot(isa: Isa, element: Element, a: Pointer, b: Pointer, length: Value) -> Value:
    totals = {offset: Variable(F32(0, LANES)) for offset in range(0, 4 * LANES, LANES)}

    def piece(column: Value, count: Value | None) -> None:
        for offset, total in totals.items():
            x, y = (
                load_floats(isa, element, p + (column + offset) * element.size(1), less(count, offset)) for p in (a, b)
            )
            total.value = fma(x, y, total.value)

    sweep(0, length, 4 * LANES, piece)
    first, second, third, fourth = (total.value for total in totals.values())
    return across((first + second) + (third + fourth))


def rms_norm(
    isa: Isa, element: Element, epsilon: float, rows: Value, columns: Value, x: Pointer, weight: Pointer, out: Pointer
) -> None:
    size = element.size(1)
    for start in loop(0, rows * columns * size, columns * size):
        factor = 1.0 / (_dot(isa, element, x + start, x + start, columns) / columns.to(F32) + epsilon).generic("sqrt")

        def piece(column: Value, count: Value | None, start: Value = start, factor: Value = factor) -> None:
            value, gain = (load_floats(isa, element, p + column * size, count) for p in (x + start, weight))
            store_floats(isa, element, out + start + column * size, value * factor * gain, count)

        sweep(0, columns, LANES, piece)


def add_scaled(isa: Isa, element: Element, factor: float, size: Value, x: Pointer, y: Pointer, out: Pointer) -> None:
    def piece(item: Value, count: Value | None) -> None:
        a, b = (load_floats(isa, element, p + item * element.size(1), count) for p in (x, y))
        store_floats(isa, element, out + item * element.size(1), fma(b, factor, a), count)

    sweep(0, size, LANES, piece)


def softmax_router(
    isa: Isa,
    element: Element,
    experts: int,
    top_k: int,
    renormalize: bool,
    tokens: Value,
    columns: Value,
    x: Pointer,
    weight: Pointer,
    logits: Pointer,
    weights: Pointer,
    ids: Pointer,
) -> None:
    """Float32 logits, then the best experts and their softmax: among themselves, or among all."""
    row_bytes, ranks = columns * element.size(1), stack(4 * experts)
    for token in loop(0, tokens):
        mine, chosen, shares = logits + token * (4 * experts), ids + token * (8 * top_k), weights + token * (4 * top_k)
        for expert in loop(0, experts):
            logit = _dot(isa, element, x + token * row_bytes, weight + expert * row_bytes, columns)
            (mine + expert * 4).store(logit)
            # Minus infinity is kept for those already taken, so that ids are distinct whatever the logits.
            (ranks + expert * 4).store(where(logit.equals(logit), maximum(logit, -3.4e38), math.inf))
        for slot in loop(0, top_k):
            best, winner = Variable(F32(-math.inf)), Variable(I64(0))
            for expert in loop(0, experts):
                rank = (ranks + expert * 4).load(F32)
                winner.value, best.value = where(rank > best.value, expert, winner.value), maximum(best.value, rank)
            (ranks + winner.value * 4).store(F32(-math.inf))
            (chosen + slot * 8).store(winner.value)
            (shares + slot * 4).store((mine + winner.value * 4).load(F32))
        top, total = shares.load(F32), Variable(F32(0))
        for index in loop(0, top_k if renormalize else experts):
            total.value += functions.exp(((shares if renormalize else mine) + index * 4).load(F32) - top)
        for slot in loop(0, top_k):
            (shares + slot * 4).store(functions.exp((shares + slot * 4).load(F32) - top) / total.value)


def rotate_and_cache(
    isa: Isa,
    heads: Heads,
    sequences: Value,
    tokens: Value,
    past: Value,
    room: Value,
    q: Pointer,
    q_stride: Value,
    k: Pointer,
    k_stride: Value,
    v: Pointer,
    v_stride: Value,
    cos: Pointer,
    sin: Pointer,
    angle_rows: Value,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
) -> None:
    """Rotary embedding on halves of each head. Strides are in bytes between tokens; rows of angles repeat."""
    element, head_bytes = heads.element, heads.element.size(heads.width)
    half = head_bytes // 2
    for row in loop(0, sequences * tokens):
        angles = row % angle_rows * head_bytes

        def rotate(source: Pointer, target: Pointer, angles: Value = angles) -> None:
            for at in range(0, half, element.size(LANES)):
                (a, b), (cos_a, cos_b), (sin_a, sin_b) = (
                    [load_floats(isa, element, p + (at + side), None) for side in (0, half)]
                    for p in (source, cos + angles, sin + angles)
                )
                store_floats(isa, element, target + at, a * cos_a - b * sin_a)
                store_floats(isa, element, target + (at + half), b * cos_b + a * sin_b)

        for head in loop(0, heads.kv_heads * heads.group):
            rotate(
                q + row * q_stride + head * head_bytes,
                queries + (row * (heads.kv_heads * heads.group) + head) * head_bytes,
            )
        for head in loop(0, heads.kv_heads):
            slot = ((row // tokens * heads.kv_heads + head) * room + past + row % tokens) * head_bytes
            rotate(k + row * k_stride + head * head_bytes, keys + slot)
            (values + slot).copy_from(v + row * v_stride + head * head_bytes, I64(head_bytes))
