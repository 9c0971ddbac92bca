"""How a checkpoint tells other engines to quantize each layer's inputs, in the terms of compressed-tensors.

mxtile chooses for itself as it runs. It keeps what a source stated, with any calibrated scales, only to write it again.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch

from mxtile.formats import Format
from mxtile.formats.elements import E4M3, E8M0
from mxtile.models.reading.catalog import Place
from mxtile.models.reading.files import Checkpoint
from mxtile.models.reading.stored import Stored
from mxtile.models.schemes import Scheme, compressed_tensors
from mxtile.models.schemes.module import Module

# The tensors that stand beside a quantized weight and describe its inputs.
INPUT_TENSORS = "input_scale", "input_zero_point", "input_global_scale", "activation_scale"

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_STATIC_FP8 = _FP8 | {"strategy": "tensor", "dynamic": False}
_NVFP4 = {
    "num_bits": 4,
    "type": "float",
    "symmetric": True,
    "strategy": "tensor_group",
    "group_size": 16,
    "dynamic": "local",
    "scale_dtype": "torch.float8_e4m3fn",
}


class Inputs(TypedDict):
    """What a source stated about the inputs of one of the model's parameters."""

    settings: dict[str, Any]
    scales: dict[tuple[int | None, ...], dict[str, torch.Tensor]]  # by each piece's `Place`, then by name


def default_settings(format: Format) -> dict[str, Any] | None:
    """Return the `input_activations` for weights whose source stated none.

    vLLM and SGLang run FP8 experts only with FP8 inputs. Those are measured as the model runs, so need no calibration.
    """
    if format.element != E4M3:
        return None
    rows, columns = format.block
    dynamic = _FP8 | {"dynamic": True}
    if format.scale == E8M0 and format.block == (1, 32):
        return dynamic | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
    if rows != 1 and columns is not None:
        return dynamic | {"strategy": "group", "group_size": columns}
    return dynamic | {"strategy": "tensor" if rows is None else "token"}


def _scales_beside(checkpoint: Checkpoint, stored: Stored) -> dict[str, torch.Tensor]:
    module = stored.key.removesuffix(".weight")
    keys = {name: f"{module}.{name}" for name in INPUT_TENSORS}
    return {name: checkpoint.read(key) for name, key in keys.items() if key in checkpoint.entries}


def _from_compressed_tensors(
    checkpoint: Checkpoint, group: Mapping[str, Any] | None, pieces: Mapping[Place, Stored]
) -> Inputs | None:
    settings = (group or {}).get("input_activations")
    if not isinstance(settings, dict):
        return None
    if settings.get("dynamic") is True:
        return Inputs(settings=settings, scales={})
    scales = {tuple(place): _scales_beside(checkpoint, stored) for place, stored in pieces.items()}
    return Inputs(settings=settings, scales=scales) if all(scales.values()) else None


def _from_input_scales(checkpoint: Checkpoint, format: Format, pieces: Mapping[Place, Stored]) -> Inputs | None:
    """The other schemes say that inputs are calibrated by having one number beside each weight."""
    if not format.two_level and (format.element != E4M3 or format.block[1] is not None):
        return None
    scales = {}
    for place, stored in pieces.items():
        found = _scales_beside(checkpoint, stored)
        scale = found.get("input_scale", found.get("activation_scale"))
        if scale is None or scale.numel() != 1:
            return None
        scale = scale.float().reshape(1)
        named = {"input_global_scale": scale.reciprocal()} if format.two_level else {"input_scale": scale}
        scales[tuple(place)] = named
    return Inputs(settings=_NVFP4 if format.two_level else _STATIC_FP8, scales=scales)


def read_inputs(
    checkpoint: Checkpoint, scheme: Scheme, pieces: Mapping[Place, Stored], names: Sequence[str]
) -> Inputs | None:
    """Return what a checkpoint states about the inputs of a matrix, whose module may have any of these names."""
    first = next(iter(pieces.values()))
    layout = first.layout
    if layout is None or not first.is_packed:
        return None
    if scheme.method == compressed_tensors.METHOD:
        module = Module(names, is_expert=".experts." in first.key, classes=("Linear",))
        group = compressed_tensors.CompressedTensors(scheme.config).group(module)
        return _from_compressed_tensors(checkpoint, group, pieces)
    if layout.format.two_level and "W4A8" in str(scheme.config):  # Those scales are for FP8 inputs.
        return None
    return _from_input_scales(checkpoint, layout.format, pieces)
