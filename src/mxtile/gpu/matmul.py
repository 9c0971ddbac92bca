"""Dense, batched and grouped products."""

from collections.abc import Callable
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from mxtile.formats import Format
from mxtile.gpu import blocks, conversion, machine, operands, planning, product, staging
from mxtile.gpu.epilogue import Epilogue, epilogue_of
from mxtile.gpu.kernels.records import RUN_WORDS
from mxtile.gpu.operands import Matrices
from mxtile.gpu.planning import Plan
from mxtile.problems import Finish, Linear, Matmul, Quantization
from mxtile.schedule.options import Shape
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import bits
from mxtile.tensor.relayout import reshaped

Result = torch.Tensor | QuantizedTensor
Quantizer = Callable[[torch.Tensor, Quantization], QuantizedTensor]


def _runs(p: Matmul, a: Matrices) -> np.ndarray | None:
    """The fields of `Run` after the first, a row for each; or None for one matrix times another."""
    if p.ends is not None:
        ends, index = np.array(p.ends), np.arange(len(p.ends))
        rows = np.diff(ends, prepend=0)
        return np.stack([rows, 0 * index, ends - rows, ends - rows, index, index], 1)
    if p.batch is None and a.stacked == 1:
        return None
    index = np.arange(p.rows // a.rows)
    left, right, bias = (index, 0 * index, 0 * index) if p.batch is None else p.batch.numpy().T
    return np.stack([np.full_like(index, a.rows), left, 0 * index, index * a.rows, right, bias], 1)


def _table(runs: np.ndarray, tile_m: int, device: torch.device) -> torch.Tensor:
    heights = -(-runs[:, 0] // tile_m)
    entries = np.column_stack([heights.cumsum() - heights, runs]).repeat(heights, 0)
    table = np.zeros((1 + len(entries), RUN_WORDS), np.int32)
    table[0, 0], table[1:, : entries.shape[1]] = len(entries), entries
    return torch.from_numpy(table).to(device, non_blocking=True)


def _in_one_matrix(p: Matmul) -> QuantizedTensor:
    """Matrices of inputs that all meet the same weights are better tiled as one."""
    a = p.a.unpack()
    alone = a.format.scale is None or a.format.block[0] == 1
    mergeable = a.ndim > 2 and p.batch is None and alone and not a.transposed
    return reshaped(a, (prod(a.shape[:-1]), a.shape[-1])) if mergeable else a


def _allocate(p: Matmul, plan: Plan, n: int, filled: int) -> tuple[torch.Tensor | QuantizedTensor, int]:
    """What the kernel writes, with zeros after `filled` rows, and the columns that its tiles must keep together.

    The epilogue quantizes blocks that fit its tiles. For others it writes float32, and a second pass does.
    """
    how, shape, device = p.finish, (p.rows, n), p.a.device
    out: torch.Tensor | QuantizedTensor
    if isinstance(how.out, torch.dtype):
        out, run = torch.empty(shape, dtype=how.out, device=device) if how.onto is None else how.onto, 1
    elif (run := operands.row_encoding(how.out, n).block) and plan.holds_runs(run):
        out = QuantizedTensor.empty(how.out, shape, device)
    else:
        out, run = torch.empty(shape, dtype=torch.float32, device=device), 1
    if filled < p.rows:
        for part in [out] if isinstance(out, torch.Tensor) else out.tensors():
            bits(part)[filled:] = 0
    return out, run


class Planned(NamedTuple):
    """A product's operands as kernels read them, and how it will be tiled."""

    a: Matrices
    w: Matrices
    epilogue: Epilogue
    shape: Shape
    filled: int  # rows of output that belong to a group
    plan: Plan


def plan_product(p: Matmul) -> Planned:
    """Choose the kernel and its schedule, or refuse the product. Nothing is compiled or launched."""
    how = p.finish
    a = operands.matrices(_in_one_matrix(p))
    w = operands.matrices(p.w)
    machine.check_size("the number of rows", p.rows)
    if how.out == torch.int32:
        a = a.unscaled()
        w = w.unscaled()
    n = how.columns(w.rows)
    k = w.columns
    epilogue = epilogue_of(how.activation, how.onto is not None)
    kind = blocks.kind_of(operands.row_encoding(p.input_format, k) if p.input_format else a.encoding, w, epilogue)

    if p.ends is None:
        shape = Shape(a.rows, n, k, p.rows // a.rows)
        filled = p.rows
    else:
        heights = tuple(stop - start for start, stop in pairwise([0, *p.ends]))
        shape = Shape(max(heights), n, k, 1, heights)
        filled = sum(heights)
    plan = planning.choose(kind, shape if filled else Shape(1, n, k), p.schedule)
    return Planned(a, w, epilogue, shape, filled, plan)


def run_product(p: Matmul, planned: Planned, quantize: Quantizer = conversion.quantize) -> Result:
    """Launch a product. `quantize` is the second pass for an output format that its epilogue cannot write."""
    how = p.finish
    plan = planned.plan
    shape = planned.shape
    out, run = _allocate(p, plan, shape.n, planned.filled)
    if planned.filled:
        tiling = plan.tiling(shape, run)
        runs = _runs(p, planned.a)
        inputs, staging_pass = staging.stage(plan, planned.a, p.input_format)
        staging_pass.run()
        rows = product.Rows(shape.m, None if runs is None else _table(runs, tiling.tile_m, p.a.device))
        results = product.Results(operands.target(out), shape.n, planned.epilogue, how.bias)
        product.multiply(plan, tiling, rows, inputs, planned.w, results)
    if isinstance(how.out, Format) and isinstance(out, torch.Tensor):
        return quantize(out, Quantization(how.out))
    return out


def matmul(p: Matmul) -> Result:
    return run_product(p, plan_product(p))


def linear(
    w: QuantizedTensor,
    dtype: torch.dtype,
    biased: bool,
    input_format: Format | None,
    multiply: Callable[[Matmul], Result] = matmul,
) -> Linear:
    w = w.unpack()

    def run(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rows = operands.wrapped(x.reshape(-1, x.shape[-1]))
        out = multiply(Matmul(rows, w, len(rows), Finish(dtype, bias), input_format))
        assert isinstance(out, torch.Tensor)
        return out.view(*x.shape[:-1], -1)

    return run
