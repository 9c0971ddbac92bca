"""The tuples in which kernels take their arguments, and pass them on."""

from typing import Any, NamedTuple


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
