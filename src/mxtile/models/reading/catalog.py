"""Which of a checkpoint's tensors stand for each parameter of a model. Only headers are read to find out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from mxtile.models.layers import Layer
from mxtile.models.reading.extras import Extras, is_statistic
from mxtile.models.reading.files import Checkpoint
from mxtile.models.reading.stored import Stored
from mxtile.models.schemes import Scheme, compressed_tensors
from mxtile.models.schemes.layouts import SIBLINGS, SUFFIXES, Layout, part_name
from mxtile.models.tensor_names import PROJECTIONS, Names

_ENDING = "|".join(SUFFIXES)
_PART = re.compile(rf"(.*_proj)(?:_weight)?({_ENDING})|(.*weight)({_ENDING})")
# Producers make linear layers of the experts in these ways. The last is one layer for all the experts.
_EXPERT_PIECES = (
    re.compile(r"(?P<layer>.*)\.(?P<expert>\d+)\.(?P<projection>\w+)\.(?P<kind>weight|bias)"),
    re.compile(r"(?P<layer>.*)\.experts\.(?P<expert>\d+)\.(?P<projection>\w+)\.(?P<kind>weight|bias)"),
    re.compile(r"(?P<layer>.*)\.(?P<projection>\w+_proj)s?\.(?P<expert>\d+)\.(?P<kind>weight|bias)"),
    re.compile(r"(?P<layer>.*)\.(?P<projection>\w+_proj)\.(?P<kind>weight|bias)"),
)
_USUAL_NAMES = {name: usual for names in PROJECTIONS for name, usual in zip(names, PROJECTIONS[0])}


class Place(NamedTuple):
    """The piece of a parameter that a stored tensor is."""

    expert: int | None = None  # None for all the experts
    half: int | None = None  # 0 for the gate, 1 for the up projection, and None for all the rows


WHOLE = Place()


class Group(NamedTuple):
    """The keys that stand for one float tensor, before their layout is known."""

    key: str
    parts: dict[str, str]
    names: list[str]  # what the float tensor may be called in the model


class Catalog:
    """Every key of the checkpoint is in one of these, or has been refused:

    - `places` has the pieces of each parameter;
    - `rearranged` are tensors that transformers cuts, joins or permutes to make parameters;
    - `unused` are static scales for the activations and KV cache of the model's layers;
    - `extras` are the other tensors that the model does without, such as prediction layers.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        scheme: Scheme | None,
        names: Names,
        model: Any,
        experts: Iterable[Layer],
        extras: Extras,
    ) -> None:
        self.checkpoint = checkpoint
        self.scheme = scheme
        self.places: dict[str, dict[Place, Stored]] = {}
        self.rearranged: list[Stored] = []
        self.unused: set[str] = set()
        self.extras: list[Group] = []
        self._names = names
        self._model = model
        self._parameters: dict[str, torch.Tensor] = model.state_dict()
        self._experts = {layer.name: layer for layer in experts}
        self._choices: dict[Any, int] = {}

        self._groups: dict[str, dict[Place, Group]] = defaultdict(dict)
        strays = [group for group in self._grouped_keys() if not self._place(group, extras)]
        for name, groups in self._groups.items():
            self.places[name] = {place: self._piece(name, place, group) for place, group in groups.items()}
        # A wrong size explains strays better than they explain it, so they are refused last.
        if strays:
            others = f", nor for {len(strays) - 1} more" if len(strays) > 1 else ""
            key = min(strays[0].parts.values())
            raise ValueError(f"{checkpoint.name} has {key}, which its config gives the model no place for{others}")

    def pieces(self, parameter: str) -> list[Stored]:
        return list(self.places.get(parameter, {}).values())

    def keys(self, parameters: Iterable[str]) -> Iterator[str]:
        return (key for name in parameters for stored in self.pieces(name) for key in stored.parts.values())

    def is_quantized(self, parameter: str) -> bool:
        return any(stored.layout for stored in self.pieces(parameter))

    def unplaced(self, group: Group) -> Stored:
        """Describe a tensor that is no piece of a parameter, such as one of `extras`. Its codes give its shape."""
        if self._is_plain(group):
            return Stored(group.key, group.parts, self.checkpoint.entries[group.key].shape)
        layouts = self._layouts(group, ".experts." in group.key, ("Linear",))
        shapes = (each.matrix_shape(self.checkpoint.entries[group.parts[each.codes]].shape) for each in layouts)
        return self._first_that_fits([Stored(group.key, group.parts, *each) for each in zip(shapes, layouts)])

    def _split(self, key: str) -> tuple[str, str]:
        """Return the name of the float tensor that a key is a part of, and the part's suffix."""
        stem, dot, last = key.rpartition(".")
        if dot + last in SIBLINGS and f"{stem}.weight" in self.checkpoint.entries:
            whole, suffix = f"{stem}.weight", dot + last
        elif match := _PART.fullmatch(key):
            whole, suffix = filter(None, match.groups())
        else:
            return key, ""
        is_parameter = any(name in self._parameters for name in self._names.in_model(key))
        return (key, "") if is_parameter else (whole, suffix)

    def _grouped_keys(self) -> Iterator[Group]:
        groups: dict[str, dict[str, str]] = defaultdict(dict)
        for key in sorted(self.checkpoint.entries):
            whole, suffix = self._split(key)
            if (other := groups[whole].setdefault(suffix, key)) != key:
                raise ValueError(f"{other} and {key} are the same part of {whole}")
        # Some families' renamings depend on meeting the keys in this order.
        return (Group(key, parts, self._names.in_model(key)) for key, parts in groups.items())

    def _is_plain(self, group: Group) -> bool:
        return group.parts.keys() == {""} and self.checkpoint.entries[group.key].is_float

    def _expert_piece(self, name: str) -> tuple[str, Place] | None:
        for pattern in _EXPERT_PIECES:
            if (match := pattern.fullmatch(name)) and (layer := self._experts.get(match["layer"])):
                projection = _USUAL_NAMES.get(match["projection"], match["projection"])
                half = None
                if layer.is_paired(layer.matrices[0]) and projection in PROJECTIONS[0][:2]:
                    half = PROJECTIONS[0].index(projection)
                    projection = layer.matrices[0]
                expert = match.groupdict().get("expert")
                parameter = f"{layer.name}.{projection}{'_bias' if match['kind'] == 'bias' else ''}"
                return parameter, Place(None if expert is None else int(expert), half)
        return None

    def _converted(self, group: Group) -> str | None:
        """Return the first parameter that one of transformers' converters makes of a tensor, if any does."""
        return next((name for name in self._names.converted(group.names[0]) if name in self._parameters), None)

    def _destination(self, group: Group) -> tuple[str, Place] | None:
        """Return the parameter that a tensor is, or is a piece of."""
        renamed = group.names[0]
        is_reshaped = self._names.is_reshaped(renamed) and not self._names.may_be_transposed(renamed)
        if is_reshaped and self._converted(group):
            for name, half in self._names.concatenated_into(renamed):
                if name.endswith(".gate_up_proj") and name in self._parameters:
                    return name, Place(half=half)
            return None
        for name in group.names:
            found = (name, WHOLE) if name in self._parameters else self._expert_piece(name)
            if found and found[0] in self._parameters:
                return found
        return None

    def _place(self, group: Group, extras: Extras) -> bool:
        """File a tensor where it belongs, and return whether it belongs anywhere."""
        if destination := self._destination(group):
            name, place = destination
            if (other := self._groups[name].setdefault(place, group)) is not group:
                raise ValueError(f"{group.key} and {other.key} are both {name}")
        elif is_statistic(group.key) and not extras.explains(group.key, group.names):
            self.unused.update(group.parts.values())
        elif converted := self._converted(group):
            if not self._is_plain(group) and converted.rpartition(".")[0] in self._experts:
                raise ValueError(f"{group.key} is quantized, and this family rearranges it in a way that mxtile cannot")
            self.rearranged.append(self.unplaced(group))
        elif extras.explains(group.key, group.names) or self._is_empty(group):
            self.extras.append(group)
        else:
            return False
        return True

    def _is_empty(self, group: Group) -> bool:
        return not any(self.checkpoint.entries[key].nbytes for key in group.parts.values())

    def _piece(self, name: str, place: Place, group: Group) -> Stored:
        """Find the layout in which a parameter's piece has the shape that the model needs."""
        path, _, part = name.rpartition(".")
        if layer := self._experts.get(path):
            return self._piece_of_experts(layer, part, place, group)
        parameter = self._parameters[name]
        stored = Stored(group.key, group.parts, tuple(parameter.shape))
        if self._is_plain(group) or (group.parts.keys() == {""} and not parameter.is_floating_point()):
            return self._first_that_fits([stored])
        classes = [each.__name__ for each in type(self._model.get_submodule(path)).__mro__]
        layouts = self._layouts(group, False, (*classes, "Linear"))
        return self._first_that_fits([stored._replace(layout=layout) for layout in layouts])

    def _piece_of_experts(self, layer: Layer, part: str, place: Place, group: Group) -> Stored:
        if place.expert is not None and place.expert >= layer.experts:
            raise ValueError(f"{group.key} is beyond the {layer.experts} experts that the config gives {layer.name}")
        experts, rows, *columns = layer.shapes[part]
        shape = (rows if place.half is None else rows // 2, *columns)
        is_family_stack = place == WHOLE and part in layer.matrices and self._is_family_stack(group)
        stored = Stored(
            key=group.key,
            parts=group.parts,
            shape=(experts, *shape) if place.expert is None else shape,
            transposed=is_family_stack and self._is_transposed(layer),
            interleaved=layer.interleaved and layer.is_paired(part),
        )
        has_both_halves = place.half is None and layer.is_paired(part)
        if self._is_plain(group):
            return self._first_that_fits([stored])

        usual_name = f"{layer.name}.{part}"
        if place.expert is not None:
            usual_name = f"{layer.name}.{place.expert}.{part if place.half is None else PROJECTIONS[0][place.half]}"
        layouts = self._layouts(group, True, ("Linear",), usual_name, layer.name)
        candidates = [stored._replace(layout=each) for each in layouts if stored.transposed or not each.sideways]
        if has_both_halves and place.expert is None:
            candidates = [each._replace(in_halves=self._is_in_halves(each)) for each in candidates]
        return self._first_that_fits(candidates)

    def _is_family_stack(self, group: Group) -> bool:
        """Return whether stacked experts follow the family's own tensor, rather than a producer's linear layer."""
        return "_blocks" not in group.parts and any(name in self._parameters for name in group.names)

    def _is_transposed(self, layer: Layer) -> bool:
        """Return whether a layer's stacks are [E, K, N]. One of the two may be square, so both are looked at."""
        fits_upright = fits_transposed = True
        may_differ = self._names.may_be_transposed(f"{layer.name}.{layer.matrices[0]}")
        for matrix in layer.matrices:
            group = self._groups.get(f"{layer.name}.{matrix}", {}).get(WHOLE)
            if group and (codes := group.parts.get("") or group.parts.get("_packed")):
                shape = self.checkpoint.entries[codes].shape
                fits_upright &= shape[1:2] == layer.shapes[matrix][1:2]
                fits_transposed &= shape[2:3] == layer.shapes[matrix][1:2]
                may_differ |= not self._is_plain(group)
        return fits_transposed if may_differ and fits_upright != fits_transposed else layer.transposed

    def _is_in_halves(self, stored: Stored) -> bool:
        """Return whether a stack of gate and up has a grid of scales for each."""
        assert stored.layout and self.scheme
        scales = self.checkpoint.entries[stored.parts[stored.layout.scales]].shape
        if stored.layout.format.block == (None, None) and scales[1:2] == (2,):
            return not stored.transposed
        is_from_linear_layers = self.scheme.method == compressed_tensors.METHOD and "gate_up_proj" in stored.key
        if is_from_linear_layers and stored.transposed and stored.interleaved:
            raise ValueError(f"{stored.key} is stored transposed, so the order of its scales is ambiguous")
        return is_from_linear_layers and not stored.transposed and len(scales) > 1 and scales[1] % 2 == 0

    def _layouts(self, group: Group, is_expert: bool, classes: tuple[str, ...], *more_names: str) -> list[Layout]:
        """Return the layouts that the config allows a tensor, and that have just its parts."""
        if self.scheme is None:
            present = self._describe(group)
            raise ValueError(f"{self.checkpoint.name} has {present}, but no quantization_config in config.json")
        modules = [name.removesuffix(".weight") for name in dict.fromkeys([group.key, *group.names, *more_names])]
        try:
            layouts = self.scheme.layouts(modules, is_expert, classes)
        except ValueError as error:
            raise ValueError(f"{group.key}: {error}") from error
        if matching := [layout for layout in layouts if layout.takes(group.parts)]:
            return matching
        expected = "a float weight"
        if layouts:
            expected = " and ".join(part_name(group.key, suffix) for suffix in sorted(layouts[0].suffixes))
        raise ValueError(
            f"the {self.scheme.method} scheme needs {expected}; the checkpoint has {self._describe(group)}"
        )

    def _describe(self, group: Group) -> str:
        return ", ".join(f"{key} ({self.checkpoint.entries[key].dtype})" for key in group.parts.values())

    def _first_that_fits(self, candidates: list[Stored]) -> Stored:
        """Return the first reading that the headers bear out, or raise what is wrong with the first."""
        first = candidates[0]
        entries = {suffix: self.checkpoint.entries[key] for suffix, key in first.parts.items()}
        headers = tuple((suffix, entry.dtype, entry.shape) for suffix, entry in entries.items())
        # Most tensors are like thousands of others, and one of each kind is enough to check.
        kind = headers, *(stored._replace(key="", parts=()) for stored in candidates)  # type: ignore[arg-type]
        if kind not in self._choices:
            self._choices[kind] = self._choose(candidates)
        return candidates[self._choices[kind]]

    def _choose(self, candidates: list[Stored]) -> int:
        errors = []
        for index, stored in enumerate(candidates):
            try:
                stored.decode(self.checkpoint.peek)
            except ValueError as error:
                errors.append(error)
            else:
                return index
        reason = f"the config of {self.checkpoint.name} does not fit its tensors: {errors[0]}"
        raise ValueError(reason) from errors[0]
