"""Tokens and outputs as rows of bytes, each of which can travel on its own."""

import torch

from mxtile.formats import Format
from mxtile.formats.presets import AUTO_INT8
from mxtile.formats.strips import round_up
from mxtile.ops.conversion import quantize
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import dtype_of

ROUTE_BYTES = 8  # that name a route's token and expert


def travelling_format(input_format: Format | None) -> Format | None:
    """Tokens are quantized before they are sent, except for "auto", whose massive values need rows of any length."""
    return None if input_format == AUTO_INT8 else input_format


class Wire:
    """A row holds its codes, then its scales and its global scale if the format has them. None is `dtype` itself."""

    def __init__(self, format: Format | None, dtype: torch.dtype, width: int) -> None:
        self.format, self._width = format, width
        parts = [(dtype_of(format.element), format.element.size(width)) if format else (dtype, width * dtype.itemsize)]
        if format and format.scale:
            parts.append((dtype_of(format.scale), format.scale.size(format.grid(1, width)[1])))
            parts += [(torch.float32, 4)] * format.two_level
        self._parts: list[tuple[torch.dtype, slice]] = []
        self.row_bytes = 0
        for kind, size in parts:
            self._parts.append((kind, slice(self.row_bytes, self.row_bytes + size)))
            self.row_bytes += round_up(size, 16)

    def encode(self, x: torch.Tensor) -> torch.Tensor:
        """[T, width] to uint8 [T, row_bytes]."""
        if not len(x):
            return x.new_empty(0, self.row_bytes, dtype=torch.uint8)
        # As matrices of one row, so that each has a global scale of its own.
        parts = quantize(x.unsqueeze(1), self.format).tensors() if self.format else [x.resolve_neg()]
        if len(parts) == 1 and parts[0].nbytes == len(x) * self.row_bytes and parts[0].is_contiguous():
            return parts[0].view(-1).view(torch.uint8).view(len(x), self.row_bytes)
        rows = x.new_zeros(len(x), self.row_bytes, dtype=torch.uint8)
        for part, (kind, place) in zip(parts, self._parts):
            rows[:, place].view(kind).copy_(part.reshape(len(x), -1))
        return rows

    def decode(self, rows: torch.Tensor) -> torch.Tensor | QuantizedTensor:
        """Nothing is copied."""
        codes, *scales = (rows[:, place].view(kind) for kind, place in self._parts)
        if self.format is None:
            return codes
        global_scale = scales.pop()[:, 0] if self.format.two_level else None
        return QuantizedTensor(
            self.format, (len(rows), self._width), codes, scales[0] if scales else None, None, global_scale
        )
