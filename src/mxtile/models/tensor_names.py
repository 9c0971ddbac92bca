"""Checkpoints and models name the same tensors differently; transformers knows how, family by family."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch

from mxtile.models import hf_internals
from mxtile.models.hf_internals import Conversion

# What checkpoints that store each expert apart call its gate, up and down projections.
PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
_ANY_EXPERT = "987654321"


def pattern(name: str) -> str:
    """Return a regular expression for this name in any layer and expert."""
    return re.sub(r"(?<=\.)\d+(?=\\\.|$)", r"\\d+", re.escape(name))


class Names:
    """The conversions between a model's weights and the tensors of its checkpoints."""

    def __init__(
        self, model: Any, key_mapping: dict[str, str] | None = None, conversions: list[Conversion] | None = None
    ) -> None:
        """Without `conversions`, they are the family's own and those of `key_mapping`."""
        self._conversions = conversions or hf_internals.family_conversions(model, key_mapping)
        self._renamed_keys: dict[str, str] = {}
        self._renamings = [each for each in self._conversions if hf_internals.only_renames(each)]
        self._converters = [each for each in self._conversions if not hf_internals.only_renames(each)]
        self._reshaping = [each for each in self._converters if not hf_internals.only_stacks(each)]
        self._prefix = model.base_model_prefix
        numbered = any(".w1." in source for each in self._converters for source in hf_internals.source_patterns(each))
        self.projections = PROJECTIONS[numbered]

    def _renamed(self, key: str) -> str:
        """All the experts of a layer are renamed alike, and there may be 100,000 such keys."""
        before, marker, after = key.partition(".experts.")
        number, dot, rest = after.partition(".")
        template = f"{before}{marker}{_ANY_EXPERT}{dot}{rest}" if number.isdigit() and dot else key
        if template not in self._renamed_keys:
            self._renamed_keys[template] = renamed = hf_internals.rename(template, self._renamings)
            hf_internals.convert_name(renamed, self._converters)  # they remember that they apply
        renamed = self._renamed_keys[template]
        return renamed.replace(f".{_ANY_EXPERT}.", f".{number}.", 1) if number.isdigit() and dot else renamed

    def _prefixed(self, name: str) -> tuple[str, str]:
        """A checkpoint may come from the base model, or from a model around it."""
        return f"{self._prefix}.{name}", name.removeprefix(f"{self._prefix}.")

    def in_model(self, key: str) -> list[str]:
        """Return what a checkpoint's tensor may be called in the model, before experts are stacked."""
        renamed = self._renamed(key)
        return [renamed, key, *self._prefixed(renamed), *self._prefixed(key)]

    def converted(self, name: str) -> list[str]:
        """Return what the first parameter may be called that transformers makes of a tensor after renaming it."""
        target = hf_internals.convert_name(name, self._converters)
        return [] if target is None else [target, *self._prefixed(target)]

    def concatenated_into(self, name: str) -> list[tuple[str, int]]:
        """If a tensor is one of two whose rows make a parameter, return what that may be called and which it is."""
        index = hf_internals.concatenation_index(name, self._reshaping)
        return [] if index is None else [(target, index) for target in self.converted(name)]

    def converted_shapes(self, model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
        """Return the shapes of the parameters that transformers makes of these tensors on the meta device."""
        renamed = {self._renamed(key): tensor for key, tensor in tensors.items()}
        return hf_internals.converted_shapes(model, self._converters, renamed)

    def is_reshaped(self, name: str) -> bool:
        """Return whether transformers does more to this tensor than rename and stack it."""
        return hf_internals.convert_name(name, self._reshaping) is not None

    def may_be_transposed(self, name: str) -> bool:
        """Return whether all that it does is to swap the last two axes of stacked matrices that do not fit."""
        for converter in self._reshaping:
            if (renamed := hf_internals.convert_name(name, [converter])) is not None:
                return renamed == name and hf_internals.only_transposes_to_fit(converter)
        return False

    def comes_reshaped(self, parameter: str) -> bool:
        """Return whether transformers makes this parameter by more than renaming and stacking."""
        return hf_internals.convert_name(parameter, self._reversed) is not None

    @cached_property
    def _reversed(self) -> list[Conversion]:
        return [hf_internals.reverse(each) for each in self._reshaping]

    def used(self) -> list[Conversion]:
        """Return the conversions that applied to the keys seen so far."""
        return [each for each in self._conversions if hf_internals.was_used(each)]


def on_disk(
    model: Any, conversions: list[Conversion] | None, tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return a model's float tensors as its checkpoint has them. Without `conversions`, the family's own are undone."""
    return hf_internals.undo_conversions(model, conversions, tensors)


def names_on_disk(model: Any, conversions: list[Conversion] | None, keys: Iterable[str]) -> dict[str, str]:
    """Return the checkpoint's name for each of these tensors, which must be ones that are only renamed."""
    markers: dict[str, Any] = {key: key for key in keys}
    renamings = [each for each in conversions if hf_internals.only_renames(each)] if conversions else conversions
    return {key: name for name, key in on_disk(model, renamings, markers).items()}  # type: ignore[misc]
