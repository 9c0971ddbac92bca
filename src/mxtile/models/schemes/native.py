"""The schemes that began with one family's own checkpoints: gpt-oss's MXFP4, and DeepSeek's FP8."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from mxtile.formats import FORMATS, Format, get_format
from mxtile.models.schemes import compressed_tensors, modelopt
from mxtile.models.schemes.layouts import SCALE, Layout
from mxtile.models.schemes.module import Module

_E4M3_SPELLINGS = "e4m3", "e4m3fn", "float8_e4m3", "float8_e4m3fn", "fp8_e4m3", "torch.float8_e4m3fn"


class GptOss:
    def __init__(self, config: Mapping[str, Any]) -> None:
        pass

    def layouts(self, module: Module) -> tuple[Layout, ...]:
        return (Layout(FORMATS["mxfp4"], "_blocks", "_scales", in_blocks=True),)


def _spellings(format: Format) -> list[Layout]:
    """Values are multiplied by `weight_scale_inv`, despite its name."""
    layout = Layout(format, nibbles_dtype=torch.int8, e8m0_dtype=torch.float8_e8m0fnu)
    return [replace(layout, scales=suffix) for suffix in ("_scale_inv", SCALE, "_scale")]


def _fp8_formats(config: Mapping[str, Any]) -> list[Format]:
    if str(config.get("fmt") or "e4m3").lower() not in _E4M3_SPELLINGS:
        raise ValueError(f"fmt must be e4m3, got {config['fmt']!r}")
    block = config.get("weight_block_size")
    if block in ([1, 32], (1, 32)) or (block is None and config["quant_method"] == "mxfp8"):
        return [FORMATS["mxfp8"]]
    if block is not None:
        return [get_format("fp8_block", block)]
    by_tensor = get_format("fp8", (None, None))
    # transformers reads an absent block size as its default, and a null one as a scale for each tensor.
    return [by_tensor] if "weight_block_size" in config else [FORMATS["fp8_block"], by_tensor]


class Fp8:
    """FP8 layers, beside which the experts may have four bits, and any layer may have been through ModelOpt."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._dense = tuple(layout for format in _fp8_formats(config) for layout in _spellings(format))
        # DeepSeek-V4's first configs do not mention their FP4 experts, but no FP8 matrix has int8 codes.
        fp4 = tuple(_spellings(FORMATS["mxfp4"]))
        self._experts = fp4 + self._dense if config.get("expert_dtype") == "fp4" else self._dense + fp4
        if str(config.get("moe_quant_algo")).upper() == "NVFP4":
            nvfp4 = Layout(get_format("nvfp4", (1, config.get("group_size") or 16)), global_scale="_scale_2")
            self._experts = nvfp4, compressed_tensors.NVFP4, *self._experts
        is_described = config.get("quant_algo") not in (None, "MIXED_PRECISION") or "quantized_layers" in config
        self._modelopt = modelopt.ModelOpt(config) if is_described else None

    def layouts(self, module: Module) -> tuple[Layout, ...]:
        own = self._experts if module.is_expert else self._dense
        return own + self._modelopt.layouts(module) if self._modelopt else own
