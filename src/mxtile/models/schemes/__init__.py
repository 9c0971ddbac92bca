"""Checkpoint schemes. Each reads a `quantization_config`, and says in which layouts a matrix may be stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mxtile.formats import FORMATS, get_format
from mxtile.models.schemes import compressed_tensors
from mxtile.models.schemes.layouts import SCALE, Layout

Config = Mapping[str, Any]
Describe = Callable[[Config, Sequence[str], bool], list[Layout]]


def _gpt_oss(config: Config, names: Sequence[str], is_expert: bool) -> list[Layout]:
    return [Layout(FORMATS["mxfp4"], "_blocks", "_scales", in_blocks=True)]


def _fp8(config: Config, names: Sequence[str], is_expert: bool) -> list[Layout]:
    """DeepSeek's. Values are multiplied by `weight_scale_inv`, despite its name."""
    if config.get("fmt") not in (None, "e4m3"):
        raise ValueError(f"fmt must be e4m3, got {config['fmt']!r}")
    block = config.get("weight_block_size", (1, 32) if config["quant_method"] == "mxfp8" else (128, 128))
    layouts = []
    if is_expert and config.get("expert_dtype") == "fp4":
        format = FORMATS["mxfp4"]
    elif config.get("weight_block_size") is None and config["quant_method"] == "fp8":
        layouts.append(Layout(get_format("fp8", (None, None))))
        format = get_format("fp8_block", block) if block else layouts[0].format
    else:
        format = get_format("mxfp8" if block in ([1, 32], (1, 32)) else "fp8_block", block)
    layout = Layout(format, nibbles_dtype=torch.int8, e8m0_dtype=torch.float8_e8m0fnu)
    return [replace(layout, scales=suffix) for suffix in ("_scale_inv", SCALE)] + layouts


def _modelopt(config: Config, names: Sequence[str], is_expert: bool) -> list[Layout]:
    algorithm = config.get("quant_algo")
    if algorithm == "MIXED_PRECISION":
        listed = config["quantized_layers"]
        paths = (".".join(name.split(".")[:end]) for name in names for end in range(name.count(".") + 1, 0, -1))
        if (path := next((path for path in paths if path in listed), None)) is None:
            return []
        algorithm = listed[path]["quant_algo"]
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return [Layout(FORMATS["nvfp4"], global_scale="_scale_2")]
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return [Layout(replace(FORMATS["fp8"], block=(None if algorithm == "FP8" else 1, None)))]
    raise ValueError(f"ModelOpt's quant_algo must be NVFP4, FP8 or a mix of them; got {algorithm!r}")


SCHEMES: dict[str, Describe] = {
    "mxfp4": _gpt_oss,
    "fp8": _fp8,
    "mxfp8": _fp8,
    compressed_tensors.METHOD: compressed_tensors.layouts,
    "modelopt": _modelopt,
}


class Scheme(NamedTuple):
    config: Config

    @staticmethod
    def checked(config: Any, source: str) -> "Scheme":
        method = config.get("quant_method") if isinstance(config, Mapping) else config
        if not isinstance(config, Mapping) or not isinstance(method, str) or method not in SCHEMES:
            raise ValueError(f"{source} has an unknown quantization scheme, {method!r}; known: {', '.join(SCHEMES)}")
        return Scheme(config)

    @property
    def method(self) -> str:
        return self.config["quant_method"]

    def layouts(self, names: Sequence[str], is_expert: bool) -> list[Layout]:
        """For the module that has these names, in the checkpoint and in the model."""
        try:
            return SCHEMES[self.method](self.config, names, is_expert)
        except KeyError as error:
            raise ValueError(f"the {self.method} quantization_config lacks {error}") from error
        except (AttributeError, TypeError) as error:
            raise ValueError(f"the {self.method} quantization_config is malformed: {error}") from error
