"""Dense, batched and grouped products."""

from itertools import pairwise
from math import prod

import numpy as np
import torch

from mxtile.formats import Format
from mxtile.gpu import activations, machine, operands, planning, product, staging
from mxtile.gpu.conversion import quantize
from mxtile.gpu.operands import Matrices
from mxtile.gpu.records import RUN_WORDS, Layout, Operand, Output, number
from mxtile.problems import Finish, Linear, Matmul, Quantization
from mxtile.schedule.options import Shape
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import PLAIN, bits
from mxtile.tensor.relayout import reshaped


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


def _plain(out: torch.Tensor) -> tuple[Operand, Output]:
    return Operand(out, 0, out.shape[1], 1), Output(Layout(number(PLAIN[out.dtype])))


def matmul(p: Matmul) -> torch.Tensor | QuantizedTensor:
    how, device = p.finish, p.a.device
    a, w = operands.matrices(_in_one_matrix(p)), operands.matrices(p.w)
    machine.check_size("the number of rows", p.rows)
    if how.out == torch.int32:
        a, w = a.unscaled(), w.unscaled()
    epilogue, n, k = activations.epilogue(how.activation, how.onto is not None), how.columns(w.rows), w.columns
    kind = product.kind_of(operands.row_encoding(p.input_format, k) if p.input_format else a.encoding, w, epilogue)

    shape, filled = Shape(a.rows, n, k, p.rows // a.rows), p.rows
    if p.ends is not None:
        heights = tuple(stop - start for start, stop in pairwise([0, *p.ends]))
        shape, filled = Shape(max(heights), n, k, 1, heights), sum(heights)
    plan = planning.choose(kind, shape if filled else Shape(1, n, k), p.schedule, not p.keep_order)

    # The epilogue quantizes blocks that fit its tiles. Others need a second pass.
    format = how.out if isinstance(how.out, Format) else None
    block = operands.row_encoding(format, n).block if format else 0
    out: torch.Tensor | QuantizedTensor
    if format and block and planning.holds_blocks(kind, plan, block):
        out = operands.empty(format, (p.rows, n), device)
        described = operands.matrices(out)
        target, output, parts = described.operand, Output(described.layout), out.tensors()
    else:
        dtype = how.out if isinstance(how.out, torch.dtype) else torch.float32
        out = torch.empty(p.rows, n, dtype=dtype, device=device) if how.onto is None else how.onto
        (target, output), parts, block = _plain(out), [out], 1
    if filled < p.rows:
        for part in parts:
            bits(part)[filled:] = 0

    if filled:
        t = planning.tiling(kind, plan.block, plan.schedule, shape, block)
        inputs = staging.stage(a, p.input_format, kind.pairing, planning.order(kind, plan.block))
        inputs.staging.run(a.stacked)
        runs = _runs(p, a)
        table = None if runs is None else _table(runs, t.tile_m, device)
        outputs = product.Outputs(target, output, n, epilogue, how.bias)
        product.multiply(kind, plan.block, t, shape.m, inputs, w, outputs, table)
    return quantize(out, Quantization(format)) if format and isinstance(out, torch.Tensor) else out


def linear(w: QuantizedTensor, dtype: torch.dtype, biased: bool, input_format: Format | None) -> Linear:
    w = w.unpack()

    def run(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rows = operands.wrapped(x.detach().reshape(-1, x.shape[-1]))
        out = matmul(Matmul(rows, w, len(rows), Finish(dtype, bias), input_format))
        assert isinstance(out, torch.Tensor)
        return out.view(*x.shape[:-1], -1)

    return run
