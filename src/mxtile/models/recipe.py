"""What the caller asks to be quantized, and how."""

from typing import NamedTuple, Self

import torch

from mxtile.formats import Format, get_format
from mxtile.formats.elements import E8M0
from mxtile.formats.presets import RULES
from mxtile.models import stacking
from mxtile.models.layers import Layer
from mxtile.ops.conversion import quantize
from mxtile.ops.moe import InputFormats
from mxtile.ops.operands import InputFormat, Operand, row_format
from mxtile.reference.scales import global_scale


def usable_device(argument: str, device: torch.device | str) -> torch.device:
    try:
        if torch.empty(0, device=device).is_meta:
            raise RuntimeError("it holds no values")
    except (AssertionError, ImportError, RuntimeError) as error:  # which one depends on the device's type
        reason = str(error).splitlines()[0].partition(". ")[0]
        raise ValueError(f"{argument} must be a device that this machine has, got {str(device)!r}: {reason}") from error
    return torch.device(device)


class Recipe(NamedTuple):
    experts: Format | None = None
    dense: Format | None = None
    rule: str = "floor"
    input_format: InputFormats = "auto"
    experts_device: torch.device | None = None
    shortcuts: bool = True

    @classmethod
    def checked(
        cls,
        experts: str | Format | None,
        dense: str | Format | None = None,
        rule: str = "floor",
        input_format: InputFormats = "auto",
        experts_device: torch.device | str | None = None,
        shortcuts: bool = True,
    ) -> Self:
        formats = [
            None if format is None else get_format(format, argument=name)
            for name, format in (("quantize", experts), ("dense", dense))
        ]
        if rule not in RULES:
            raise ValueError(f"rule must be one of {', '.join(RULES)}; got {rule!r}")
        if rule != "floor" and not any(format and format.scale == E8M0 for format in formats):
            raise ValueError(f"rule={rule!r} picks power-of-two scales, so it needs an MX format to quantize to")
        for each in input_format if isinstance(input_format, tuple) else (input_format,):
            if each is not None and each != "auto":
                row_format(each, "input_format")
        device = None if experts_device is None else usable_device("experts_device", experts_device)
        return cls(formats[0], formats[1], rule, input_format, device, shortcuts)

    @property
    def dense_input_format(self) -> InputFormat:
        """A pair of formats describes the experts' two products, so dense layers choose for themselves."""
        return "auto" if isinstance(self.input_format, tuple) else self.input_format

    def format_for(self, layer: Layer, name: str) -> Format | None:
        """The format for one of a layer's float tensors."""
        if name not in layer.matrices:
            return None
        return self.experts if layer.activation else self.dense

    def apply(self, layer: Layer, name: str, tensor: Operand) -> Operand:
        """A tensor of the layer as it will be kept. Matrices are [..., N, K]."""
        format = self.format_for(layer, name)
        if format is None or not isinstance(tensor, torch.Tensor):
            return tensor
        if format.scale is None:
            return quantize(tensor, format).codes
        # Some checkpoints hold the reciprocal of the global scale, so it must be one that survives the trip.
        scale = global_scale(format, tensor).reciprocal().reciprocal() if format.two_level else None
        rule = self.rule if format.scale == E8M0 else "floor"
        if not layer.is_paired(name) or format.block[0] == 1:
            return quantize(tensor, format, rule=rule, global_scale=scale)
        pair = stacking.split(tensor, layer.interleaved)
        return stacking.join([quantize(t, format, rule=rule, global_scale=scale) for t in pair], layer.interleaved)  # type: ignore[arg-type]
