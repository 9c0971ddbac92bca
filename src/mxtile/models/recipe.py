"""What the caller asks to be quantized, and how."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import torch

from mxtile.formats import Format, get_format
from mxtile.formats.elements import E8M0
from mxtile.formats.presets import RULES
from mxtile.models import stacking
from mxtile.models.fused_layers import fused_together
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
    global_scales: Mapping[str, torch.Tensor] = {}  # of the dense layers that share one, by name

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

    def sharing_scales(self, layers: Iterable[Layer], weight_of: Callable[[Layer], Operand]) -> Self:
        """Return a recipe that gives one global scale to the dense layers that other engines fuse.

        A fused layer has one global scale, so those engines would apply one layer's to the others' codes.
        """
        if self.dense is None or not self.dense.two_level:
            return self
        shared: dict[str, torch.Tensor] = {}
        dense = {layer.name: layer for layer in layers if not layer.activation}
        for group in fused_together(dense):
            stored = (weight_of(dense[name]) for name in group)
            weights = (weight for weight in stored if isinstance(weight, torch.Tensor))
            peaks = [weight.detach().nan_to_num(0.0, 0.0, 0.0).abs().amax().float().cpu() for weight in weights]
            if peaks:
                scale = global_scale(self.dense, torch.stack(peaks)[None])
                shared |= dict.fromkeys(group, scale)
        return self._replace(global_scales=shared)

    def _global_scale(self, layer: Layer, format: Format, tensor: torch.Tensor) -> torch.Tensor | None:
        if not format.two_level:
            return None
        shared = self.global_scales.get(layer.name)
        scale = global_scale(format, tensor) if shared is None else shared.to(tensor.device)
        # Some checkpoints hold the reciprocal of the global scale, so it must be one that survives the trip.
        return scale.reciprocal().reciprocal()

    def apply(self, layer: Layer, name: str, tensor: Operand) -> Operand:
        """Return a tensor of the layer as it will be kept. Matrices are [..., N, K]."""
        format = self.format_for(layer, name)
        if format is None or not isinstance(tensor, torch.Tensor):
            return tensor
        if format.scale is None:
            return quantize(tensor, format).codes
        scale = self._global_scale(layer, format, tensor)
        rule = self.rule if format.scale == E8M0 else "floor"
        if not layer.is_paired(name) or format.block[0] == 1:
            return quantize(tensor, format, rule=rule, global_scale=scale)
        # Checkpoints store the gate and the up projection apart, so no block may have rows from both.
        halves: list[Any] = stacking.split(tensor, layer.interleaved)
        quantized = [quantize(half, format, rule=rule, global_scale=scale) for half in halves]
        return stacking.join(quantized, layer.interleaved)
