"""Loading a checkpoint: mxtile reads every tensor, packs its own layers, and hands transformers the other floats."""

from typing import Any

import torch
from transformers.utils import logging

from mxtile.models import prediction
from mxtile.models.hf_quantizer import Settings, attach
from mxtile.models.in_place import apply_recipe, replace
from mxtile.models.reading.building import read_module
from mxtile.models.reading.configs import read_generation_config
from mxtile.models.reading.files import HUB_OPTIONS
from mxtile.models.reading.opening import Opened, open_checkpoint
from mxtile.models.reading.weights import no_experts
from mxtile.models.recipe import Recipe
from mxtile.models.sharding import ShardedExperts, keep_in_step
from mxtile.models.writing.source import remember
from mxtile.parallel import share

_FILE_OPTIONS = *HUB_OPTIONS, "variant", "code_revision", "use_safetensors"  # These have done their work by now.


def _device_near(model: torch.nn.Module, name: str) -> torch.device:
    """Return where the device map put the closest weights."""
    while True:
        name = name.rpartition(".")[0]
        for parameter in model.get_submodule(name).parameters():
            if not parameter.is_meta:
                return parameter.device
        if not name:
            return torch.device("cpu")


def _shares(opened: Opened, group: Any) -> dict[str, range]:
    """Return this rank's experts in each layer."""
    opened.contents.require_experts()
    if not (layers := [layer for layer in opened.contents.layers if layer.activation]):
        raise no_experts(opened.skeleton)
    return {layer.name: share(layer.experts, group) for layer in layers}


def _load_floats(opened: Opened) -> tuple[Any, dict[str, Any]]:
    """Return the model with all but mxtile's layers, and transformers' report of loading it.

    transformers gets tensors rather than files. It would leave the weights mapped from those, and it has rules of its
    own for which files count.
    """
    contents = opened.contents
    name = contents.checkpoint.name
    options = {key: value for key, value in opened.options.items() if key not in _FILE_OPTIONS}
    if options.get("generation_config") is None:
        kind = opened.skeleton.generation_config_class
        options["generation_config"] = read_generation_config(contents.checkpoint, opened.config, kind)
    is_whole = type(opened.skeleton.config) is type(opened.config)  # or it is a multimodal model's language model
    model, report = type(opened.skeleton).from_pretrained(
        None,
        config=opened.config if is_whole else opened.config.get_text_config(),
        state_dict=contents.left_to_transformers(options["dtype"]),
        quantization_config=Settings(contents.taken),
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):  # The plan has ruled this out, unless it misjudged transformers.
        raise ValueError(f"transformers found no tensor in {name} for {missing[0]}")
    report["unexpected_keys"] = {*report["unexpected_keys"], *contents.skipped}
    model.name_or_path = model.config.name_or_path = name
    return model, report


def load(name: str, recipe: Recipe, expert_parallel: Any, options: dict[str, Any]) -> Any:
    wants_report = options.pop("output_loading_info", False)
    opened = open_checkpoint(name, recipe, options)
    contents = opened.contents
    group = None if expert_parallel is True else expert_parallel
    shares = _shares(opened, group) if expert_parallel else {}

    source = remember(opened)
    model, report = _load_floats(opened)
    contents.recipe = recipe.sharing_scales(contents.layers, lambda layer: contents.read(layer, "weight", lambda t: t))
    for layer in logging.tqdm(contents.layers, desc="Packing layers"):
        mine = shares.get(layer.name)
        module = read_module(contents, layer, opened.options["dtype"], _device_near(model, layer.name), mine)
        replace(model, module if mine is None else ShardedExperts(module, group))
    apply_recipe(model, recipe)
    if expert_parallel:
        keep_in_step(model)
    attach(model, opened.names.used(), contents.method, source)
    prediction.remember_source(model, contents.checkpoint)
    return (model, report) if wants_report else model
