"""PEFT's adapters on packed layers: each either works, or is refused with the layer's name.

PEFT finds its targets among a model's parameters, and packed weights are not parameters, so on its own it passes over
them without a word. It has no plug-in point for this. Once it is imported, a few of its methods are therefore wrapped.
They do exactly what they did for a model without packed layers.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from mxtile.import_hooks import wrap_method
from mxtile.models.packed_modules import ModelExperts, ModelLinear, ModelModule
from mxtile.models.sharding import ShardedExperts
from mxtile.nn import state_dicts
from mxtile.nn.low_rank import LowRankUpdate
from mxtile.nn.module import QuantizedModule

# These only call the layer that they adapt. The others compute with its weight, or write to it.
_METHODS = {
    *("LORA", "ADALORA", "BEFT", "BOFT", "C3A", "FOURIERFT", "GRALORA", "IA3", "LILY", "LOHA", "LOKR", "MISS"),
    *("OFT", "POLY", "PVERA", "RANDLORA", "ROAD", "UNILORA", "VBLORA", "VERA", "WAVEFT"),
}
_LORA_INITIALISATIONS = {True, False, "gaussian", "eva", "nora", "orthogonal"}

_FLOAT_LAYERS = "load the model with that layer in floats"

# PEFT shows a module to save without its model, and a packed layer does not know the dtype of the floats around it.
_model_dtypes: WeakKeyDictionary[torch.nn.Module, torch.dtype] = WeakKeyDictionary()


def _has_packed_layers(module: torch.nn.Module) -> bool:
    return any(isinstance(each, QuantizedModule) for each in module.modules())


def _base_layer(module: Any) -> Any:
    """Return the layer under any adapters."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _feature_that_needs_weights(config: Any) -> str | None:
    """Return the name of what this config asks for that packed weights cannot serve, if there is any."""
    method = config.peft_type.value
    if method not in _METHODS:
        return f"PEFT's {method}"
    if getattr(config, "use_dora", False):
        return "DoRA"
    if getattr(config, "kasa_config", None):
        return "KaSA"
    if getattr(config, "init_weights", None) == "bat":
        return "init_weights='bat'"
    initialisation = getattr(config, "init_lora_weights", True)
    if initialisation not in _LORA_INITIALISATIONS:
        return f"init_lora_weights={initialisation!r}"
    return None


def _check_method(config: Any, layer: ModelModule) -> None:
    if feature := _feature_that_needs_weights(config):
        raise ValueError(
            f"{feature} reads or changes the weights of {layer.layer.name}, which are packed; "
            f"use plain LoRA, or {_FLOAT_LAYERS}"
        )


def _check_tying(model: Any, config: Any) -> None:
    """A head that was tied to the embedding stops following it when it is quantized, and so would miss its adapter."""
    follows_ties = getattr(config, "ensure_weight_tying", False) or getattr(config, "trainable_token_indices", None)
    if not (follows_ties or config.peft_type.value == "TRAINABLE_TOKENS") or not hasattr(
        model, "get_output_embeddings"
    ):
        return
    head = _base_layer(model.get_output_embeddings())
    if not isinstance(head, ModelLinear):
        return
    embedding = model.get_input_embeddings().weight.detach()
    # Only the values still tell, in a checkpoint that was saved since. No format is off by half of them.
    if embedding.shape == head.weight.shape:
        difference = head.weight.dequantize(embedding.dtype).sub_(embedding.to(head.weight.device))
        if float(difference.norm()) < float(embedding.norm()) / 2:
            raise ValueError(
                f"this adapter treats {head.layer.name} as tied to the embedding, but it is packed apart from it; "
                f"{_FLOAT_LAYERS}"
            )


def _float_parameters(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str]]:
    """Yield each packed layer with each name that it had as a float layer, and no longer has a tensor under."""
    for module in model.modules():
        if isinstance(module, ModelModule | ShardedExperts):
            yield from ((module, name) for name in module.layer.shapes if name != "bias")


@contextmanager
def _weights_listed_as_parameters(model: torch.nn.Module) -> Iterator[None]:
    """Give PEFT empty parameters to match. They are in the family's order, which decides an adapter's keys."""
    for module, name in _float_parameters(model):
        module._parameters[name] = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    try:
        yield
    finally:
        for module, name in _float_parameters(model):  # PEFT may have copied some layers since
            module._parameters.pop(name, None)


