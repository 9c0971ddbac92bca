"""Everything that reads what an earlier mxtile stored.

Pickles of format 1 name each class by the module that it was in, and hold its attributes. Those names are answered
here, whether or not the module still exists. State dicts of format 1 only lack the entries that state their formats,
and checkpoint folders are in established layouts, so neither needs a migration.
"""

from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch

from mxtile.formats import Format, elements
from mxtile.import_hooks import after_import
from mxtile.pickling import OBJECTS, RECORDS, intercept_attributes
from mxtile.schedule.options import Device, Shape
from mxtile.schedule.plans import Item, Plan
from mxtile.schedule.tiles import Tiling
from mxtile.tensor import QuantizedTensor

_had_shortcuts: WeakSet[torch.nn.Module] = WeakSet()
_old_quantizers: WeakSet[Any] = WeakSet()


def _set_tensor_state(tensor: QuantizedTensor, state: dict[str, Any]) -> None:
    """Codes, scales and zero points were each stored as integers, beside their dtype."""
    codes, scales, zero_points = (None if part is None else part[0].view(part[1]) for part in state["_tensors"])
    assert codes is not None
    restored = QuantizedTensor(state["_format"], state["_shape"], codes, scales, zero_points, state["_global_scale"])
    vars(tensor).update(vars(restored.mT if state["_transposed"] else restored))


class _Shortcut:
    """It was one module's `forward`, and is unpickled just before that module's attributes. It removes itself there."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module = state["module"]
        _had_shortcuts.add(self.module)
        if vars(self.module):  # the pickle started from this object, so the module is complete already
            self._remove_from(vars(self.module))
        else:
            intercept_attributes(self.module, self._fill_module)

    def _remove_from(self, attributes: dict[str, Any]) -> None:
        if attributes.get("forward") is self:
            del attributes["forward"]

    def _fill_module(self, attributes: dict[str, Any]) -> None:
        self._remove_from(attributes)
        self.module.__setstate__(attributes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the family's own code, for a wrapper that had kept this as the `forward` to call."""
        return type(self.module).forward(self.module, *args, **kwargs)


class _Discarded:
    """Stands for something that the model is given afresh once it is complete."""


def _set_quantizer_state(quantizer: Any, state: dict[str, Any]) -> None:
    """Only a whole model has a quantizer, and that model's own attributes are the next to be set.

    The pickle offers no way to reach the model, so its base class is made to report it.
    """
    from transformers import PreTrainedModel

    from mxtile.models.pickling import restore_quantizer

    attributes = {name: value for name, value in state.items() if name != "quantization_config"}
    vars(quantizer).update(vars(restore_quantizer(**attributes)))
    _old_quantizers.add(quantizer)
    PreTrainedModel.__setstate__ = _set_model_state


def _set_model_state(model: Any, state: dict[str, Any]) -> None:
    from mxtile.models.packed_model import resume

    torch.nn.Module.__setstate__(model, state)
    if state.get("hf_quantizer") in _old_quantizers:
        _old_quantizers.remove(model.hf_quantizer)
        resume(model, fast_path=any(module in _had_shortcuts for module in model.modules()))


_ELEMENTS = {name: value for name, value in vars(elements).items() if isinstance(value, elements.Element)}

# What each name in a pickle of format 1 means today.
OLD_NAMES: dict[str, dict[str, Any]] = {
    "mxtile.epilogue": {"SwiGLU": RECORDS["SwiGLU"], "GeGLU": RECORDS["GeGLU"], "ReLU2": RECORDS["ReLU2"]},
    "mxtile.formats.elements": _ELEMENTS,
    "mxtile.formats.presets": {"Format": Format},
    "mxtile.models.attention": {"Attention": _Shortcut},
    "mxtile.models.hf_quantizer": {"Settings": _Discarded},
    "mxtile.models.layers": {"Layer": RECORDS["layer description"]},
    "mxtile.models.packed_modules": {"ModelLinear": OBJECTS["model linear"], "ModelExperts": OBJECTS["model experts"]},
    "mxtile.models.sharding": {"ShardedExperts": OBJECTS["sharded experts"], "_generate": _Discarded},
    "mxtile.models.shortcuts": {"Norm": _Shortcut, "Router": _Shortcut, "Residuals": _Shortcut},
    "mxtile.nn.experts": {"Experts": OBJECTS["Experts"]},
    "mxtile.nn.linear": {"Linear": OBJECTS["Linear"]},
    "mxtile.nn.moe": {"MoE": OBJECTS["MoE"]},
    "mxtile.parallel.agreement": {"Options": RECORDS["parallel options"]},
    "mxtile.parallel.layer": {"ExpertParallel": OBJECTS["ExpertParallel"]},
    "mxtile.parallel.placement": {"Placement": OBJECTS["expert placement"]},
    "mxtile.schedule.options": {"Schedule": RECORDS["Schedule"], "Device": Device, "Shape": Shape},
    "mxtile.schedule.plans": {"Plan": Plan, "Item": Item},
    "mxtile.schedule.tiles": {"Tiling": Tiling},
    "mxtile.tensor.quantized": {"QuantizedTensor": QuantizedTensor},
}


def _add_missing_names(names: dict[str, Any], module: ModuleType) -> None:
    for name, meaning in names.items():
        vars(module).setdefault(name, meaning)


def _add_quantizer(module: ModuleType) -> None:
    """Its class needs transformers, so it is looked up only when its old module is imported."""
    if "Quantizer" not in vars(module):
        from mxtile.models.pickling import quantizer_class

        vars(module)["Quantizer"] = quantizer_class()
    module.Quantizer.__setstate__ = _set_quantizer_state


def install() -> None:
    """Make the old names resolve. Unpickling imports `mxtile` before any of its modules, so this always comes first."""
    QuantizedTensor.__setstate__ = _set_tensor_state  # type: ignore[attr-defined]
    for module_name, names in OLD_NAMES.items():
        after_import(module_name, partial(_add_missing_names, names), create=True)
    after_import("mxtile.models.hf_quantizer", _add_quantizer)
