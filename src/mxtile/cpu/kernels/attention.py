"""Causal attention in float32: for one new token of each sequence, and for whole prompts."""

import math
from collections.abc import Callable

from mxtile.cpu.block_jobs import KEY_ALIGN, Attention, Heads
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, Variable, at, loop, stack
from mxtile.cpu.jit.vector import F32, I32, I64, Value, fma, iota, maximum, minimum, where
from mxtile.cpu.kernels import functions
from mxtile.cpu.kernels.rows import LANES, load_floats
from mxtile.cpu.kernels.tokenwise import across, store_floats

_VECTOR = 4 * LANES  # bytes
_KEYS = 64  # that a block of a prompt's queries meets at a time
_ROWS = 4  # of accumulators


def _head(isa: Isa, heads: Heads, source: Pointer) -> list[Value]:
    element = heads.element
    return [load_floats(isa, element, source + element.size(i), None) for i in range(0, heads.width, LANES)]


def _weight(score: Value, top: Value) -> Value:
    """Zero for what is masked, and for what would only slow the sums with subnormals."""
    return where(score - top < -60.0, 0.0, functions.exp(score - top))


def _sums(vectors: list[Value]) -> Value:
    """Lane i is the sum of vector i."""
    while len(vectors) > 1:
        even, odd = range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)
        vectors = [a.shuffle(even, b) + a.shuffle(odd, b) for a, b in zip(vectors[::2], vectors[1::2])]
    return vectors[0]


def attend_one(isa: Isa, heads: Heads, item: Value, job: Attention[Value]) -> None:
    """An item is one head of keys in one sequence. Its group of queries shares each pass over the cache."""
    head_bytes, length = heads.element.size(heads.width), job.past + 1
    keys, values = (at(cache) + item * job.room * head_bytes for cache in (job.keys, job.values))
    queries, totals = at(job.queries) + item * (heads.group * head_bytes), stack(4 * heads.group * heads.width)

    def scores(member: Value, key: Value) -> Pointer:
        return at(job.scores) + ((item * heads.group + member) * job.room + key) * 4

    for key in loop(0, length, KEY_ALIGN):
        for line in range(0, KEY_ALIGN * head_bytes, 64):
            (values + key * head_bytes + line).prefetch()
        for member in loop(0, heads.group):
            query, products = _head(isa, heads, queries + member * head_bytes), []
            for i in range(KEY_ALIGN):
                products.append(F32(0, LANES))
                for a, b in zip(query, _head(isa, heads, keys + (key + i) * head_bytes)):
                    products[-1] = fma(a, b, products[-1])
            inside = iota(LANES) < (length - key).to(I32)
            scores(member, key).store(where(inside, _sums(products) * heads.scale, -math.inf))

    sums = stack(4 * heads.group)
    for member in loop(0, heads.group):
        best, total = Variable(F32(-math.inf, LANES)), Variable(F32(0, LANES))
        for key in loop(0, length, LANES):
            best.value = maximum(best.value, scores(member, key).load(F32, LANES))
        top = across(best.value, maximum)
        for key in loop(0, length, LANES):
            weight = _weight(scores(member, key).load(F32, LANES), top)
            scores(member, key).store(weight)
            total.value += weight
        (sums + member * 4).store(across(total.value))
        (totals + member * (4 * heads.width)).store(F32(0, heads.width))

    def parts(member: Value) -> list[Pointer]:
        return [totals + member * (4 * heads.width) + i for i in range(0, 4 * heads.width, _VECTOR)]

    for first in loop(0, length, _KEYS):
        for member in loop(0, heads.group):
            held = [Variable(part.load(F32, LANES)) for part in parts(member)]
            for key in loop(first, minimum(first + _KEYS, length)):
                for total, value in zip(held, _head(isa, heads, values + key * head_bytes)):
                    total.value = fma(value, scores(member, key).load(F32), total.value)
            for part, total in zip(parts(member), held):
                part.store(total.value)
    for member in loop(0, heads.group):
        for i, part in enumerate(parts(member)):
            target = queries + member * head_bytes + heads.element.size(i * LANES)
            store_floats(isa, heads.element, target, part.load(F32, LANES) / (sums + member * 4).load(F32))


def query_block(isa: Isa) -> int:
    """Queries in a work item of a prompt: as many as leave the accumulators in registers."""
    return 4 * LANES if isa.lanes >= LANES else LANES


