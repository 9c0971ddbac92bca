"""Experts with low-rank updates to their packed weights, as LoRA makes.

The fused operator has no place for an update, so each expert that has tokens runs on its own. No weight is expanded.
"""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from mxtile.ops.linear import linear
from mxtile.ops.moe import check_routing
from mxtile.ops.operands import INDEX_TYPES
from mxtile.problems import ExpertWeights, bad_id
from mxtile.reference.products import activate
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, check_tensor

# Views of each expert's matrix. They are kept because each holds the kernels that have been prepared for it.
_matrices: WeakKeyDictionary[QuantizedTensor, list[QuantizedTensor]] = WeakKeyDictionary()


class LowRankUpdate(NamedTuple):
    """Adds `scaling * left @ right` to the weight [E, N, K] that is named "gate_up" or "down"."""

    weight_name: str
    left: torch.Tensor  # [E, N, rank]
    right: torch.Tensor  # [E, rank, K]
    scaling: float


class _UpdatedProduct:
    """One of the layer's two products, for any one expert."""

    def __init__(self, experts: ExpertWeights, weight_name: str, updates: Sequence[LowRankUpdate]) -> None:
        weight = getattr(experts, weight_name)
        if weight not in _matrices:
            _matrices[weight] = [weight[expert] for expert in range(len(weight))]
        self.matrices = _matrices[weight]
        self.bias = getattr(experts, f"{weight_name}_bias")
        self.input_format = experts.input_formats[weight_name == "down"]
        # Indexing a factor for each expert would make a gradient of the whole factor's size for each.
        self.updates = [
            (update.left.float().unbind(), update.right.float().unbind(), update.scaling)
            for update in updates
            if update.weight_name == weight_name
        ]

    def __call__(self, expert: int, x: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias[expert]
        result = linear(x, self.matrices[expert], bias, self.input_format)
        for left, right, scaling in self.updates:
            result = result.addmm(x @ right[expert].mT, left[expert].mT, alpha=scaling)
        return result


def updated_experts(
    experts: ExpertWeights, updates: Sequence[LowRankUpdate], x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Compute what `Experts` would with the updated weights. Gradients reach the updates too."""
    count, hidden, _ = experts.down.shape
    check_tensor("x", x, FLOATS, experts.down.device)
    check_tensor("ids", ids, INDEX_TYPES, x.device)
    check_tensor("weights", weights, FLOATS, x.device)
    check_routing(x, ids, weights, hidden)
    ids = ids.long()
    if (is_wrong := (ids < -1) | (ids > count)).any():
        raise bad_id(ids, int(is_wrong.flatten().nonzero()[0]), count)

    gate_up = _UpdatedProduct(experts, "gate_up", updates)
    down = _UpdatedProduct(experts, "down", updates)
    result = torch.zeros_like(x, dtype=torch.float32)
    with torch.autocast(x.device.type, enabled=False):
        for expert in ids[(ids >= 0) & (ids < count)].unique().tolist():
            tokens, slots = torch.where(ids == expert)
            output = down(expert, activate(gate_up(expert, x[tokens].float()), experts.activation))
            result.index_add_(0, tokens, output * weights[tokens, slots, None].float())
    return result.to(x.dtype)
