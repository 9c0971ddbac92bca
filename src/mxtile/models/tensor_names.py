"""Checkpoints and models name the same tensors differently; transformers knows how, family by family."""

import re
from collections.abc import Iterable
from copy import copy
from functools import cached_property
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    apply_converters,
    apply_renamings,
    revert_weight_conversion,
)

# What checkpoints that store each expert apart call its gate, up and down projections.
PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


def pattern(name: str) -> str:
    """A regular expression for this name in any layer and expert."""
    return re.sub(r"(?<=\.)\d+(?=\\\.|$)", r"\\d+", re.escape(name))


class Names:
    def __init__(self, model: Any, key_mapping: dict[str, str] | None = None) -> None:
        self._transforms = get_model_conversion_mapping(model, key_mapping)
        self._renamings = [each for each in self._transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in self._transforms if isinstance(each, WeightConverter)]
        self._reshaping = [
            each
            for each in self._converters
            if not isinstance(each.operations[0], MergeModulelist)
            or not all(isinstance(operation, Concatenate) for operation in each.operations[1:])
        ]
        self._prefix = model.base_model_prefix
        numbered = any(".w1." in source for each in self._converters for source in each.source_patterns)
        self.projections = PROJECTIONS[numbered]

    def in_model(self, key: str) -> list[str]:
        """What a checkpoint's tensor may be called in the model, before experts are stacked."""
        renamed = apply_renamings(key, self._renamings)
        apply_converters(renamed, self._converters)  # they remember that they apply
        names = renamed, key
        prefixed = (
            each for name in names for each in (f"{self._prefix}.{name}", name.removeprefix(f"{self._prefix}."))
        )
        return [*names, *prefixed]

    def is_reshaped(self, name: str) -> bool:
        """Whether transformers does more to this tensor than rename and stack it."""
        return apply_converters(name, self._reshaping)[1] is not None

    def may_be_transposed(self, name: str) -> bool:
        """Whether all that it does is to swap the last two axes of stacked matrices, if they do not fit the model."""
        for converter in self._reshaping:
            renamed, source = converter.rename_source_key(name)
            if source is not None:
                steps = [(type(operation), vars(operation)) for operation in converter.operations]
                return renamed == name and steps == [(Transpose, vars(Transpose(1, 2, check_dims=True)))]
        return False

    def comes_reshaped(self, parameter: str) -> bool:
        """The same, for a parameter of the model."""
        return apply_converters(parameter, self._reversed)[1] is not None

    @cached_property
    def _reversed(self) -> list[Any]:
        return [each.reverse_transform() for each in self._reshaping]

    def used(self) -> list[Any]:
        """The conversions that applied to the keys seen so far."""
        return [each for each in self._transforms if each.was_used()]


def on_disk(model: Any, conversions: list[Any] | None, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A model's float tensors as its checkpoint has them. Without `conversions`, the family's own are undone."""
    twin = copy(model)
    twin._weight_conversions = conversions
    return revert_weight_conversion(twin, tensors)


def names_on_disk(model: Any, conversions: list[Any] | None, keys: Iterable[str]) -> dict[str, str]:
    """For tensors that are only renamed."""
    markers: dict[str, Any] = {key: key for key in keys}
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)] if conversions else conversions
    return {key: name for name, key in on_disk(model, renamings, markers).items()}  # type: ignore[misc]
