"""The multi-token prediction layers that draft for `generate(use_mtp=True)`.

transformers reads them from the model's checkpoint when they are first wanted, but only as floats, and only beside a
model that it loaded itself. For a model with mxtile's layers, `read_layers` takes the place of its reader.
"""

import re
from typing import Any
from weakref import WeakKeyDictionary

from mxtile.models import hf_internals
from mxtile.models.packed_modules import ModelExperts, ModelLinear
from mxtile.models.reading import extras
from mxtile.models.reading.building import read_module
from mxtile.models.reading.configs import read_config, take_scheme
from mxtile.models.reading.files import Checkpoint
from mxtile.models.reading.weights import Contents
from mxtile.models.recipe import Recipe
from mxtile.models.tensor_names import Names

# These are kept beside the models rather than in them, so that they are neither saved nor pickled.
_SOURCES: WeakKeyDictionary[Any, tuple[str, str | None]] = WeakKeyDictionary()  # a folder and a variant
_DRAFTERS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def remember_source(model: Any, checkpoint: Checkpoint) -> None:
    """Note the files that a model came from, since its name says nothing of the revision or the subfolder."""
    _SOURCES[model] = str(checkpoint.folder), checkpoint.variant


def _read(model: Any, device: Any, input_format: Any) -> Any:
    name, variant = _SOURCES.get(model) or (model.config.name_or_path, None)
    if not name:
        raise ValueError("use_mtp needs the prediction layers of a checkpoint, and this model came from none")
    checkpoint = Checkpoint(name, {"variant": variant})
    scheme = take_scheme(checkpoint, read_config(checkpoint, {})[0])
    keys = extras.prediction_keys(checkpoint.entries)
    if not keys:
        raise ValueError(f"use_mtp needs multi-token prediction layers, and {name} has none")
    shared = hf_internals.shared_with_drafter(model)
    keys += [key for key in checkpoint.entries if any(re.search(pattern, key) for pattern in shared)]

    drafter, conversions = hf_internals.empty_drafter(model)
    names = Names(drafter, conversions=conversions)
    contents = Contents(checkpoint.only(keys), scheme, drafter, names, Recipe(input_format=input_format))
    hf_internals.load_tensors(drafter, contents.left_to_transformers(model.dtype), conversions, model.dtype, device)
    for layer in contents.layers:
        drafter.set_submodule(layer.name, read_module(contents, layer, model.dtype, device))
    return drafter.eval()


def read_layers(model: Any, device: Any) -> Any | None:
    """Return a model's prediction layers as they are stored, or None if it has no layer of mxtile's."""
    packed = [module for module in model.modules() if isinstance(module, ModelExperts | ModelLinear)]
    if not packed:
        return None
    drafter = _DRAFTERS.get(model)
    if drafter is None or (drafter.dtype, drafter.device) != (model.dtype, device):
        drafter = _DRAFTERS[model] = _read(model, device, packed[0].input_format)
    hf_internals.tie_drafter(drafter, model)
    return drafter


hf_internals.intercept_drafter(read_layers)
