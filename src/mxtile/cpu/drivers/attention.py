"""Attention over a ragged batch: store the new keys and values in their pages, then let the queries attend.

With few queries, threads share the keys instead, as Stream-K shares a product's K. Whoever finishes a head's last range
merges them all in ascending order, which is what a thread that took them all would have done.
"""

from mxtile.cpu.attention_jobs import BLOCK_ROWS, PARTIALS_BYTES, AttentionJob, Pages, Queries, Span, SpanPlan
from mxtile.cpu.drivers.native import add, call, native, read, wait, word, write
from mxtile.cpu.jobs import CLAIMED, PREPARING, READY
from mxtile.cpu.pages import BAND, PAGE, RANGE
from mxtile.formats.strips import LINE, ceil_div

_SPAN_BYTES = 8 * len(Span._fields)
_ITEMS_PER_THREAD = 4  # enough that the threads finish together


def work(counters: int, address: int, scratch: int, spans: int, thread: int, threads: int) -> None:
    job = read(AttentionJob, address)
    own = scratch + thread * job.thread_bytes
    partials = scratch + threads * job.thread_bytes
    plans = partials + PARTIALS_BYTES

    # Item 0 plans the attending, while each of the others stores a band of keys.
    item = add(counters + PREPARING, 1)
    if item == 0:
        _plan(address, plans, partials, threads)
        add(counters + READY, 1)
        item = add(counters + PREPARING, 1)
    start = 1
    for number in range(spans):
        span = read(Span, job.spans + number * _SPAN_BYTES)
        stop = start + ceil_div(span.position + span.tokens, BAND) - span.position // BAND
        while item < stop:
            _store(address, number, span.position // BAND + item - start)
            add(counters + READY, 1)
            item = add(counters + PREPARING, 1)
        start = stop
    wait(counters + READY, start, job.relax)

    item = add(counters + CLAIMED, 1)
    start = 0
    for number in range(word(job.attending_at)):
        plan = read(SpanPlan, plans + number * LINE)
        while item < plan.stop:
            _attend(address, number, plan, item - start, own)
            item = add(counters + CLAIMED, 1)
        start = plan.stop


@native
def _ranges(position: int, tokens: int, window: int) -> tuple[int, int]:
    """Return the first range of keys that these tokens see, and the one after their last."""
    return max(position - window + 1, 0) // RANGE, ceil_div(position + tokens, RANGE)


@native
def _plan(address: int, plans: int, partials: int, threads: int) -> None:
    job = read(AttentionJob, address)
    spans = word(job.attending_at)
    wanted = 1 if threads == 1 else ceil_div(_ITEMS_PER_THREAD * threads, max(spans, 1) * job.kv_heads)  # for each head
    tallest = max(BLOCK_ROWS // job.group, 1)
    stop = 0
    free = partials
    for number in range(spans):
        span = read(Span, job.spans + number * _SPAN_BYTES)
        first, last = _ranges(span.position + span.tokens - span.queries, span.queries, job.window)
        ranges = last - first
        size = LINE + ranges * span.queries * job.group * job.partial_bytes
        fits = span.queries <= tallest and free + job.kv_heads * size <= partials + PARTIALS_BYTES
        if span.queries and wanted > 1 and ranges > 1 and fits:
            each = ceil_div(ranges, wanted)
            items = ceil_div(ranges, each)
            stop += job.kv_heads * items
            write(plans + number * LINE, SpanPlan(stop, items, span.queries, each, free, size))
            for _ in range(job.kv_heads):
                write(free, 0)
                free += size
        else:
            block = min(tallest, max(ceil_div(span.queries, wanted), 8))
            items = ceil_div(span.queries, block)
            stop += job.kv_heads * items
            write(plans + number * LINE, SpanPlan(stop, items, block, ranges, 0, 0))


@native
def _store(address: int, number: int, band: int) -> None:
    job = read(AttentionJob, address)
    span = read(Span, job.spans + number * _SPAN_BYTES)
    position = max(band * BAND, span.position)
    tokens = min((band + 1) * BAND, span.position + span.tokens) - position
    skipped = position - span.position
    keys = span.key_at + skipped * job.strides.key_token
    values = span.value_at + skipped * job.strides.value_token
    if job.rotate:
        queries = span.query_at + skipped * job.strides.query_token if number < word(job.attending_at) else 0
        call(job.rotate, tokens, queries, keys, span.angles_at + skipped * job.angle_bytes, job.rotation)
    page = word(span.table + job.pages.table + position // PAGE * job.pages.table_stride) + job.pages.offset
    call(job.store, tokens, keys, values, job.strides, page, position % PAGE, position + tokens == span.length)


@native
def _attend(address: int, number: int, plan: SpanPlan, item: int, own: int) -> None:
    job = read(AttentionJob, address)
    span = read(Span, job.spans + number * _SPAN_BYTES)
    head = item // plan.items_per_head
    part = item % plan.items_per_head
    token = 0 if plan.partials else (plan.items_per_head - 1 - part) * plan.block  # the longest go first
    queries = Queries(
        start=span.query_at + token * job.strides.query_token + head * job.group * job.strides.query_head,
        token_stride=job.strides.query_token,
        head_stride=job.strides.query_head,
        tokens=min(plan.block, span.queries - token),
        position=span.position + span.tokens - span.queries + token,
        window=job.window,
        sinks=job.sinks + head * job.group * job.sink_bytes,
        out=span.out_at + (token * job.kv_heads + head) * job.group * job.out_head_bytes,
    )
    pages = Pages(span.table + job.pages.table, job.pages.table_stride, job.pages.offset + head * job.head_bytes)
    first, last = _ranges(queries.position, queries.tokens, job.window)
    if not plan.partials:
        call(job.attend, queries, pages, first, last, 0, own)
        return
    counter = plan.partials + head * plan.partials_per_head
    skipped = part * plan.ranges_per_item
    results = counter + LINE + skipped * queries.tokens * job.group * job.partial_bytes
    call(job.attend, queries, pages, first + skipped, min(first + skipped + plan.ranges_per_item, last), results, own)
    if add(counter, 1) == plan.items_per_head - 1:
        call(job.merge, queries, last - first, counter + LINE, own)
