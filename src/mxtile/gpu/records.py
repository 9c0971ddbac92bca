"""What kernels are told. Dataclasses are fixed when a kernel is compiled, and named tuples hold its arguments."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from mxtile.formats.elements import Element, Integer, Minifloat, Plain, PowerOfTwo


@dataclass(frozen=True)
class Number:
    """An element type, as the constants that its family's code needs. Any other family goes through a table."""

    family: str  # "plain", "integer", "minifloat", "power" or "table"
    bits: int
    name: str = ""  # of a plain type
    largest: float = 0.0
    max_exponent: int = 0
    lowest: int = 0
    step: float = 1.0
    sign_bit: int = 0
    mantissa_bits: int = 0
    bias: int = 0
    special: int = 0  # the first magnitude that is not finite, if any


@cache
def number(element: Element) -> Number:
    if isinstance(element, Plain):
        return Number("plain", element.bits, element.name)
    if isinstance(element, PowerOfTwo):
        return Number("power", element.bits)
    size: dict[str, Any] = {"bits": element.bits, "largest": element.max, "max_exponent": element.max_exponent}
    if isinstance(element, Integer):
        return Number("integer", **size, lowest=element.lowest, step=element.step)
    if isinstance(element, Minifloat):
        special = next((code for code, value in enumerate(element.values) if not math.isfinite(value)), 0)
        fields = {name: getattr(element, name) for name in ("sign_bit", "mantissa_bits", "bias")}
        return Number("minifloat", **size, **fields, special=special)
    return Number("table", **size)


@dataclass(frozen=True)
class Layout:
    """How a stack of matrices is stored."""

    element: Number
    scale: Number | None = None
    block_rows: int = 1  # rows and columns that share a scale; 0 for all
    block: int = 0
    nibbles_down: bool = False  # a byte of 4-bit codes holds two rows, not two columns
    part: str = "whole"  # of each scale that counts: or its "exponent", or its "mantissa"


class Operand(NamedTuple):
    """Where a stack of matrices is. Strides count items, and zero points lie as the scales do."""

    codes: Any
    matrix_stride: Any
    row_stride: Any
    column_stride: Any
    scales: Any = None
    zeros: Any = None
    scale_matrix_stride: Any = 0
    scale_row_stride: Any = 0
    scale_column_stride: Any = 0
    factors: Any = None  # global scales, each for a run of `factor_rows` rows
    factor_stride: Any = 0
    factor_rows: Any = 1
    table: Any = None  # of an element in the "table" family
    shifts: Any = None  # 0, 8, 16 and 24, if the aligned word around any scale or zero point may be read


@dataclass(frozen=True)
class Order:
    """The order of K in which weights come out of their 32-bit words without moving between threads.

    A tensor core gives each of four threads `lanes` adjacent values in turn. Here each thread decodes its own quarter
    of a `group` of values, and a word gives `registers` registers, where register r holds values r, r + registers and
    so on. A sum does not care about the order, so the inputs are put in this one and the weights stay as they are.
    """

    group: int
    registers: int
    lanes: int

    @property
    def per_word(self) -> int:
        return self.registers * self.lanes

    @property
    def words(self) -> int:
        """Of each thread, in a group."""
        return self.group // (4 * self.per_word)


@dataclass(frozen=True)
class Output:
    """What is done with float32 values on their way to memory."""

    layout: Layout  # its element is what they are rounded to, in blocks if it has a scale
    rule: str = "floor"  # or "given": the scales are there already
    rounding: str = "nearest"
    own_factors: bool = False  # each row picks its global scale
    staged: str = ""  # the type in which a product reads them, if they are not stored as codes
    folded: bool = False  # staged values include their scales
    terms: int = 1  # staged values are sums of this many bfloat16 numbers, a row's length apart
    order: Order | None = None

    @property
    def padding(self) -> int:
        """Staged rows are filled with zeros to a multiple of this."""
        return self.order.group if self.order else 16 if self.staged else 1


@dataclass(frozen=True)
class Pairing:
    """How two operands meet on the tensor cores.

    An operand's scales are multiplied in "before" the dot, after each "step" along K, or at the "end".
    """

    dot: str  # "int8", "fp8", "fp16" or "bf16"
    reading: str  # of the weights: "direct" to the tensor cores, decoded from "words", or value by value ("gather")
    a_scaling: str
    w_scaling: str
    a_terms: int = 1  # bfloat16 numbers that add up to a value
    w_terms: int = 1
    step_divides: int = 0  # steps must divide this, unless it is 0
    integer_totals: bool = False
    promoted: bool = False  # each step is summed from zero, then added to the totals
    early_exponents: bool = False  # the exponents of the inputs' scales go in before the dot all the same
    guarded: bool = False  # an infinity may meet a low term that is zero


