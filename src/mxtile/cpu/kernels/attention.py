"""Causal attention over paged keys and values, for any number of queries.

Attention is two products, whose rows are pairs of a token and a head of queries. A tile of rows takes a range of keys
at a time: it finds their scores, their softmax within the range, and the weighted sum of their values. Those partial
results are merged in ascending order. A key that a row cannot see adds exactly zero, so its result does not depend on
the rows beside it, nor on which thread took a range.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from mxtile.cpu.attention_jobs import BLOCK_ROWS, Pages, Queries
from mxtile.cpu.isa import Isa
from mxtile.cpu.isa.cores import FLOAT_FMA
from mxtile.cpu.jit.flow import Index, Pointer, Variable, at, loop, stack, sweep, when
from mxtile.cpu.jit.vector import F32, I32, I64, U32, Value, fma, iota, maximum, minimum, where
from mxtile.cpu.kernels import functions, numerics
from mxtile.cpu.kernels.rows import LANES, across, load, load_floats, prefetch, store_floats
from mxtile.cpu.pages import BAND, PAGE, RANGE, STEP_BYTES, Heads
from mxtile.formats.elements import BF16, FP32, Element
from mxtile.formats.strips import LINE, round_up

_LOG2_E = 1 / math.log(2)
_NO_SCORE = -3.0e38  # the top score of a row that has seen no key. Unlike minus infinity, it can be subtracted
_SCORE_STRIDE = 4 * RANGE + LINE  # bytes between rows


class Scoring(NamedTuple):
    """How products of queries and keys become weights."""

    scale: float
    soft_cap: float | None = None
    sinks: Element | None = None  # the type of each head's further score, which takes weight but has no value


def _query_bytes(heads: Heads) -> int:
    return round_up(4 * heads.key_width, LINE)


def thread_bytes(heads: Heads) -> int:
    """Return the scratch for a work item: its rows' queries, then their results so far."""
    return max(BLOCK_ROWS, heads.group) * (_query_bytes(heads) + heads.partial_bytes)


class _Results:
    """Each row's result for the ranges that have been merged. Scores are in powers of two."""

    def __init__(self, isa: Isa, heads: Heads, scoring: Scoring, queries: Queries[Value], own: Pointer) -> None:
        self.isa = isa
        self.heads = heads
        self.scoring = scoring
        self.queries = queries
        self.rows = queries.tokens * heads.group
        self.start = own + self.rows * _query_bytes(heads)
        self.top_at = 4 * heads.padded_value_width
        self.total_at = self.top_at + 4

    def begin(self) -> None:
        sinks = self.scoring.sinks
        for row in loop(0, self.rows):
            result = self.start + row * self.heads.partial_bytes
            result.store(F32(0, self.heads.padded_value_width))
            top = F32(_NO_SCORE)
            if sinks:
                sink = at(self.queries.sinks) + row % self.heads.group * sinks.size(1)
                top = maximum(load_floats(self.isa, sinks, sink, None, lanes=0) * _LOG2_E, _NO_SCORE)
            (result + self.top_at).store(top)
            (result + self.total_at).store(where(top.equals(_NO_SCORE), F32(0), 1.0))

    def merge(self, first: Index, rows: Value, partials: Pointer) -> None:
        for row in loop(0, rows):
            result = self.start + (row + first) * self.heads.partial_bytes
            partial = partials + row * self.heads.partial_bytes
            old_top = (result + self.top_at).load(F32)
            new_top = (partial + self.top_at).load(F32)
            smaller = functions.exp2_of_negative(-abs(old_top - new_top), degree=6)
            old_weight = where(old_top >= new_top, 1.0, smaller)
            new_weight = where(old_top >= new_top, smaller, 1.0)
            (result + self.top_at).store(maximum(new_top, old_top))
            for offset, lanes in (*((i, LANES) for i in range(0, self.top_at, 4 * LANES)), (self.total_at, 0)):
                kept = (result + offset).load(F32, lanes) * old_weight
                (result + offset).store(fma((partial + offset).load(F32, lanes), new_weight, kept))

    def write(self) -> None:
        heads = self.heads
        head_bytes = heads.element.size(heads.value_width)
        for row in loop(0, self.rows):
            result = self.start + row * heads.partial_bytes
            factor = 1.0 / (result + self.total_at).load(F32)
            head = row // heads.group * (heads.kv_heads * heads.group) + row % heads.group
            out = at(self.queries.out) + head * head_bytes

            def piece(
                i: Value, count: Value | None, result: Pointer = result, out: Pointer = out, by: Value = factor
            ) -> None:
                values = (result + i * 4).load(F32, LANES) * by
                store_floats(self.isa, heads.element, out + i * heads.element.size(1), values, count)

            sweep(0, heads.value_width, LANES, piece)


