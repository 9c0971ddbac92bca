"""Layers as the tensors of a standard checkpoint."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mxtile.formats.elements import E8M0
from mxtile.models import hf_internals, stacking
from mxtile.models.layers import Layer
from mxtile.models.packed_modules import Formats, ModelExperts
from mxtile.models.reading.catalog import WHOLE, Place
from mxtile.models.schemes import Scheme, compressed_tensors
from mxtile.models.schemes.layouts import SCALE, Layout, part_name
from mxtile.models.tensor_names import Names, names_on_disk, on_disk
from mxtile.models.writing import card
from mxtile.models.writing.activations import Inputs
from mxtile.models.writing.copied import Copied
from mxtile.models.writing.folders import NamedTensors
from mxtile.models.writing.projections import FloatLayers, Projection
from mxtile.models.writing.settings import choose
from mxtile.models.writing.source import Calibration
from mxtile.ops.operands import Operand
from mxtile.tensor import QuantizedTensor

Shapes = dict[str, tuple[int, ...]]


class Output(NamedTuple):
    """A layer to be saved."""

    layer: Layer
    formats: Formats
    asymmetric: frozenset[str] = frozenset()


def _stems(model: Any, conversions: list[Any] | None, layers: Sequence[Layer]) -> dict[str, str]:
    """Return what the checkpoint calls each layer."""
    endings = {layer.name: ".0.w.weight" if layer.activation else ".weight" for layer in layers}
    renamed = names_on_disk(model, conversions, [name + ending for name, ending in endings.items()])
    return {name: renamed[name + ending].removesuffix(ending) for name, ending in endings.items()}


def _input_scales(module: str, inputs: Inputs | None, place: Place = WHOLE) -> NamedTensors:
    """Return the calibrated scales of a module's inputs. A source may have one set for gate and up together."""
    by_place = inputs["scales"] if inputs else {}
    scales = by_place.get(place) or by_place.get(Place(place.expert), {})
    return [(f"{module}.{name}", scale) for name, scale in scales.items()]


