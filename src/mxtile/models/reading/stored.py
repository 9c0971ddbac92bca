"""The tensors of a checkpoint that together stand for one float tensor."""

from collections.abc import Callable
from dataclasses import replace
from math import gcd
from typing import NamedTuple

import torch

from mxtile.formats import Format
from mxtile.models import stacking
from mxtile.models.schemes.layouts import SHAPE, Layout, Parts
from mxtile.ops.operands import Operand

Read = Callable[[str], torch.Tensor]


class Stored(NamedTuple):
    """A float tensor in the checkpoint, or the parts that stand for one."""

    key: str  # the float tensor's name, whether or not the checkpoint has it
    parts: dict[str, str]  # keys by suffix
    shape: tuple[int, ...]  # of the values, with matrices as [..., N, K]
    layout: Layout | None = None
    transposed: bool = False  # stacked matrices are stored as [E, K, N]
    in_halves: bool = False  # gate and up were quantized apart, and then each part's rows were concatenated
    interleaved: bool = False  # the layer wants gate and up in alternate rows

    @property
    def is_packed(self) -> bool:
        """Whether its values stay quantized."""
        return self.layout is not None and not self.layout.gives_floats(self.parts)

    def decode(self, read: Read, experts: int | None = None) -> Operand:
        """Return the values. `experts` is how many of the stacked matrices `read` gives, if not all."""
        shape = self.shape if experts is None else (experts, *self.shape[1:])
        parts = {suffix: read(key) for suffix, key in self.parts.items()}
        if self.layout is None:
            return self._floats(parts[""], shape)
        try:
            return self._quantized(self.layout, parts, shape)
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, RuntimeError) and not any(part.is_meta for part in parts.values()):
                raise  # Shapes were checked on the meta device, so this is no fault of the file.
            raise ValueError(f"{self.key}: {error}") from error

    def _floats(self, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        expected = (shape[0], shape[2], shape[1]) if self.transposed else shape
        if tensor.shape != expected:
            raise ValueError(f"{self.key} must have shape {list(expected)}, got {list(tensor.shape)}")
        return tensor.mT.contiguous() if self.transposed else tensor

    def _quantized(self, layout: Layout, parts: Parts, shape: tuple[int, ...]) -> Operand:
        if len(shape) == 3:  # Producers disagree on what a stack's stated shape describes.
            parts = {suffix: part for suffix, part in parts.items() if suffix != SHAPE}
        if self.transposed:
            parts = {suffix: _transposed(part) for suffix, part in parts.items()}
        if not self.in_halves:
            return layout.values(parts, shape)
        half_shape = (*shape[:-2], shape[-2] // 2, shape[-1])
        halves = [{suffix: _half(part, index) for suffix, part in parts.items()} for index in (0, 1)]
        return stacking.join([layout.values(half, half_shape) for half in halves], self.interleaved)

    def format_of_halves(self, format: Format) -> Format:
        """Return the format that gate and up each have, if this holds both and its values have `format`."""
        assert self.layout
        height, width = self.layout.format.block
        if height is not None and not self.in_halves:
            # A block may hold rows of both, and then each has it as a shorter block.
            height = height // gcd(height, 2) if self.interleaved else gcd(height, self.shape[-2] // 2)
        return replace(format, block=(height, width))


def _transposed(part: torch.Tensor) -> torch.Tensor:
    """Swap the axes of each expert's matrix. A part with one number for each row or expert has none to swap."""
    if part.ndim == 5:  # ModelOpt follows each axis of a grid of blocks with one of length 1.
        part = part.flatten(3).flatten(1, 2)
    return part.mT.contiguous() if part.ndim == 3 else part


def _half(part: torch.Tensor, index: int) -> torch.Tensor:
    """Return the gate's or the up projection's share of a stacked part. They share what has no rows to divide."""
    return part.chunk(2, 1)[index].contiguous() if part.ndim > 1 and part.shape[1] % 2 == 0 else part
