"""The MoE layer in four launches, or five if requantizing needs whole rows. The host never reads a result.

1. Sort the routes by expert, and stage the tokens.
2. The first product gathers its rows from the tokens, and its epilogue stages the second's inputs.
3. The second product scatters its rows to their routes.
4. Sum each token's routes.

Buffers come from PyTorch's allocator at each call, so streams never share them and a CUDA graph keeps its own.
"""

import torch
from triton import next_power_of_2

from mxtile.formats.elements import FP32
from mxtile.formats.strips import Encoding
from mxtile.gpu import blocks, machine, operands, planning, staging
from mxtile.gpu.epilogue import Epilogue, epilogue_of
from mxtile.gpu.kernels import routes as kernels
from mxtile.gpu.kernels.records import RUN_WORDS
from mxtile.gpu.layout import Output
from mxtile.gpu.passes import Pass, make_pass
from mxtile.gpu.planning import Plan
from mxtile.gpu.product import Results, Rows, multiply
from mxtile.problems import ExpertWeights, route_dtype
from mxtile.schedule.options import Shape
from mxtile.schedule.tiles import Tiling, count
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOATS

_COLUMNS = 1024  # of a row that one program sums


class FusedExperts:
    def __init__(self, weights: ExpertWeights, dtype: torch.dtype, routing_dtype: torch.dtype) -> None:
        self._weights, self._dtype = weights, dtype
        self._gate_up, self._down = operands.matrices(weights.gate_up), operands.matrices(weights.down)
        self._epilogue, (first, second) = epilogue_of(weights.activation), weights.input_formats
        _, hidden, inter = weights.down.shape
        x = operands.row_encoding(first, hidden) if first else Encoding(FLOATS[dtype])
        h = operands.row_encoding(second, inter) if second else Encoding(FP32)
        # Two bfloat16 terms carry 16 bits of a float32, which is within the error of summing it and far more than a
        # 16-bit output keeps.
        most_terms = 3 if second or dtype == torch.float32 else 2
        self._kinds = (
            blocks.kind_of(x, self._gate_up, self._epilogue),
            blocks.kind_of(h, self._down, Epilogue(), most_terms),
        )

    def _tiling(self, plan: Plan, slots: int, n: int, k: int, run: int = 1) -> Tiling:
        """With as many tiles as any routing can give."""
        t = plan.tiling(Shape(1, n, k), run)
        return t._replace(tiles=t.tiles * (slots // t.tile_m + min(slots, self._down.stacked)))

    def plans(self, slots: int) -> tuple[Plan, Plan]:
        """Choose the kernels of both products for this many routes. Nothing is compiled or launched."""
        machine.check_size("the number of routes", slots)
        experts, hidden, inter = self._weights.down.shape
        return planning.choose_layer(self._kinds, experts, hidden, inter, slots, self._weights.schedule)

    def __call__(self, x: torch.Tensor | QuantizedTensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self.run(self.plans(ids.numel()), x, ids, weights)

    def run(
        self, plans: tuple[Plan, Plan], x: torch.Tensor | QuantizedTensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        w = self._weights
        first, second = plans
        experts, hidden, inter = w.down.shape
        x_format, h_format = w.input_formats
        ids = ids.contiguous()
        slots = ids.numel()
        if isinstance(x, QuantizedTensor):
            tokens, staging_pass = staging.stage(first, operands.matrices(x), None)
        else:
            tokens, staging_pass = staging.stage(first, operands.matrices(operands.wrapped(x)), x_format)

        target, h = staging.allocate(second, h_format, (1, slots, inter), ids.device)
        if run := _staged_run(first, target.output):
            t, requantizing = self._tiling(first, slots, h.length, hidden, run), Pass()
        else:
            floats = ids.new_empty((slots, inter), dtype=torch.float32)
            requantizing = make_pass(operands.matrices(operands.wrapped(floats)), target)
            t, target = self._tiling(first, slots, inter, hidden), operands.target(floats)

        routes, runs = _dispatch(ids, experts, t, staging_pass)
        gathered = Rows(slots, runs, "gathered", routes, ids.shape[1])
        multiply(first, t, gathered, tokens, self._gate_up, Results(target, inter, self._epilogue, w.gate_up_bias))
        requantizing.run()

        y = ids.new_empty((slots, hidden), dtype=route_dtype(self._dtype))
        t, scattered = self._tiling(second, slots, hidden, inter), Rows(slots, runs, "scattered", routes)
        multiply(second, t, scattered, h, self._down, Results(operands.target(y), hidden, Epilogue(), w.down_bias))
        return _combine(y, ids, weights.contiguous(), self._dtype, limit=experts, by_slot=True)


def _staged_run(plan: Plan, staged: Output) -> int:
    """The columns that the first product's tiles must keep together for its epilogue to stage them; 0 if it cannot."""
    block = staged.layout.block if staged.layout.scale else 1
    group = min(staged.order.group, plan.width) if staged.order else 1
    fits = block and not staged.own_factors and plan.holds_runs(block) and plan.holds_runs(group)
    return max(block, group) if fits else 0


def _dispatch(ids: torch.Tensor, experts: int, t: Tiling, staging_pass: Pass) -> tuple[torch.Tensor, torch.Tensor]:
    """The routes in order of expert, and the table of runs. The pass shares their launch."""
    slots = ids.numel()
    routes = ids.new_empty(slots, dtype=torch.int32)
    runs = ids.new_empty((1 + t.tiles // count(t.n, t.tile_n), RUN_WORDS), dtype=torch.int32)
    bins, chunk = max(32, next_power_of_2(experts)), 256 if slots <= 256 else 2048
    arguments = ids, slots, experts, routes, runs, *staging_pass.arguments, t.tile_m, bins, chunk
    machine.launch(kernels.dispatch, experts + staging_pass.programs, ids, *arguments)
    return routes, runs


def _combine(
    outputs: torch.Tensor, index: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype, limit: int, by_slot: bool
) -> torch.Tensor:
    tokens, top_k = index.shape
    n = outputs.shape[1]
    rows = machine.pass_rows(index.device, tokens)
    out = outputs.new_empty((tokens, n), dtype=dtype)
    programs = count(tokens, rows) * count(n, _COLUMNS)
    arguments = outputs, index, weights, out, tokens, n, limit, top_k, by_slot, rows, _COLUMNS
    machine.launch(kernels.combine, programs, out, *arguments)
    return out


def combine(routes: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    machine.check_size("the number of routes", max(len(routes), positions.numel()))
    return _combine(routes, positions, weights, routes.dtype, limit=len(routes), by_slot=False)
