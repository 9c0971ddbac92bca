"""What a model must remember of its checkpoint, beyond its own weights, for none of it to be dropped when it is saved.

This is plain data, so that a pickled model names no class for it.
"""

import re
from pathlib import Path
from typing import Any, TypedDict

import torch

from mxtile.formats import FORMATS
from mxtile.models.reading.opening import Opened, open_checkpoint
from mxtile.models.recipe import Recipe
from mxtile.models.schemes import compressed_tensors
from mxtile.models.writing.activations import Inputs, InputsReader
from mxtile.models.writing.copied import Copied

_CACHE_SCALE = re.compile(r".*\.[kv]_(scale|zero_point)")


class Calibration(TypedDict):
    """What a checkpoint states about activations, which other engines use."""

    inputs: dict[str, Inputs]  # by the model's parameter
    kv_cache_scheme: dict[str, Any] | None
    cache_scales: dict[str, torch.Tensor]


class Unread(TypedDict):
    """The tensors that the model does without, such as a vision tower or prediction layers. They stay on disk."""

    keys: list[str]
    stamps: dict[str, tuple[int, int]]  # the size and time of each file that holds them
    options: dict[str, Any]  # for opening the checkpoint again
    whole_config: dict[str, Any] | None  # config.json, if the model is only the text part of what that describes


class Source(TypedDict):
    folder: str
    calibration: Calibration
    unread: Unread


def read_calibration(opened: Opened) -> Calibration:
    contents = opened.contents
    checkpoint = contents.checkpoint
    calibration = Calibration(inputs={}, kv_cache_scheme=None, cache_scales={})
    if (scheme := contents.scheme) is None:
        return calibration
    reader = InputsReader(checkpoint, scheme)
    for layer in contents.layers:
        for matrix in layer.matrices:
            parameter = f"{layer.name}.{matrix}"
            pieces = contents.catalog.places[parameter]
            place, first = next(iter(pieces.items()))
            names = [name.removesuffix(".weight") for name in (first.key, *opened.names.in_model(first.key))]
            inputs = reader.read(pieces, names)
            # Stacked experts are written apart, and their scales do not say how to split them.
            if inputs and not (layer.activation and place.expert is None and inputs["scales"]):
                calibration["inputs"][parameter] = inputs
    if scheme.method == compressed_tensors.METHOD and scheme.config.get("kv_cache_scheme"):
        keys = filter(_CACHE_SCALE.fullmatch, sorted(contents.catalog.unused))
        calibration["cache_scales"] = {key: checkpoint.read(key) for key in keys}
        calibration["kv_cache_scheme"] = scheme.config["kv_cache_scheme"]
    return calibration


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _unread(opened: Opened) -> Unread:
    contents = opened.contents
    checkpoint = contents.checkpoint
    # Prediction layers that are numbered after the model's own have no place once some of those are left out.
    cut_lists = tuple({re.split(r"(?<=\.)\d+\.", key)[0] for key in contents.skipped})
    groups = [group for group in contents.catalog.extras if not group.key.startswith(cut_lists)]
    keys = [key for group in groups for key in group.parts.values()]
    config = checkpoint.json("config.json") or {}
    is_text_part = type(opened.skeleton.config) is not type(opened.config) and "text_config" in config
    return Unread(
        keys=keys,
        stamps={file: _stamp(checkpoint.folder / file) for file in {checkpoint.entries[key].file for key in keys}},
        options={"variant": checkpoint.variant, "trust_remote_code": opened.options["trust_remote_code"]},
        whole_config=config if is_text_part else None,
    )


def remember(opened: Opened) -> Source:
    folder = str(opened.contents.checkpoint.folder)
    return Source(folder=folder, calibration=read_calibration(opened), unread=_unread(opened))


def _open(folder: str, options: dict[str, Any]) -> Opened:
    # No weight is quantized by this recipe. It lets a model without experts open too.
    return open_checkpoint(folder, Recipe(dense=FORMATS["int8"]), options)


def reopen(source: Source, dtype: torch.dtype) -> Copied | None:
    """Return the tensors that the model did not read, or None if their checkpoint has changed or gone since."""
    unread = source["unread"]
    try:
        if any(_stamp(Path(source["folder"], file)) != stamp for file, stamp in unread["stamps"].items()):
            return None
        contents = _open(source["folder"], unread["options"]).contents
    except (OSError, ValueError):
        return None
    return Copied(contents, unread["keys"], dtype) if contents.checkpoint.entries.keys() >= {*unread["keys"]} else None


def after_saving_over(source: Source, variant: str | None) -> Source:
    """Return the source once the model has been saved in its folder, which moves what is unread to new files."""
    return source | {"unread": _unread(_open(source["folder"], source["unread"]["options"] | {"variant": variant}))}
