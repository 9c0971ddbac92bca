"""What lets a module with quantized weights move, save and copy like any other."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch

from mxtile.ops.conversion import pack
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import bits

_PARTS = ("codes", "scales", "zero_points", "global_scale")


class QuantizedModule(torch.nn.Module):
    """Weights are packed, and frozen. `state_dict` has the checkpoint layout: `<name>.codes` and so on."""

    weight_names: ClassVar[tuple[str, ...]]
    _prepared: Any = None  # what the first call derives from the attributes; setting any of them drops it

    def _sections(self, name: str) -> int:
        return 1

    def _set_weight(self, name: str, weight: QuantizedTensor) -> None:
        setattr(self, name, pack(weight, self._sections(name)))

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__["_prepared"] = None
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Weights follow a change of device, and ignore a change of dtype."""
        for name in self.weight_names:
            weight = getattr(self, name)
            self._set_weight(name, weight.to(fn(torch.empty(0, device=weight.device)).device))
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_prepared": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in self.weight_names:
            self._set_weight(name, getattr(self, name))

    def _parts(self, name: str) -> dict[str, torch.Tensor]:
        weight = getattr(self, name).stored
        return {part: tensor for part in _PARTS if (tensor := getattr(weight, part)) is not None}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.weight_names:
            destination.update({f"{prefix}{name}.{part}": tensor for part, tensor in self._parts(name).items()})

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
        rest, self._prepared = dict(state), None
        for name in self.weight_names:
            old, parts = getattr(self, name), self._parts(name)
            keys = {part: f"{prefix}{name}.{part}" for part in parts}
            missing += [key for key in keys.values() if key not in rest]
            found = {part: rest.pop(key) for part, key in keys.items() if key in rest}
            if not found:
                continue
            device = next(iter(found.values())).device if old.device.type == "meta" else old.device
            parts |= {part: bits(t).to(device, copy=True).view(t.dtype) for part, t in found.items()}
            try:
                new = QuantizedTensor.from_parts(**{"scales": None, **parts}, format=old.format, shape=old.stored.shape)  # type: ignore[arg-type]
            except (TypeError, ValueError) as error:
                errors.append(f"{prefix}{name}: {error}")
            else:
                self._set_weight(name, new.mT if old.transposed else new)
        super()._load_from_state_dict(rest, prefix, metadata, strict, missing, unexpected, errors)
