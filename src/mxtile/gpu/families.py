"""Families of kernels, and the check of each against the reference on the CPU.

A family holds what selects a call's arithmetic: formats, types, the epilogue and the tile. It holds no sizes, so all
the layers of a model share a few. A check runs that same tile on a sample that is only a little larger than it.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch

from mxtile import reference
from mxtile.epilogue import Activation
from mxtile.formats import Format
from mxtile.formats.strips import round_up
from mxtile.gpu import conversion, matmul, moe, planning
from mxtile.gpu.blocks import Block, Kind
from mxtile.gpu.passes import TILE_COLUMNS
from mxtile.gpu.planning import Plan
from mxtile.gpu.samples import Sampler, Storage, as_kernels_see, moved, require_close, require_same_bytes
from mxtile.problems import ExpertWeights, Finish, Matmul, Quantization
from mxtile.reference.conversion import quantize_rows
from mxtile.tensor import QuantizedTensor

_STEPS = 4  # of the main loop in a sample, so that its pipeline fills
_PANEL = 128  # rows of weights that the largest tiles need to share a scale
_OVERHANG = 32  # columns in a last, partial step; rows stay aligned for vector loads
_PASS_ROWS = 11  # more than a tile of a pass over memory holds

# Relative errors that right kernels stay well within. Tensor cores truncate as they add, FP8 ones to about 14 bits.
_SUM_ERROR = 3e-4
_FP8_SUM_ERROR = 5e-3
# A value on the edge between two codes may go either way, and then it moves by a whole step.
_REQUANTIZED_ERROR = 0.05
_REQUANTIZED_4_BIT_ERROR = 0.1


def _require_equivalent(
    got: torch.Tensor | QuantizedTensor,
    want: torch.Tensor | QuantizedTensor,
    kinds: tuple[Kind, ...] = (),
    requantized: Format | None = None,
) -> None:
    """Raise unless two results differ only as these kinds of product, and the roundings after them, allow."""
    if requantized is not None:
        tolerance = _REQUANTIZED_4_BIT_ERROR if requantized.element.bits == 4 else _REQUANTIZED_ERROR
        require_close(got, want, tolerance, by_row=False)
    elif want.dtype.is_floating_point:
        uses_fp8 = any(kind.pairing.dot == "fp8" for kind in kinds)
        require_close(got, want, (_FP8_SUM_ERROR if uses_fp8 else _SUM_ERROR) + torch.finfo(want.dtype).eps)
    else:
        require_close(got, want, 0)


def _row_format(format: Format | None, k: int) -> Format | None:
    return None if format is None else as_kernels_see(format, -1, k)


def _depth(block: Block, input_format: Format | None, *operands: Storage) -> int:
    """Return a K that takes several steps, and holds more than one block of each operand's scales."""
    if input_format is not None:
        operands = (*operands, Storage(input_format))
    longest = max(operand.block for operand in operands)
    return round_up(max(_STEPS * block.step, longest + 1), _PANEL)


def _pass_shape(format: Format) -> tuple[int, int]:
    """Return the shape of a matrix with more than one tile each way, the last of which are short."""
    height, width = (size or 0 for size in format.block)
    return min(height, _PANEL) + _PASS_ROWS, max(width, TILE_COLUMNS) + _OVERHANG


def _dtype_of(tensor: torch.Tensor | None) -> torch.dtype | None:
    return None if tensor is None else tensor.dtype


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class QuantizeFamily:
    dtype: torch.dtype
    format: Format
    rule: str
    rounding: str
    asymmetric: bool
    given: Storage | None  # the parts that come with given scales
    has_global_scale: bool

    @classmethod
    def of(cls, x: torch.Tensor, how: Quantization) -> Self:
        format = as_kernels_see(how.format, -1, x.shape[-1])
        if x.shape[-2] == 1:  # The kernel chooses the scales of blocks that lie in one row.
            format = replace(format, block=(1, format.block[1]))
        has_global_scale = how.global_scale is not None
        given = Storage(format, has_zero_points=how.zero_points is not None, has_global_scale=has_global_scale)
        return cls(
            dtype=x.dtype,
            format=format,
            rule=how.rule,
            rounding=how.rounding,
            asymmetric=how.asymmetric,
            given=None if how.scales is None else given,
            has_global_scale=has_global_scale,
        )

    def __str__(self) -> str:
        return f"quantizing {_name(self.dtype)} to {self.format}"

    def check(self, device: torch.device) -> None:
        sampler = Sampler()
        shape = _pass_shape(self.format)
        x = sampler.uneven(*shape).to(self.dtype)
        x[1] = 0
        x[2] = (x[2] * 8).round() / 8  # These often lie halfway between two codes.
        how = Quantization(self.format, self.rule, self.rounding, asymmetric=self.asymmetric)
        if self.given is not None:
            like = sampler.operand(self.given, *shape)
            how = how._replace(scales=like.scales, zero_points=like.zero_points, global_scale=like.global_scale)
        elif self.has_global_scale:
            how = how._replace(global_scale=sampler.factors())
        require_same_bytes(conversion.quantize(moved(x, device), moved(how, device)), reference.quantize(x, how))


