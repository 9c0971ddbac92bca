"""Loading a checkpoint: transformers reads what stays float, and mxtile the rest, a tensor at a time."""

from functools import partial
from typing import Any

import torch
from transformers.utils import logging

from mxtile.models.hf_quantizer import Settings, attach
from mxtile.models.in_place import apply_recipe, replace
from mxtile.models.layers import Layer
from mxtile.models.packed_modules import build
from mxtile.models.reading.opening import Opened, open_checkpoint, read_generation_config
from mxtile.models.reading.weights import no_experts
from mxtile.models.recipe import Recipe
from mxtile.models.sharding import ShardedExperts, keep_in_step
from mxtile.models.tensor_names import pattern
from mxtile.ops.operands import Operand
from mxtile.parallel import share


def _device_near(model: torch.nn.Module, name: str) -> torch.device:
    """Where the device map put the closest weights."""
    while True:
        name = name.rpartition(".")[0]
        for parameter in model.get_submodule(name).parameters():
            if not parameter.is_meta:
                return parameter.device
        if not name:
            return torch.device("cpu")


def _check_report(name: str, report: dict[str, Any]) -> None:
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} lacks {len(missing)} of the model's weights, first {missing[0]}")
    if mismatched := sorted(report["mismatched_keys"]):
        key, found, expected = mismatched[0]
        raise ValueError(f"{key} must have shape {list(expected)}, got {list(found)}")


def _shares(opened: Opened, group: Any) -> dict[str, range]:
    """This rank's experts in each layer."""
    opened.contents.require_experts()
    if not (layers := [layer for layer in opened.contents.layers if layer.activation]):
        raise no_experts(opened.skeleton)
    return {layer.name: share(layer.experts, group) for layer in layers}


def _withholding(opened: Opened) -> Settings:
    """Tells transformers what mxtile reads, by the names of its modules in the checkpoint and in the model."""
    contents = opened.contents
    keys = [*contents.catalog.keys(contents.parameters), *contents.catalog.unused]
    names = *keys, *contents.parameters, *(opened.names.in_model(key)[0] for key in keys)
    return Settings(contents.parameters, sorted({pattern(name.rpartition(".")[0]) for name in names}))


def load(name: str, recipe: Recipe, expert_parallel: Any, options: dict[str, Any]) -> Any:
    wants_report = options.pop("output_loading_info", False)
    opened = open_checkpoint(name, recipe, options)
    contents = opened.contents
    group = None if expert_parallel is True else expert_parallel
    shares = _shares(opened, group) if expert_parallel else {}
    if opened.options.get("generation_config") is None:
        opened.options["generation_config"] = read_generation_config(contents.checkpoint, opened.config)
    model, report = opened.factory.from_pretrained(
        name,
        config=opened.config,
        quantization_config=_withholding(opened),
        output_loading_info=True,
        **opened.options | {"ignore_mismatched_sizes": True},  # they are refused here, by name
    )
    _check_report(name, report)

    for parameter in contents.expanded:
        path, _, key = parameter.rpartition(".")
        tensor = contents.read_expanded(parameter).to(_device_near(model, parameter))
        setattr(model.get_submodule(path), key, torch.nn.Parameter(tensor))

    def convert(layer: Layer, key: str, tensor: Operand) -> Operand:
        stays_float = isinstance(tensor, torch.Tensor) and not recipe.format_for(layer, key)
        return tensor.to(opened.options["dtype"]) if stays_float else recipe.apply(layer, key, tensor)

    for layer in logging.tqdm(contents.layers, desc="Packing layers"):
        mine = shares.get(layer.name)
        tensors = {key: contents.read(layer, key, partial(convert, layer, key), mine) for key in layer.shapes}
        module = build(layer, tensors, contents.formats(layer), recipe, _device_near(model, layer.name))
        replace(model, module if mine is None else ShardedExperts(module, group))
        del tensors
    apply_recipe(model, recipe)
    if expert_parallel:
        keep_in_step(model)
    attach(model, opened.names.used(), contents.method)
    return (model, report) if wants_report else model
