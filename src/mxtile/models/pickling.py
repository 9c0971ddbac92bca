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

from mxtile.pickling import intercept_attributes, reduced

_REPLACED_METHODS = ("forward", "generate")


def _our_methods(module: torch.nn.Module) -> set[str]:
    """Return the names of the methods that mxtile has replaced on this one module."""
    names = set()
    for name in vars(module).keys() & _REPLACED_METHODS:
        method = vars(module)[name]
        function = method.func if isinstance(method, partial) else method
        if str(getattr(function, "__module__", "")).startswith("mxtile."):
            names.add(name)
    return names


def is_on_fast_path(model: torch.nn.Module) -> bool:
    """Return whether any module of the model has a `forward` of ours."""
    return any("forward" in _our_methods(module) for module in model.modules())


def _reduce_module(module: Any) -> tuple[Any, ...]:
    """Leave out our methods. This serves every instance of a registered class, and changes nothing for the others."""
    function, arguments, attributes, *rest = module.__reduce_ex__(2)
    left_out = _our_methods(module)
    attributes = {name: value for name, value in attributes.items() if name not in left_out}
    if type(attributes.get("hf_quantizer")) is not quantizer_class():
        return function, arguments, attributes, *rest
    return reduced("model", {"model_class": type(module), "fast_path": is_on_fast_path(module)}, attributes)


def _restore_model(model_class: type[torch.nn.Module], fast_path: bool) -> torch.nn.Module:
    from mxtile.models.packed_model import resume

    model = object.__new__(model_class)

    def fill(attributes: dict[str, Any]) -> None:
        model.__setstate__(attributes)
        resume(model, fast_path)

    intercept_attributes(model, fill)
    return model


def quantizer_class() -> Any:
    """Import it late, since its module imports this one."""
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
