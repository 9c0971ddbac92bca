"""The fused MoE layer: everything that can be is prepared once, so that a call is one job for the team."""

import torch

from mxtile.cpu import isa as isas
from mxtile.cpu import operands, product, team
from mxtile.cpu.jit.compiler import driver, kernel
from mxtile.cpu.jobs import RESULT, SPARE, Layer, moe_scratch, spare_bytes
from mxtile.cpu.kernels.combine import combine
from mxtile.cpu.kernels.pairing import pair
from mxtile.cpu.memory import SCRATCH_BUDGET, Record, scratch
from mxtile.cpu.operands import Owners
from mxtile.cpu.records import TILE
from mxtile.formats.elements import FP32
from mxtile.formats.strips import Encoding, round_up
from mxtile.problems import ExpertWeights, bad_id
from mxtile.schedule.tiles import ROW_MAJOR, Tiling
from mxtile.tensor.dtypes import FLOATS


class FusedExperts:
    def __init__(self, weights: ExpertWeights, dtype: torch.dtype, routing_dtype: torch.dtype) -> None:
        isa, element, activation = isas.current(), FLOATS[dtype], weights.activation
        gate_up, down = product.usable(weights.gate_up, activation), product.usable(weights.down, None)
        experts, hidden, inter = down.shape
        x, h = Encoding(element), Encoding(FP32)
        staged_x, staged_h = (operands.row_encoding(f) if f else e for f, e in zip(weights.input_formats, (x, h)))
        first, second = pair(isa, staged_x, gate_up.encoding, hidden), pair(isa, staged_h, down.encoding, inter)
        between = product.conversion(isa, h, staged_h, second)

        owners: Owners = []
        biases = weights.gate_up_bias, weights.down_bias
        first_bias, second_bias = (None if bias is None else FP32 for bias in biases)
        products = (
            Record(product.build(isa, first, gate_up, FP32, first_bias, activation, between, owners)),
            Record(product.build(isa, second, down, element, second_bias, None, product.NO_CONVERSION, owners)),
        )
        rows = min(product.blocking(isa, first, hidden).rows, product.blocking(isa, second, inter).rows)

        def tiling(n: int, k: int, width: int) -> Tiling:
            return Tiling(1, 0, n, k, rows, width, ROW_MAJOR, 1, even_m=1, align_m=isa.tile[0])

        self._layer = layer = Layer(
            products[0].address,
            products[1].address,
            operands.address(biases[0], owners),
            operands.address(biases[1], owners),
            kernel(combine, isa, element, FLOATS[routing_dtype]),
            experts,
            x_bytes=first.row_bytes(hidden),
            h_bytes=second.row_bytes(inter),
            float_bytes=round_up(4 * inter, 64) * between.whole_rows,
            y_bytes=round_up(element.size(hidden), 64) | 64,
            thread_bytes=round_up(SPARE + max(map(spare_bytes, (hidden, inter, TILE))), 4096),
            relax=team.RELAX,
            input=product.conversion(isa, x, staged_x, first),
            first=tiling(inter, hidden, TILE // 2 if activation.gated else TILE),
            second=tiling(hidden, inter, TILE),
        )
        self._record, self._driver = Record(layer, products, owners), driver("moe", isa)
        self._route_bytes = layer.h_bytes + layer.float_bytes + layer.y_bytes + 16

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        x, ids, weights = operands.by_row(x), ids.contiguous(), weights.contiguous()
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        (tokens, top_k), layer, threads = ids.shape, self._layer, torch.get_num_threads()
        chunks = -(-tokens * (layer.x_bytes + top_k * self._route_bytes) // SCRATCH_BUDGET)
        chunk = -(-tokens // chunks)
        base = scratch.reserve(moe_scratch(0, layer, threads, chunk, top_k).end)
        stride = x.stride(0) * x.itemsize
        for token in range(0, tokens, chunk):
            slot = token * top_k
            scratch.post((
                self._record.address, threads, min(chunk, tokens - token), top_k,
                x.data_ptr() + token * stride, stride, ids.data_ptr() + 8 * slot,
                weights.data_ptr() + slot * weights.itemsize, out.data_ptr() + token * x.shape[1] * x.itemsize,
            ))  # fmt: skip
            team.run(self._driver, base, threads)
            if wrong := scratch.word(RESULT):
                raise bad_id(ids, slot + wrong - 1, layer.experts)
        return out
