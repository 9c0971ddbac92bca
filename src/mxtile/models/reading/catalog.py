"""Which of a checkpoint's tensors stand for each parameter of a model. Only headers are read to find out."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from mxtile.models.layers import Layer
from mxtile.models.reading.files import Checkpoint
from mxtile.models.schemes import Scheme
from mxtile.models.schemes.layouts import SCALE, SUFFIXES, Layout
from mxtile.models.tensor_names import PROJECTIONS, Names
from mxtile.ops.operands import Operand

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


class Catalog:
    """`places` has each parameter's pieces. `unused` are the keys beside quantized weights that mxtile does without."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        scheme: Scheme | None,
        names: Names,
        parameters: Mapping[str, torch.Tensor],
        experts: Iterable[Layer],
    ) -> None:
        self.checkpoint, self.scheme, self._names, self._parameters = checkpoint, scheme, names, parameters
        self._experts = {layer.name: layer for layer in experts}
        self.places: dict[str, dict[Place, Stored]] = defaultdict(dict)
        self.unused: set[str] = set()
        self._sort_keys()

    def pieces(self, parameter: str) -> list[Stored]:
        return list(self.places.get(parameter, {}).values())

    def keys(self, parameters: Iterable[str]) -> Iterator[str]:
        return (key for name in parameters for stored in self.pieces(name) for key in stored.parts.values())

    def is_quantized(self, parameter: str) -> bool:
        return any(stored.layout for stored in self.pieces(parameter))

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
                if self.places[name].setdefault(place, Stored(key, parts, layout)).key != key:
                    raise ValueError(f"{key} and {self.places[name][place].key} are both {name}")
        for pieces in self.places.values():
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
