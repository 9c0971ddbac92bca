"""The MoE layer, one expert at a time."""

from functools import partial

import torch

from mxtile.problems import ExpertWeights, FusedLayer, bad_id, route_dtype
from mxtile.reference.conversion import as_input
from mxtile.reference.products import activate, values
from mxtile.tensor import QuantizedTensor


def experts(weights: ExpertWeights, dtype: torch.dtype, routing_dtype: torch.dtype) -> FusedLayer:
    return partial(_layer, weights, dtype)


def _expert(w: ExpertWeights, index: int, x: torch.Tensor) -> torch.Tensor:
    """One expert's float32 output."""
    for matrices, bias, activation, format in (
        (w.gate_up, w.gate_up_bias, w.activation, w.input_formats[0]),
        (w.down, w.down_bias, None, w.input_formats[1]),
    ):
        matrix = values(matrices[index])
        sums = (as_input(x, format, matrix.dtype) if format else x.to(matrix.dtype)) @ matrix.mT
        x = activate(sums if bias is None else sums + bias[index], activation).float()
    return x


def _layer(
    w: ExpertWeights, dtype: torch.dtype, x: torch.Tensor | QuantizedTensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    if isinstance(x, QuantizedTensor):
        x, w = values(x), w._replace(input_formats=(None, w.input_formats[1]))
    count = len(w.down)
    wrong = ((ids < -1) | (ids > count)).flatten().nonzero()
    if len(wrong):
        raise bad_id(ids, int(wrong[0]), count)
    used = (ids >= 0) & (ids < count)
    routes = x.new_zeros(*ids.shape, x.shape[1], dtype=route_dtype(dtype))
    for index in ids[used].unique().tolist():
        tokens, slots = torch.where(ids == index)
        routes[tokens, slots] = _expert(w, index, x[tokens]).to(routes.dtype)
    positions = torch.arange(ids.numel(), device=ids.device).view(ids.shape)
    return combine(routes.flatten(0, 1), torch.where(used, positions, -1), weights).to(dtype)


def combine(routes: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    total = routes.new_zeros(len(positions), routes.shape[1], dtype=torch.float32)
    for position, weight in zip(positions.mT, weights.mT):
        total += torch.where(position.unsqueeze(-1) >= 0, routes[position].float() * weight.float().unsqueeze(-1), 0)
    return total.to(routes.dtype)
