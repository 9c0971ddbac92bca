"""Records of 64-bit words that pass between Python, the drivers and the kernels. Address 0 means absent."""

from typing import Generic, NamedTuple, TypeVar

from mxtile.formats.strips import STRIP

Word = TypeVar("Word")

PANEL = 4 * STRIP  # output columns that the main loop computes at once
TILE = 4 * PANEL  # columns of accumulators in a work item
TOTALS_STRIDE = 4 * TILE + 64  # bytes between their rows; a power of two would crowd a few cache sets
GROUP = 128  # values of K that are staged together, and the most that are summed before they are scaled


class Rows(NamedTuple, Generic[Word]):
    """A position in a stack of row-major matrices, plain or quantized."""

    codes: Word
    stride: Word  # bytes between rows of codes
    scales: Word
    zeros: Word
    factors: Word  # float32: each row's global scale
    blocks: Word  # scales in a row of scales
    height: Word  # rows in each matrix
    block_rows: Word  # rows that share a row of scales
    row: Word
    column: Word


class Panel(NamedTuple, Generic[Word]):
    """Consecutive strips of packed weights. The addresses are those of the first strip's planes at K = 0."""

    codes: Word
    scales: Word
    zeros: Word
    stride: Word  # bytes between strips
    columns: Word


class Strips(NamedTuple, Generic[Word]):
    """Where packing puts a stack of matrices. The addresses of the planes are those of the very first strip."""

    codes: Word
    scales: Word
    zeros: Word
    stride: Word  # bytes between strips
    folds: Word  # a byte for each strip, which says whether its scales fold


class Routes(NamedTuple, Generic[Word]):
    """Which outputs of experts make up each token's, and with what weights."""

    top_k: Word
    positions: Word  # int64 [tokens, top_k]: a row of the outputs, or -1 for none
    weights: Word  # [tokens, top_k]


class Scaling(NamedTuple, Generic[Word]):
    """What an epilogue that runs alone applies to its sums."""

    row_factors: Word
    column_factors: Word
    bias: Word


class Ahead(NamedTuple, Generic[Word]):
    """Memory to prefetch: runs of `size` bytes."""

    start: Word
    size: Word
    stride: Word
    runs: Word


class Accumulators(NamedTuple, Generic[Word]):
    """What an epilogue reads. Arrays start at the tile's first row or column."""

    totals: Word
    stride: Word
    second_totals: Word  # columns from a gated product's first half to its second, in `totals`
    second_column: Word  # and in `column_factors` and `bias`
    row_factors: Word
    column_factors: Word
    bias: Word
