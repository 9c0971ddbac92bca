"""Small random inputs on which kernels are checked, and the comparison of their results."""

import math
from dataclasses import replace
from typing import NamedTuple, Self, TypeVar

import torch

from mxtile import reference
from mxtile.formats import Format
from mxtile.gpu.verdicts import KernelError
from mxtile.problems import Quantization
from mxtile.reference.products import values
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import bits, dtype_of
from mxtile.tensor.relayout import transposable

T = TypeVar("T")

_INTEGER_SPREAD = 20  # the standard deviation of plain integers


def as_kernels_see(format: Format, axis: int, length: int) -> Format:
    """Return the format with None for a block that spans `length` values, so that it spans a sample of any size."""
    size = format.block[axis]
    if size is None or size < length or not format.scale:
        return format
    rows, columns = format.block
    return replace(format, block=(rows, None) if axis == -1 else (None, columns))


class Storage(NamedTuple):
    """How an operand is stored, whatever its size and values."""

    format: Format
    transposed: bool = False
    has_zero_points: bool = False
    has_global_scale: bool = False

    @classmethod
    def of(cls, q: QuantizedTensor) -> Self:
        if q.transposed:
            q = transposable(q.unpack())
        format = as_kernels_see(q.format, -2 if q.transposed else -1, q.shape[-1])
        encoding = q.encoding
        return cls(format, q.transposed, encoding.zero_points, encoding.global_scale)

    @property
    def block(self) -> int:
        """The values along K that share a scale, or 0 for all."""
        return self.format.block[-2 if self.transposed else -1] or 0


class Sampler:
    """A source of tensors on the CPU. It always gives the same ones, and leaves the global generator alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def integers(self, low: int, high: int, *shape: int) -> torch.Tensor:
        return torch.randint(low, high, shape, generator=self._generator)

    def factors(self, *shape: int) -> torch.Tensor:
        """Return float32 values from 0.5 to 1.5."""
        return torch.rand(shape, dtype=torch.float32, generator=self._generator) + 0.5

    def plain(self, dtype: torch.dtype, *shape: int, spread: float = 1.0) -> torch.Tensor:
        """Return normal values. `spread` is their standard deviation, unless they are integers."""
        normal = torch.randn(shape, dtype=torch.float32, generator=self._generator)
        if dtype.is_floating_point:
            return (normal * spread).to(dtype)
        return (normal * _INTEGER_SPREAD).round().clamp(-127, 127).to(dtype)

    def uneven(self, *shape: int, spread: float = 1.0) -> torch.Tensor:
        """Return float32 values whose size varies from place to place, so that a scale from elsewhere shows."""
        *leading, rows, columns = shape
        run = 16
        sizes = self.factors(*leading, rows, math.ceil(columns / run)).square()
        return self.plain(torch.float32, *shape, spread=spread) * sizes.repeat_interleave(run, -1)[..., :columns]

    def operand(self, storage: Storage, *shape: int, spread: float = 1.0) -> QuantizedTensor:
        if storage.transposed:
            *leading, rows, columns = shape
            return self.operand(storage._replace(transposed=False), *leading, columns, rows, spread=spread).mT
        format = storage.format
        if not format.scale:
            return QuantizedTensor(format, shape, self.plain(dtype_of(format.element), *shape, spread=spread))
        global_scale = torch.tensor(0.75, dtype=torch.float32)
        q = reference.quantize(self.uneven(*shape, spread=spread), Quantization(format, global_scale=global_scale))
        zero_points = self.integers(-2, 3, *q.scales.shape).to(torch.int8)
        return QuantizedTensor(
            format,
            shape,
            q.codes,
            q.scales,
            zero_points=zero_points if storage.has_zero_points else None,
            global_scale=global_scale if storage.has_global_scale else None,
        )


def moved(sample: T, device: torch.device) -> T:
    """Return a tensor, or a record that holds tensors, as a copy on a device."""
    if isinstance(sample, torch.Tensor):
        return sample.to(device, copy=True)  # type: ignore[return-value]
    if isinstance(sample, QuantizedTensor):
        return sample.holding([moved(part, device) for part in sample.tensors()])
    if isinstance(sample, tuple) and hasattr(sample, "_fields"):
        return type(sample)(*(moved(field, device) for field in sample))
    return sample


def _float64(result: torch.Tensor | QuantizedTensor) -> torch.Tensor:
    result = moved(result, torch.device("cpu"))
    return values(result) if isinstance(result, QuantizedTensor) else result.double()


def require_close(
    got: torch.Tensor | QuantizedTensor, want: torch.Tensor | QuantizedTensor, tolerance: float, by_row: bool = True
) -> None:
    """Raise unless the relative error of each row, or of the whole, is within the tolerance. NaN never is."""
    ours = _float64(got)
    theirs = _float64(want)
    axis = -1 if by_row else None
    errors = torch.where(ours == theirs, 0, ours - theirs).norm(dim=axis)  # Equal infinities are no error.
    sizes = theirs.nan_to_num(0, 0, 0).norm(dim=axis)
    if not (errors <= tolerance * sizes).all():
        worst = float(torch.where(errors == 0, 0, errors / sizes).max())
        raise KernelError(f"a result differs from the reference by {worst:.2g}, where {tolerance:.2g} is allowed")


def require_same_bytes(got: QuantizedTensor, want: QuantizedTensor) -> None:
    for ours, theirs in zip(got.tensors(), want.tensors(), strict=True):
        if not torch.equal(bits(ours).cpu(), bits(theirs)):
            raise KernelError("codes or scales differ from the reference's")
