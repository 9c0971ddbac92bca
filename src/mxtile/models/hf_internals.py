"""The parts of transformers that are not its public interface. No other module names them.

A new release of transformers may rename any of these, and this is then the one file to change.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from copy import copy, deepcopy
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
    # Some conversions ask for the parameter's shape, and a packed layer has no such parameter any more.
    twin.get_parameter = lambda name: tensors[name] if name in tensors else model.get_parameter(name)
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


def concatenation_index(key: str, converters: list[Conversion]) -> int | None:
    """If a converter only puts the rows of two stacks together, and this tensor is one of them, return which."""
    for converter in converters:
        if (source := converter.rename_source_key(key)[1]) is not None:
            steps = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
            is_pair = steps == [(_loader().Concatenate, 1)] and len(converter.source_patterns) == 2
            return converter.source_patterns.index(source) if is_pair else None
    return None


def converted_shapes(
    model: Any, converters: list[Conversion], tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Size]:
    """Run converters as the loader does on tensors that have been renamed, and return the shapes that result."""
    parameters = model.state_dict()
    by_source = {source: converter for converter in converters for source in converter.source_patterns}
    jobs: dict[str, Conversion] = {}
    for key in sorted(tensors, key=_loader().dot_natural_key):
        target, source = _loader().rename_source_key(key, [], converters, model.base_model_prefix, parameters)
        if target not in jobs:
            jobs[target] = deepcopy(by_source[source])
        jobs[target].add_tensor(target, key, source, tensors[key].clone)
    results = (job.convert(target, model=model, config=model.config) for target, job in jobs.items())
    return {
        name: (value[0] if isinstance(value, list) else value).shape for each in results for name, value in each.items()
    }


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


def _drafter_class() -> Any:
    """Return the model that transformers makes of a checkpoint's multi-token prediction layers."""
    return import_module("transformers.modeling_layers").MtpModel


def intercept_drafter(read: Callable[[Any, torch.device], Any | None]) -> None:
    """Have `generate(use_mtp=True)` ask `read` for a model's drafter first. There is no hook for this."""
    drafter_class = _drafter_class()
    original = drafter_class.from_pretrained.__func__

    def from_pretrained(cls: Any, main_model: Any, device_map: Any = None, **kwargs: Any) -> Any:
        drafter = read(main_model, torch.device((device_map or {}).get("", main_model.device)))
        return original(cls, main_model, device_map, **kwargs) if drafter is None else drafter

    drafter_class.from_pretrained = classmethod(from_pretrained)


def empty_drafter(model: Any) -> tuple[Any, list[Conversion]]:
    """Return a model's drafter on the meta device, without the modules that it borrows, and its conversions."""
    drafter_class = _drafter_class()
    with ExitStack() as stack:
        for context in drafter_class.get_init_context(model.dtype, False, False, None):
            stack.enter_context(context)
        drafter = drafter_class(model, model.config.get_text_config().num_mtp_layers)
    del drafter.embed_tokens, drafter.shared_head, drafter.rotary_emb
    twin = copy(model)
    set_loaded_conversions(twin, None)  # so that the family's own are taken
    return drafter, drafter.get_weight_conversions(twin)


def tie_drafter(drafter: Any, model: Any) -> None:
    """Lend a drafter the model's embedding, head and rotary tables."""
    drafter.tie_with_main_model(model)


def shared_with_drafter(model: Any) -> list[str]:
    """Return regular expressions for the model's own tensors that its drafter loads too."""
    return list(getattr(model, "_keys_shared_with_mtp", ()))


def load_tensors(
    model: Any, tensors: dict[str, Any], conversions: list[Conversion], dtype: torch.dtype, device: torch.device
) -> None:
    """Put a checkpoint's tensors into a model on the meta device, without touching its other weights."""
    settings = import_module("transformers.modeling_utils").LoadStateDictConfig(
        weight_mapping=conversions, device_map={"": device}, dtype=dtype
    )
    _loader().convert_and_load_state_dict_in_model(model=model, state_dict=tensors, load_config=settings)


def default_conversions(model: Any) -> list[Conversion]:
    """Return the conversions that `save_pretrained` undoes for a model that was not loaded."""
    conversions = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in conversions if not isinstance(each, _loader().PrefixChange)]


ATTENTION_SETTING = "_attn_implementation"


def attention_name(config: Any) -> str:
    """Return the name of the attention that a config's modules call."""
    return getattr(config, ATTENTION_SETTING)


def set_attention_name(config: Any, name: str) -> None:
    """Set it for this config, and not for those inside it."""
    setattr(config, ATTENTION_SETTING, {"": name})


def default_attention_name(model: Any) -> str:
    return "sdpa" if model._supports_sdpa else "eager"


def use_own_code(config: Any) -> None:
    """Choose the attention and the experts that are written out in the family's file."""
    set_attention_name(config, "eager")
    config._experts_implementation = "eager"


def only_records_outputs(hook: Any) -> bool:
    """Return whether a hook is one that transformers leaves behind after `output_hidden_states`, idle until then."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def model_output(output_class: Any, fields: dict[str, Any]) -> Any:
    """Make a ModelOutput of fields that are in its order and are not None. Its constructor takes ten times as long."""
    output = OrderedDict.__new__(output_class)
    vars(output).update(fields)
    for name, value in fields.items():
        OrderedDict.__setitem__(output, name, value)
    return output