class Saver:
    """Picks a scheme that holds all of a model's layers, or refuses, and then gives their tensors in it.

    `floats` are the model's other tensors, by their names on disk. `copied` are those that come from the source as it
    has them. `method` was the source's scheme.
    """

    def __init__(
        self,
        model: Any,
        conversions: list[Any] | None,
        outputs: Sequence[Output],
        *,
        floats: Mapping[str, torch.Tensor],
        copied: Copied | None,
        calibration: Calibration | None,
        method: str | None,
    ) -> None:
        self._model = model
        self._conversions = conversions
        self._copied = copied
        self._calibration = calibration or Calibration(inputs={}, kv_cache_scheme=None, cache_scales={})
        self._roles = Names(model).projections
        self._stems = _stems(model, conversions, [output.layer for output in outputs])
        self._projections = [projection for output in outputs for projection in self._projections_of(output)]
        self._projections += [matrix.projection for matrix in copied.matrices] if copied else []

        self.settings: dict[str, Any] | None = None
        self._obstacle: str | None = None
        if self._projections:
            shapes = self._float_shapes(outputs, floats)
            float_layers = self._float_layers(outputs, shapes)
            self.settings, self._obstacle = choose(model, self._projections, float_layers, list(shapes), method)
            if scheme := self._calibration["kv_cache_scheme"]:
                self.settings["kv_cache_scheme"] = scheme
        self._scheme = Scheme(self.settings or {})

    @property
    def _method(self) -> str | None:
        return self.settings["quant_method"] if self.settings else None

    def _float_shapes(self, outputs: Sequence[Output], floats: Mapping[str, torch.Tensor]) -> Shapes:
        """Return the shape of every float tensor that will be written, by its name on disk."""
        shapes: Shapes = {key: tensor.shape for key, tensor in floats.items()}
        if self._copied:
            shapes |= self._copied.float_shapes()
        for output in (output for output in outputs if not output.formats):
            for name, shape in output.layer.shapes.items():
                tensors = self.parameter(output, name, torch.empty(shape, device="meta"))
                shapes |= {key: tensor.shape for key, tensor in tensors}
        return shapes

    def _float_layers(self, outputs: Sequence[Output], shapes: Shapes) -> FloatLayers:
        """Name each float layer as the checkpoint does and as the model does, since readers look up one or the other.

        The model's names also cover a head that is tied to the embedding, and so has no tensor.
        """
        quantized = {output.layer.name for output in outputs if output.formats}
        weights = [key for key, shape in shapes.items() if len(shape) > 1]
        experts = []
        for name, module in self._model.named_modules():
            if name in quantized:
                continue
            if isinstance(module, torch.nn.Linear):
                weights.append(f"{name}.weight")
            elif isinstance(module, ModelExperts) or hf_internals.is_experts(module):
                experts.append(name)
        return FloatLayers.among(weights, experts)

    def _roles_in(self, layer: Layer, name: str) -> list[str]:
        """Return the projections of one expert that a parameter holds."""
        gate, up, down = self._roles
        if layer.is_paired(name):
            return [gate, up]
        return [down if name.startswith("down") else up]

    def _inputs(self, layer: Layer, name: str) -> Inputs | None:
        return self._calibration["inputs"].get(f"{layer.name}.{name}")

    def _projections_of(self, output: Output) -> Iterator[Projection]:
        layer = output.layer
        for name, format in output.formats.items():
            endings = [f".0.{role}" for role in self._roles_in(layer, name)] if layer.activation else [""]
            rows, columns = layer.shapes[name][-2:]
            inputs = self._inputs(layer, name)
            for ending in endings:
                yield Projection(
                    name=self._stems[layer.name] + ending,
                    name_in_model=layer.name + ending,
                    parameter=f"{layer.name}.{name}",
                    shape=(rows // len(endings), columns),
                    format=format,
                    is_expert=bool(layer.activation),
                    asymmetric=name in output.asymmetric,
                    has_bias=(f"{name}_bias" if layer.activation else "bias") in layer.shapes,
                    input_activations=inputs["settings"] if inputs else None,
                )

    def card(self) -> str | None:
        """Return the text of the model card, or None if nothing is quantized."""
        if not self._method:
            return None
        formats: dict[str, set[str]] = defaultdict(set)
        for projection in self._projections:
            formats["Experts" if projection.is_expert else "Dense layers"].add(f"`{projection.format.name}`")
        listed = {kind: ", ".join(sorted(formats[kind])) or "floats" for kind in ("Experts", "Dense layers")}
        return card.describe(self._method, listed, self._obstacle, self._caution())

    def _caution(self) -> str | None:
        """Return what vLLM or SGLang would pass over with only a warning. Neither has a setting that stops it."""
        if self._model.config.model_type == "gpt_oss" and self._method != "mxfp4":
            return "Do not give it to vLLM or SGLang, which expect gpt-oss in the layout that it is published in."
        if self._method == "fp8" and any(each.name.endswith("lm_head") for each in self._projections):
            return "Do not give it to vLLM or SGLang, which expect a float output head in this layout."
        return None

    def _layout(self, module: str, is_expert: bool) -> Layout:
        """Return the layout that a reader of the new settings expects for a module."""
        layout = self._scheme.layouts([module], is_expert)[0]
        if self._method == "fp8" and self._model.config.model_type == "deepseek_v4":
            return replace(layout, scales=SCALE)
        if layout.format.scale != E8M0 and self._method == compressed_tensors.METHOD:
            return replace(layout, e8m0_dtype=torch.float32)  # That scheme has E8M0 scales only in the MX formats.
        return layout

    def _encoded(self, key: str, tensor: Operand, layout: Layout) -> NamedTensors:
        assert isinstance(tensor, QuantizedTensor)
        parts = layout.encode(tensor)
        if layout.zero_points and not layout.words and tensor.zero_points is not None:
            # Zero points are packed only beside codes that are.
            parts[layout.zero_points] = tensor.zero_points.reshape(parts[layout.scales].shape)
        return [(part_name(key, suffix), part) for suffix, part in parts.items()]

    def _one_by_one(self, output: Output, name: str, tensor: Operand) -> NamedTensors:
        """Yield a parameter of a layer's experts as a linear layer for each expert's projection."""
        layer = output.layer
        stem = self._stems[layer.name]
        is_bias = name not in layer.matrices
        halves = [tensor[..., None] if is_bias else tensor]
        if layer.is_paired(name):
            halves = stacking.split(halves[0], layer.interleaved, output.formats.get(name))
        for index, (role, half) in enumerate(zip(self._roles_in(layer, name), halves)):
            modules = [f"{stem}.{expert}.{role}" for expert in range(layer.experts)]
            if isinstance(half, torch.Tensor):
                ending = "bias" if is_bias else "weight"
                yield from zip((f"{module}.{ending}" for module in modules), half[..., 0] if is_bias else half)
                continue
            layout = self._layout(modules[0], is_expert=True)
            for expert, module in enumerate(modules):
                yield from self._encoded(f"{module}.weight", half[expert], layout)
                yield from _input_scales(module, self._inputs(layer, name), Place(expert, index))

    def parameter(self, output: Output, name: str, tensor: Operand, dtype: torch.dtype | None = None) -> NamedTensors:
        """Yield the tensors for one of a layer's parameters. A float one is cast to `dtype`, if that is given."""
        layer = output.layer
        stem = self._stems[layer.name]
        if isinstance(tensor, QuantizedTensor):
            tensor = tensor.unpack()
        if name not in output.formats:
            values = tensor.codes if isinstance(tensor, QuantizedTensor) else tensor
            tensor = values.to(dtype or values.dtype)

        if not output.formats:
            assert isinstance(tensor, torch.Tensor)
            floats = {f"{layer.name}.{name}": layer.oriented(name, tensor)}
            yield from on_disk(self._model, self._conversions, floats).items()
        elif layer.activation and self._method != "mxfp4":
            yield from self._one_by_one(output, name, tensor)
        elif isinstance(tensor, torch.Tensor):
            yield f"{stem}.{name}", tensor
        else:
            yield from self._encoded(f"{stem}.{name}", tensor, self._layout(stem, bool(layer.activation)))
            yield from _input_scales(stem, self._inputs(layer, name))

    def from_source(self) -> NamedTensors:
        """Yield the tensors that come from the source checkpoint."""
        yield from self._calibration["cache_scales"].items()
        if self._copied is None:
            return
        yield from self._copied.others()
        for projection, stored, inputs in self._copied.matrices:
            matrix = stored.decode(self._copied.checkpoint.read)
            yield from self._encoded(stored.key, matrix, self._layout(projection.name, projection.is_expert))
            yield from _input_scales(projection.name, inputs)