class _Tile:
    """A few rows, whose sums fit the registers, over one range of keys."""

    def __init__(self, isa: Isa, heads: Heads, scoring: Scoring, queries: Queries[Value], pages: Pages[Value]) -> None:
        self.isa = isa
        self.heads = heads
        self.scoring = scoring
        self.queries = queries
        self.pages = pages
        self.core = isa.bf16_core() if heads.element == BF16 else FLOAT_FMA
        self.most_rows = 8 if isa.registers >= 32 else 6
        self.scores = stack(self.most_rows * _SCORE_STRIDE)
        self.key_steps = heads.key_width // heads.depth

    def stage_queries(self, staged: Pointer) -> None:
        """Put each row's query in the type that the dot instruction takes."""
        heads = self.heads
        queries = self.queries
        for row in loop(0, queries.tokens * heads.group):
            source = (
                at(queries.start) + row // heads.group * queries.token_stride + row % heads.group * queries.head_stride
            )
            target = staged + row * _query_bytes(heads)

            def piece(i: Value, count: Value | None, source: Pointer = source, target: Pointer = target) -> None:
                if self.core == FLOAT_FMA:
                    values = load_floats(self.isa, heads.element, source + i * heads.element.size(1), count)
                else:
                    values = load(self.isa, source + i * 4, U32, LANES, count)
                (target + i * 4).store(values)

            sweep(0, heads.key_width // self.core.depth, LANES, piece)

    def _visible(self, row: Value, start: Value) -> tuple[Value, Value]:
        """Return the keys that a row sees of the range at `start`, counted from there. There may be none."""
        after = self.queries.position + row // self.heads.group + 1 - start
        return minimum(maximum(after - self.queries.window, 0), RANGE), minimum(maximum(after, 0), RANGE)

    def _page(self, key: Value) -> Pointer:
        return (at(self.pages.table) + key // PAGE * self.pages.table_stride).follow() + self.pages.offset

    def _key_band(self, key: Value) -> Value:
        """Return the address of the first step of the band that holds this key."""
        return self._page(key).address() + key % PAGE // BAND * (self.key_steps * STEP_BYTES)

    def _value_band(self, key: Value, channel: Index) -> Value:
        """Return the address of the first step of the band that holds this channel, in this key's page."""
        band_bytes = PAGE // self.heads.depth * STEP_BYTES
        return self._page(key).address() + self.heads.key_bytes + channel // BAND * band_bytes

    def _by_height(self, rows: Value) -> Iterator[tuple[int, int]]:
        """Like `loop`, but the body is emitted for each number of rows. It also gets the registers for each row."""
        for height in range(1, self.most_rows + 1):
            with when(rows.equals(height)):
                yield height, min(4 if height <= 2 else 2, BAND // self.isa.lanes)

    def _multiply(
        self, sums: list[list[Variable]], left: Pointer, stride: int, band: Pointer, steps: Index, ahead: Value
    ) -> None:
        """Add rows of `left` times steps of a band, and prefetch the band that is read next, `ahead` bytes on."""
        isa = self.isa
        words_per_step = self.heads.depth // self.core.depth
        for step in loop(0, steps):
            line = band + step * STEP_BYTES
            prefetch(line + ahead, 4 * isa.lanes * len(sums[0]))
            words = [(line + 4 * isa.lanes * i).load(U32, isa.lanes) for i in range(len(sums[0]))]
            for part in range(words_per_step):
                if words_per_step == 2:
                    columns = [numerics.decode_pair(isa, self.heads.element, word)[part] for word in words]
                else:
                    columns = words
                for r, row in enumerate(sums):
                    word = (left + r * stride + (step * words_per_step + part) * 4).load(U32).splat(isa.lanes)
                    for total, value in zip(row, isa.dots(self.core, [each.value for each in row], columns, word)):
                        total.value = value

    def _zeros(self, height: int, vectors: int) -> list[list[Variable]]:
        return [[Variable(F32(0, self.isa.lanes)) for _ in range(vectors)] for _ in range(height)]

    def _score(self, rows: Value, staged: Pointer, start: Value, low: Value, high: Value) -> None:
        isa = self.isa
        scale, cap, _ = self.scoring
        for height, vectors in self._by_height(rows):
            for key in loop(low, high, vectors * isa.lanes):
                band = self._key_band(start + key)
                next_keys = self._key_band(start + minimum(key + BAND, high - 1))
                following = where(key + BAND < high, next_keys, self._value_band(start + low, 0))
                sums = self._zeros(height, vectors)
                columns = at(band) + key % BAND * 4
                self._multiply(sums, staged, _query_bytes(self.heads), columns, self.key_steps, following - band)
                for r, row in enumerate(sums):
                    for i, total in enumerate(row):
                        score = total.value * (scale / cap if cap else scale * _LOG2_E)
                        (self.scores + r * _SCORE_STRIDE + (key + i * isa.lanes) * 4).store(score)
        if cap:
            for number in loop(0, rows):
                for key in loop(low, high, BAND):
                    scores = self.scores + number * _SCORE_STRIDE + key * 4
                    scores.store(functions.tanh(scores.load(F32, BAND)) * (cap * _LOG2_E))

    def _weigh(self, first: Value, rows: Value, start: Value, low: Value, high: Value, partials: Pointer) -> None:
        """Turn scores into weights in place, and leave each row's top score and total weight in its partial result."""
        top_at = 4 * self.heads.padded_value_width
        for r in loop(0, rows, never_empty=True):
            scores = self.scores + r * _SCORE_STRIDE
            row_low, row_high = self._visible(first + r, start)
            with when((row_low > low) | (row_high < high), likely=False):
                for key in loop(low, high, LANES):
                    keys = iota(LANES) + key.to(I32)
                    is_seen = (keys >= row_low.to(I32)) & (keys < row_high.to(I32))
                    (scores + key * 4).store(where(is_seen, (scores + key * 4).load(F32, LANES), -math.inf))
            tops = Variable(F32(_NO_SCORE, BAND))
            for key in loop(low, high, BAND):
                tops.value = maximum(tops.value, (scores + key * 4).load(F32, BAND))
            (partials + r * self.heads.partial_bytes + top_at).store(across(tops.value, maximum))
        degree = 6 if self.heads.element == FP32 else 4
        for r in loop(0, rows, never_empty=True):
            scores = self.scores + r * _SCORE_STRIDE
            top = partials + r * self.heads.partial_bytes + top_at
            largest = top.load(F32)
            totals = Variable(F32(0, BAND))
            for key in loop(low, high, BAND):
                weights = functions.exp2_of_negative((scores + key * 4).load(F32, BAND) - largest, degree)
                totals.value += weights
                (scores + key * (4 // self.core.depth)).store(
                    weights if self.core == FLOAT_FMA else self.isa.to_bfloat16(weights)
                )
            (top + 4).store(across(totals.value))

    def _sum(self, rows: Value, start: Value, low: Value, high: Value, following: Value, partials: Pointer) -> None:
        """Values are read only as far as some row sees. `following` is the band of keys that is read after them."""
        isa = self.isa
        heads = self.heads
        width = heads.padded_value_width
        for height, vectors in self._by_height(rows):
            for channel in loop(0, width, vectors * isa.lanes, never_empty=True):
                sums = self._zeros(height, vectors)
                for key in loop(low // PAGE * PAGE, high, PAGE):
                    band = self._value_band(start + key, channel)
                    next_page = self._value_band(start + minimum(key + PAGE, high - 1), channel)
                    next_channels = self._value_band(start + low, channel + BAND)
                    next_band = where(
                        key + PAGE < high, next_page, where(channel + BAND < width, next_channels, following)
                    )
                    skipped = maximum(low - key, 0) // heads.depth
                    steps = (minimum(high - key, PAGE) + heads.depth - 1) // heads.depth - skipped
                    columns = at(band) + skipped * STEP_BYTES + channel % BAND * 4
                    weights = self.scores + (key + skipped * heads.depth) * (4 // self.core.depth)
                    self._multiply(sums, weights, _SCORE_STRIDE, columns, steps, next_band - band)
                for r, row in enumerate(sums):
                    for i, total in enumerate(row):
                        (partials + r * heads.partial_bytes + (channel + i * isa.lanes) * 4).store(total.value)

    def run(self, first: Value, rows: Value, staged: Pointer, start: Value, partials: Pointer) -> None:
        """Write the partial results of these rows, for the range of keys at `start`."""
        low = self._visible(first, start)[0]
        high = self._visible(first + rows - 1, start)[1]
        low = where(low < high, low, RANGE)  # with nothing to see, every loop is empty
        band_low = low // BAND * BAND
        band_high = (high + BAND - 1) // BAND * BAND
        # The next tile reads this range again, and after the last comes the next range.
        is_last = first + rows >= self.queries.tokens * self.heads.group
        last_key = self.queries.position + self.queries.tokens - 1
        following = self._key_band(minimum(start + where(is_last, I64(RANGE), band_low), last_key))
        self._score(rows, staged + first * _query_bytes(self.heads), start, band_low, band_high)
        self._weigh(first, rows, start, band_low, band_high, partials)
        self._sum(rows, start, low, high, following, partials)


def attend(
    isa: Isa,
    heads: Heads,
    scoring: Scoring,
    queries: Queries[Value],
    pages: Pages[Value],
    first_range: Value,
    stop_range: Value,
    partials: Value,
    own: Pointer,
) -> None:
    """Write the output of these queries; or if `partials` is not 0, leave there a result for each range and row."""
    tile = _Tile(isa, heads, scoring, queries, pages)
    results = _Results(isa, heads, scoring, queries, own)
    held = stack(tile.most_rows * heads.partial_bytes)
    is_whole = partials.equals(0)
    tile.stage_queries(own)
    with when(is_whole):
        results.begin()
    for number in loop(first_range, stop_range):
        for row in loop(0, results.rows, tile.most_rows):
            rows = minimum(results.rows - row, tile.most_rows)
            left = partials + ((number - first_range) * results.rows + row) * heads.partial_bytes
            target = at(where(is_whole, held.address(), left))
            tile.run(row, rows, own, number * RANGE, target)
            with when(is_whole):
                results.merge(row, rows, target)
    with when(is_whole):
        results.write()


def merge(
    isa: Isa, heads: Heads, scoring: Scoring, queries: Queries[Value], ranges: Value, partials: Pointer, own: Pointer
) -> None:
    """Write the output of queries whose ranges were shared among threads."""
    results = _Results(isa, heads, scoring, queries, own)
    results.begin()
    for number in loop(0, ranges):
        results.merge(0, results.rows, partials + number * results.rows * heads.partial_bytes)
    results.write()
