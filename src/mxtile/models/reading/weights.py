"""Which of a checkpoint's tensors make up each layer of a model. Only headers are read to find out."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from mxtile.formats import Format
from mxtile.models import stacking
from mxtile.models.layers import Layer, dense_layers, expert_layers, quantizable
from mxtile.models.reading.files import Checkpoint
from mxtile.models.recipe import Recipe
from mxtile.models.schemes import Scheme
from mxtile.models.schemes.layouts import SCALE, SUFFIXES, Layout
from mxtile.models.tensor_names import PROJECTIONS, Names
from mxtile.ops.operands import Operand
from mxtile.tensor import QuantizedTensor

_PART = re.compile(rf"(.*(?:weight|_proj))({'|'.join(SUFFIXES)})")
_ONE_EXPERT = re.compile(r"(.*)\.(\d+)\.(\w+)\.(weight|bias)")
_ROLES = {name: role for names in PROJECTIONS for role, name in enumerate(names)}
# Static scales for activations, which mxtile measures as it runs.
_UNUSED = (
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "output_scale",
    "k_scale",
    "v_scale",
)

Place = tuple[int, int] | None  # the expert and the half of a tensor that is stored in pieces


class Stored(NamedTuple):
    """A float tensor in the checkpoint, or the parts that stand for one."""

    key: str
    parts: dict[str, str]  # keys by suffix
    layout: Layout | None

    def decode(self, read: Callable[[str], torch.Tensor], shape: tuple[int, ...]) -> Operand:
        if self.layout is None:
            if (tensor := read(self.key)).shape != shape:
                raise ValueError(f"{self.key} must have shape {list(shape)}, got {list(tensor.shape)}")
            return tensor
        try:
            return self.layout.decode({suffix: read(key) for suffix, key in self.parts.items()}, shape)
        except (IndexError, TypeError, ValueError) as error:
            raise ValueError(f"{self.key}: {error}") from error


class Contents:
    """`layers` are those that mxtile reads and runs. `expanded` are quantized tensors that the model needs as floats.

    Everything else is left to transformers.
    """

    def __init__(self, checkpoint: Checkpoint, scheme: Scheme | None, model: Any, names: Names, recipe: Recipe) -> None:
        self.checkpoint, self.scheme, self.recipe, self._names = checkpoint, scheme, recipe, names
        self._parameters = model.state_dict()
        experts, dense = expert_layers(model), list(dense_layers(model))
        self._experts = {layer.name: layer for layer in experts}
        self._pieces: dict[str, dict[Place, Stored]] = defaultdict(dict)
        self.unused: set[str] = set()
        self._sort_keys()

        wanted = {layer.name for layer in quantizable(model, dense, experts)} if recipe.dense else set()
        tied = {*model.all_tied_weights_keys.values()}
        found = [layer for layer in experts if any(f"{layer.name}.{name}" in self._pieces for name in layer.matrices)]
        self.shared: list[str] = []  # parameters that stay as they are, and that a layer is also quantized from
        for layer in dense:
            weight = f"{layer.name}.weight"
            source = model.all_tied_weights_keys.get(weight)
            if layer.name in wanted and weight not in self._pieces and source in self._pieces:
                self._pieces[weight] = self._pieces[source]
                self.shared.append(source)
            if weight in self._pieces and weight not in tied and (layer.name in wanted or self._is_quantized(weight)):
                found.append(layer)
        self.layers = [layer for layer in found if not self._is_reshaped(layer)]
        taken = {f"{layer.name}.{name}" for layer in self.layers for name in layer.shapes}
        self.expanded = [name for name in self._pieces if name not in taken and self._is_quantized(name)]
        self.parameters = [*sorted(taken), *self.expanded]
        for layer in self.layers:
            self._check(layer)
        if shared := tied.intersection(self.expanded):
            raise ValueError(f"{min(shared)} is quantized and tied to another weight, which mxtile cannot read")
        if not (experts or (self.layers and not recipe.experts)):
            raise no_experts(model)

    def _groups(self) -> dict[str, dict[str, str]]:
        """The checkpoint's keys, by the float tensor that they stand for and their suffix."""
        entries = self.checkpoint.entries
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for key in entries:
            if key.endswith(SCALE) and (weight := key.removesuffix(SCALE) + ".weight") in entries:
                whole, suffix = weight, SCALE
            else:
                whole, suffix = match.groups() if (match := _PART.fullmatch(key)) else (key, "")
            if suffix and any(name in self._parameters for name in self._names.in_model(key)):
                whole, suffix = key, ""
            groups[whole][suffix] = key
        return groups

    def _destination(self, names: list[str]) -> tuple[str, Place] | None:
        for name in names:
            if name in self._parameters:
                return name, None
            match = _ONE_EXPERT.fullmatch(name)
            if match and (layer := self._experts.get(match[1])) and (role := _ROLES.get(match[3])) is not None:
                matrix, half = layer.matrices[role == 2], role == 1 and layer.is_paired(layer.matrices[0])
                return f"{layer.name}.{matrix}{'_bias' * (match[4] == 'bias')}", (int(match[2]), int(half))
        return None

    def _sort_keys(self) -> None:
        strays: dict[str, list[str]] = defaultdict(list)
        for key, parts in self._groups().items():
            names = self._names.in_model(key)
            is_plain = parts.keys() == {""} and self.checkpoint.entries[key].is_float
            if not is_plain and self._names.is_reshaped(names[0]):
                raise ValueError(f"{key} is quantized, and this family rearranges it in a way that mxtile cannot")
            if (destination := self._destination(names)) is None:
                strays[key.rpartition(".")[0]] += parts.values()
                continue
            name, place = destination
            if name not in self._parameters:
                raise ValueError(f"{self.checkpoint.name} has {key}, which its config gives the model no place for")
            if self._parameters[name].is_floating_point():
                layout = None if is_plain else self._layout(key, parts, name)
                if self._pieces[name].setdefault(place, Stored(key, parts, layout)).key != key:
                    raise ValueError(f"{key} and {self._pieces[name][place].key} are both {name}")
        for pieces in self._pieces.values():
            for stored in pieces.values():
                for key in strays.pop(stored.key.rpartition(".")[0], ()) if stored.layout else ():
                    if not key.endswith(_UNUSED):
                        raise ValueError(f"{key} belongs to a kind of quantization that mxtile cannot read")
                    self.unused.add(key)

    def _layout(self, key: str, parts: dict[str, str], name: str) -> Layout:
        present = ", ".join(f"{part} ({self.checkpoint.entries[part].dtype})" for part in parts.values())
        if self.scheme is None:
            raise ValueError(f"{self.checkpoint.name} has {present}, but no quantization_config in config.json")
        modules = [each.removesuffix(".weight") for each in self._names.in_model(key)[1::-1]]
        try:
            layouts = self.scheme.layouts(modules, name.rpartition(".")[0] in self._experts)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from error
        for layout in layouts:
            if layout.suffixes == parts.keys():
                return layout
        expected = " and ".join(key + suffix for suffix in sorted(layouts[0].suffixes)) if layouts else "a float weight"
        raise ValueError(f"the {self.scheme.method} scheme needs {expected}; the checkpoint has {present}")

    def _is_quantized(self, name: str) -> bool:
        return any(stored.layout for stored in self._pieces[name].values())

    def _is_reshaped(self, layer: Layer) -> bool:
        keys = (stored.key for name in layer.shapes for stored in self.pieces(f"{layer.name}.{name}")[:1])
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
        if left := [name for name, layer in self._experts.items() if layer not in self.layers]:
            raise ValueError(f"{self.checkpoint.name} lacks the weights of {left[0]}, or stores them rearranged")

    def pieces(self, name: str) -> list[Stored]:
        """What the checkpoint has for one of the model's parameters."""
        return list(self._pieces.get(name, {}).values())

    def keys(self, names: list[str]) -> Iterator[str]:
        return (key for name in names for stored in self.pieces(name) for key in stored.parts.values())

    def _shape(self, layer: Layer, name: str, place: Place) -> tuple[int, ...]:
        shape = layer.shapes[name]
        if place is not None:
            return shape[1] // (1 + layer.is_paired(name)), *shape[2:]
        return (shape[0], shape[2], shape[1]) if self._is_transposed(layer, name) else shape

    def is_quantized(self, layer: Layer, name: str) -> bool:
        return self._is_quantized(f"{layer.name}.{name}")

    def asymmetric(self, layer: Layer) -> frozenset[str]:
        """The matrices that have zero points."""
        layouts = {name: self.pieces(f"{layer.name}.{name}")[0].layout for name in layer.matrices}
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
