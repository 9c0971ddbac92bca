"""From a layer of the plan to the packed module that runs it."""

from functools import partial
from typing import Any

import torch

from mxtile.models.layers import Layer
from mxtile.models.packed_modules import build
from mxtile.models.reading.weights import Contents
from mxtile.ops.operands import Operand


def read_module(
    contents: Contents, layer: Layer, dtype: torch.dtype, device: torch.device, experts: range | None = None
) -> Any:
    """Read a layer, or these of its experts, and quantize what the plan's recipe asks for. Other floats get `dtype`."""
    recipe = contents.recipe

    def convert(name: str, tensor: Operand) -> Operand:
        if isinstance(tensor, torch.Tensor) and not recipe.format_for(layer, name):
            return tensor.to(dtype)
        return recipe.apply(layer, name, tensor)

    tensors = {name: contents.read(layer, name, partial(convert, name), experts) for name in layer.shapes}
    return build(layer, tensors, contents.formats(layer), recipe, device)
