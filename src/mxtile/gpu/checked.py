"""The back end that GPUs get: Triton's kernels where their family has passed its check, and the reference elsewhere."""

from functools import partial

import torch

from mxtile import reference
from mxtile.formats import Format
from mxtile.gpu import conversion, machine, matmul, moe
from mxtile.gpu.families import (
    CombineFamily,
    DequantizeFamily,
    EpilogueFamily,
    LayerFamily,
    ProductFamily,
    QuantizeFamily,
)
from mxtile.gpu.samples import Storage
from mxtile.gpu.verdicts import LayerVerdicts, Verdicts
from mxtile.problems import Attention, ExpertWeights, Finish, FusedLayer, Linear, Matmul, Quantization
from mxtile.reference.products import then_quantize
from mxtile.tensor import QuantizedTensor


class CheckedBackend:
    """Making one starts Triton's driver, and raises if that fails, as it does without a C compiler."""

    def __init__(self, device: torch.device, verdicts: Verdicts) -> None:
        machine.describe(device)
        self._verdicts = verdicts
        self.finish_quantized = then_quantize(self.finish, self.quantize)

    def quantize(self, x: torch.Tensor, how: Quantization) -> QuantizedTensor:
        return self._verdicts.run(
            QuantizeFamily.of(x, how),
            kernels=lambda: conversion.quantize(x, how),
            reference=lambda: reference.quantize(x, how),
        )

    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
        return self._verdicts.run(
            DequantizeFamily(Storage.of(q), dtype),
            kernels=lambda: conversion.dequantize(q, dtype),
            reference=lambda: reference.dequantize(q, dtype),
        )

    def pack(self, q: QuantizedTensor, sections: int) -> QuantizedTensor:
        """This runs no kernel, and gives the checkpoint layout, which the reference reads too."""
        return conversion.pack(q, sections)

    def attention(self, problem: Attention) -> torch.Tensor:
        """This has no Triton kernel."""
        return reference.attention(problem)

    def finish(
        self, sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
    ) -> torch.Tensor:
        return self._verdicts.run(
            EpilogueFamily.of(sums, row_scales, column_scales, how),
            kernels=lambda: conversion.finish(sums, row_scales, column_scales, how),
            reference=lambda: reference.finish(sums, row_scales, column_scales, how),
        )

    def _multiply(self, verdicts: LayerVerdicts, problem: Matmul) -> torch.Tensor | QuantizedTensor:
        planned = matmul.plan_product(problem)
        return verdicts.run(
            batch=problem.rows,
            family=lambda: ProductFamily.of(problem, planned),
            kernels=lambda: matmul.run_product(problem, planned, self.quantize),
            reference=lambda: reference.matmul(problem),
        )

    def matmul(self, problem: Matmul) -> torch.Tensor | QuantizedTensor:
        return self._multiply(LayerVerdicts(self._verdicts), problem)

    def linear(self, w: QuantizedTensor, dtype: torch.dtype, biased: bool, input_format: Format | None) -> Linear:
        multiply = partial(self._multiply, LayerVerdicts(self._verdicts))
        return matmul.linear(w, dtype, biased, input_format, multiply)

    def experts(self, weights: ExpertWeights, dtype: torch.dtype, routing_dtype: torch.dtype) -> FusedLayer:
        return _CheckedExperts(self._verdicts, weights, dtype, routing_dtype)

    def combine(self, routes: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self._verdicts.run(
            CombineFamily(routes.dtype, weights.dtype, positions.shape[1]),
            kernels=lambda: moe.combine(routes, positions, weights),
            reference=lambda: reference.combine(routes, positions, weights),
        )


class _CheckedExperts:
    def __init__(
        self, verdicts: Verdicts, weights: ExpertWeights, dtype: torch.dtype, routing_dtype: torch.dtype
    ) -> None:
        self._verdicts = LayerVerdicts(verdicts)
        self._weights = weights
        self._dtype = dtype
        self._kernels = moe.FusedExperts(weights, dtype, routing_dtype)
        self._reference = reference.experts(weights, dtype, routing_dtype)

    def __call__(self, x: torch.Tensor | QuantizedTensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        plans = self._kernels.plans(ids.numel())
        return self._verdicts.run(
            batch=(type(x), ids.shape),
            family=lambda: LayerFamily.of(self._weights, self._dtype, x, weights, plans),
            kernels=lambda: self._kernels.run(plans, x, ids, weights),
            reference=lambda: self._by_reference(x, ids, weights),
        )

    def _by_reference(
        self, x: torch.Tensor | QuantizedTensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Skip an id that is out of range, as the kernels do, where the reference alone would raise."""
        in_range = (ids >= 0) & (ids < len(self._weights.down))
        return self._reference(x, torch.where(in_range, ids, -1), weights)
