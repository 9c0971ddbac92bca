"""A quantized weight as entries of a state dict: its parts in the checkpoint layout, and a statement of its format.

The parts alone cannot tell E2M1 from E1M2, or one block length from another that gives as many scales. The statement is
JSON in a tensor of bytes, since safetensors holds nothing but tensors.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch

from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import bits

_PARTS = ("codes", "scales", "zero_points", "global_scale")
_FORMAT = "format"


def _facts(weight: QuantizedTensor) -> dict[str, Any]:
    """Return what must be the same for one weight's parts to mean the same in another."""
    format = weight.format
    return {
        "element": format.element.name,
        "block": list(format.extent(*weight.stored.shape[-2:])),
        "scale": format.scale.name if format.scale else None,
        "zero_points": weight.encoding.zero_points,
        "global_scale": weight.global_scale is not None,
        "transposed": weight.transposed,
        "shape": list(weight.shape),
    }


def _part_names(weight: QuantizedTensor) -> list[str]:
    has_part = (True, weight.format.scale is not None, weight.encoding.zero_points, weight.global_scale is not None)
    return [part for part, is_held in zip(_PARTS, has_part) if is_held]


def entries(key: str, weight: QuantizedTensor) -> dict[str, torch.Tensor]:
    """Return the entries for a weight, each alone in its memory as safetensors needs."""
    statement = json.dumps({"name": weight.format.name, **_facts(weight)})
    result = {f"{key}.{_FORMAT}": torch.tensor(list(statement.encode()), dtype=torch.uint8, device="cpu")}
    stored = weight.stored.unpack()
    for part in _part_names(weight):
        tensor = getattr(stored, part)
        is_view = not tensor.is_contiguous() or tensor.untyped_storage().nbytes() != tensor.nbytes
        if is_view or part == "global_scale":  # layers that engines fuse share theirs
            tensor = bits(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)
        result[f"{key}.{part}"] = tensor
    return result


def required_keys(key: str, weight: QuantizedTensor) -> list[str]:
    """The statement is not among them, because state dicts of format 1 have none."""
    return [f"{key}.{part}" for part in _part_names(weight)]


def all_keys(key: str) -> set[str]:
    return {f"{key}.{entry}" for entry in (_FORMAT, *_PARTS)}


def _check_statement(statement: Any, weight: QuantizedTensor) -> None:
    try:
        stated = dict(json.loads(bytes(statement.tolist())))
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError("its format entry is not the bytes that state_dict wrote; no entry may be cast") from error
    for fact, expected in _facts(weight).items():
        if stated.get(fact) != expected:
            raise ValueError(
                f"the state dict holds {stated.get('name')} with {fact}={stated.get(fact)}, "
                f"and this layer holds {weight.format} with {fact}={expected}"
            )


def read(state: Mapping[str, Any], key: str, weight: QuantizedTensor) -> QuantizedTensor | None:
    """Return what a state dict holds in place of `weight`, without copying it, or None if it holds no part.

    Parts that it lacks are the weight's own, as when shards are loaded one by one. Another format raises an error.
    """
    statement = state.get(f"{key}.{_FORMAT}")
    if statement is not None:
        _check_statement(statement, weight)
    found = {part: state[f"{key}.{part}"] for part in _PARTS if f"{key}.{part}" in state}
    if not found:
        return None
    held = _part_names(weight)
    if extra := [part for part in found if part not in held]:
        raise ValueError(f"the state dict has {extra[0]}, and this layer's {weight.format} has none")
    lacking = [part for part in held if part not in found]
    if lacking and statement is None and {"codes", "scales"} <= found.keys():
        raise ValueError(f"the state dict has no {lacking[0]}, which this layer's {weight.format} needs")
    if lacking:
        device = getattr(next(iter(found.values())), "device", weight.device)
        own = weight.stored.unpack().to(device)
        found |= {part: getattr(own, part) for part in lacking}
    new = QuantizedTensor.from_parts(
        codes=found["codes"],
        scales=found.get("scales"),
        format=weight.format,
        zero_points=found.get("zero_points"),
        global_scale=found.get("global_scale"),
        shape=weight.stored.shape,
    )
    if statement is not None and new.format != weight.format:
        raise ValueError(f"scales must have the type that the format entry states, got {new.scales.dtype}")
    return new.mT if weight.transposed else new


def copy_to(weight: QuantizedTensor, device: torch.device) -> QuantizedTensor:
    """Return a copy that shares no memory with the state dict."""
    return weight.holding([bits(part).to(device, copy=True).view(part.dtype) for part in weight.tensors()])
