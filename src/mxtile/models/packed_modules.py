"""mxtile's layers as parts of a transformers model."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from mxtile.formats import Format
from mxtile.models.layers import Layer
from mxtile.models.recipe import Recipe
from mxtile.nn import Experts, Linear
from mxtile.ops.operands import Operand

Tensors = Mapping[str, Operand]  # by the family's names for them
Formats = Mapping[str, Format]  # of the quantized ones, as a checkpoint has them: gate and up apart


def routed_on(
    device: torch.device, forward: Callable[..., torch.Tensor], layer: Layer, args: Any, kwargs: dict[str, torch.Tensor]
) -> torch.Tensor:
    """Experts take their arguments by the family's names, and from any device."""
    x, ids, weights = (*args, *(kwargs[name] for name in layer.arguments[len(args) :])) if kwargs else args
    if x.device == device:
        return forward(x, ids, weights)
    return forward(x.to(device), ids.to(device), weights.to(device)).to(x.device)


class ModelExperts(Experts):
    def __init__(self, layer: Layer, tensors: Tensors, formats: Formats, recipe: Recipe) -> None:
        assert layer.activation
        gate_up, down = (tensors[name] for name in layer.matrices)
        biases: list[Any] = [tensors.get(f"{name}_bias") for name in layer.matrices]
        super().__init__(gate_up, down, *biases, activation=layer.activation, input_format=recipe.input_format)  # type: ignore[misc]
        self.layer, self.formats, self.pinned = layer, formats, recipe.experts_device is not None

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        return routed_on(self.down.device, super().forward, self.layer, args, kwargs)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return self if self.pinned else super()._apply(fn, recurse)

    def tensors(self) -> Tensors:
        names = *self.layer.matrices, *(f"{name}_bias" for name in self.layer.matrices)
        values = self.gate_up, self.down, self.gate_up_bias, self.down_bias
        return {name: value for name, value in zip(names, values) if value is not None}


class ModelLinear(torch.nn.Linear, Linear):
    """It is a `torch.nn.Linear` in name only, so that PEFT will put adapters on it."""

    weight: Any
    bias: Any
    forward, extra_repr = Linear.forward, Linear.extra_repr  # type: ignore[assignment]

    def __init__(self, layer: Layer, tensors: Tensors, formats: Formats, recipe: Recipe) -> None:
        Linear.__init__(self, tensors["weight"], tensors.get("bias"), recipe.dense_input_format)  # type: ignore[arg-type]
        self.layer, self.formats = layer, formats

    def reset_parameters(self) -> None:
        raise TypeError("packed weights are frozen")

    def tensors(self) -> Tensors:
        return {"weight": self.weight} | ({} if self.bias is None else {"bias": self.bias})


def build(layer: Layer, tensors: Tensors, formats: Formats, recipe: Recipe, device: torch.device) -> Any:
    device = (layer.activation and recipe.experts_device) or device
    moved = {name: tensor.to(device) for name, tensor in tensors.items()}
    module = (ModelExperts if layer.activation else ModelLinear)(layer, moved, formats, recipe)
    module._is_hf_initialized = True
    return module