def _product(
    out: Pointer,
    rows: int,
    left: Callable[[Value, Value], Pointer],
    depth: int,
    right: Pointer,
    keep: list[Value | None],
) -> None:
    """out[row] = out[row] · keep + Σ left(row, step) · right[step]. Rows are `len(keep)` vectors; None means 0."""
    stride, offsets = len(keep) * _VECTOR, range(0, len(keep) * _VECTOR, _VECTOR)
    for row in loop(0, rows, _ROWS):
        places = [[out + (row + i) * stride + offset for offset in offsets] for i in range(_ROWS)]
        totals = [
            [
                Variable(F32(0, LANES) if factor is None else place.load(F32, LANES) * factor)
                for place, factor in zip(line, keep)
            ]
            for line in places
        ]
        for step in loop(0, depth, never_empty=True):
            vectors = [(right + step * stride + offset).load(F32, LANES) for offset in offsets]
            for i, line in enumerate(totals):
                scalar = left(row + i, step).load(F32)
                for total, vector in zip(line, vectors):
                    total.value = fma(vector, scalar, total.value)
        for targets, line in zip(places, totals):
            for place, total in zip(targets, line):
                place.store(total.value)


def attend_prompt(isa: Isa, heads: Heads, item: Value, job: Attention[Value]) -> None:
    """An item is a block of one head's queries, with no past. Each query has a lane, so softmax needs no shuffles."""
    block, width, query_heads = query_block(isa), heads.width, heads.kv_heads * heads.group
    head_bytes, blocks, last = heads.element.size(width), (job.tokens + block - 1) // block, job.tokens - 1
    head, first = item // blocks, (blocks - 1 - item % blocks) * block  # the longest go first
    cached = [at(cache) + head // heads.group * job.room * head_bytes for cache in (job.keys, job.values)]
    queries, outputs, scores = stack(4 * width * block), stack(4 * width * block), stack(4 * _KEYS * block)
    keys, values = stack(4 * _KEYS * width), stack(4 * _KEYS * width)
    vectors = range(0, block, LANES)

    def query(lane: Value) -> Pointer:
        token = head // query_heads * job.tokens + minimum(first + lane, last)
        return at(job.queries) + (token * query_heads + head % query_heads) * head_bytes

    def widen(source: Pointer, target: Pointer) -> None:
        for i, part in enumerate(_head(isa, heads, source)):
            (target + i * _VECTOR).store(part)

    for lane in loop(0, block):
        widen(query(lane), keys + lane * (4 * width))
    for column in loop(0, width):
        for offset in vectors:
            transposed = (keys + (column + offset * width) * 4).gather(F32, iota(LANES, I64) * width)
            (queries + (column * block + offset) * 4).store(transposed * heads.scale)
            (outputs + (column * block + offset) * 4).store(F32(0, LANES))

    tops, sums = ([Variable(F32(start, LANES)) for _ in vectors] for start in (-3.4e38, 0))
    for start in loop(0, minimum(first + block, job.tokens), _KEYS):
        for key in loop(0, _KEYS):
            for cache, wide in zip(cached, (keys, values)):
                widen(cache + minimum(start + key, last) * head_bytes, wide + key * (4 * width))
        _product(scores, _KEYS, lambda key, i: keys + (key * width + i) * 4, width, queries, [None] * len(vectors))
        before = [top.value for top in tops]
        for key in loop(0, _KEYS):
            for offset, top in zip(vectors, tops):
                place, later = scores + (key * block + offset) * 4, iota(LANES) + offset < (start + key - first).to(I32)
                place.store(where(later, -math.inf, place.load(F32, LANES)))
                top.value = maximum(top.value, place.load(F32, LANES))
        keep = [_weight(old, top.value) for old, top in zip(before, tops)]
        for total, factor in zip(sums, keep):
            total.value *= factor
        for key in loop(0, _KEYS):
            for offset, top, total in zip(vectors, tops, sums):
                place = scores + (key * block + offset) * 4
                place.store(weight := _weight(place.load(F32, LANES), top.value))
                total.value += weight
        _product(outputs, width, lambda i, key: values + (key * width + i) * 4, _KEYS, scores, [*keep])

    for offset, total in zip(vectors, sums):
        (scores + offset * 4).store(total.value)
    for lane in loop(0, minimum(job.tokens - first, block)):
        for offset in range(0, width, LANES):
            part = (outputs + (lane + offset * block) * 4).gather(F32, iota(LANES, I64) * block)
            target = query(lane) + heads.element.size(offset)
            store_floats(isa, heads.element, target, part / (scores + lane * 4).load(F32))