@dataclass(frozen=True)
class DequantizeFamily:
    source: Storage
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"dequantizing {self.source.format} to {_name(self.dtype)}"

    def check(self, device: torch.device) -> None:
        q = Sampler().operand(self.source, *_pass_shape(self.source.format))
        require_close(conversion.dequantize(moved(q, device), self.dtype), reference.dequantize(q, self.dtype), 0)


@dataclass(frozen=True)
class EpilogueFamily:
    sums: torch.dtype
    has_row_scales: bool
    has_column_scales: bool
    bias: torch.dtype | None
    activation: Activation | None
    out: torch.dtype | Format

    @classmethod
    def of(
        cls, sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
    ) -> Self:
        return cls(
            sums=sums.dtype,
            has_row_scales=row_scales is not None,
            has_column_scales=column_scales is not None,
            bias=_dtype_of(how.bias),
            activation=how.activation,
            out=how.out,
        )

    def __str__(self) -> str:
        return f"dequant_swiglu on {_name(self.sums)}"

    def check(self, device: torch.device) -> None:
        sampler = Sampler()
        n = 2 * (TILE_COLUMNS + _OVERHANG)
        arguments = (
            sampler.plain(self.sums, _PASS_ROWS, n),
            sampler.factors(_PASS_ROWS) if self.has_row_scales else None,
            sampler.factors(n) if self.has_column_scales else None,
        )
        bias = None if self.bias is None else sampler.plain(self.bias, n)
        how = Finish(self.out, bias, self.activation)
        sums, row_scales, column_scales = arguments
        got = conversion.finish(
            moved(sums, device), moved(row_scales, device), moved(column_scales, device), moved(how, device)
        )
        _require_equivalent(got, reference.finish(*arguments, how))


@dataclass(frozen=True)
class ProductFamily:
    a: Storage
    w: Storage
    input_format: Format | None
    out: torch.dtype | Format
    bias: torch.dtype | None
    activation: Activation | None
    accumulates: bool
    has_runs: bool  # The product is grouped or batched.
    kind: Kind
    block: Block
    splits_k: bool

    @classmethod
    def of(cls, problem: Matmul, planned: matmul.Planned) -> Self:
        how = problem.finish
        return cls(
            a=Storage.of(problem.a),
            w=Storage.of(problem.w),
            input_format=_row_format(problem.input_format, problem.w.shape[-1]),
            out=how.out,
            bias=_dtype_of(how.bias),
            activation=how.activation,
            accumulates=how.onto is not None,
            has_runs=problem.ends is not None or problem.batch is not None or planned.a.stacked > 1,
            kind=planned.plan.kind,
            block=planned.plan.block,
            splits_k=bool(planned.plan.schedule.split_k),
        )

    def __str__(self) -> str:
        return f"products of {self.input_format or self.a.format} and {self.w.format}"

    def _sample(self) -> Matmul:
        """Return a product with two tiles each way; if it has runs, also an empty one and a short one."""
        sampler = Sampler()
        m = self.block.m + 3
        n = 2 * self.block.n * self.block.panels
        k = _depth(self.block, self.input_format, self.a, self.w) + _OVERHANG
        ends = [m, m, m + 5] if self.has_runs else None
        rows = ends[-1] if ends else m
        groups = (len(ends),) if ends else ()

        bias = None if self.bias is None else sampler.plain(self.bias, *groups, n)
        how = Finish(self.out, bias, self.activation)
        if self.accumulates:
            assert isinstance(self.out, torch.dtype)
            how = how._replace(onto=sampler.plain(self.out, rows, how.columns(n)))
        return Matmul(
            a=sampler.operand(self.a, rows, k),
            w=sampler.operand(self.w, *groups, n, k, spread=k**-0.5),
            rows=rows,
            finish=how,
            input_format=self.input_format,
            ends=ends,
        )

    def check(self, device: torch.device) -> None:
        sample = self._sample()
        schedule = replace(planning.WHOLE, split_k="all", k_parts=2) if self.splits_k else planning.WHOLE
        on_device = moved(sample, device)
        planned = matmul.plan_product(on_device)._replace(plan=Plan(self.kind, self.block, schedule))
        _require_equivalent(
            matmul.run_product(on_device, planned),
            reference.matmul(sample),
            kinds=(self.kind,),
            requantized=self.out if isinstance(self.out, Format) else None,
        )


