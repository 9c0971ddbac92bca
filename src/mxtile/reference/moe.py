"""The MoE layer, one expert at a time."""

from functools import partial

import torch

from mxtile.problems import ExpertWeights, Layer, bad_id
from mxtile.reference.conversion import quantize_rows
from mxtile.reference.products import activate, values


def experts(weights: ExpertWeights, dtype: torch.dtype, routing_dtype: torch.dtype) -> Layer:
    return partial(_layer, weights)


def expert(w: ExpertWeights, index: int, x: torch.Tensor) -> torch.Tensor:
    """One expert's float32 output. Gradients pass through the quantizing of inputs as if it were exact."""
    for matrices, bias, activation, format in (
        (w.gate_up, w.gate_up_bias, w.activation, w.input_formats[0]),
        (w.down, w.down_bias, None, w.input_formats[1]),
    ):
        matrix = values(matrices[index])
        inputs = x.to(matrix.dtype)
        if format:
            inputs = values(quantize_rows(x.detach(), format)) + (inputs - inputs.detach())
        sums = inputs @ matrix.mT
        x = activate(sums if bias is None else sums + bias[index], activation).float()
    return x


def _layer(w: ExpertWeights, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    count = len(w.down)
    wrong = ((ids < -1) | (ids > count)).flatten().nonzero()
    if len(wrong):
        raise bad_id(ids, int(wrong[0]), count)
    used = (ids >= 0) & (ids < count)
    routes = x.new_zeros(*ids.shape, x.shape[1])
    for index in ids[used].unique().tolist():
        tokens, slots = torch.where(ids == index)
        routes[tokens, slots] = expert(w, index, x[tokens]).to(x.dtype)
    total = torch.zeros_like(x, dtype=torch.float32, memory_format=torch.contiguous_format)
    for slot in range(ids.shape[1]):
        total += routes[:, slot].float() * torch.where(used[:, slot], weights[:, slot], 0).float().unsqueeze(-1)
    return total.to(x.dtype)
