"""The modules of a transformers model that mxtile can take over."""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch

from mxtile.epilogue import Activation
from mxtile.models import hf_internals
from mxtile.models.activations import identify


class Layer(NamedTuple):
    """A dense layer, or the experts of a MoE block."""

    name: str
    shapes: dict[str, tuple[int, ...]]  # of its parameters; matrices are [..., N, K] whichever way the family has them
    matrices: tuple[str, ...]
    activation: Activation | None = None  # only experts have one
    transposed: bool = False  # the family's matrices are [E, K, N]
    arguments: tuple[str, ...] = ()  # the family's names for the tokens, ids and weights

    @property
    def interleaved(self) -> bool:
        return self.activation is not None and self.activation.pairs_adjacent

    @property
    def experts(self) -> int:
        return self.shapes[self.matrices[0]][0] if self.activation else 0

    def is_paired(self, name: str) -> bool:
        """Whether this parameter has both the gate's rows and the up projection's."""
        return name.startswith("gate_up_proj")

    def oriented(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """From the family's order of axes to mxtile's, or back."""
        return tensor.mT.contiguous() if self.transposed and name in self.matrices else tensor


def _experts(name: str, module: Any) -> Layer:
    matrices = "gate_up_proj" if module.has_gate else "up_proj", "down_proj"
    shapes = {key: tuple(tensor.shape) for key, tensor in module.state_dict().items()}
    known = {*matrices, *(f"{matrix}_bias" for matrix in matrices)}
    if module.has_post_expert_norm or not known.issuperset(shapes) or not shapes.keys() >= set(matrices):
        raise ValueError(
            f"{name} ({type(module).__name__}) is not two float products and an activation, so mxtile cannot run it"
        )
    if module.is_transposed:
        shapes |= {matrix: (shapes[matrix][0], shapes[matrix][2], shapes[matrix][1]) for matrix in matrices}
    arguments = tuple(inspect.signature(module.forward).parameters)[:3]
    return Layer(name, shapes, matrices, identify(module, name), module.is_transposed, arguments)


def expert_layers(model: torch.nn.Module) -> list[Layer]:
    """The modules on transformers' experts interface."""
    return [_experts(name, module) for name, module in model.named_modules() if hf_internals.is_experts(module)]


@cache
def _weights_read_directly(python_module: str) -> frozenset[str]:
    """Children whose `weight` a family's code uses without calling them."""
    try:
        source = inspect.getsource(sys.modules[python_module])
    except (OSError, TypeError):  # defined at a prompt or in a notebook
        return frozenset()
    return frozenset(re.findall(r"self\.(?:\w+\.)*(\w+)\.weight\b", source))


def dense_layers(model: torch.nn.Module) -> Iterator[Layer]:
    """Linear layers that the model only ever calls."""
    for path, parent in model.named_modules():
        for child, module in parent.named_children():
            if type(module) is torch.nn.Linear and child not in _weights_read_directly(type(parent).__module__):
                shapes = {key: tuple(tensor.shape) for key, tensor in module.named_parameters()}
                yield Layer(f"{path}.{child}".lstrip("."), shapes, ("weight",))


def quantizable(model: Any, dense: list[Layer], experts: list[Layer]) -> list[Layer]:
    """The dense layers without routers and gates, or those that the family keeps in float32."""
    counts = {layer.name.rpartition(".")[0] + ".": layer.experts for layer in experts}
    precise = hf_internals.float32_modules(model)

    def is_sensitive(layer: Layer) -> bool:
        outputs = layer.shapes["weight"][0]
        routes = any(layer.name.startswith(block) and outputs in (1, count) for block, count in counts.items())
        return routes or any(f".{name}." in f".{layer.name}.weight." for name in precise)

    return [layer for layer in dense if not is_sensitive(layer)]
