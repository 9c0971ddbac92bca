"""From sums to values: scales, bias and activation."""

import triton
import triton.language as tl

from mxtile.gpu.kernels.numerics import inline, narrow, widen


@inline
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the closed form cancels, so the series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0))


@inline
def evaluate(TERM: tl.constexpr, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    LEFT: tl.constexpr = TERM.left
    RIGHT: tl.constexpr = TERM.right
    x = first if LEFT is None else evaluate(LEFT, first, second)
    y = first if RIGHT is None else evaluate(RIGHT, first, second)
    if TERM.operation == "first":
        result = first
    elif TERM.operation == "second":
        result = second
    elif TERM.operation == "constant":
        result = tl.full((), TERM.constant, tl.float32)
    elif TERM.operation == "add":
        result = x + y
    elif TERM.operation == "multiply":
        result = x * y
    elif TERM.operation == "clamp_max":
        result = tl.where(x > y, y, x)
    elif TERM.operation == "clamp_min":
        result = tl.where(x < y, y, x)
    elif TERM.operation == "sigmoid":
        result = 1.0 / (1.0 + tl.exp(-x))
    elif TERM.operation == "tanh":
        result = _tanh(x)
    else:
        tl.static_assert(TERM.operation == "erf")
        result = tl.erf(x)
    return result


@inline
def scaled(sums: tl.tensor, by_row: tl.tensor, by_column: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """float32. An int32 bias comes before the scales, and a float one after. Any of the three may be None."""
    if bias is not None and bias.dtype == tl.int32:
        sums = sums.to(tl.int64) + bias[None, :] if sums.dtype == tl.int32 else sums + bias[None, :]
    x = sums.to(tl.float32)
    # The scales meet each other first: a huge one is usually there to make up for a tiny one.
    if by_row is not None and by_column is not None:
        x *= by_row[:, None] * by_column[None, :]
    elif by_row is not None:
        x *= by_row[:, None]
    elif by_column is not None:
        x *= by_column[None, :]
    if bias is not None and bias.dtype != tl.int32:
        x += bias[None, :]
    return x


@inline
def source_columns(columns: tl.tensor, half: tl.tensor, n: tl.tensor, E: tl.constexpr) -> tl.tensor:
    """The columns of sums from which one input of the activation comes, for `n` columns of output."""
    return columns * 2 + half if E.adjacent else columns + half * n


@inline
def _part(
    starts: tl.tensor,
    present: tl.tensor,
    by_row: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    sums = tl.load(starts + columns[None, :], present[:, None] & inside[None, :], 0)
    by_column = None if column_scales is None else tl.load(column_scales + columns, inside, 0.0)
    offsets = None if bias is None else tl.load(bias + columns, inside, 0)
    return scaled(sums if sums.dtype == tl.int32 else widen(sums), by_row, by_column, offsets)


@triton.jit(do_not_specialize=["m"])
def finish_rows(
    sums: tl.tensor,
    row_stride: tl.tensor,
    row_scales: tl.tensor,
    column_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    E: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The epilogue alone, for an output [m, n]."""
    across = (n + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    starts, present, inside = sums + rows[:, None] * row_stride, rows < m, columns < n
    by_row = None if row_scales is None else tl.load(row_scales + rows, present, 0.0)
    first = _part(starts, present, by_row, column_scales, bias, source_columns(columns, 0, n, E), inside)
    second = None
    if E.gated:
        second = _part(starts, present, by_row, column_scales, bias, source_columns(columns, 1, n, E), inside)
    ACTIVATION: tl.constexpr = E.activation
    x = first if ACTIVATION is None else evaluate(ACTIVATION, first, second)
    pointers = out + rows[:, None] * n + columns[None, :]
    tl.store(pointers, narrow(x, out.dtype.element_ty), present[:, None] & inside[None, :])
