"""What Python hands the drivers, and how both divide up scratch memory. Fields named for kernels are addresses."""

from typing import NamedTuple

from mxtile.cpu.records import TILE, TOTALS_STRIDE, Rows
from mxtile.formats.strips import ceil_div, round_up
from mxtile.schedule.tiles import Tiling

MAX_ROWS = 256  # in a work item

# A launch is a count of the threads that have arrived, a Launch record, and then its Stage records.
ARRIVED, LAUNCH, STAGES = 0, 64, 80

# Each stage's counters, a cache line apart.
PRESENT, PREPARING, READY, CLAIMED, FINISHED, CLOSING, RESULT, COUNTER_BYTES = range(0, 8 * 64, 64)

# Each thread's own scratch.
BUFFER_BYTES, PANEL_BYTES = 48 << 10, 512 << 10
TABLE = 0  # the address of each staged row
FACTORS = TABLE + 8 * MAX_ROWS
BUFFER = FACTORS + 4 * MAX_ROWS  # decoded weights
TOTALS = BUFFER + BUFFER_BYTES
FLOATS = TOTALS + TOTALS_STRIDE * MAX_ROWS  # outputs that await quantizing
STRIPS = FLOATS + 4 * TILE * MAX_ROWS  # a panel of weights that came unpacked
SPARE = STRIPS + PANEL_BYTES  # codes that await staging; its size depends on the rows


class Launch(NamedTuple):
    stage_count: int
    relax: int  # a function that yields the core


class Stage(NamedTuple):
    """The arguments of a driver's body, which `drivers` describes."""

    body: int
    counters: int
    job: int
    scratch: int
    rows_at: int  # where the number of rows is kept, so that one list of stages serves batches of any size
    threads: int


class Conversion(NamedTuple):
    """What happens to rows on their way to a target: either step, both, or neither."""

    quantize: int
    stage: int
    block: int  # of the codes between the two
    whole_rows: int  # whether a row's scales need all of it
    k: int  # the length of the staged rows, which says where they list their massive values


class Blocking(NamedTuple):
    """K goes in blocks whose staged inputs fit the second cache, and those in chunks whose weights fit the first."""

    rows: int  # the most in a work item
    k_block: int
    k_chunk: int
    long_rows: int  # this few fit the cache with a longer block, which reads the weights in longer runs
    long_block: int
    short_chunk: int  # for rows so few that memory is their limit: it spreads decoding, and so prefetching, evenly


class Product(NamedTuple):
    """Weights, with the kernels that multiply by them and finish the sums."""

    multiply: int
    multiply_folded: int
    multiply_row_major: int  # takes the place of the two above, and of `pack`, unless it is 0
    add_massive: int  # 0 if the inputs list no massive values
    pack: int
    finish: int
    k: int
    height: int  # rows of each weight matrix
    halves: int  # 2 if gate and up are its halves
    adjacent: int  # 2 if they alternate
    column_factors: int
    bias_size: int  # bytes in each value of a bias
    out_size: int  # bytes in each value that `finish` writes
    strips: int  # 0 if the weights are not packed
    folds: int
    matrix_strips: int
    strip_bytes: int  # when not packed, of the strips in a thread's scratch
    zeros_at: int
    codes_at: int
    code_bits: int
    scale_bits: int
    block: int
    transposed: int
    blocking: Blocking
    source: Rows[int]  # of weights that are not packed
    output: Conversion


class Layer(NamedTuple):
    gate_up: int  # the address of a Product
    down: int
    gate_up_bias: int
    down_bias: int
    combine: int
    experts: int
    token_bytes: int  # in a row of x or of the output
    weight_bytes: int  # in a routing weight
    x_bytes: int  # in a staged token
    h_bytes: int  # in a staged intermediate
    float_bytes: int  # in an intermediate that waits for its whole row
    y_bytes: int  # in a route's output
    thread_bytes: int
    relax: int
    input: Conversion
    first: Tiling
    second: Tiling


class MoeJob(NamedTuple):
    layer: int
    top_k: int
    x: int
    quantized: int  # whether `x` is the address of a Rows record of tokens that need only staging
    ids: int
    weights: int
    out: int
    first: int  # token of this chunk


class MoeScratch(NamedTuple):
    ends: int  # of each expert's rows
    positions: int  # each slot's row
    tokens: int  # each row's token
    runs: int
    counters: int
    x: int
    h: int
    floats: int
    y: int
    threads: int
    end: int


class Run(NamedTuple):
    """The tiles of one expert's first or second product."""

    stop: int  # the item after its last
    start: int
    second: int
    expert: int
    row: int
    rows: int
    counters: int  # of finished tiles of the first product, for each row of tiles


def moe_scratch(base: int, layer: Layer, threads: int, tokens: int, top_k: int) -> MoeScratch:
    routes, experts = round_up(tokens * top_k, 8), round_up(layer.experts + 1, 8)
    positions = base + 8 * experts
    runs = positions + 16 * routes
    counters = runs + 128 * experts
    own = counters + 64 * (experts + routes // layer.first.tile_m)
    y = own + threads * layer.thread_bytes
    floats = y + routes * layer.y_bytes
    h = floats + routes * layer.float_bytes
    x = h + routes * layer.h_bytes
    end = x + tokens * layer.x_bytes
    return MoeScratch(base, positions, positions + 8 * routes, runs, counters, x, h, floats, y, own, end)


class Setup(NamedTuple):
    """A product of one shape. Places in scratch are offsets from its start."""

    add: int  # sums two tiles of totals
    relax: int
    m: int  # rows of the inputs
    staged: int  # 0 if each item stages its own inputs, in its thread's scratch at `own_staged`
    own_staged: int
    staged_bytes: int  # in a row
    group_bytes: int
    counters: int  # how many: one for each worker's queue, then one for each tile in the workspace
    partials: int
    partial_bytes: int
    floats: int  # outputs that wait for their whole row
    threads: int
    thread_bytes: int
    input: Conversion
    tiling: Tiling


class Wave(NamedTuple):
    """Items whose partial sums fit the workspace together."""

    start: int
    stop: int
    first_cut: int  # the tile whose sums come first there


class MatmulJob(NamedTuple):
    setup: int
    product: int
    bias: int
    groups: int  # the address of Group records; 0 for one matrix
    group_count: int
    wave: Wave
    a: Rows[int]
    out: Rows[int]


class Group(NamedTuple):
    first_tile: int
    a_row: int
    out_row: int
    rows: int
    matrix: int
    bias_row: int


class RowsPlan(NamedTuple):
    """How a kernel is run over whole matrices of one shape."""

    kernel: int
    columns: int
    width: int  # columns in a work item
    band: int  # rows in an item, counted from the top of each of the target's matrices; 0 for any
    epilogue: int  # a kernel that turns the source into the float32 rows that `kernel` reads; 0 for none
    step: int  # how many of those rows a thread holds at once
    float_bytes: int  # in each


class RowsJob(NamedTuple):
    """A kernel that needs more than a source and a target finds its own record right after this one."""

    plan: RowsPlan
    source: Rows[int]
    target: Rows[int]


def batch_rows(columns: int) -> int:
    """How many rows to convert at once."""
    return min(64, ceil_div(1 << 14, max(columns, 1)))


def spare_bytes(columns: int) -> int:
    """Enough for `batch_rows` rows of codes, a scale for each code, and a factor."""
    return batch_rows(columns) * (8 * round_up(columns, 16) + 64)
