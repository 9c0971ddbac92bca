"""A tensor of codes and scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, ClassVar, Self

import torch

from mxtile.formats import Block, Format, get_format
from mxtile.formats.strips import Encoding
from mxtile.tensor import parts
from mxtile.tensor.dtypes import dtype_of


class QuantizedTensor:
    """Values are (code - zero point) · scale · global scale. Make one with `mxtile.quantize` or `from_parts`."""

    _fields: ClassVar[tuple[str, ...]] = "_format", "_shape", "_transposed", "_tensors", "_global_scale"

    def __init__(
        self,
        format: Format,
        shape: Sequence[int],
        codes: torch.Tensor,
        scales: torch.Tensor | None = None,
        zero_points: torch.Tensor | None = None,
        global_scale: torch.Tensor | None = None,
    ) -> None:
        self._format, self._shape, self._transposed = format, torch.Size(shape), False
        self._tensors = codes, scales, zero_points  # each starts with the leading axes
        self._global_scale = global_scale

    @staticmethod
    def from_parts(
        codes: torch.Tensor,
        scales: torch.Tensor | None,
        format: str | Format,
        block: Block | None = None,
        zero_points: torch.Tensor | None = None,
        global_scale: torch.Tensor | float | None = None,
        shape: Sequence[int] | None = None,
    ) -> QuantizedTensor:
        """Wrap a checkpoint's tensors without copying them. `shape` is needed only for an odd count of 4-bit codes."""
        format = get_format(format, block)
        codes, shape = parts.checked_codes(format, codes, shape)
        format, scales = parts.checked_scales(format, shape, scales, codes.device)
        zero_points = parts.checked_zero_points(format, shape, zero_points, codes.device)
        global_scale = parts.checked_global_scale(format, shape, global_scale, codes.device)
        return QuantizedTensor(format, shape, codes, scales, zero_points, global_scale)

    @staticmethod
    def empty(
        format: Format, shape: Sequence[int], device: torch.device | str, global_scale: torch.Tensor | None = None
    ) -> QuantizedTensor:
        """With uninitialised codes and scales."""
        element, scale = format.element, format.scale
        codes = torch.empty((*shape[:-1], element.items(shape[-1])), dtype=dtype_of(element), device=device)
        grid = parts.scales_shape(format, shape)
        scales = None if scale is None else torch.empty(grid, dtype=dtype_of(scale), device=device)
        return QuantizedTensor(format, shape, codes, scales, None, global_scale)

    def _plane(self, index: int) -> Any:
        """The codes, scales or zero points, as stored."""
        return self._tensors[index]

    def _oriented(self, index: int) -> Any:
        plane = self._plane(index)
        return plane.mT if self._transposed and plane is not None else plane

    @property
    def codes(self) -> torch.Tensor:
        return self._oriented(0)

    @property
    def scales(self) -> torch.Tensor:
        """None for the float formats."""
        return self._oriented(1)

    @property
    def zero_points(self) -> torch.Tensor | None:
        return self._oriented(2)

    @property
    def global_scale(self) -> torch.Tensor | None:
        return self._global_scale

    @property
    def format(self) -> Format:
        """Its block shape describes the tensor as stored, before any `.mT`."""
        return self._format

    @property
    def transposed(self) -> bool:
        return self._transposed

    @property
    def shape(self) -> torch.Size:
        shape = self._shape
        return torch.Size((*shape[:-2], shape[-1], shape[-2])) if self._transposed else shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    @property
    def dtype(self) -> torch.dtype:
        """Of the values, as `dequantize` gives them by default. Libraries such as PEFT ask a weight for it."""
        return torch.float32

    @property
    def requires_grad(self) -> bool:
        """Always False. It is a property so that code which unfreezes weights gets an error, and is not ignored."""
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if requires_grad:
            raise ValueError(f"{self!r} cannot be trained; train an adapter over it, or its dequantize()")

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    @property
    def data(self) -> Any:
        """Refused, since libraries read and replace a weight's floats through this."""
        raise AttributeError(f"{self!r} has no float data to read or change; dequantize() gives a copy of its values")

    @data.setter
    def data(self, value: Any) -> None:
        raise AttributeError(f"{self!r} cannot be changed in place; assign a new QuantizedTensor to its layer")

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in self.tensors())

    def tensors(self) -> list[torch.Tensor]:
        """All that this one holds."""
        return [t for t in self.slots() if t is not None]

    def slots(self) -> tuple[torch.Tensor | None, ...]:
        return *self._tensors, self._global_scale

    def holding(self, tensors: Sequence[torch.Tensor]) -> Self:
        """A copy with these in place of its `tensors()`."""
        copy, rest = self._copy(), list(tensors)
        slots: list[Any] = [t if t is None else rest.pop(0) for t in self.slots()]
        copy._tensors, copy._global_scale = (slots[0], slots[1], slots[2]), slots[3]
        return copy

    def numel(self) -> int:
        return prod(self._shape)

    @property
    def encoding(self) -> Encoding:
        """Along the last axis."""
        format, axis = self._format, -2 if self._transposed else -1
        block = format.block[axis] or 0
        block = block if block < self._shape[axis] else 0
        return Encoding(format.element, format.scale, block, self._has_zero_points, self._global_scale is not None)

    @property
    def _has_zero_points(self) -> bool:
        return self._tensors[2] is not None

    def _copy(self) -> Self:
        copy = object.__new__(type(self))
        for name in self._fields:  # torch.compile cannot trace a copy of `__dict__`
            setattr(copy, name, getattr(self, name))
        return copy

    def _mapped(self, function: Callable[[torch.Tensor], torch.Tensor], shape: Sequence[int]) -> Self:
        copy = self._copy()
        copy._tensors = tuple(t if t is None else function(t) for t in self._tensors)  # type: ignore[assignment]
        copy._shape = torch.Size(shape)
        return copy

    @property
    def mT(self) -> Self:
        """The last two axes swapped. Nothing is copied."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, got shape {list(self.shape)}")
        copy = self._copy()
        copy._transposed = not self._transposed
        return copy

    @property
    def stored(self) -> Self:
        """This tensor without any `.mT`."""
        return self.mT if self._transposed else self

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> QuantizedTensor:
        """Index the leading axes; or the rows of a matrix, if each has its own scales."""
        if self.ndim == 2 and not self._transposed and (self._format.block[0] == 1 or self._format.scale is None):
            whole, kept = self.unpack(), 1
            scale = None if self._global_scale is None else parts.row_factors(self._global_scale, self._shape)
        elif self.ndim > 2:
            whole, kept, scale = self, 2, self._global_scale
        else:
            raise IndexError(f"only leading axes and rows with their own scales can be indexed; got {self!r}")
        index = index if isinstance(index, tuple) else (index,)
        if any(i is Ellipsis for i in index):
            raise IndexError("only leading axes can be indexed, so `...` has no meaning")
        leading = torch.empty((), dtype=torch.bool, device=self.device).expand(self._shape[:-kept])[index].shape
        result = whole._mapped(lambda t: t[index], (*leading, *self._shape[-kept:]))
        result._global_scale = scale[index] if scale is not None and scale.ndim else scale
        return result

    def to(self, device: torch.device | str | int) -> QuantizedTensor:
        if isinstance(device, torch.dtype):
            raise TypeError(f"to() takes a device, got {device}; use dequantize({device}) for the values")
        if torch.device(device).type == "cpu" == self.device.type:
            return self
        result = self.unpack()._mapped(lambda t: t.to(device), self._shape)
        result._global_scale = None if self._global_scale is None else self._global_scale.to(device)
        return result

    def unpack(self) -> QuantizedTensor:
        """The same tensor in the checkpoint layout."""
        return self

    def pack(self) -> QuantizedTensor:
        """The same tensor in this device's fast layout, for use as weights [..., N, K]."""
        from mxtile.ops.conversion import pack

        return pack(self)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        from mxtile.ops.conversion import dequantize

        return dequantize(self, dtype)

    def __repr__(self) -> str:
        facts = f"shape={list(self.shape)}, block={self._format.block}, device={self.device}"
        return f"{type(self).__name__}({self._format}, {facts})"
