"""Swapping transformers' expert modules for mxtile's."""

from collections.abc import Iterator
from typing import Any

import torch

from mxtile.formats import Format
from mxtile.models.activations import identify
from mxtile.nn import Experts
from mxtile.ops.conversion import pack, quantize
from mxtile.ops.moe import InputFormats
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOAT_FORMATS


class ModelExperts(Experts):
    """Families name the same three arguments differently."""

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        if kwargs:
            args += tuple(sorted(kwargs.values(), key=lambda t: t.is_floating_point())) if args else _by_name(kwargs)
        return super().forward(*args)


def _by_name(kwargs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
    x = kwargs.pop("hidden_states")
    return x, *sorted(kwargs.values(), key=lambda t: t.is_floating_point())


def find_experts(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    """The modules on transformers' experts interface."""
    return ((name, module) for name, module in model.named_modules() if hasattr(module, "is_concatenated"))


class PendingExperts(torch.nn.Module):
    """Stands in for a family's experts while they load. It has their parameters, and takes each weight as it comes."""

    def __init__(self, source: torch.nn.Module, name: str) -> None:
        super().__init__()
        self.name, self.activation, self.is_transposed = name, identify(source, name), source.is_transposed
        self.matrices = "gate_up_proj" if source.has_gate else "up_proj", "down_proj"
        known = {*self.matrices, *(f"{matrix}_bias" for matrix in self.matrices)}
        if source.has_post_expert_norm or not known.issuperset(source.state_dict()):
            raise ValueError(f"{name} ({type(source).__name__}) does more than two products and an activation")
        for key, parameter in source.named_parameters():
            self.register_parameter(key, parameter)
        self.ready: dict[str, QuantizedTensor] = {}

    def take(self, key: str, weight: torch.Tensor, format: Format | None) -> None:
        expected = getattr(self, key).shape
        if weight.shape != expected:
            raise ValueError(f"{self.name}.{key} must have shape {list(expected)}, got {list(weight.shape)}")
        weight = weight.mT.contiguous() if self.is_transposed else weight
        sections = self.activation.halves if key != "down_proj" else 1
        self.ready[key] = pack(quantize(weight, format or FLOAT_FORMATS[weight.dtype]), sections)
        delattr(self, key)

    def build(self, input_format: InputFormats) -> Experts:
        biases: list[Any] = [getattr(self, f"{matrix}_bias", None) for matrix in self.matrices]
        gate_up, down = (self.ready[matrix] for matrix in self.matrices)
        return ModelExperts(gate_up, down, *biases, activation=self.activation, input_format=input_format).eval()
