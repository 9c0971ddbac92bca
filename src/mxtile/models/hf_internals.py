"""The parts of transformers that are not its public interface. No other module names them.

A new release of transformers may rename any of these, and this is then the one file to change.
"""

from collections.abc import Iterable
from copy import copy
from importlib import import_module
from typing import Any

import torch

Conversion = Any  # A rule that renames, stacks or reshapes a checkpoint's tensors as they are loaded.


def _loader() -> Any:
    """Import transformers only when it is needed, since `import mxtile` must work without it."""
    return import_module("transformers.core_model_loading")


def config_from_json(config_class: Any, content: dict[str, Any], **overrides: Any) -> tuple[Any, dict[str, Any]]:
    """Return the config that a parsed config.json describes, and the overrides that are not its settings."""
    return config_class.from_dict(config_class._decode_special_floats(content), return_unused_kwargs=True, **overrides)


def model_from_config(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    """Build a model of a concrete class, as `from_config` does for the Auto classes."""
    return model_class._from_config(config, dtype=dtype)


def tied_weights(model: Any) -> dict[str, str]:
    """Return the model's own map from each tied weight to its source. Deleting an entry unties that weight."""
    return model.all_tied_weights_keys


def float32_modules(model: Any) -> list[str]:
    """Return the names of the modules and parameters that the family keeps in float32."""
    return [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]


def ignored_on_load(model: Any) -> set[str]:
    """Return regular expressions for the tensors that the family's checkpoints hold and its model does not read."""
    return set(model._keys_to_ignore_on_load_unexpected or ())


def ignore_on_load(model: Any, patterns: Iterable[str]) -> None:
    """Add to `ignored_on_load`, for this model alone."""
    model._keys_to_ignore_on_load_unexpected = {*ignored_on_load(model), *patterns}


def optional_on_load(model: Any) -> set[str]:
    """Return regular expressions for the weights that a checkpoint of the family may leave out."""
    return set(model._keys_to_ignore_on_load_missing or ())


def ignored_on_save(model: Any) -> set[str]:
    """Return the names of the weights that `save_pretrained` leaves out."""
    return set(model._keys_to_ignore_on_save or ())


def mark_initialized(holder: Any) -> None:
    """Keep transformers from filling a module or a tensor with random values."""
    holder._is_hf_initialized = True


def has_adapter(model: Any) -> bool:
    """Return whether a PEFT adapter was added through transformers' own methods."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def is_experts(module: torch.nn.Module) -> bool:
    """Return whether a module is on transformers' experts interface."""
    return hasattr(module, "is_concatenated")


def activate(experts: Any, x: torch.Tensor) -> torch.Tensor:
    """Apply the function that a family's experts have between their two products."""
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


def family_conversions(model: Any, key_mapping: dict[str, str] | None = None) -> list[Conversion]:
    """Return fresh copies of all the conversions that transformers has for the model's family."""
    return import_module("transformers.conversion_mapping").get_model_conversion_mapping(model, key_mapping)


def loaded_conversions(model: Any) -> list[Conversion] | None:
    """Return the conversions that `save_pretrained` will undo, or None for a model that was not loaded."""
    return getattr(model, "_weight_conversions", None)


def set_loaded_conversions(model: Any, conversions: list[Conversion] | None) -> None:
    model._weight_conversions = conversions


def undo_conversions(
    model: Any, conversions: list[Conversion] | None, tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return a model's tensors as its checkpoint has them. Without `conversions`, the family's own are undone."""
    twin = copy(model)
    set_loaded_conversions(twin, conversions)
    return _loader().revert_weight_conversion(twin, tensors)


def only_renames(conversion: Conversion) -> bool:
    return isinstance(conversion, _loader().WeightRenaming)


def only_stacks(conversion: Conversion) -> bool:
    """Return whether a conversion stacks the experts, and at most joins their projections after that."""
    first, *others = conversion.operations
    joins = all(isinstance(operation, _loader().Concatenate) for operation in others)
    return isinstance(first, _loader().MergeModulelist) and joins


def only_transposes_to_fit(conversion: Conversion) -> bool:
    """Return whether a conversion swaps the last two axes of stacked matrices that do not fit the model as stored."""
    swap = _loader().Transpose(1, 2, check_dims=True)
    return [(type(operation), vars(operation)) for operation in conversion.operations] == [(type(swap), vars(swap))]


def source_patterns(conversion: Conversion) -> list[str]:
    return conversion.source_patterns


def reverse(conversion: Conversion) -> Conversion:
    return conversion.reverse_transform()


def was_used(conversion: Conversion) -> bool:
    """Return whether a conversion has matched any key so far."""
    return conversion.was_used()


def rename(key: str, renamings: list[Conversion]) -> str:
    """Apply each renaming in turn."""
    return _loader().apply_renamings(key, renamings)


def convert_name(key: str, converters: list[Conversion]) -> str | None:
    """Return the name that the first matching converter gives a tensor, or None if none matches."""
    name, matched = _loader().apply_converters(key, converters)
    return None if matched is None else name
