"""Putting mxtile's layers into a model that is in memory."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from mxtile.models import hf_internals, hf_quantizer
from mxtile.models.families import family_of
from mxtile.models.inference import take_over
from mxtile.models.layers import Layer, dense_layers, expert_layers, quantizable
from mxtile.models.packed_modules import ModelExperts, build
from mxtile.models.reading.weights import no_experts
from mxtile.models.recipe import Recipe
from mxtile.models.tensor_names import Names
from mxtile.parallel import ExpertParallel


def replace(model: Any, module: Any) -> None:
    name = module.layer.name
    model.set_submodule(name, module.train(model.training))
    if f"{name}.weight" in hf_internals.tied_weights(model):
        hf_quantizer.untie(model, f"{name}.weight")


def _packed_experts(model: Any) -> list[ModelExperts]:
    return [module for module in model.modules() if isinstance(module, ModelExperts)]


def _floats(module: torch.nn.Module, layer: Layer) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(module, ModelExperts):
        return ((key, t if isinstance(t, torch.Tensor) else t.codes) for key, t in module.tensors().items())
    return ((key, layer.oriented(key, t)) for key, t in module.state_dict().items())


def _quantize_rest(model: Any, recipe: Recipe) -> None:
    """Replace the family's own experts, and quantize whatever is still float and has a format in the recipe."""
    packed = _packed_experts(model)
    layers = expert_layers(model) + [module.layer for module in packed if recipe.experts and not module.formats]
    if recipe.dense:
        # No checkpoint could hold a layer that the family cuts from a larger tensor, or that others are tied to.
        names = Names(model)
        sources = hf_internals.tied_weights(model).values()
        weights = {f"{layer.name}.weight": layer for layer in dense_layers(model)}
        dense = [layer for key, layer in weights.items() if key not in sources and not names.comes_reshaped(key)]
        layers += quantizable(model, dense, layers + [module.layer for module in packed])
    for layer in layers:
        if any(parameter.is_meta for parameter in model.get_submodule(layer.name).parameters()):
            raise ValueError(f"{layer.name} has no values to quantize: it is on the meta device, or offloaded")
    recipe = recipe.sharing_scales(layers, lambda layer: model.get_submodule(layer.name).weight)
    for layer in layers:
        tensors = {key: recipe.apply(layer, key, t) for key, t in _floats(model.get_submodule(layer.name), layer)}
        formats = {key: format for key in layer.matrices if (format := recipe.format_for(layer, key)) and format.scale}
        replace(model, build(layer, tensors, formats, recipe, tensors[layer.matrices[0]].device))


def apply_recipe(model: Any, recipe: Recipe) -> None:
    _quantize_rest(model, recipe)
    if recipe.shortcuts:
        take_over(model)


def quantize_in_place(model: Any, recipe: Recipe) -> Any:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and not isinstance(quantizer, hf_quantizer.Quantizer):
        raise ValueError("the model was loaded quantized by transformers; load it with mxtile.from_pretrained")
    packed = _packed_experts(model)
    if hasattr(model, "peft_config") or any(isinstance(module, ExpertParallel) for module in model.modules()):
        raise ValueError(
            "a model with adapters or expert_parallel must be quantized before it gets them, or as it loads"
        )
    for module in packed if recipe.experts else ():
        if any(format.name != recipe.experts for format in module.formats.values()):
            raise ValueError(f"{module.layer.name} is already quantized to {module.down.format}; pass quantize=None")
    if not (packed or expert_layers(model) or ((recipe.dense or family_of(model)) and not recipe.experts)):
        raise no_experts(model)
    apply_recipe(model, recipe)
    if quantizer is None:
        hf_quantizer.attach(model, hf_internals.loaded_conversions(model), method=None)
    return model
