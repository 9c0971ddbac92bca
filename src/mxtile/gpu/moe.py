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
from mxtile.formats.strips import Encoding, round_up
from mxtile.gpu import activations, machine, operands, planning, product, staging
from mxtile.gpu.blocks import Kind
from mxtile.gpu.kernels import routes as kernels
from mxtile.gpu.product import Outputs, Routing
from mxtile.gpu.records import RUN_WORDS, Output
from mxtile.problems import ExpertWeights
from mxtile.schedule.options import Shape
from mxtile.schedule.tiles import Tiling, count
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOATS

_COLUMNS = 1024  # of a row that one program sums


class FusedExperts:
    def __init__(self, weights: ExpertWeights, dtype: torch.dtype, routing_dtype: torch.dtype) -> None:
        self._weights, self._dtype = weights, dtype
        self._gate_up, self._down = operands.matrices(weights.gate_up), operands.matrices(weights.down)
        self._epilogue, (first, second) = activations.epilogue(weights.activation), weights.input_formats
        _, hidden, inter = weights.down.shape
        x = operands.row_encoding(first, hidden) if first else Encoding(FLOATS[dtype])
        h = operands.row_encoding(second, inter) if second else Encoding(FP32)
        # Two bfloat16 terms carry 16 bits of a float32, which is within the error of summing it and far more than a
        # 16-bit output keeps.
        most_terms = 3 if second or dtype == torch.float32 else 2
        self._kinds = (
            product.kind_of(x, self._gate_up, self._epilogue),
            product.kind_of(h, self._down, activations.epilogue(None), most_terms),
        )

    def _tiling(self, index: int, plan: planning.Plan, slots: int, n: int, k: int, align: int = 1) -> Tiling:
        """With as many tiles as any routing can give."""
        t = planning.tiling(self._kinds[index], plan.block, plan.schedule, Shape(1, n, k), align)
        return t._replace(tiles=t.tiles * (slots // t.tile_m + min(slots, self._down.stacked)))

    def __call__(self, x: torch.Tensor | QuantizedTensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        w, kinds, device = self._weights, self._kinds, ids.device
        (experts, hidden, inter), slots, top_k = w.down.shape, ids.numel(), ids.shape[1]
        machine.check_size("the number of routes", slots)
        first, second = planning.choose_layer(kinds, experts, hidden, inter, slots, w.schedule)
        ids, (x_format, h_format) = ids.contiguous(), w.input_formats
        x, x_format = (x, None) if isinstance(x, QuantizedTensor) else (operands.wrapped(x.detach()), x_format)
        tokens = staging.stage(operands.matrices(x), x_format, kinds[0].pairing, planning.order(kinds[0], first.block))

        staged = staging.staged_output(h_format, inter, kinds[1].pairing, planning.order(kinds[1], second.block))
        h = staging.allocate(staged, h_format, (1, slots, inter), device)
        length = round_up(inter, staged.padding)
        if unit := _fused_unit(staged, kinds[0], first):
            t, target, output = self._tiling(0, first, slots, length, hidden, unit), h, staged
            requantizing = staging.Pass(h, h, 0, 0, length, None)
        else:
            floats = operands.matrices(operands.wrapped(ids.new_empty((slots, inter), dtype=torch.float32)))
            t, target, output = self._tiling(0, first, slots, inter, hidden), floats.operand, Output(floats.layout)
            requantizing = staging.make_pass(floats, h, staged)

        routes = ids.new_empty(slots, dtype=torch.int32)
        runs = ids.new_empty((1 + t.tiles // count(t.n, t.tile_n), RUN_WORDS), dtype=torch.int32)
        sorting = t.tile_m, max(32, next_power_of_2(experts)), 256 if slots <= 256 else 2048
        programs = experts + tokens.staging.programs()
        machine.launch(kernels.dispatch, programs, ids, ids, slots, experts, routes, runs, *tokens.staging, *sorting)

        outputs = Outputs(target, output, inter, self._epilogue, w.gate_up_bias)
        gathering = Routing("gathered", routes, top_k)
        product.multiply(kinds[0], first.block, t, slots, tokens, self._gate_up, outputs, runs, gathering)
        requantizing.run()

        y = ids.new_empty((slots, hidden), dtype=self._dtype)
        described = operands.matrices(operands.wrapped(y))
        outputs = Outputs(described.operand, Output(described.layout), hidden, activations.epilogue(None), w.down_bias)
        t, inputs = self._tiling(1, second, slots, hidden, inter), staging.written(h, staged, h_format, requantizing)
        product.multiply(
            kinds[1], second.block, t, slots, inputs, self._down, outputs, runs, Routing("scattered", routes)
        )
        return _combine(y, ids, weights.contiguous(), experts, by_slot=True)


def _fused_unit(staged: Output, kind: Kind, plan: planning.Plan) -> int:
    """At what multiples the first product's tiles must start for its epilogue to stage them, or 0 if it cannot."""
    block = staged.layout.block if staged.layout.scale else 1
    group = min(staged.order.group, plan.block.width(kind.gated)) if staged.order else 1
    fits = block and not staged.own_factors and all(planning.holds_blocks(kind, plan, size) for size in (block, group))
    return max(block, group) if fits else 0


def _combine(
    outputs: torch.Tensor, index: torch.Tensor, weights: torch.Tensor, limit: int, by_slot: bool
) -> torch.Tensor:
    (tokens, top_k), n, rows = index.shape, outputs.shape[1], machine.pass_rows(index.device, len(index))
    out, programs = outputs.new_empty(tokens, n), count(tokens, rows) * count(n, _COLUMNS)
    arguments = outputs, index, weights, out, tokens, n, limit, top_k, by_slot, rows, _COLUMNS
    machine.launch(kernels.combine, programs, out, *arguments)
    return out


def combine(routes: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    machine.check_size("the number of routes", max(len(routes), positions.numel()))
    return _combine(routes, positions, weights, len(routes), by_slot=False)
