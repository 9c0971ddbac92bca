"""How a whole transformers model is pickled and copied.

Its classes are transformers' own. The methods that mxtile has put on its modules, such as the fast path's `forward`,
are left out, and the restored model gets them afresh. So a pickle does not depend on how they are made.
"""

import copyreg
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedModel

from mxtile.models.sharding import ShardedExperts, keep_in_step
from mxtile.pickling import intercept_attributes, reduced

_REPLACED_METHODS = ("forward", "generate", "resize_token_embeddings")


def _our_methods(module: torch.nn.Module) -> set[str]:
    """Return the names of the methods that mxtile has replaced on this one module."""
    names = set()
    for name in vars(module).keys() & _REPLACED_METHODS:
        method = vars(module)[name]
        function = method.func if isinstance(method, partial) else method
        if str(getattr(function, "__module__", "")).startswith("mxtile."):
            names.add(name)
    return names


def _is_on_fast_path(model: torch.nn.Module) -> bool:
    return any("forward" in _our_methods(module) for module in model.modules())


def _reduce_module(module: Any) -> tuple[Any, ...]:
    """Leave out our methods. This serves every instance of a registered class, and changes nothing for the others."""
    function, arguments, attributes, *rest = module.__reduce_ex__(2)
    left_out = _our_methods(module)
    attributes = {name: value for name, value in attributes.items() if name not in left_out}
    if type(attributes.get("hf_quantizer")) is not quantizer_class():
        return function, arguments, attributes, *rest
    return reduced("model", {"model_class": type(module), "fast_path": _is_on_fast_path(module)}, attributes)


def _restore_model(model_class: type[torch.nn.Module], fast_path: bool) -> torch.nn.Module:
    model = object.__new__(model_class)

    def fill(attributes: dict[str, Any]) -> None:
        model.__setstate__(attributes)
        resume(model, fast_path)

    intercept_attributes(model, fill)
    return model


def resume(model: Any, fast_path: bool) -> None:
    """Give a model that has just been unpickled or copied the methods that were left out."""
    from mxtile.models.in_place import add_shortcuts
    from mxtile.models.packed_model import adopt

    if fast_path and not _is_on_fast_path(model):  # a shallow copy shares the modules that are on it
        add_shortcuts(model)
    if any(isinstance(module, ShardedExperts) for module in model.modules()):
        keep_in_step(model)
    adopt(model)


def quantizer_class() -> Any:
    from mxtile.models.hf_quantizer import Quantizer

    return Quantizer


def _reduce_quantizer(quantizer: Any) -> tuple[Any, ...]:
    """Keep what it remembers of the checkpoint for saving. Its settings matter only while a model loads."""
    return reduced(
        "quantizer", {name: value for name, value in vars(quantizer).items() if name != "quantization_config"}
    )


def restore_quantizer(**attributes: Any) -> Any:
    from mxtile.models.hf_quantizer import Settings

    quantizer = quantizer_class()(Settings())
    vars(quantizer).update(attributes)
    return quantizer


RESTORERS: dict[str, Callable[..., Any]] = {"model": _restore_model, "quantizer": restore_quantizer}


def register(model: Any) -> None:
    """Tell `pickle` and `copy` about the classes of this model whose instances hold something of ours."""
    copyreg.pickle(quantizer_class(), _reduce_quantizer)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) or _our_methods(module):
            copyreg.pickle(type(module), _reduce_module)
