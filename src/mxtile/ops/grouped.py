"""Products over ragged groups of rows."""

from typing import Any

import torch

from mxtile.epilogue import Activation
from mxtile.formats import Format
from mxtile.ops import blanks
from mxtile.ops.execute import checked_bias, execute
from mxtile.ops.library import operator
from mxtile.ops.operands import Operand, Options, Sizes, as_quantized, check_activation, group_ends, output_type
from mxtile.problems import Finish, Matmul
from mxtile.schedule.options import Schedule, checked


@operator(blanks.grouped_matmul)
def grouped_matmul(
    a: Operand,
    w: Operand,
    counts: Sizes = None,
    offsets: Sizes = None,
    bias: torch.Tensor | None = None,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | Format | None = None,
    schedule: Schedule | str = "auto",
    *,
    out_options: Options = None,
) -> Any:
    """Each run of the rows of `a` [M, K] times its own matrix of `w` [E, N, K], then bias, activation and quantizing.

    Give the runs' `counts`, or their ends as `offsets`. Rows after the last run give zeros. `bias` is [E, N] or [N].
    """
    left = as_quantized("a", a)
    right = as_quantized("w", w, left.device)
    if left.ndim != 2 or right.ndim != 3 or left.shape[1] != right.shape[2] or not len(right):
        raise ValueError(f"a must be [M, K] and w [E, N, K], got shapes {list(left.shape)} and {list(right.shape)}")
    (groups, n, _), rows = right.shape, len(left)
    ends = group_ends(counts, offsets, groups, rows)
    bias = checked_bias(bias, left.device)
    if bias is not None and bias.shape not in ((groups, n), (n,)):
        raise ValueError(f"bias must have shape {[groups, n]} or {[n]}, got {list(bias.shape)}")
    if activation is not None:
        check_activation(activation, n, "w")
    how = Finish(
        output_type((left, right), out_dtype, out_format, out_options, activation is not None), bias, activation
    )
    problem = Matmul(left, right, rows, how, ends=ends, schedule=checked(schedule))
    return execute(problem, (rows, how.columns(n)), (a, w), out_options)
