"""Describing a model's layers in compressed-tensors' config, which has a group for each way of quantizing."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from mxtile.formats import FORMATS, Format
from mxtile.formats.elements import E8M0, Integer
from mxtile.models.fused_layers import fused_layers
from mxtile.models.schemes.compressed_tensors import METHOD
from mxtile.models.tensor_names import PROJECTIONS
from mxtile.models.writing import activations
from mxtile.models.writing.projections import FloatLayers, Projection, is_one_expert

# How compressed-tensors stores each format. It decides by the element type, unless the scales have a type of their own.
_STORAGES = {
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "int4": "pack-quantized",
    "int8": "pack-quantized",
    "fp8": "float-quantized",
}
WRITTEN = (*_STORAGES, "fp8_block")


def _holds(known: Format, format: Format) -> bool:
    if known.scale == E8M0 or known.two_level:
        return (known.element, known.block, known.scale) == (format.element, format.block, format.scale)
    return known.element == format.element and not (format.scale == E8M0 and format.block == (1, 32))


def _storage(projection: Projection) -> str:
    """Return the name of the storage for a projection, or refuse one that compressed-tensors cannot hold."""
    format = projection.format
    rows, columns = format.block
    storage = next((storage for name, storage in _STORAGES.items() if _holds(FORMATS[name], format)), None)
    has_strategy = rows == 1 or (rows is None) == (columns is None)
    if storage is None or not has_strategy or (projection.asymmetric and rows not in (1, None)):
        raise ValueError(f"no checkpoint scheme holds {format} in blocks of {format.block}; use {', '.join(WRITTEN)}")
    if rows == 1 and columns and projection.shape[1] % columns:
        raise ValueError(
            f"{projection.name} has {projection.shape[1]} columns, and checkpoints of {format} need a "
            f"multiple of {columns}"
        )
    inputs = projection.input_activations or {}
    is_w8a8 = format.element == FORMATS["int8"].element and inputs.get("type") == "int"
    return "int-quantized" if is_w8a8 else storage


def _group(projection: Projection) -> dict[str, Any]:
    """Return the group that a projection belongs in, without its targets."""
    storage = _storage(projection)
    format = projection.format
    rows, columns = format.block
    weights: dict[str, Any] = {
        "num_bits": format.element.bits,
        "type": "int" if isinstance(format.element, Integer) else "float",
        "symmetric": not projection.asymmetric,
        "dynamic": False,
    }
    if columns is None:
        weights["strategy"] = "channel" if rows else "tensor"
    elif rows == 1:
        weights |= {"strategy": "tensor_group" if format.two_level else "group", "group_size": columns}
    else:
        weights |= {"strategy": "block", "block_structure": [rows, columns]}
    if storage.startswith(("mx", "nv")):
        weights["scale_dtype"] = "torch.float8_e4m3fn" if format.two_level else "torch.uint8"
    if projection.asymmetric and isinstance(format.element, Integer):
        weights["zp_dtype"] = "torch.int8"
    inputs = projection.input_activations or activations.default_settings(format)
    return {"format": storage, "weights": weights, "input_activations": inputs}


def _names(projection: Projection) -> set[str]:
    """Return every name that a reader may look a projection up by.

    vLLM looks experts up by the checkpoint's names for them. SGLang always asks for gate_proj, up_proj and down_proj,
    even where they are stored as w1, w3 and w2, or have no gate.
    """
    names = {projection.name, projection.name_in_model}
    if not projection.is_expert:
        return names
    downs = [down for _, _, down in PROJECTIONS]
    others = [role for gate, up, _ in PROJECTIONS for role in (gate, up)]
    roles = downs if projection.name.rpartition(".")[2] in downs else others
    return {f"{name.rpartition('.')[0]}.{role}" for name in names for role in roles}


def _patterns(name: str) -> list[str]:
    """Return regular expressions that match a module, from the widest to the narrowest.

    The wider ones leave out what precedes the list of layers, since that differs among readers.
    """
    words = [re.escape(word) for word in name.split(".")]
    first_number = next((index for index, word in enumerate(words) if word.isdigit()), None)
    start = int(words[0] == "model") if first_number is None else max(first_number - 1, 0)
    if is_one_expert(name):
        words[-2] = r"\d+"
    in_any_layer = [r"\d+" if word.isdigit() else word for word in words]
    return [
        r"(.*\.)?" + r"\.".join(in_any_layer[start:]) + "$",
        r"(.*\.)?" + r"\.".join(words[start:]) + "$",
        r"\.".join(words) + "$",
    ]


def _group_names(members: Iterable[Projection]) -> set[str]:
    """Return the names of a group's members and of the layers fused from them, which SGLang may ask for instead."""
    names = {name for projection in members for name in _names(projection)}
    return names | fused_layers(name for name in names if not is_one_expert(name)).keys()


def _targets(names: Iterable[str], foreign: set[str]) -> list[str]:
    """Return patterns that match all of a group's names, and none of the other groups'."""

    @cache
    def is_exclusive(pattern: str) -> bool:
        return not any(map(re.compile(pattern).match, foreign))

    targets = set()
    for name in names:
        *wide, exact = _patterns(name)
        targets.add("re:" + next(filter(is_exclusive, wide), exact))
    return sorted(targets)


def _rank(projection: Projection) -> int:
    """Order the groups for transformers, which does not match experts against targets.

    It takes the first group whose targets mention experts for the experts, and the first other for the dense layers.
    """
    if projection.is_expert:
        return 0
    return 2 if "experts" in projection.name + projection.name_in_model else 1


def describe(projections: Sequence[Projection], floats: FloatLayers) -> dict[str, Any]:
    """Return the `quantization_config` for these layers."""
    members: dict[tuple[int, str], list[Projection]] = defaultdict(list)
    for projection in sorted(projections, key=_rank):
        members[_rank(projection), json.dumps(_group(projection), sort_keys=True)].append(projection)
    names = {key: _group_names(group) for key, group in members.items()}
    groups = []
    for key, group in members.items():
        foreign = {name for other in names.keys() - {key} for name in names[other]}
        groups.append({"targets": _targets(names[key], foreign), **_group(group[0])})
    storages = {group["format"] for group in groups}
    float_experts = [rf"re:{re.escape(name)}\.\d+\.\w+$" for name in floats.experts]
    return {
        "quant_method": METHOD,
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [*floats.dense, *floats.experts, *float_experts],
    }
