"""A product's epilogue alone, on sums from elsewhere."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from mxtile import reference
from mxtile.epilogue import Activation
from mxtile.formats import Format
from mxtile.ops import blanks
from mxtile.ops.backends import backend
from mxtile.ops.conversion import quantize
from mxtile.ops.execute import checked_bias
from mxtile.ops.library import operator
from mxtile.ops.moe import SILU
from mxtile.ops.operands import Options, Sizes, check_activation, group_ends, output_type
from mxtile.problems import Finish
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, PLAIN, bits, check_dtype, check_tensor


@operator(blanks.dequant_swiglu)
def dequant_swiglu(
    acc: torch.Tensor,
    row_scales: torch.Tensor | None = None,
    column_scales: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    activation: Activation = SILU,
    out_dtype: torch.dtype | None = None,
    out_format: str | Format | None = None,
    *,
    counts: Sizes = None,
    offsets: Sizes = None,
    out_options: Options = None,
) -> Any:
    """activation((acc + int32 bias) · row scale · column scale + float bias), for int32 or float `acc` [..., N].

    `row_scales` has one value for each row, and `column_scales` and `bias` are [N]; with `counts` or `offsets` they
    may be [E, N], and rows after the last group give zeros.
    """
    check_tensor("acc", acc, PLAIN)
    if not acc.ndim:
        raise ValueError("acc must have shape [..., N], got a scalar")
    n, rows = acc.shape[-1], acc.shape[:-1].numel()
    check_activation(activation, n, "acc")
    out = output_type((acc,), out_dtype, out_format, out_options)
    dtype = torch.float32 if isinstance(out, Format) else out
    check_dtype("out_dtype", dtype, FLOATS)
    ends = [rows] if counts is None and offsets is None else group_ends(counts, offsets, None, rows)
    if row_scales is not None:
        check_tensor("row_scales", row_scales, FLOATS, acc.device)
        if row_scales.numel() != 1 and row_scales.shape not in (acc.shape[:-1], (*acc.shape[:-1], 1), (rows,)):
            raise ValueError(f"row_scales must have shape {list(acc.shape[:-1])}, got {list(row_scales.shape)}")
        row_scales = row_scales.float().reshape(-1).expand(rows)
    if column_scales is not None:
        check_tensor("column_scales", column_scales, FLOATS, acc.device)
        column_scales = _by_group("column_scales", column_scales.float(), len(ends), n)
    bias = checked_bias(bias, acc.device)
    if bias is not None:
        if bias.dtype == torch.int32 != acc.dtype:
            raise ValueError(f"an int32 bias needs an int32 acc, got {acc.dtype}")
        bias = _by_group("bias", bias, len(ends), n)

    trains = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (acc, row_scales, column_scales, bias)
    )
    runner, sums = reference if trains else backend(acc.device), acc.reshape(rows, n)
    columns = Finish(out, activation=activation).columns(n)

    def group(i: int, start: int, stop: int, out: torch.dtype | Format) -> tuple[Any, Any, Finish]:
        by_row = None if row_scales is None else row_scales[start:stop]
        by_column, offsets = (None if t is None else t[i] for t in (column_scales, bias))
        return by_row, by_column, Finish(out, offsets, activation)

    shape, runs = (*acc.shape[:-1], columns), list(enumerate(pairwise([0, *ends])))
    left = rows - max(ends, default=0)
    if isinstance(out, Format) and out.scale and not out_options and not trains and acc.ndim > 1 and acc.numel():
        if ends == [rows]:
            return runner.finish_quantized(acc, *group(0, 0, rows, out))
        if out.block[0] == 1 and not out.two_level:  # each row is quantized on its own
            parts = [runner.finish_quantized(sums[a:b], *group(i, a, b, out)) for i, (a, b) in runs if a < b]
            return _joined([*parts, quantize(acc.new_zeros(left, columns, dtype=dtype), out)], shape)
    pieces = [runner.finish(sums[a:b], *group(i, a, b, dtype)) for i, (a, b) in runs]
    if ends != [rows]:
        pieces = [torch.cat([*pieces, acc.new_zeros(left, columns, dtype=dtype)])]
    result = pieces[0].view(shape)
    return quantize(result, out, **(out_options or {})) if isinstance(out, Format) else result


def _joined(runs: Sequence[QuantizedTensor], shape: tuple[int, ...]) -> QuantizedTensor:
    planes = zip(*((q.codes, q.scales) for q in runs))
    codes, scales = (torch.cat([bits(t) for t in each]).view(each[0].dtype).unflatten(0, shape[:-1]) for each in planes)
    return QuantizedTensor(runs[0].format, shape, codes, scales)


def _by_group(name: str, tensor: torch.Tensor, groups: int, n: int) -> torch.Tensor:
    if tensor.shape in ((n, 1), (groups, n, 1)):  # as weights hold their scales
        tensor = tensor.squeeze(-1)
    if tensor.numel() != 1 and tensor.shape not in ((n,), (1, n), (groups, n)):
        raise ValueError(f"{name} must have shape {[n]} or {[groups, n]}, got {list(tensor.shape)}")
    return (tensor.reshape(()) if tensor.numel() == 1 else tensor).expand(groups, n)
