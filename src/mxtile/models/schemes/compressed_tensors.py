"""The compressed-tensors scheme, whose config has a group for each format."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mxtile.formats import FORMATS, Block, get_format
from mxtile.models.schemes.layouts import ZERO_POINT, Codes, Layout
from mxtile.models.schemes.module import Module

METHOD = "compressed-tensors"
NVFP4 = Layout(FORMATS["nvfp4"], "_packed", global_scale="_global_scale", divides=True)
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
    ("nvfp4-pack-quantized", "float", 4): NVFP4,
}
_UNCOMPRESSED = "dense", "fakequant"
_STORAGES = None, "mixed-precision", *_UNCOMPRESSED, "mxfp6-pack-quantized", *(key[0] for key in _LAYOUTS)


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


def _storages(kind: str, width: int) -> dict[str, Layout]:
    """Return the layouts for weights of this type, by the name of their storage."""
    found = {key[0]: layout for key, layout in _LAYOUTS.items() if key[1:] == (kind, width)}
    if kind == "int" and type(width) is int and 1 <= width < 8:
        format = FORMATS["int4" if width <= 4 else "int8"]
        found.setdefault("pack-quantized", Layout(format, "_packed", words=True, narrowed_to=width))
        found["int-quantized"] = Layout(format, arrangement=Codes.ONE_PER_BYTE if width <= 4 else None)
    if (kind, width) == ("float", 6):
        found["mxfp6-pack-quantized"] = Layout(FORMATS["mxfp6"], "_packed", arrangement=Codes.BIT_STREAM, narrowed_to=6)
    return found


def _layouts(group: Mapping[str, Any], config: Mapping[str, Any]) -> tuple[Layout, ...]:
    """Return a group's layouts. Earlier configs name one storage for all groups, so the stated one only comes first."""
    weights = group["weights"]
    kind = weights.get("type", "int")
    width = weights["num_bits"]
    storage = group.get("format") or config.get("format")
    storages = _storages(kind, width)
    if not storages or storage not in _STORAGES:
        raise ValueError(f"mxtile cannot read {width}-bit {kind} weights stored as {storage!r}")

    block = _block(weights)
    zero_points = None if weights.get("symmetric", True) else ZERO_POINT
    layouts = []
    for name in sorted(storages, key=lambda name: (name != storage, not name.startswith("mx"))):
        layout = storages[name]
        if name != storage and name.startswith(("mx", "nv")) and block != layout.format.block:
            continue
        preset = "fp8_block" if layout.format == "fp8" and weights.get("strategy") == "block" else layout.format
        layouts.append(replace(layout, format=get_format(preset, block), zero_points=zero_points))
    # Only the config can tell float weights that are still to be rounded from codes that were cast to floats.
    is_uncompressed = storage in _UNCOMPRESSED or config.get("quantization_status") in ("calibration", "frozen")
    if layouts and is_uncompressed and (kind == "float" or width in (4, 8)):
        layouts.append(replace(layouts[0], codes="", words=False, arrangement=Codes.UNROUNDED))
    return tuple(layouts)


def refusal(config: Mapping[str, Any]) -> str | None:
    """Return why no checkpoint with these settings can be read, if there is a reason."""
    try:
        if (storage := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            return f"says that the weights are stored as {storage}, which mxtile cannot read"
        for transform in (config.get("transform_config") or {}).get("config_groups", {}).values():
            # A rotation of the weights alone was done before they were stored.
            locations = {each["location"] for each in transform.get("apply", ())}
            if not locations or not locations <= {"weight_input", "weight_output"}:
                return "has a transform_config that rotates activations, which mxtile does not do"
    except (AttributeError, KeyError, TypeError):
        return "has a malformed sparsity_config or transform_config"
    return None


class CompressedTensors:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._groups = [group for group in config["config_groups"].values() if group.get("weights")]
        self._by_target = {target: index for index, group in enumerate(self._groups) for target in group["targets"]}
        try:
            self._patterns = [re.compile(each[3:]) for each in sorted(self._by_target) if each.startswith("re:")]
        except re.error as error:
            raise ValueError(f"the target {error.pattern!r} is not a regular expression: {error}") from error
        self._expert_classes = [each for each in self._by_target if each.isidentifier() and "Expert" in each]
        self._layouts: dict[int, tuple[Layout, ...]] = {}

    def _targets(self, module: Module) -> Iterator[str]:
        """Yield what may select the module. Its name comes before a pattern, and a pattern before a class."""
        yield from module.names
        yield from (f"re:{each.pattern}" for each in self._patterns if any(map(each.match, module.names)))
        if module.is_expert:  # producers put classes of their own in the place of the experts
            yield from self._expert_classes
        yield from module.classes

    def _index(self, module: Module) -> int | None:
        only = 0 if len(self._groups) == 1 else None
        return next((self._by_target[each] for each in self._targets(module) if each in self._by_target), only)

    def group(self, module: Module) -> Mapping[str, Any] | None:
        """Return the config's group for a module whose weight is quantized."""
        index = self._index(module)
        return None if index is None else self._groups[index]

    def layouts(self, module: Module) -> tuple[Layout, ...]:
        if (index := self._index(module)) is None:
            return ()
        if index not in self._layouts:
            self._layouts[index] = _layouts(self._groups[index], self._config)
        return self._layouts[index]
