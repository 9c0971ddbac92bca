"""mxtile's layers as parts of a transformers model."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self

import torch

from mxtile.formats import Format
from mxtile.models import hf_internals
from mxtile.models.layers import Layer
from mxtile.models.recipe import Recipe
from mxtile.nn import Experts, Linear
from mxtile.nn.low_rank import LowRankUpdate, updated_experts
from mxtile.nn.module import QuantizedModule
from mxtile.ops.moe import expert_weights
from mxtile.ops.operands import Operand
from mxtile.tensor import QuantizedTensor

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


class ModelModule(QuantizedModule):
    """A packed layer that knows its place in a model, and the formats in which it will be saved."""

    layer: Layer
    formats: Formats

    def _label(self) -> str:
        return self.layer.name

    def _float_names(self) -> tuple[str, ...]:
        return self.layer.matrices

    def _checked_weight(self, name: str, value: Any) -> QuantizedTensor:
        weight = super()._checked_weight(name, value)
        own = getattr(self, name).format
        if weight.format != own:
            raise ValueError(
                f"{self.layer.name}.{name} must keep its format, {own} in blocks of {own.block}; "
                f"got {weight.format} in blocks of {weight.format.block}"
            )
        return weight


class ModelExperts(Experts, ModelModule):
    """The experts of one MoE block. If they are `pinned`, they stay on their device when the model moves."""

    def __init__(self, layer: Layer, tensors: Tensors, formats: Formats, recipe: Recipe) -> None:
        assert layer.activation
        gate_up, down = (tensors[name] for name in layer.matrices)
        biases: list[Any] = [tensors.get(f"{name}_bias") for name in layer.matrices]
        super().__init__(
            gate_up,
            down,
            gate_up_bias=biases[0],
            down_bias=biases[1],
            activation=layer.activation,
            input_format=recipe.input_format,
        )
        self.layer = layer
        self.formats = formats
        self.pinned = recipe.experts_device is not None

    @property
    def is_transposed(self) -> bool:
        """Whether the family's matrices are [E, K, N]. PEFT asks this to shape an adapter."""
        return self.layer.transposed

    def forward(self, *args: torch.Tensor, updates: Sequence[LowRankUpdate] = (), **kwargs: Any) -> torch.Tensor:
        """Take the family's arguments, and the `updates` that adapters make to the weights."""
        if updates:
            run = partial(updated_experts, expert_weights(*self._arguments()), updates)
            return routed_on(self.down.device, run, self.layer, args, kwargs)
        return routed_on(self.down.device, super().forward, self.layer, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if "layer" in vars(self) and name in self.layer.shapes:
            raise AttributeError(
                f"{self.layer.name}.{name} would not be used; "
                "packed experts have gate_up, down, gate_up_bias and down_bias"
            )
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return self if self.pinned else super()._apply(fn, recurse)

    def tensors(self) -> Tensors:
        """Return the weights and biases by the family's names for them."""
        names = *self.layer.matrices, *(f"{name}_bias" for name in self.layer.matrices)
        values = self.gate_up, self.down, self.gate_up_bias, self.down_bias
        return {name: value for name, value in zip(names, values) if value is not None}


class ModelLinear(torch.nn.Linear, Linear, ModelModule):
    """It is a `torch.nn.Linear` in name only, so that PEFT will put adapters on it."""

    weight: Any
    bias: Any
    forward = Linear.forward  # type: ignore[assignment]
    extra_repr = Linear.extra_repr

    def __init__(self, layer: Layer, tensors: Tensors, formats: Formats, recipe: Recipe) -> None:
        Linear.__init__(self, tensors["weight"], tensors.get("bias"), recipe.dense_input_format)  # type: ignore[arg-type]
        self.layer = layer
        self.formats = formats

    def reset_parameters(self) -> None:
        raise TypeError(f"{self.layer.name} has packed weights, which cannot be initialised again")

    def tensors(self) -> Tensors:
        """Return the weight and the bias by the family's names for them."""
        return {"weight": self.weight} | ({} if self.bias is None else {"bias": self.bias.detach()})

    def to_float(self, dtype: torch.dtype) -> torch.nn.Linear:
        """Return an ordinary layer with the same values, which can be trained or resized."""
        floats = torch.nn.Linear(self.in_features, self.out_features, bias=self.bias is not None, device="meta")
        floats.weight = torch.nn.Parameter(self.weight.dequantize(dtype).contiguous())
        if self.bias is not None:
            floats.bias = torch.nn.Parameter(self.bias.detach().to(dtype, copy=True))
        hf_internals.mark_initialized(floats)
        return floats.train(self.training)


def build(layer: Layer, tensors: Tensors, formats: Formats, recipe: Recipe, device: torch.device) -> Any:
    """Return the packed module for a layer. Experts go to the recipe's device for them, if it names one."""
    if layer.activation and recipe.experts_device is not None:
        device = recipe.experts_device
    moved = {name: tensor.to(device) for name, tensor in tensors.items()}
    module_class = ModelExperts if layer.activation else ModelLinear
    module = module_class(layer, moved, formats, recipe)
    hf_internals.mark_initialized(module)
    return module
