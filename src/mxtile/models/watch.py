"""Noticing that a model has changed since its description was read: new weights, settings, hooks or adapters.

Weights that change in place need no noticing, because the decoder reads them where they are.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from mxtile.nn.module import QuantizedModule

_CONTAINERS = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_registrations = 0


def _count_registration(*_: Any) -> None:
    global _registrations
    _registrations += 1


@cache
def _start_counting() -> None:
    torch_module.register_module_module_registration_hook(_count_registration)
    torch_module.register_module_parameter_registration_hook(_count_registration)
    torch_module.register_module_buffer_registration_hook(_count_registration)


def _events() -> tuple[int, int, int]:
    """Return counts that grow whenever any module in the process is given a part, a hook or a packed weight."""
    return _registrations, RemovableHandle.next_id, QuantizedModule.assignments


def hooks(module: torch.nn.Module | None) -> list[Any]:
    """Return what PyTorch runs around a module's `forward`; for None, what it runs around every module's."""
    if module is None:
        return [*torch_module._global_forward_hooks.values(), *torch_module._global_forward_pre_hooks.values()]
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


class Watch:
    def __init__(self, modules: Iterable[torch.nn.Module], wrappers: Iterable[torch.nn.Module], config: Any) -> None:
        """Of the `wrappers` around the modules, only the parts and hooks are watched."""
        _start_counting()
        modules = list(modules)
        self._live = [vars(config), torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks]
        self._live += [vars(module) for module in modules]
        self._live += [vars(module)[name] for module in (*modules, *wrappers) for name in _CONTAINERS]
        self._copies = [each.copy() for each in self._live]
        self._forwards = [(kind, kind.forward) for kind in {type(module) for module in modules}]
        self._tensors = [t for module in modules for t in (*module.parameters(False), *module.buffers(False))]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        self._events = _events()

    def is_current(self, thorough: bool) -> bool:
        """Unless `thorough`, plain attributes are not compared, which takes a few microseconds for each layer."""
        if list(map(torch.Tensor.data_ptr, self._tensors)) != self._addresses:
            return False
        events = _events()
        if not thorough and events == self._events:
            return True
        try:
            is_same = self._live == self._copies and all(kind.forward is old for kind, old in self._forwards)
        except (RuntimeError, ValueError):  # only what is not the same object is compared, and arrays refuse
            return False
        if is_same:
            self._events = events
        return is_same
