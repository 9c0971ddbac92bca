"""The compressed-tensors scheme, whose config has a group for each format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mxtile.formats import FORMATS, Block, Format, get_format
from mxtile.formats.elements import E8M0, Integer
from mxtile.models.schemes.layouts import Layout

METHOD = "compressed-tensors"
# By the name of the storage, then by the type and bits of the weights.
_LAYOUTS = {
    ("pack-quantized", "int", 4): Layout(FORMATS["int4"], "_packed", words=True),
    ("pack-quantized", "int", 8): Layout(FORMATS["int8"], "_packed", words=True),
    ("int-quantized", "int", 8): Layout(FORMATS["int8"]),
    ("float-quantized", "float", 8): Layout(FORMATS["fp8"]),
    ("naive-quantized", "int", 8): Layout(FORMATS["int8"]),
    ("naive-quantized", "float", 8): Layout(FORMATS["fp8"]),
    ("mxfp8-quantized", "float", 8): Layout(FORMATS["mxfp8"]),
    ("mxfp4-pack-quantized", "float", 4): Layout(FORMATS["mxfp4"], "_packed"),
    ("nvfp4-pack-quantized", "float", 4): Layout(
        FORMATS["nvfp4"], "_packed", global_scale="_global_scale", divides=True
    ),
}
WRITTEN = (*dict.fromkeys(layout.format.name for layout in _LAYOUTS.values()), "fp8_block")


def _group(config: Mapping[str, Any], names: Sequence[str]) -> Mapping[str, Any] | None:
    """A target that is the module's name comes before a pattern, and a pattern before a class."""
    groups = [group for group in config["config_groups"].values() if group.get("weights")]
    by_target = {target: group for group in groups for target in group["targets"]}
    patterns = sorted(target for target in by_target if target.startswith("re:"))
    try:
        matching = [pattern for pattern in patterns if any(re.match(pattern[3:], name) for name in names)]
    except re.error as error:
        raise ValueError(f"the target {error.pattern!r} is not a regular expression: {error}") from error
    only = groups[0] if len(groups) == 1 else None
    return next((by_target[target] for target in (*names, *matching, "Linear") if target in by_target), only)


def _block(weights: Mapping[str, Any]) -> Block:
    size = weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if size is None else "channel" if size == -1 else "group")
    if strategy == "block":
        shape = weights["block_structure"]
        return tuple(map(int, shape.split("x"))) if isinstance(shape, str) else shape  # type: ignore[return-value]
    if strategy in ("group", "tensor_group"):
        return 1, weights["group_size"] or 0
    if strategy in ("channel", "tensor"):
        return 1 if strategy == "channel" else None, None
    raise ValueError(f"the strategy {strategy!r} has no meaning for weights")


def layouts(config: Mapping[str, Any], names: Sequence[str], is_expert: bool) -> list[Layout]:
    if config.get("transform_config"):
        raise ValueError("the checkpoint has a transform_config, and mxtile does not rotate activations")
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"the checkpoint is stored as {sparse}, which mxtile cannot read")
    if (group := _group(config, names)) is None:
        return []
    weights = group["weights"]
    storage, kind, width = group.get("format") or config["format"], weights.get("type", "int"), weights["num_bits"]
    if (layout := _LAYOUTS.get((storage, kind, width))) is None:
        raise ValueError(f"mxtile cannot read {width}-bit {kind} weights stored as {storage!r}")
    block = _block(weights)
    preset = "fp8_block" if layout.format == "fp8" and weights.get("strategy") == "block" else layout.format
    zero_points = None if weights.get("symmetric", True) else "_zero_point"
    return [replace(layout, format=get_format(preset, block), zero_points=zero_points)]


def group_for(format: Format, asymmetric: bool, targets: list[str]) -> dict[str, Any]:
    """The group that describes weights in this format, with their inputs left as they are."""

    def holds(known: Format) -> bool:
        if known.scale == E8M0 or known.two_level:
            return (known.element, known.block, known.scale) == (format.element, format.block, format.scale)
        return known.element == format.element and not (format.scale == E8M0 and format.block == (1, 32))

    key = next((key for key, layout in _LAYOUTS.items() if holds(layout.format)), None)
    rows, columns = format.block
    if key is None or (rows != 1 and (rows is None) != (columns is None)) or (asymmetric and rows not in (1, None)):
        raise ValueError(f"no checkpoint scheme holds {format} in blocks of {format.block}; use {', '.join(WRITTEN)}")
    weights: dict[str, Any] = {"num_bits": key[2], "type": key[1], "symmetric": not asymmetric, "dynamic": False}
    if columns is None:
        weights["strategy"] = "channel" if rows else "tensor"
    elif rows == 1:
        weights |= {"strategy": "tensor_group" if format.two_level else "group", "group_size": columns}
    else:
        weights |= {"strategy": "block", "block_structure": [rows, columns]}
    if key[0].startswith(("mx", "nv")):
        weights["scale_dtype"] = "torch.float8_e4m3fn" if format.two_level else "torch.uint8"
    if asymmetric and isinstance(format.element, Integer):
        weights["zp_dtype"] = "torch.int8"
    return {"targets": targets, "format": key[0], "weights": weights}