@dataclass(frozen=True)
class LayerFamily:
    gate_up: Storage
    down: Storage
    has_gate_up_bias: bool
    has_down_bias: bool
    activation: Activation
    input_formats: tuple[Format | None, Format | None]
    dtype: torch.dtype
    routing_dtype: torch.dtype
    has_quantized_tokens: bool
    top_k: int
    plans: tuple[Plan, Plan]

    @classmethod
    def of(
        cls,
        weights: ExpertWeights,
        dtype: torch.dtype,
        x: torch.Tensor | QuantizedTensor,
        routing_weights: torch.Tensor,
        plans: tuple[Plan, Plan],
    ) -> Self:
        _, hidden, inter = weights.down.shape
        first, second = weights.input_formats
        return cls(
            gate_up=Storage.of(weights.gate_up),
            down=Storage.of(weights.down),
            has_gate_up_bias=weights.gate_up_bias is not None,
            has_down_bias=weights.down_bias is not None,
            activation=weights.activation,
            input_formats=(_row_format(first, hidden), _row_format(second, inter)),
            dtype=dtype,
            routing_dtype=routing_weights.dtype,
            has_quantized_tokens=isinstance(x, QuantizedTensor),
            top_k=routing_weights.shape[1],
            plans=plans,
        )

    def __str__(self) -> str:
        return f"{self.gate_up.format} experts on {_name(self.dtype)} tokens"

    def _sample_weights(self, sampler: Sampler) -> ExpertWeights:
        experts = 2
        hidden = _depth(self.plans[0].block, self.input_formats[0], self.gate_up) + _OVERHANG
        inter = _depth(self.plans[1].block, self.input_formats[1], self.down)
        n = 2 * inter if self.activation.gated else inter
        return ExpertWeights(
            gate_up=sampler.operand(self.gate_up, experts, n, hidden, spread=hidden**-0.5),
            down=sampler.operand(self.down, experts, hidden, inter, spread=inter**-0.5),
            gate_up_bias=sampler.plain(torch.float32, experts, n) if self.has_gate_up_bias else None,
            down_bias=sampler.plain(torch.float32, experts, hidden) if self.has_down_bias else None,
            activation=self.activation,
            input_formats=self.input_formats,
        )

    def _sample_ids(self, sampler: Sampler) -> torch.Tensor:
        """Return routes that give expert 1 more than a tile and expert 0 a short one, among some that are unused."""
        routes = [1] * (self.plans[0].block.m + 3) + [0] * 5 + [-1, 2]
        routes += [-1] * (-len(routes) % self.top_k)
        shuffled = torch.tensor(routes)[sampler.factors(len(routes)).argsort()]
        return shuffled.view(-1, self.top_k)

    def check(self, device: torch.device) -> None:
        sampler = Sampler()
        weights = self._sample_weights(sampler)
        ids = self._sample_ids(sampler)
        routing_weights = sampler.factors(*ids.shape).to(self.routing_dtype)
        floats = sampler.uneven(len(ids), weights.down.shape[1]).to(self.dtype)
        first, second = self.input_formats
        x = quantize_rows(floats, first) if first and self.has_quantized_tokens else floats

        layer = moe.FusedExperts(moved(weights, device), self.dtype, self.routing_dtype)
        got = layer.run(self.plans, moved(x, device), moved(ids, device), moved(routing_weights, device))
        want = reference.experts(weights, self.dtype, self.routing_dtype)(x, ids, routing_weights)
        _require_equivalent(got, want, kinds=(self.plans[0].kind, self.plans[1].kind), requantized=second)


@dataclass(frozen=True)
class CombineFamily:
    routes: torch.dtype
    weights: torch.dtype
    top_k: int

    def __str__(self) -> str:
        return f"summing {_name(self.routes)} routes"

    def check(self, device: torch.device) -> None:
        sampler = Sampler()
        routes = sampler.plain(self.routes, _PASS_ROWS, TILE_COLUMNS + _OVERHANG)
        positions = sampler.integers(-1, len(routes), _PASS_ROWS, self.top_k)
        weights = sampler.factors(*positions.shape).to(self.weights)
        got = moe.combine(moved(routes, device), moved(positions, device), moved(weights, device))
        _require_equivalent(got, reference.combine(routes, positions, weights))
