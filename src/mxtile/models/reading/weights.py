"""The layers that mxtile takes from a checkpoint: choosing them, checking their tensors, and reading them."""

from collections.abc import Callable
from typing import Any

import torch

from mxtile.formats import Format
from mxtile.models import hf_internals, stacking
from mxtile.models.layers import Layer, dense_layers, expert_layers, quantizable
from mxtile.models.reading.catalog import Catalog, Place, Stored
from mxtile.models.reading.files import Checkpoint
from mxtile.models.recipe import Recipe
from mxtile.models.schemes import Scheme
from mxtile.models.tensor_names import Names
from mxtile.ops.operands import Operand
from mxtile.tensor import QuantizedTensor


class Contents:
    """`layers` are those that mxtile reads and runs. `expanded` are quantized tensors that the model needs as floats.

    Everything else is left to transformers.
    """

    def __init__(self, checkpoint: Checkpoint, scheme: Scheme | None, model: Any, names: Names, recipe: Recipe) -> None:
        self.checkpoint, self.recipe, self._names = checkpoint, recipe, names
        self.method = scheme.method if scheme else None
        self._parameters = model.state_dict()
        experts, dense = expert_layers(model), list(dense_layers(model))
        self.catalog = Catalog(checkpoint, scheme, names, self._parameters, experts)
        self._experts, self._pieces = experts, self.catalog.places

        wanted = {layer.name for layer in quantizable(model, dense, experts)} if recipe.dense else set()
        tied = {*hf_internals.tied_weights(model).values()}
        found = [layer for layer in experts if any(f"{layer.name}.{name}" in self._pieces for name in layer.matrices)]
        self.shared: list[str] = []  # parameters that stay as they are, and that a layer is also quantized from
        for layer in dense:
            weight = f"{layer.name}.weight"
            source = hf_internals.tied_weights(model).get(weight)
            if layer.name in wanted and weight not in self._pieces and source in self._pieces:
                self._pieces[weight] = self._pieces[source]
                self.shared.append(source)
            is_wanted = layer.name in wanted or self.catalog.is_quantized(weight)
            if is_wanted and weight in self._pieces and weight not in tied:
                found.append(layer)
        self.layers = [layer for layer in found if not self._is_reshaped(layer)]
        taken = {f"{layer.name}.{name}" for layer in self.layers for name in layer.shapes}
        self.expanded = [name for name in self._pieces if name not in taken and self.catalog.is_quantized(name)]
        self.parameters = [*sorted(taken), *self.expanded]
        for layer in self.layers:
            self._check(layer)
        if shared := tied.intersection(self.expanded):
            raise ValueError(f"{min(shared)} is quantized and tied to another weight, which mxtile cannot read")
        if not (experts or (self.layers and not recipe.experts)):
            raise no_experts(model)

    def _is_reshaped(self, layer: Layer) -> bool:
        keys = (stored.key for name in layer.shapes for stored in self.catalog.pieces(f"{layer.name}.{name}")[:1])
        names = (self._names.in_model(key)[0] for key in keys)
        return any(self._names.is_reshaped(name) and not self._names.may_be_transposed(name) for name in names)

    def _is_transposed(self, layer: Layer, name: str) -> bool:
        """Whether the checkpoint has this tensor as [E, K, N]."""
        full = f"{layer.name}.{name}"
        whole = self._pieces[full].get(None)
        if whole is None or whole.layout or name not in layer.matrices:
            return False
        fits = self.checkpoint.entries[whole.key].shape == self._parameters[full].shape
        return layer.transposed != (not fits and self._names.may_be_transposed(full))

    def _places(self, layer: Layer, name: str) -> list[Place]:
        if None in self._pieces[f"{layer.name}.{name}"] or not layer.activation:
            return [None]
        return [(expert, half) for expert in range(layer.experts) for half in range(1 + layer.is_paired(name))]

    def _check(self, layer: Layer) -> None:
        for name in layer.shapes:
            full = f"{layer.name}.{name}"
            pieces, places = self._pieces[full], self._places(layer, name)
            if missing := [place for place in places if place not in pieces]:
                which = f" for expert {missing[0][0]}" if pieces and missing[0] else ""
                raise ValueError(f"{self.checkpoint.name} lacks {full}{which}")
            first = pieces[places[0]]
            if extra := pieces.keys() - places:
                raise ValueError(f"{pieces[extra.pop()].key} is beyond the {layer.experts} experts of {layer.name}")
            for stored in pieces.values():
                if self._kind(stored) != self._kind(first):
                    raise ValueError(f"{stored.key} and {first.key} must be quantized alike, to run as one tensor")
            if first.layout and layer.transposed and places == [None] and not first.layout.in_blocks:
                raise ValueError(f"{first.key} is stored transposed, so the axis of its blocks is ambiguous")
            wanted = layer.activation and self.recipe.format_for(layer, name)
            if first.layout and wanted and wanted.name != first.layout.format.name:
                raise ValueError(f"{full} is already quantized to {first.layout.format}, so it cannot be to {wanted}")

    def _kind(self, stored: Stored) -> Any:
        return stored.layout, stored.layout and self.checkpoint.entries[stored.parts[stored.layout.scales]].dtype

    def require_experts(self) -> None:
        """For work that cannot leave any layer's experts to transformers."""
        if left := [layer.name for layer in self._experts if layer not in self.layers]:
            raise ValueError(f"{self.checkpoint.name} lacks the weights of {left[0]}, or stores them rearranged")

    def _shape(self, layer: Layer, name: str, place: Place) -> tuple[int, ...]:
        shape = layer.shapes[name]
        if place is not None:
            return shape[1] // (1 + layer.is_paired(name)), *shape[2:]
        return (shape[0], shape[2], shape[1]) if self._is_transposed(layer, name) else shape

    def asymmetric(self, layer: Layer) -> frozenset[str]:
        """The matrices that have zero points."""
        layouts = {name: self.catalog.pieces(f"{layer.name}.{name}")[0].layout for name in layer.matrices}
        return frozenset(name for name, layout in layouts.items() if layout and layout.zero_points)

    def _sample(self, layer: Layer, name: str) -> Operand:
        """The first piece of a tensor, on the meta device."""
        place, stored = next(iter(self._pieces[f"{layer.name}.{name}"].items()))
        return stored.decode(self.checkpoint.peek, self._shape(layer, name, place))

    def formats(self, layer: Layer) -> dict[str, Format]:
        """Of the matrices that are quantized, or will be."""
        samples = {name: self._sample(layer, name) for name in layer.matrices}
        formats = {
            name: sample.format if isinstance(sample, QuantizedTensor) else self.recipe.format_for(layer, name)
            for name, sample in samples.items()
        }
        return {name: format for name, format in formats.items() if format and format.scale}

    def read(
        self, layer: Layer, name: str, convert: Callable[[Operand], Operand], experts: range | None = None
    ) -> Operand:
        """A tensor of the layer, for these experts. `convert` gets each part that is stored apart, as it is read."""
        pieces = self._pieces[f"{layer.name}.{name}"]
        if whole := pieces.get(None):
            shape = self._shape(layer, name, None)
            whole.decode(self.checkpoint.peek, shape)

            def read(key: str) -> torch.Tensor:
                by_expert = self.checkpoint.entries[key].shape[:1] == shape[:1] and not key.endswith("_shape")
                return self.checkpoint.read(key, experts if by_expert else None)

            tensor = whole.decode(read, shape if experts is None else (len(experts), *shape[1:]))
            is_swapped = self._is_transposed(layer, name)
            return convert(tensor.mT.contiguous() if is_swapped and isinstance(tensor, torch.Tensor) else tensor)

        def one(expert: int) -> Operand:
            shape = self._shape(layer, name, (expert, 0))
            pair = [
                pieces[expert, half].decode(self.checkpoint.read, shape) for half in range(1 + layer.is_paired(name))
            ]
            if len(pair) == 1:
                return pair[0]
            if name in layer.matrices:
                return stacking.join(pair, layer.interleaved)
            return stacking.join([bias[:, None] for bias in pair], layer.interleaved)[:, 0]

        return stacking.stack(
            [convert(one(expert)) for expert in (range(layer.experts) if experts is None else experts)]
        )

    def read_expanded(self, name: str) -> torch.Tensor:
        parameter, pieces = self._parameters[name], self._pieces[name]
        if None not in pieces:
            raise ValueError(f"{name} is quantized, and the rest of its layer is stored in a way that does not match")
        q = pieces[None].decode(self.checkpoint.read, tuple(parameter.shape))
        assert isinstance(q, QuantizedTensor)
        return q.dequantize(parameter.dtype)


def no_experts(model: Any) -> ValueError:
    return ValueError(f"{type(model).__name__} has no experts on transformers' experts interface")
