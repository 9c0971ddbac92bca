"""A model's linear layers as checkpoints see them: each expert's gate, up and down projections are layers too."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from mxtile.formats import Format
from mxtile.models.fused_layers import fused_layers

# The stem of a layer's experts, in the name of one expert's projection or of a stacked one.
_EXPERTS = re.compile(r"(.*(?:^|\.)experts)\.(?:\d+\.\w+|gate_up_proj|up_proj|down_proj)")


class Projection(NamedTuple):
    """A quantized linear layer. Among a layer's experts, the first stands for them all."""

    name: str  # in the checkpoint
    name_in_model: str
    parameter: str | None  # the model's parameter that it is part of, or None if the model does not read it
    shape: tuple[int, ...]
    format: Format
    is_expert: bool
    asymmetric: bool = False
    has_bias: bool = False
    input_activations: dict[str, Any] | None = None  # as the source stated them, in compressed-tensors' terms


class FloatLayers(NamedTuple):
    """The names of the layers that are not quantized."""

    dense: list[str]
    experts: list[str]

    @classmethod
    def among(cls, weights: Iterable[str], experts: Iterable[str] = ()) -> "FloatLayers":
        """Return the layers that these matrices belong to, those fused from them, and these layers of experts."""
        dense = set()
        stems = set(experts)
        for key in weights:
            module = key.removesuffix(".weight")
            if match := _EXPERTS.fullmatch(module):
                stems.add(match[1])
            elif module != key:
                dense.add(module)
        return cls(sorted(dense | fused_layers(dense).keys()), sorted(stems))


def is_one_expert(module: str) -> bool:
    """Return whether a module of a checkpoint is one expert's projection."""
    return re.search(r"(^|\.)experts\.\d+\.\w+$", module) is not None
