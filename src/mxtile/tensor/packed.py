"""A quantized tensor held as strips (see `formats.strips`)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch

from mxtile.formats import Format
from mxtile.formats.strips import STRIP
from mxtile.tensor.dtypes import dtype_of
from mxtile.tensor.quantized import QuantizedTensor

Result = TypeVar("Result", covariant=True)


class Preparation(Protocol[Result]):
    """A hashable description of something that an operator derives from weights."""

    def prepare(self, weights: QuantizedTensor, /) -> Result: ...


class PackedTensor(QuantizedTensor):
    """`codes`, `scales` and `zero_points` are rebuilt when asked for. Pickles hold the checkpoint layout."""

    _fields = *QuantizedTensor._fields, "sections", "asymmetric", "_prepared"

    def __init__(
        self,
        format: Format,
        shape: Sequence[int],
        strips: torch.Tensor,
        folds: torch.Tensor,
        global_scale: torch.Tensor | None,
        sections: int,
        asymmetric: bool,
    ) -> None:
        """`strips` is [..., strips, bytes] and `folds` [..., strips]. Each of the `sections` starts a strip."""
        super().__init__(format, shape, strips, folds, None, global_scale)
        self.sections, self.asymmetric = sections, asymmetric
        self._prepared: dict[tuple[Preparation[Any], bool], Any] = {}

    @property
    def strips(self) -> torch.Tensor:
        return self._tensors[0]

    @property
    def folds(self) -> torch.Tensor:
        assert self._tensors[1] is not None
        return self._tensors[1]

    @property
    def _has_zero_points(self) -> bool:
        return self.asymmetric

    def _mapped(self, *args: Any) -> PackedTensor:
        copy = super()._mapped(*args)
        copy._prepared = {}
        return copy

    def detached(self) -> PackedTensor:
        """Return the same memory with nothing prepared, which can be held without a cycle that keeps it alive."""
        return self._mapped(torch.Tensor.detach, self._shape)

    def prepared(self, how: Preparation[Result]) -> Result:
        """Return what `how` prepares from these weights. They never change, so that is done once."""
        key = how, self._transposed  # `mT` shares this cache
        found = self._prepared.get(key)
        if found is None:
            found = self._prepared[key] = how.prepare(self.detached())
        return found

    def identity(self) -> tuple[Any, ...]:
        """Equal for two living tensors only if they have the same values."""
        strips = self.strips
        return strips.data_ptr(), strips.stride(), self._shape, self._transposed

    def _plane(self, index: int) -> torch.Tensor | None:
        format, (rows, columns) = self._format, self._shape[-2:]
        sizes = self.stored.encoding.planes(columns)
        place = (index - 1) % 3  # a strip has its codes last
        if not sizes[place]:
            return None
        words = self.strips.narrow(-1, sum(sizes[:place]), sizes[place]).view(torch.int32)
        by_row = words.unflatten(-1, (-1, STRIP)).mT.flatten(-3, -2).unflatten(-2, (self.sections, -1))
        plane = by_row[..., : rows // self.sections, :].flatten(-3, -2)
        raw = plane.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        if index == 0:
            return raw[..., : format.element.size(columns)].contiguous().view(dtype_of(format.element))
        assert format.scale
        items = raw.view(dtype_of(format.scale) if index == 1 else torch.int8)
        return items[..., :: format.extent(rows, columns)[0], : format.grid(rows, columns)[1]].contiguous()

    def unpack(self) -> QuantizedTensor:
        codes, scales, zero_points = map(self._plane, range(3))
        assert codes is not None
        plain = QuantizedTensor(self._format, self._shape, codes, scales, zero_points, self._global_scale)
        return plain.mT if self._transposed else plain
