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


class InputsReader:
    """Reads what a quantized checkpoint states about the inputs of its matrices."""

    def __init__(self, checkpoint: Checkpoint, scheme: Scheme) -> None:
        self._checkpoint = checkpoint
        is_compressed_tensors = scheme.method == compressed_tensors.METHOD
        self._groups = compressed_tensors.CompressedTensors(scheme.config) if is_compressed_tensors else None
        self._pairs_nvfp4_with_fp8 = "W4A8" in str(scheme.config)

    def read(self, pieces: Mapping[Place, Stored], names: Sequence[str]) -> Inputs | None:
        """Return what is stated for the matrix that has these pieces, and whose module may have any of these names."""
        first = next(iter(pieces.values()))
        if first.layout is None or not first.is_packed:
            return None
        if self._groups is None:
            return self._from_scales(first.layout.format, pieces)
        group = self._groups.group(Module(names, is_expert=".experts." in first.key, classes=("Linear",)))
        settings = group.get("input_activations") if group else None
        if not isinstance(settings, dict):
            return None
        if settings.get("dynamic") is True:
            return Inputs(settings=settings, scales={})
        scales = {tuple(place): self._scales_beside(stored) for place, stored in pieces.items()}
        return Inputs(settings=settings, scales=scales) if all(scales.values()) else None

    def _scales_beside(self, stored: Stored) -> dict[str, torch.Tensor]:
        module = stored.key.removesuffix(".weight")
        keys = {name: f"{module}.{name}" for name in INPUT_TENSORS}
        return {name: self._checkpoint.read(key) for name, key in keys.items() if key in self._checkpoint.entries}

    def _from_scales(self, format: Format, pieces: Mapping[Place, Stored]) -> Inputs | None:
        """Read the other schemes, which say that inputs are calibrated by having one number beside each weight."""
        is_nvfp4 = format.two_level and not self._pairs_nvfp4_with_fp8
        is_fp8 = format.element == E4M3 and format.block[1] is None
        if not (is_nvfp4 or is_fp8):
            return None
        scales = {}
        for place, stored in pieces.items():
            found = self._scales_beside(stored)
            scale = found.get("input_scale", found.get("activation_scale"))
            if scale is None or scale.numel() != 1:
                return None
            scale = scale.float().reshape(1)
            scales[tuple(place)] = {"input_global_scale": scale.reciprocal()} if is_nvfp4 else {"input_scale": scale}
        return Inputs(settings=_NVFP4 if is_nvfp4 else _STATIC_FP8, scales=scales)
