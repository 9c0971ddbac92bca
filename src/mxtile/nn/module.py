"""What lets a module with quantized weights move, save and copy like any other."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch

from mxtile.nn import state_dicts
from mxtile.ops.conversion import pack
from mxtile.ops.operands import as_quantized
from mxtile.tensor import QuantizedTensor


class QuantizedModule(torch.nn.Module):
    """Weights are packed, and frozen. `state_dict` has the checkpoint layout: `<name>.codes` and so on."""

    weight_names: ClassVar[tuple[str, ...]]
    assignments: ClassVar[int] = 0  # to any such module, so that what is derived from many can be checked at once
    _prepared: Any = None  # what the first call derives from the attributes; setting any of them drops it

    def _sections(self, name: str) -> int:
        """Return how many equal runs of this weight's rows are used on their own."""
        return 1

    def _label(self) -> str:
        """Return what error messages call this layer."""
        return type(self).__name__

    def _float_names(self) -> tuple[str, ...]:
        """Return the names that the weights have in the float layer which this one stands for."""
        return self.weight_names

    def _forget_prepared(self) -> None:
        vars(self)["_prepared"] = None
        QuantizedModule.assignments += 1

    def _set_weight(self, name: str, weight: QuantizedTensor) -> None:
        self._forget_prepared()
        vars(self)[name] = pack(weight, self._sections(name))

    def _checked_weight(self, name: str, value: Any) -> QuantizedTensor:
        """Return a value that is being assigned to a weight, if it can take that weight's place."""
        label = f"{self._label()}.{name}"
        if isinstance(value, torch.nn.Parameter):
            raise TypeError(f"{label} is packed, so it cannot be a Parameter, be trained or be tied to one")
        weight = as_quantized(label, value)
        expected = getattr(self, name).shape
        if weight.shape != expected:
            raise ValueError(f"{label} must keep its shape {list(expected)}, got {list(weight.shape)}")
        return weight

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.weight_names:
            self._set_weight(name, self._checked_weight(name, value))
        else:
            self._forget_prepared()
            super().__setattr__(name, value)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise ValueError(f"{self._label()} has packed weights, which cannot be trained; train an adapter over them")
        return super().requires_grad_(False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Weights and their float32 biases follow a change of device, and ignore a change of dtype."""
        for name in self.weight_names:
            weight = getattr(self, name)
            self._set_weight(name, weight.to(fn(torch.empty(0, device=weight.device)).device))

        def keeping_dtype(tensor: torch.Tensor) -> torch.Tensor:
            changed = fn(tensor)
            return changed if changed.dtype == tensor.dtype else tensor.to(changed.device)

        if recurse:
            for child in self.children():
                child._apply(fn)
        return super()._apply(keeping_dtype, recurse=False)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_prepared": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in self.weight_names:
            self._set_weight(name, getattr(self, name))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.weight_names:
            destination.update(state_dicts.entries(prefix + name, getattr(self, name)))

    def _read_weights(self, state: Mapping[str, Any], prefix: str) -> dict[str, QuantizedTensor]:
        """Return the weights that a state dict holds for this layer. Raise if any does not fit, strict or not."""
        weights = {}
        for name, float_name in zip(self.weight_names, self._float_names()):
            own = getattr(self, name)
            try:
                if prefix + float_name in state:
                    raise ValueError(
                        f"the state dict holds a plain {float_name}, and this layer holds packed {own.format}"
                    )
                weight = state_dicts.read(state, prefix + name, own)
            except (TypeError, ValueError) as error:
                raise RuntimeError(f"cannot load {prefix}{name}: {error}") from error
            if weight is not None:
                weights[name] = weight
        return weights

    def _load_from_state_dict(
        self,
        state: Any,
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        weights = self._read_weights(state, prefix)
        weight_keys: set[str] = set()
        for name in self.weight_names:
            missing += [
                key for key in state_dicts.required_keys(prefix + name, getattr(self, name)) if key not in state
            ]
            weight_keys |= state_dicts.all_keys(prefix + name)
        others = {key: value for key, value in state.items() if key not in weight_keys}
        earlier_errors = len(errors)
        super()._load_from_state_dict(others, prefix, metadata, strict, missing, unexpected, errors)
        self._prepared = None
        if len(errors) > earlier_errors:
            return
        for name, weight in weights.items():
            device = getattr(self, name).device
            self._set_weight(name, state_dicts.copy_to(weight, weight.device if device.type == "meta" else device))


def check_state_dict(parent: torch.nn.Module, state: Mapping[str, Any], prefix: str) -> None:
    """Raise if any quantized module under `parent` would refuse this state dict, before any of it has been loaded."""
    for path, module in parent.named_modules(prefix=prefix.removesuffix(".")):
        if isinstance(module, QuantizedModule):
            module._read_weights(state, f"{path}." if path else "")
