"""Layers as the tensors of a standard checkpoint."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mxtile.formats.elements import E8M0
from mxtile.models import stacking
from mxtile.models.layers import Layer
from mxtile.models.packed_modules import Formats, Tensors
from mxtile.models.schemes import Scheme, compressed_tensors
from mxtile.models.schemes.layouts import SCALE, Layout, part_name
from mxtile.models.tensor_names import Names, names_on_disk, on_disk
from mxtile.models.writing.settings import Module, choose
from mxtile.ops.operands import Operand
from mxtile.tensor import QuantizedTensor


class Output(NamedTuple):
    """A layer to be saved."""

    layer: Layer
    formats: Formats
    asymmetric: frozenset[str] = frozenset()


class Saver:
    """Picks a scheme that holds all these layers, or refuses. `floats` are the other weights' names on disk."""

    def __init__(
        self,
        model: Any,
        conversions: list[Any] | None,
        outputs: Sequence[Output],
        floats: Iterable[str],
        method: str | None,
    ) -> None:
        self._model, self._conversions, self._projections = model, conversions, Names(model).projections
        keys = {o.layer.name: f"{o.layer.name}{'.0.w' * bool(o.layer.activation)}.weight" for o in outputs}
        renamed = names_on_disk(model, conversions, keys.values())
        self._stems = {name: renamed[key].removesuffix(".weight").removesuffix(".0.w") for name, key in keys.items()}
        modules = [module for output in outputs for module in self._modules(output)]
        unquantized = sorted({key.removesuffix(".weight") for key in floats if key.endswith(".weight")})
        self.settings = choose(modules, unquantized, model.config.model_type, method)

    def _roles(self, layer: Layer, name: str) -> list[str]:
        """The projections of one expert that a parameter holds."""
        gate, up, down = self._projections
        return [gate, up] if layer.is_paired(name) else [down if name.startswith("down") else up]

    def _modules(self, output: Output) -> Iterator[Module]:
        layer = output.layer
        for name, format in output.formats.items():
            for tail in [f".0.{role}" for role in self._roles(layer, name)] if layer.activation else [""]:
                names = self._stems[layer.name] + tail, layer.name + tail
                yield Module(names, format, name in output.asymmetric, bool(tail), layer.shapes[name][-1])

    def _layout(self, names: Sequence[str], is_expert: bool) -> Layout:
        assert self.settings
        layout = Scheme(self.settings).layouts(names, is_expert)[0]
        if self.settings["quant_method"] == "fp8" and self._model.config.model_type == "deepseek_v4":
            return replace(layout, scales=SCALE)
        if layout.format.scale != E8M0 and self.settings["quant_method"] == compressed_tensors.METHOD:
            return replace(layout, e8m0_dtype=torch.float32)  # that scheme has E8M0 scales only in the MX formats
        return layout

    def _encoded(self, key: str, tensor: Operand, layout: Layout | None) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(tensor, torch.Tensor):
            yield key, tensor
        else:
            assert layout
            yield from ((part_name(key, suffix), part) for suffix, part in layout.encode(tensor).items())

    def _one_by_one(self, output: Output, name: str, tensor: Operand) -> Iterator[tuple[str, torch.Tensor]]:
        layer, is_bias = output.layer, name not in output.layer.matrices
        pair = [tensor[..., None] if is_bias else tensor]
        if layer.is_paired(name):
            pair = stacking.split(pair[0], layer.interleaved, output.formats.get(name))
        for role, half in zip(self._roles(layer, name), pair):
            stem = self._stems[layer.name]
            layout = None if is_bias else self._layout([f"{stem}.0.{role}", f"{layer.name}.0.{role}"], True)
            for expert in range(layer.experts):
                key = f"{stem}.{expert}.{role}.{'bias' if is_bias else 'weight'}"
                yield from self._encoded(key, half[expert, :, 0] if is_bias else half[expert], layout)

    def tensors(
        self, output: Output, tensors: Tensors, dtype: torch.dtype | None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """A layer's tensors, with its floats in `dtype` if one is given."""
        layer, stem = output.layer, self._stems[output.layer.name]
        apart = layer.activation and self.settings and self.settings["quant_method"] != "mxfp4"
        for name, tensor in tensors.items():
            tensor = tensor.unpack() if isinstance(tensor, QuantizedTensor) else tensor
            if name not in output.formats:
                values = tensor.codes if isinstance(tensor, QuantizedTensor) else tensor
                tensor = values.to(dtype or values.dtype)
            if not output.formats:
                assert isinstance(tensor, torch.Tensor)
                floats = {f"{layer.name}.{name}": layer.oriented(name, tensor)}
                yield from on_disk(self._model, self._conversions, floats).items()
            elif apart:
                yield from self._one_by_one(output, name, tensor)
            else:
                layout = self._layout([stem, layer.name], bool(layer.activation))
                yield from self._encoded(f"{stem}.{name}", tensor, layout)