def _note_dtype(model: Any) -> None:
    _model_dtypes.update(dict.fromkeys(model.modules(), getattr(model, "dtype", torch.float32)))


def _add_adapter(original: Callable[..., Any], peft_model: Any, *args: Any, **kwargs: Any) -> Any:
    """Methods that learn a prompt inject nothing, and may still have modules to save."""
    if _has_packed_layers(peft_model):
        _note_dtype(peft_model.base_model)
    return original(peft_model, *args, **kwargs)


def _make_biases_parameters(model: torch.nn.Module) -> None:
    """PEFT trains the biases that are parameters, and a packed layer's is a buffer."""
    for module in model.modules():
        if isinstance(module, ModelLinear) and module._buffers.get("bias") is not None:
            module.bias = torch.nn.Parameter(module.bias, requires_grad=False)


def _inject_adapter(
    original: Callable[..., Any], tuner: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """Check each target as PEFT finds it, which is before it changes the model."""
    if not _has_packed_layers(model):
        return original(tuner, model, adapter_name, *args, **kwargs)
    is_target = tuner._check_target_module_exists
    layers = {path: _base_layer(module) for path, module in model.named_modules()}

    def is_usable_target(config: Any, path: str) -> Any:
        match = is_target(config, path)
        if match and isinstance(layers.get(path), ModelLinear):
            _check_method(config, layers[path])
        return match

    config = tuner.peft_config[adapter_name]
    _check_tying(model, config)
    _note_dtype(model)
    if getattr(config, "bias", "none") != "none":
        _make_biases_parameters(model)
    vars(tuner)["_check_target_module_exists"] = is_usable_target
    try:
        with _weights_listed_as_parameters(model):
            return original(tuner, model, adapter_name, *args, **kwargs)
    finally:
        del vars(tuner)["_check_target_module_exists"]


def _refuse_merging(module: torch.nn.Module) -> None:
    """Raise if this module is an adapter on a packed layer."""
    layer = _base_layer(module)
    if layer is not module and isinstance(layer, ModelModule):
        raise ValueError(
            f"an adapter cannot be merged into {layer.layer.name}, whose weights are packed; "
            "keep it as an adapter, or merge it into the float model and quantize that"
        )


def _check_merge_allowed(original: Callable[..., Any], tuner: Any) -> Any:
    """Refuse before the first layer is merged, so that the model stays as it is."""
    for module in tuner.model.modules():
        _refuse_merging(module)
    return original(tuner)


def _update_modules_to_save(
    original: Callable[..., Any], wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> Any:
    """PEFT trains a copy of the module. That copy gets float layers in place of the packed ones."""
    source = wrapper.original_module
    for module in source.modules():
        if isinstance(module, QuantizedModule) and not isinstance(module, ModelLinear):
            raise ValueError(
                f"modules_to_save cannot train {module._label()}, whose weights are packed; put LoRA on it instead"
            )
    dtype = _model_dtypes.get(source, torch.float32)
    result = original(wrapper, adapter_name, *args, **kwargs)
    for path, module in list(wrapper.modules_to_save[adapter_name].named_modules(prefix=adapter_name)):
        if isinstance(module, ModelLinear):
            wrapper.modules_to_save.set_submodule(path, module.to_float(dtype))
    return result


def _update_trainable_tokens(original: Callable[..., Any], adapter: Any, *args: Any, **kwargs: Any) -> Any:
    layer = adapter.get_base_layer()
    if isinstance(layer, ModelModule):
        raise ValueError(
            f"trainable tokens change the weights of {layer.layer.name}, which are packed; {_FLOAT_LAYERS}"
        )
    return original(adapter, *args, **kwargs)


def _get_param(original: Callable[..., Any], wrapper: Any) -> Any:
    """Stand in for a matrix of packed experts with a tensor that has its shape and takes no memory."""
    experts = wrapper.get_base_layer()
    if not isinstance(experts, ModelModule | ShardedExperts):
        return original(wrapper)
    name = f"{experts.layer.name}.{wrapper.parameter_name}"
    if isinstance(experts, ShardedExperts):
        raise ValueError(f"{name} cannot take an adapter, since expert_parallel spreads these experts over ranks")
    if not isinstance(experts, ModelExperts):
        raise ValueError(f"{name} is packed, so it is no parameter; name its layer in target_modules instead")
    if wrapper.parameter_name not in experts.layer.matrices:
        raise ValueError(f"{name} cannot take an adapter: of packed experts, only the matrices can")
    if not hasattr(wrapper, "get_delta_factors"):
        raise ValueError(f"an adapter on the packed experts' {name} needs a later PEFT; upgrade it")
    zeros = torch.zeros((), dtype=torch.float32, device=experts.down.device)
    matrix = zeros.expand(experts.layer.shapes[wrapper.parameter_name])
    return matrix.mT if experts.is_transposed else matrix


def _update_parameter_adapter(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    layer = wrapper.get_base_layer()
    if isinstance(layer, ModelExperts) and "config" in kwargs:
        _check_method(kwargs["config"], layer)
    return original(wrapper, *args, **kwargs)


def _forward_with_updates(
    original: Callable[..., Any], wrapper: Any, x: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    """PEFT would add its update to the float weights. Packed experts take the two factors as an argument instead."""
    experts = wrapper.get_base_layer()
    if not isinstance(experts, ModelExperts):
        return original(wrapper, x, *args, **kwargs)
    wrapper._check_forward_args(x, *args, **kwargs)
    updates = list(kwargs.pop("updates", ()))  # from the wrapper of the other matrix
    weight_name = experts.weight_names[experts.layer.matrices.index(wrapper.parameter_name)]
    device = experts.down.device
    for adapter_name in () if wrapper.disable_adapters else wrapper.active_adapters:
        if adapter_name in wrapper.lora_A:
            left, right, scaling = wrapper.get_delta_factors(adapter_name)
            if experts.is_transposed:
                left, right = right.mT, left.mT
            updates.append(LowRankUpdate(weight_name, left.to(device), right.to(device), scaling))
    return wrapper.base_layer(x, *args, updates=updates, **kwargs)


def _merge_parameter_adapter(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    _refuse_merging(wrapper)
    return original(wrapper, *args, **kwargs)


def _load_adapter(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers skips the tensors that it finds no place for, such as new float weights for a packed layer.

    It finds the places in the model's state dict. Packed weights are kept out of that, which also saves unpacking them.
    An adapter on a packed head is saved with that head's frozen weights, and only those may be skipped.
    """
    layers = [module for module in model.modules() if isinstance(module, ModelModule)]
    for module in layers:
        vars(module)["_save_to_state_dict"] = partial(torch.nn.Module._save_to_state_dict, module)
    try:
        report = original(model, *args, **kwargs)
    finally:
        for module in model.modules():  # PEFT may have copied some layers since
            if isinstance(module, ModelModule):
                vars(module).pop("_save_to_state_dict", None)
    for module in layers:
        name = module.layer.name
        frozen = state_dicts.all_keys(f"{name}.base_layer.weight")
        skipped = sorted(key for key in report.unexpected_keys if key.startswith(f"{name}.") and key not in frozen)
        if skipped:
            raise ValueError(f"the adapter holds {skipped[0]}, which the packed {name} cannot take")
    return report


# The module, class and method that each function wraps.
_WRAPPERS: list[tuple[str, str, str, Callable[..., Any]]] = [
    ("peft.tuners.tuners_utils", "BaseTuner", "inject_adapter", _inject_adapter),
    ("peft.tuners.tuners_utils", "BaseTuner", "_check_merge_allowed", _check_merge_allowed),
    ("peft.peft_model", "PeftModel", "add_adapter", _add_adapter),
    ("peft.utils.other", "ModulesToSaveWrapper", "update", _update_modules_to_save),
    ("peft.tuners.trainable_tokens.layer", "TrainableTokensLayer", "update_layer", _update_trainable_tokens),
    ("peft.tuners.lora.layer", "ParamWrapper", "get_param", _get_param),
    ("peft.tuners.lora.layer", "ParamWrapper", "update_layer", _update_parameter_adapter),
    ("peft.tuners.lora.layer", "ParamWrapper", "forward", _forward_with_updates),
    ("peft.tuners.lora.layer", "ParamWrapper", "merge", _merge_parameter_adapter),
    ("transformers.modeling_utils", "PreTrainedModel", "load_adapter", _load_adapter),
]


def install() -> None:
    """Wrap PEFT's methods, now or whenever it is imported."""
    for module_name, class_name, method_name, wrapper in _WRAPPERS:
        wrap_method(module_name, class_name, method_name, wrapper)
