"""A quantized tensor held as strips (see `formats.strips`)."""

from __future__ import annotations

from typing import Any

import torch

from mxtile.formats.strips import STRIP
from mxtile.tensor.dtypes import dtype_of
from mxtile.tensor.quantized import QuantizedTensor


class PackedTensor(QuantizedTensor):
    """`codes`, `scales` and `zero_points` are rebuilt when asked for. Pickles hold the checkpoint layout."""

    def __init__(self, source: QuantizedTensor, strips: torch.Tensor, folds: torch.Tensor, sections: int) -> None:
        """`strips` is [..., strips, bytes] and `folds` [..., strips]. Each of `sections` runs of rows starts a strip."""
        scale = source.global_scale
        super().__init__(source.format, source.shape, strips, folds, None, None if scale is None else scale.clone())
        self.sections, self._asymmetric = sections, source.encoding.zero_points
        self.plans: dict[Any, Any] = {}  # what back ends have prepared for these weights

    @property
    def strips(self) -> torch.Tensor:
        return self._tensors[0]

    @property
    def folds(self) -> torch.Tensor:
        assert self._tensors[1] is not None
        return self._tensors[1]

    @property
    def _has_zero_points(self) -> bool:
        return self._asymmetric

    def _mapped(self, *args: Any) -> PackedTensor:  # type: ignore[override]
        copy = super()._mapped(*args)
        copy.plans = {}
        return copy

    def detached(self) -> PackedTensor:
        """The same memory with plans of its own, so that a plan can hold it without a cycle that keeps it alive."""
        return self._mapped(lambda t: t, self._shape)

    def _plane(self, index: int) -> torch.Tensor | None:
        format, (rows, columns) = self._format, self._shape[-2:]
        sizes = self.stored.encoding.planes(columns)
        place = (index - 1) % 3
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

    def __reduce__(self) -> tuple[Any, ...]:
        return QuantizedTensor.pack, (self.unpack(),)