@dataclass(frozen=True)
class Block:
    """What a program holds at once: `panels` accumulators of `m` inputs by `n` rows of weights."""

    m: int
    n: int
    step: int
    warps: int
    resident: int  # programs that share a multiprocessor
    panels: int = 1
    inputs_left: bool = False  # of the dots. Only that side may come from registers, and only the other be narrow.
    short_m: int = 0  # tiles with no more rows than this take a smaller accumulator

    def width(self, gated: bool) -> int:
        """Columns of output in an accumulator."""
        return self.n // 2 if gated and self.panels == 1 else self.n


@dataclass(frozen=True)
class Term:
    """An expression in an activation's inputs."""

    operation: str
    left: "Term | None" = None
    right: "Term | None" = None
    constant: float = 0.0


@dataclass(frozen=True)
class Epilogue:
    activation: Term | None = None
    gated: bool = False
    adjacent: bool = False  # gate and up alternate, instead of filling a half each
    accumulates: bool = False


@dataclass(frozen=True)
class Grid:
    """The fields of a `Tiling` that do not change with the size of the product."""

    tile_m: int
    tile_n: int
    order: int
    band: int
    edge_m: int
    edge_m_size: int
    edge_n: int
    edge_n_size: int
    parts_m: int
    parts_n: int
    align_m: int
    align_n: int


@dataclass(frozen=True)
class Product:
    pairing: Pairing
    a: Layout
    w: Layout
    block: Block
    stages: int
    order: Order | None
    epilogue: Epilogue
    output: Output
    tiling: Grid
    cuts: bool  # some tiles are cut into parts
    splits_k: bool
    one_w_scale: bool  # all the rows of a panel lie in one block
    hopper: bool
    routing: str = ""  # rows are "gathered" from tokens, or "scattered" to routes

    @property
    def width(self) -> int:
        return self.block.width(self.epilogue.gated)


class Run(NamedTuple):
    """The rows that meet one matrix of weights. A table has one of these for each row of tiles."""

    first: Any  # its first row of tiles
    rows: Any
    a_matrix: Any
    a_row: Any
    out_row: Any
    w_matrix: Any
    bias_row: Any


RUN_WORDS = 8  # int32 in an entry of that table. Entry 0 holds the number of entries after it.


class Panel(NamedTuple):
    """The rows of an operand that a tile multiplies. Those that are not `present` repeat one that is."""

    matrix: Any
    row: Any  # the first
    rows: Any
    present: Any
    length: Any  # of a row, in items


class Place(NamedTuple):
    """Where a tile of output goes."""

    matrix: Any
    rows: Any
    present: Any
    column: Any
    end: Any  # of the columns to write
    length: Any  # of a staged row, with its padding


@dataclass(frozen=True)
class Conversion:
    """A copy from one layout to another, in tiles of `rows` by `columns`."""

    source: Layout
    scaled: bool  # whether block scales are multiplied in, and global scales after them
    factored: bool
    output: Output
    rows: int
    columns: int

    @property
    def whole_blocks(self) -> bool:
        """Whether a tile is all that is needed to quantize it."""
        layout = self.output.layout
        return (
            not layout.scale or self.output.rule == "given" or (layout.block > 0 and self.columns % layout.block == 0)
        )

    @property
    def whole_rows(self) -> bool:
        """Whether a program takes its rows from end to end, instead of one tile."""
        return self.output.own_factors or not self.whole_blocks


class Job(NamedTuple):
    """A product's tensors. Lengths are those of rows, in items."""

    a: Operand
    w: Operand
    out: Operand
    a_length: Any
    w_length: Any
    out_length: Any
    n: Any  # columns of output, without padding
    bias: Any
    bias_stride: Any
    runs: Any
    routes: Any  # token · top_k + slot, by expert
    top_k: Any
    partials: Any  # for tiles cut along K, the sums of each part
    arrivals: Any  # and how many parts have finished


class Boxes(NamedTuple):
    """Descriptors that fetch a step of consecutive rows, or None. Triton 3.6 cannot launch with one in a tuple."""

    a: Any
    w: Any


class Tile(NamedTuple):
    """A work item. Its rows count from the start of its run."""

    run: Run
    row: Any
    rows: Any
    column: Any
    columns: Any
    k: Any
    depth: Any
    slot: Any  # in the workspace, or negative if it is whole
    part: Any
