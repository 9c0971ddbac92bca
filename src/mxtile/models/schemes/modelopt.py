"""NVIDIA's Model Optimizer, whose config names an algorithm for the whole model or for each layer."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from mxtile.formats import FORMATS, get_format
from mxtile.models.schemes.layouts import Codes, Layout
from mxtile.models.schemes.module import Module

METHOD = "modelopt"
SETTINGS_FILE = "hf_quant_config.json"
_MIXED = "MIXED_PRECISION"
# Each algorithm's format for weights. They differ further in their activations, which mxtile measures as it runs.
_FORMATS = {
    "FP8": "fp8",
    "W8A16_FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8",
    "FP8_PB_WO": "fp8_block",
    "FP8_PB_REAL": "fp8_block",
    "FP8_BLOCK_SCALES": "fp8_block",
    "W8A16": "int8",
    "W8A8_SQ_PER_CHANNEL": "int8",
    "W4A16_AWQ": "int4",
    "W4A8_AWQ": "int4",
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "W4A8_NVFP4_FP8": "nvfp4",
    "NVFP4_AWQ": "nvfp4",
    "NVFP4_SVD": "nvfp4",
    "MXFP4": "mxfp4",
    "W4A16_MXFP4": "mxfp4",
    "W4A8_MXFP4_FP8": "mxfp4",
    "MXFP8": "mxfp8",
}
# Serving engines name the method after the algorithm, and checkpoints made for them may state nothing else.
METHODS = {
    METHOD: None,
    "modelopt_fp4": "NVFP4",
    "modelopt_fp8": "FP8",
    "modelopt_mxfp8": "MXFP8",
    "modelopt_mixed": _MIXED,
}
# Layers that ModelOpt leaves alone keep the FP8 blocks of the checkpoint that it started from.
_KEPT = Layout(FORMATS["fp8_block"], scales="_scale_inv")


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings in the form of config.json, given that form or the nested one of ModelOpt's own file."""
    nested = settings.get("quantization")
    outer = {key: value for key, value in settings.items() if key != "quantization"}
    return {**outer, **nested} if isinstance(nested, Mapping) else outer


@cache
def _layouts(algorithm: str, group_size: int | None, is_expert: bool) -> tuple[Layout, ...]:
    name = _FORMATS.get(algorithm)
    if name is None:
        raise ValueError(f"mxtile cannot read ModelOpt's quant_algo {algorithm!r}; it reads {', '.join(_FORMATS)}")
    if name == "fp8":
        by_tensor = Layout(get_format(name, (None, None)))
        if algorithm != "FP8_PER_CHANNEL_PER_TOKEN":
            return (by_tensor,)
        # ModelOpt takes the first axis for the channels, and in gpt-oss that counts the experts.
        return (Layout(FORMATS[name]), by_tensor) if is_expert else (Layout(FORMATS[name]),)
    if name == "int8":
        return (Layout(FORMATS[name]),)
    if name == "fp8_block":
        format = get_format(name, (group_size, group_size) if group_size else None)
        return Layout(format), Layout(format, scales="_scale_inv")
    format = get_format(name, (1, group_size) if group_size else None)
    if name == "int4":
        return (Layout(format, arrangement=Codes.ROW_PAIRS, unused="_scale_2" if algorithm == "W4A8_AWQ" else None),)
    if name == "nvfp4":
        return (Layout(format, global_scale="_scale_2"),)
    # ModelOpt cuts MX blocks along the last axis, even where a family has the outputs there.
    return (Layout(format), replace(Layout(format), sideways=True)) if is_expert else (Layout(format),)


class ModelOpt:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._algorithm = config.get("quant_algo") or METHODS.get(config["quant_method"])
        self._listed = config["quantized_layers"] if str(self._algorithm).upper() == _MIXED else None
        self._wildcards = [name for name in self._listed or () if "*" in name]

    def _entry(self, module: Module) -> Mapping[str, Any] | None:
        """Find the settings of the module, or of the nearest one that contains it."""
        if self._listed is None:
            return {"quant_algo": self._algorithm, "group_size": self._config.get("group_size")}
        for name in module.names:
            while name:
                if name in self._listed:
                    return self._listed[name]
                if wildcard := next((each for each in self._wildcards if fnmatchcase(name, each)), None):
                    return self._listed[wildcard]
                name = name.rpartition(".")[0]
        return None

    def layouts(self, module: Module) -> tuple[Layout, ...]:
        entry = self._entry(module)
        if entry is None or entry["quant_algo"] is None:
            return (_KEPT,)
        return *_layouts(entry["quant_algo"].upper(), entry.get("group_size"), module.is_expert), _KEPT
