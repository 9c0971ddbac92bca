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


def pattern(name: str) -> str:
    """Return a regular expression for this name in any layer and expert."""
    return re.sub(r"(?<=\.)\d+(?=\\\.|$)", r"\\d+", re.escape(name))


class Names:
    """The conversions between a model's weights and the tensors of its checkpoints."""

    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        self._conversions = hf_internals.family_conversions(model, key_mapping)
        self._renamings = [each for each in self._conversions if hf_internals.only_renames(each)]
        self._converters = [each for each in self._conversions if not hf_internals.only_renames(each)]
        self._reshaping = [each for each in self._converters if not hf_internals.only_stacks(each)]
        self._prefix = model.base_model_prefix
        numbered = any(".w1." in source for each in self._converters for source in hf_internals.source_patterns(each))
        self.projections = PROJECTIONS[numbered]

    def in_model(self, key: str) -> list[str]:
        """Return what a checkpoint's tensor may be called in the model, before experts are stacked."""
        renamed = hf_internals.rename(key, self._renamings)
        hf_internals.convert_name(renamed, self._converters)  # they remember that they apply
        names = renamed, key
        prefixed = (
            each for name in names for each in (f"{self._prefix}.{name}", name.removeprefix(f"{self._prefix}."))
        )
        return [*names, *prefixed]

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
