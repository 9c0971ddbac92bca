"""What Python hands the driver of attention, and what that hands its kernels. Strides are in bytes."""

from typing import Generic, NamedTuple

from mxtile.cpu.records import Word

BLOCK_ROWS = 192  # a work item has about this many pairs of a token and a head of queries
PARTIALS_BYTES = 8 << 20  # of results for ranges of keys, which wait to be merged
NO_WINDOW = 1 << 40


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Their keys and values are stored, and then the last few of them attend."""

    position: int  # of the first token in its sequence
    tokens: int
    queries: int  # how many of the tokens attend
    length: int  # of the sequence, once all its spans are stored
    table: int  # the address of the addresses of the sequence's pages
    query_at: int
    key_at: int
    value_at: int
    out_at: int
    angles_at: int


class Strides(NamedTuple, Generic[Word]):
    query_token: Word
    query_head: Word
    key_token: Word
    key_head: Word
    value_token: Word
    value_head: Word


class Pages(NamedTuple, Generic[Word]):
    """Where one layer's keys and values are."""

    table: Word  # in a job, this is the offset from each span's table
    table_stride: Word
    offset: Word  # in each page


class AttentionJob(NamedTuple):
    """Its rows are spans."""

    rotate: int  # a kernel that prepares queries and keys in place; 0 for none
    rotation: int  # the address of that kernel's record
    store: int
    attend: int
    merge: int
    spans: int
    attending_at: int  # where the number of spans whose queries attend is kept. Those come first
    kv_heads: int
    group: int
    head_bytes: int  # in a page
    out_head_bytes: int
    partial_bytes: int
    angle_bytes: int  # for each token
    window: int
    sinks: int
    sink_bytes: int
    thread_bytes: int
    relax: int
    strides: Strides[int]
    pages: Pages[int]


class SpanPlan(NamedTuple):
    """How a span's queries are cut into work items: by head, and then either by token or by range of keys."""

    stop: int  # the item after its last
    items_per_head: int
    block: int  # tokens in an item
    ranges_per_item: int
    partials: int  # for each head, a counter and then a result for each range and row; 0 if the keys are not split
    partials_per_head: int  # bytes


class Queries(NamedTuple, Generic[Word]):
    """Consecutive tokens' queries for one head of keys. Each pair of a token and a head of queries is a row."""

    start: Word
    token_stride: Word
    head_stride: Word
    tokens: Word
    position: Word  # of the first token
    window: Word
    sinks: Word
    out: Word
