"""The fused MoE layer: everything that can be is prepared once, so that a call is one job for the team."""

from dataclasses import replace

import torch

from mxtile.cpu import isa as isas
from mxtile.cpu import operands, product, team
from mxtile.cpu.conversion import usable
from mxtile.cpu.jit.compiler import kernel
from mxtile.cpu.jobs import SPARE, Conversion, Layer, moe_scratch, spare_bytes
from mxtile.cpu.kernels import combine as kernels
from mxtile.cpu.kernels.pairing import Pairing, pair
from mxtile.cpu.launch import Driver
from mxtile.cpu.memory import SCRATCH_BUDGET, Record
from mxtile.cpu.operands import Owners
from mxtile.cpu.passes import Pass
from mxtile.cpu.product import NO_CONVERSION
from mxtile.cpu.records import TILE, Routes
from mxtile.epilogue import Activation
from mxtile.formats.elements import FP32
from mxtile.formats.strips import Encoding, ceil_div, round_up
from mxtile.problems import ExpertWeights, bad_id, route_dtype
from mxtile.schedule.options import Schedule, Shape
from mxtile.schedule.resolve import resolve
from mxtile.schedule.tiles import Tiling
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOATS

# An expert with many rows passes them all over a band of its weights while that band is in the shared cache.
_SCHEDULE = Schedule(order="swizzle", band=8)


class FusedExperts:
    def __init__(self, weights: ExpertWeights, dtype: torch.dtype, routing_dtype: torch.dtype) -> None:
        isa = isas.current()
        element = FLOATS[dtype]
        route = FLOATS[route_dtype(dtype)]
        activation = weights.activation
        gate_up = usable(weights.gate_up, activation)
        down = usable(weights.down, None)
        experts, hidden, inter = down.shape
        x = Encoding(element)
        h = Encoding(FP32)
        staged_x, staged_h = (operands.row_encoding(f) if f else e for f, e in zip(weights.input_formats, (x, h)))
        first = pair(isa, staged_x, gate_up.encoding, hidden)
        second = pair(isa, staged_h, down.encoding, inter)
        between = product.conversion(isa, h, staged_h, second, inter)

        owners: Owners = []
        biases = weights.gate_up_bias, weights.down_bias
        first_bias, second_bias = (None if bias is None else FP32 for bias in biases)
        products = (
            product.bound(product.build(isa, first, gate_up, FP32, first_bias, activation, between), gate_up, first),
            product.bound(product.build(isa, second, down, route, second_bias, None, NO_CONVERSION), down, second),
        )
        rows = min(product.blocking(first, hidden, True).rows, product.blocking(second, inter, True).rows)

        def tiling(pairing: Pairing, n: int, k: int, activation: Activation | None, output: Conversion) -> Tiling:
            device = product.device(isa, pairing, k, activation, output, packed=True)
            schedule = weights.schedule or _SCHEDULE
            if schedule.tile:  # its width counts rows of weights, which a gate halves
                schedule = replace(schedule, tile=(schedule.tile[0], schedule.tile[1] * device.tile[1] // TILE))
            return resolve(schedule, Shape(1, n, k), device._replace(tile=(rows, device.tile[1])))

        self._layer = Layer(
            gate_up=products[0].address,
            down=products[1].address,
            gate_up_bias=operands.address(biases[0], owners),
            down_bias=operands.address(biases[1], owners),
            combine=kernel(kernels.combine, isa, kernels.Elements(route, FLOATS[routing_dtype], out=element)),
            experts=experts,
            token_bytes=element.size(hidden),
            weight_bytes=routing_dtype.itemsize,
            x_bytes=first.row_bytes(hidden),
            h_bytes=second.row_bytes(inter),
            float_bytes=round_up(4 * inter, 64) * between.whole_rows,
            y_bytes=round_up(route.size(hidden), 64) | 64,
            thread_bytes=round_up(SPARE + max(map(spare_bytes, (hidden, inter, TILE))), 4096),
            relax=team.RELAX,
            input=product.conversion(isa, x, staged_x, first, hidden),
            first=tiling(first, inter, hidden, activation, between),
            second=tiling(second, hidden, inter, None, NO_CONVERSION),
        )
        self.record = Record(self._layer, products, owners)
        self.driver = Driver("moe", isa)
        self._dtype = dtype
        self._last: tuple[tuple[int, ...], int, int] = (), 0, 0

    def scratch_per_token(self, top_k: int) -> int:
        layer = self._layer
        return layer.x_bytes + top_k * (layer.h_bytes + layer.float_bytes + layer.y_bytes + 16)

    def scratch_bytes(self, tokens: int, top_k: int, threads: int) -> int:
        return moe_scratch(0, self._layer, threads, tokens, top_k).end

    def _chunking(self, tokens: int, top_k: int, threads: int) -> tuple[int, int]:
        """Return the tokens in a chunk, and the scratch that they take."""
        chunk = ceil_div(tokens, ceil_div(tokens * self.scratch_per_token(top_k), SCRATCH_BUDGET))
        return chunk, self.scratch_bytes(chunk, top_k, threads)

    def __call__(self, x: torch.Tensor | QuantizedTensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """A call at one token is over in a tenth of a millisecond, so every line here shows."""
        if not (ids.is_contiguous() and weights.is_contiguous()):
            ids, weights = ids.contiguous(), weights.contiguous()
        is_quantized = isinstance(x, QuantizedTensor)
        if isinstance(x, QuantizedTensor):
            owners: Owners = []
            rows = Record(operands.rows_of(x, owners), owners)
            source = rows.address
            out = torch.empty(x.shape, dtype=self._dtype, device="cpu")
        else:
            x = x if x.is_contiguous() else x.contiguous()
            source = x.data_ptr()
            out = torch.empty_like(x)
        tokens, top_k = ids.shape
        threads = torch.get_num_threads()
        if (last := self._last)[0] != (tokens, top_k, threads):
            last = self._last = (tokens, top_k, threads), *self._chunking(tokens, top_k, threads)
        _, chunk, size = last
        job = self.record.address, top_k, source, is_quantized, ids.data_ptr(), weights.data_ptr(), out.data_ptr()
        for token in range(0, tokens, chunk):
            if wrong := self.driver.run((*job, token), min(chunk, tokens - token), threads, size):
                raise bad_id(ids, token * top_k + wrong - 1, self._layer.experts)
        return out


def combine(routes: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    isa = isas.current()
    tokens, top_k = positions.shape
    out = routes.new_empty(tokens, routes.shape[1])
    owners: Owners = []
    source, target = (operands.plain_rows(t, owners) for t in (routes, out))
    element = FLOATS[routes.dtype]
    code = kernel(kernels.combine, isa, kernels.Elements(element, FLOATS[weights.dtype], out=element))
    picks = Routes(top_k=top_k, positions=positions.data_ptr(), weights=weights.data_ptr())
    Pass(isa, code, out.shape)(source, target, picks)
    return out
