"""Choosing a scheme for a model's quantized layers, and the `quantization_config` that describes them in it."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from mxtile.formats import FORMATS, Format
from mxtile.formats.elements import E4M3, E8M0
from mxtile.models.schemes import compressed_tensors
from mxtile.models.tensor_names import pattern


class Module(NamedTuple):
    """A quantized linear layer as checkpoints see it. The first expert stands for them all."""

    names: tuple[str, str]  # on disk and in the model
    format: Format
    asymmetric: bool
    is_expert: bool
    columns: int


def _native(modules: list[Module], unquantized: list[str], family: str) -> dict[str, Any] | None:
    """The scheme of gpt-oss or of DeepSeek, where one fits: more programs read those."""
    fp4 = all(m.format == FORMATS["mxfp4"] and m.columns % 32 == 0 for m in modules if m.is_expert)
    if family == "gpt_oss":
        fits = fp4 and all(m.is_expert for m in modules)
        return {"quant_method": "mxfp4", "modules_to_not_convert": unquantized} if fits else None
    fp4 = fp4 and family == "deepseek_v4" and any(m.is_expert for m in modules)
    formats = {m.format for m in modules if not (fp4 and m.is_expert)} or {FORMATS["fp8_block"]}
    format = formats.pop()
    if formats or format.element != E4M3 or format.name != "fp8_block" or None in format.block:
        return None
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(format.block),
        "scale_fmt": "ue8m0" if format.scale == E8M0 else "float",
        "expert_dtype": "fp4" if fp4 else "fp8",
        "modules_to_not_convert": unquantized,
    }


def _compressed(modules: list[Module], unquantized: list[str]) -> dict[str, Any]:
    kinds: dict[str, set[Any]] = defaultdict(set)
    for module in modules:
        kinds[pattern(module.names[1])].add((module.format, module.asymmetric))
    targets: dict[Any, set[str]] = defaultdict(set)
    for module in sorted(modules, key=lambda m: not m.is_expert):  # transformers takes the first group for experts
        size = module.format.block[1]
        if size and module.format.block[0] == 1 and module.columns % size:
            raise ValueError(
                f"{module.names[0]} has {module.columns} columns, and checkpoints of {module.format} need a "
                f"multiple of {size}"
            )
        is_same_in_every_layer = len(kinds[pattern(module.names[1])]) == 1
        for name in module.names:
            exact = r"\.\d+\.".join(map(re.escape, name.rsplit(".0.", 1))) if module.is_expert else re.escape(name)
            target = pattern(name) if is_same_in_every_layer else exact
            targets[module.format, module.asymmetric, module.is_expert].add(f"re:{target}$")
    groups = [compressed_tensors.group_for(key[0], key[1], sorted(each)) for key, each in targets.items()]
    storages = {group["format"] for group in groups}
    patterns = re.compile("|".join(target[3:] for group in groups for target in group["targets"]))
    return {
        "quant_method": compressed_tensors.METHOD,
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": [name for name in unquantized if patterns.match(name)],
    }


def choose(modules: list[Module], unquantized: list[str], family: str, method: str | None) -> dict[str, Any] | None:
    """Refuses layers that no scheme holds. A model whose `method` was compressed-tensors stays in that scheme."""
    if not modules:
        return None
    native = None if method == compressed_tensors.METHOD else _native(modules, unquantized, family)
    return native or _compressed(modules, unquantized)
