"""The plan for a checkpoint: which layers mxtile takes, that every weight is there, and how each is read."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from mxtile.formats import Format
from mxtile.models import hf_internals, stacking
from mxtile.models.layers import Layer, dense_layers, expert_layers, quantizable
from mxtile.models.reading.catalog import WHOLE, Catalog, Place
from mxtile.models.reading.extras import Extras
from mxtile.models.reading.files import Checkpoint
from mxtile.models.reading.stored import Stored
from mxtile.models.recipe import Recipe
from mxtile.models.schemes import Scheme
from mxtile.models.schemes.layouts import SHAPE
from mxtile.models.tensor_names import Names
from mxtile.ops.operands import Operand
from mxtile.tensor import QuantizedTensor


class Deferred:
    """A float tensor that is read when transformers indexes it, as it does a slice of a safetensors file."""

    def __init__(self, read: Callable[[], torch.Tensor]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._read()[index]


class Contents:
    """A checkpoint's tensors, reconciled with a model on the meta device. Making one reads headers alone.

    - `layers` are those that mxtile reads and runs.
    - `expanded` are parameters that the model needs as floats, and that the checkpoint does not have as such.
    - `taken` are the parameters of `layers`, and `parameters` are those and `expanded`.
    - `skipped` are the tensors of layers that the caller's settings leave out.
    - `shared` are float parameters that stay as they are, and that a layer is also quantized from.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        scheme: Scheme | None,
        model: Any,
        names: Names,
        recipe: Recipe,
        skipped_layers: range = range(0),
    ) -> None:
        self.checkpoint = checkpoint
        self.scheme = scheme
        self.method = scheme.method if scheme else None
        self.recipe = recipe
        self._parameters: dict[str, torch.Tensor] = model.state_dict()
        self._experts = expert_layers(model)
        extras = Extras(model, checkpoint.entries, skipped_layers)
        self.catalog = Catalog(checkpoint, scheme, names, model, self._experts, extras)
        self.skipped = [group.key for group in self.catalog.extras if extras.is_skipped(group.key)]
        self._places = self.catalog.places

        rearranged = self._check_rearranged(model, names)
        self._borrowed = self._borrow_tied_sources(model)
        self._lend_to_tied_experts(model)
        self.shared: list[str] = []
        self.layers = [layer for layer in self._experts if rearranged.isdisjoint(_parameters_of(layer))]
        self.layers += self._dense_layers(model)
        self._check_complete(model, rearranged)
        for layer in self.layers:
            self._check_layer(layer)

        self.taken = sorted(name for layer in self.layers for name in _parameters_of(layer))
        left = self._places.keys() - self.taken
        self.expanded = sorted(name for name in left if self.catalog.is_quantized(name) or name in self._borrowed)
        self.parameters = [*self.taken, *self.expanded]
        for name in self.expanded:
            if any(name in _parameters_of(layer) for layer in self._experts):
                raise ValueError(f"{name} is quantized, and this family rearranges the rest of its layer")

    def _check_rearranged(self, model: Any, names: Names) -> set[str]:
        """Return the parameters that transformers makes by cutting, joining or permuting tensors."""
        if not self.catalog.rearranged:
            return set()
        tensors = {stored.key: torch.empty(stored.shape, device="meta") for stored in self.catalog.rearranged}
        problem = f"the config of {self.checkpoint.name} does not fit its tensors"
        try:
            shapes = names.converted_shapes(model, tensors)
        except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise ValueError(f"{problem}: transformers cannot rearrange those like {min(tensors)}: {reason}") from error
        for name in shapes.keys() & self._parameters.keys():
            if shapes[name] != (expected := self._parameters[name].shape):
                raise ValueError(f"{problem}: {name} must have shape {list(expected)}, got {list(shapes[name])}")
            if name in self._places:
                raise ValueError(f"{self.checkpoint.name} has {name} twice, once as {self.catalog.pieces(name)[0].key}")
        return set(shapes)

    def _borrow_tied_sources(self, model: Any) -> set[str]:
        """Let the head stand for an embedding that is tied to it and was not stored. Return such embeddings."""
        borrowed = set()
        for target, source in hf_internals.tied_weights(model).items():
            if target in self._places and source not in self._places:
                self._places[source] = self._places[target]
                borrowed.add(source)
        return borrowed

    def _lend_to_tied_experts(self, model: Any) -> None:
        """Packed layers cannot be tied, so experts that are tied to others are read again from those."""
        experts = {name for layer in self._experts for name in _parameters_of(layer)}
        for target, source in hf_internals.tied_weights(model).items():
            if target in experts and source in self._places:
                self._places.setdefault(target, self._places[source])

    def _dense_layers(self, model: Any) -> list[Layer]:
        """Return the dense layers that are stored quantized, or that the recipe quantizes."""
        dense = list(dense_layers(model))
        tied = hf_internals.tied_weights(model)
        wanted = {layer.name for layer in quantizable(model, dense, self._experts)} if self.recipe.dense else set()
        found = []
        for layer in dense:
            weight = f"{layer.name}.weight"
            source = tied.get(weight)
            if layer.name in wanted and weight not in self._places and source in self._places:
                self._places[weight] = self._places[source]
                if not self.catalog.is_quantized(source):
                    self.shared.append(source)
            if weight in self._places and weight not in tied.values():
                is_packed = self._places[weight][WHOLE].is_packed
                if (is_packed or layer.name in wanted) and all(map(self._places.__contains__, _parameters_of(layer))):
                    found.append(layer)
        return found

    def _check_complete(self, model: Any, rearranged: set[str]) -> None:
        present = self._places.keys() | rearranged
        present |= {target for target, source in hf_internals.tied_weights(model).items() if source in present}
        optional = hf_internals.optional_on_load(model)
        absent = (name for name in self._parameters if name not in present)
        if missing := [name for name in absent if not any(re.search(pattern, name) for pattern in optional)]:
            raise ValueError(
                f"{self.checkpoint.name} lacks {len(missing)} of the weights that its config asks for, "
                f"first {missing[0]}"
            )

    def _check_layer(self, layer: Layer) -> None:
        for name in layer.shapes:
            full = f"{layer.name}.{name}"
            if not (pieces := self._places.get(full)):
                raise ValueError(f"{self.checkpoint.name} lacks {full}")
            place, first = next(iter(pieces.items()))
            experts = [None] if place.expert is None else range(layer.experts)
            halves = [None] if place.half is None else (0, 1)
            expected = (Place(expert, half) for expert in experts for half in halves)
            if missing := next((each for each in expected if each not in pieces), None):
                which = f"half of {full}" if missing.expert is None else f"{full} for expert {missing.expert}"
                raise ValueError(f"{self.checkpoint.name} lacks {which}")
            for other, stored in pieces.items():
                if (other.expert is None, other.half is None) != (place.expert is None, place.half is None):
                    raise ValueError(f"{stored.key} and {first.key} both hold values of {full}")
                if self._kind(stored) != self._kind(first):
                    raise ValueError(f"{stored.key} and {first.key} must be quantized alike, to run as one tensor")
            wanted = layer.activation and self.recipe.format_for(layer, name)
            if first.layout and wanted and wanted.name != first.layout.format.name:
                raise ValueError(f"{full} is already quantized to {first.layout.format}, so it cannot be to {wanted}")

    def _kind(self, stored: Stored) -> Any:
        """Return what the pieces of one tensor must have in common."""
        if not (stored.layout and stored.is_packed):
            return None
        return stored.layout, self.checkpoint.entries[stored.parts[stored.layout.scales]].dtype

    def require_experts(self) -> None:
        """Refuse a checkpoint for work that cannot leave any layer's experts to transformers."""
        if left := [layer.name for layer in self._experts if layer not in self.layers]:
            raise ValueError(f"{self.checkpoint.name} stores the weights of {left[0]} rearranged")

    def asymmetric(self, layer: Layer) -> frozenset[str]:
        """Return the matrices that have zero points."""
        first = {name: self.catalog.pieces(f"{layer.name}.{name}")[0] for name in layer.matrices}
        return frozenset(name for name, each in first.items() if each.layout and each.layout.zero_points)

    def formats(self, layer: Layer) -> dict[str, Format]:
        """Return the formats of the matrices that are quantized or will be, with gate and up taken apart."""
        formats = {}
        for name in layer.matrices:
            place, first = next(iter(self._places[f"{layer.name}.{name}"].items()))
            sample = first.decode(self.checkpoint.peek)
            if isinstance(sample, QuantizedTensor):
                has_both_halves = layer.is_paired(name) and place.half is None
                formats[name] = first.format_of_halves(sample.format) if has_both_halves else sample.format
            elif (format := self.recipe.format_for(layer, name)) and format.scale:
                formats[name] = format
        return formats

    def read(
        self, layer: Layer, name: str, convert: Callable[[Operand], Operand], experts: range | None = None
    ) -> Operand:
        """Return a tensor of the layer, for these experts. `convert` gets each expert that is stored apart in turn."""
        pieces = self._places[f"{layer.name}.{name}"]

        def joined(expert: int | None, decode: Callable[[Stored], Operand]) -> Operand:
            if whole := pieces.get(Place(expert)):
                return convert(decode(whole))
            halves = [decode(pieces[Place(expert, half)]) for half in (0, 1)]
            if name in layer.matrices:
                return convert(stacking.join(halves, layer.interleaved))
            columns = [bias[..., None] for bias in halves]
            return convert(stacking.join(columns, layer.interleaved)[..., 0])

        if next(iter(pieces)).expert is None:
            return joined(None, partial(self._read_stored, experts=experts))
        chosen = range(layer.experts) if experts is None else experts
        return stacking.stack([joined(expert, self._read_stored) for expert in chosen])

    def _read_stored(self, stored: Stored, experts: range | None = None) -> Operand:
        """With `experts`, read only their share of the parts that have an axis for them."""
        if experts is None:
            return stored.decode(self.checkpoint.read)

        def read(key: str) -> torch.Tensor:
            by_expert = self.checkpoint.entries[key].shape[:1] == stored.shape[:1] and not key.endswith(SHAPE)
            return self.checkpoint.read(key, experts if by_expert else None)

        return stored.decode(read, len(experts))

    def read_floats(self, stored: Stored, dtype: torch.dtype) -> torch.Tensor:
        """Return a tensor as it is stored, or in `dtype` if that is quantized."""
        values = stored.decode(self.checkpoint.read)
        if isinstance(values, QuantizedTensor):
            return values.dequantize(dtype)
        return values.to(dtype) if stored.layout else values

    def read_expanded(self, name: str) -> torch.Tensor:
        return self.read_floats(self._places[name][WHOLE], self._parameters[name].dtype)

    def left_to_transformers(self, dtype: torch.dtype) -> dict[str, Deferred]:
        """Return the float tensors of all but `layers`, by the names that transformers expects in a checkpoint."""
        tensors = {}
        for name in self.expanded:
            key = name if name in self._borrowed else self._places[name][WHOLE].key
            tensors[key] = Deferred(partial(self.read_expanded, name))
        for stored in self.catalog.rearranged:
            tensors[stored.key] = Deferred(partial(self.read_floats, stored, dtype))
        for key in self.catalog.keys(self._places.keys() - self.parameters):
            tensors[key] = Deferred(partial(self.checkpoint.read, key))
        return tensors


def _parameters_of(layer: Layer) -> Iterable[str]:
    return [f"{layer.name}.{name}" for name in layer.shapes]


def no_experts(model: Any) -> ValueError:
    return ValueError(f"{type(model).__name__} has no experts on transformers' experts interface")
