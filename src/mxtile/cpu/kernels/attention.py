"""Causal attention with float32 sums: for one new token of each sequence, and for whole prompts."""

import math
from collections.abc import Callable
from functools import partial

from mxtile.cpu.block_jobs import KEY_ALIGN, Attention, Heads
from mxtile.cpu.isa import Isa
from mxtile.cpu.isa.cores import FLOAT_FMA
from mxtile.cpu.jit.flow import Pointer, Variable, at, loop, stack
from mxtile.cpu.jit.vector import F32, I32, I64, U32, Value, fma, iota, maximum, minimum, where
from mxtile.cpu.kernels import functions
from mxtile.cpu.kernels.rows import LANES, load_floats, prefetch
from mxtile.cpu.kernels.tokenwise import across, store_floats
from mxtile.formats.elements import BF16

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


def attend_one(isa: Isa, heads: Heads, item: Value, job: Attention[Value], scratch: Pointer) -> None:
    """An item is one head of keys in one sequence. Its group of queries shares each pass over the cache."""
    head_bytes, length = heads.element.size(heads.width), job.past + 1
    keys, values = (at(cache) + item * job.room * head_bytes for cache in (job.keys, job.values))
    queries, totals = at(job.queries) + item * (heads.group * head_bytes), stack(4 * heads.group * heads.width)

    def scores(member: Value, key: Value) -> Pointer:
        return scratch + ((item * heads.group + member) * job.room + key) * 4

    for key in loop(0, length, KEY_ALIGN):
        prefetch(values + key * head_bytes, KEY_ALIGN * head_bytes)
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


def _words(vectors: list[Value]) -> Value:
    """What a core multiplies: one float32 in each lane, or two rounded to bfloat16."""
    low, high = (vector.view(U32) for vector in (vectors[0], vectors[-1]))
    return low if len(vectors) == 1 else (low + 0x8000) >> 16 | (high + 0x8000) & 0xFFFF0000


def _product(
    dot: Callable[[Value, Value, Value], Value],
    out: Pointer,
    rows: int,
    left: Callable[[Value, Value], Pointer],
    steps: int,
    right: Pointer,
    keep: list[Value | None],
) -> None:
    """out[row] = out[row] · keep + Σ left(row, step) · right[step]. Rows are `len(keep)` vectors; None means 0."""
    stride, offsets = len(keep) * _VECTOR, range(0, len(keep) * _VECTOR, _VECTOR)

    def kept(place: Pointer, factor: Value | None) -> Variable:
        return Variable(F32(0, LANES) if factor is None else place.load(F32, LANES) * factor)

    for row in loop(0, rows, _ROWS):
        places = [[out + (row + i) * stride + offset for offset in offsets] for i in range(_ROWS)]
        totals = [list(map(kept, line, keep)) for line in places]
        for step in loop(0, steps, never_empty=True):
            vectors = [(right + step * stride + offset).load(U32, LANES) for offset in offsets]
            for i, line in enumerate(totals):
                word = left(row + i, step).load(U32).splat(LANES)
                for total, vector in zip(line, vectors):
                    total.value = dot(total.value, vector, word)
        for targets, line in zip(places, totals):
            for place, total in zip(targets, line):
                place.store(total.value)


def attend_prompt(isa: Isa, heads: Heads, item: Value, job: Attention[Value]) -> None:
    """An item is a block of one head's queries, with no past. Each query has a lane, so softmax needs no shuffles."""
    core = isa.bf16_core() if heads.element == BF16 and isa.lanes == LANES else FLOAT_FMA
    dot, depth, block, width = partial(isa.dot, core), core.depth, query_block(isa), heads.width
    head_bytes, words, query_heads = heads.element.size(width), width // depth, heads.kv_heads * heads.group
    blocks, last, vectors = (job.tokens + block - 1) // block, job.tokens - 1, range(0, block, LANES)
    head, first = item // blocks, (blocks - 1 - item % blocks) * block  # the longest go first
    queries, outputs, scores = stack(4 * words * block), stack(4 * width * block), stack(4 * _KEYS * block)
    keys, values = stack(4 * _KEYS * words), stack(4 * _KEYS * words)

    def query(lane: Value) -> Pointer:
        token = head // query_heads * job.tokens + minimum(first + lane, last)
        return at(job.queries) + (token * query_heads + head % query_heads) * head_bytes

    def cached(cache: Value, key: Value) -> Pointer:
        return at(cache) + (head // heads.group * job.room + minimum(key, last)) * head_bytes

    def stage(source: Pointer, row: Value) -> None:
        """A head as words, in a row of `keys`."""
        for i in range(0, words, LANES):
            part = source + heads.element.size(i * depth)
            (keys + (row * words + i) * 4).store(
                part.load(U32, LANES) if depth > 1 else load_floats(isa, heads.element, part, None)
            )

    for lane in loop(0, block):
        stage(query(lane), lane)
    for word in loop(0, words):
        for offset in vectors:
            transposed = (keys + (word + offset * words) * 4).gather(U32, iota(LANES, I64) * words)
            (queries + (word * block + offset) * 4).store(transposed)
    for position in loop(0, 4 * width * block, _VECTOR):
        (outputs + position).store(F32(0, LANES))

    def score(key: Value, offset: int) -> Pointer:
        return scores + (key * block + offset) * 4

    tops, sums = ([Variable(F32(start, LANES)) for _ in vectors] for start in (-3.4e38, 0))
    for start in loop(0, minimum(first + block, job.tokens), _KEYS):
        for key in loop(0, _KEYS):
            stage(cached(job.keys, start + key), key)
        for step in loop(0, _KEYS // depth):
            rows = [_head(isa, heads, cached(job.values, start + step * depth + i)) for i in range(depth)]
            for i, parts in enumerate(zip(*rows)):
                (values + (step * width + i * LANES) * 4).store(_words(list(parts)))
        _product(dot, scores, _KEYS, lambda key, i: keys + (key * words + i) * 4, words, queries, [None] * len(vectors))

        before = [top.value for top in tops]
        for key in loop(0, _KEYS):
            for offset, top in zip(vectors, tops):
                is_later = iota(LANES) + offset < (start + key - first).to(I32)
                scaled = where(is_later, -math.inf, score(key, offset).load(F32, LANES) * heads.scale)
                score(key, offset).store(scaled)
                top.value = maximum(top.value, scaled)
        keep = [_weight(old, top.value) for old, top in zip(before, tops)]
        for total, factor in zip(sums, keep):
            total.value *= factor
        for step in loop(0, _KEYS // depth):
            for offset, top, total in zip(vectors, tops, sums):
                weights = [_weight(score(step * depth + i, offset).load(F32, LANES), top.value) for i in range(depth)]
                score(step, offset).store(_words(weights))
                total.value += sum(weights[1:], weights[0])
        _product(dot, outputs, width, lambda i, j: values + (j * width + i) * 4, _KEYS // depth, scores, [*keep])

    for offset, total in zip(vectors, sums):
        (scores + offset * 4).store(total.value)
    for lane in loop(0, minimum(job.tokens - first, block)):
        for offset in range(0, width, LANES):
            part = (outputs + (lane + offset * block) * 4).gather(F32, iota(LANES, I64) * block)
            target = query(lane) + heads.element.size(offset)
            store_floats(isa, heads.element, target, part / (scores + lane * 4).load(F32))
