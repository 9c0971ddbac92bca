"""Tensors as the records that kernels read."""

import torch

from mxtile.cpu.records import Rows
from mxtile.formats import Format
from mxtile.formats.elements import INT8
from mxtile.formats.presets import AUTO_INT8
from mxtile.formats.strips import Encoding
from mxtile.problems import Finish
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import bits
from mxtile.tensor.parts import row_factors

Owners = list[object]  # whatever must outlive the addresses taken from it
NO_ROWS = Rows(0, 0, 0, 0, 0, 0, 1, 1, 0, 0)


def address(tensor: torch.Tensor | None, owners: Owners) -> int:
    """Of a contiguous copy, if the tensor is not contiguous."""
    if tensor is None:
        return 0
    owners.append(tensor := tensor.resolve_neg().contiguous())
    return tensor.data_ptr()


def by_row(tensor: torch.Tensor) -> torch.Tensor:
    """As a matrix whose rows are contiguous. It is a view where it can be."""
    matrix = tensor if tensor.ndim == 2 else tensor.flatten(0, -2)
    return matrix if matrix.stride(1) == 1 and not matrix.is_neg() else matrix.resolve_neg().contiguous()


def plain_at(address: int, stride: int) -> Rows[int]:
    return Rows(address, stride, 0, 0, 0, 0, 1, 1, 0, 0)


def _start_and_stride(tensor: torch.Tensor, owners: Owners) -> tuple[int, int]:
    owners.append(matrix := by_row(tensor))
    return matrix.data_ptr(), matrix.stride()[0] * matrix.itemsize


def plain_rows(tensor: torch.Tensor, owners: Owners) -> Rows[int]:
    return plain_at(*_start_and_stride(tensor, owners))


def rows_of(q: QuantizedTensor, owners: Owners, factors: torch.Tensor | None = None) -> Rows[int]:
    """The rows of a tensor that is neither packed nor transposed. `factors` are its global scale's, if at hand."""
    format, shape = q.format, q.shape
    if format.scale is None:
        return plain_rows(q.codes, owners)
    if factors is None and q.global_scale is not None:
        factors = row_factors(q.global_scale, shape)
    planes, height = (address(q.scales, owners), address(q.zero_points, owners), address(factors, owners)), shape[-2]
    blocks, block_rows = format.grid(height, shape[-1])[1], format.extent(height, shape[-1])[0]
    return Rows(*_start_and_stride(q.codes, owners), *planes, blocks, height, block_rows, 0, 0)


def output(how: Finish, shape: tuple[int, int], filled: int) -> torch.Tensor | QuantizedTensor:
    """A product's output, with zeros after the rows that will be `filled`."""
    if how.onto is not None:
        return how.onto
    out = (
        QuantizedTensor.empty(how.out, shape, "cpu")
        if isinstance(how.out, Format)
        else torch.empty(shape, dtype=how.out, device="cpu")
    )
    if filled < shape[0]:
        for part in (out,) if isinstance(out, torch.Tensor) else (out.codes, out.scales):
            bits(part)[filled:] = 0
    return out


def row_encoding(format: Format) -> Encoding:
    """Of rows that a product quantizes, each on its own."""
    block = format.block[1] or 0
    return Encoding(format.element, format.scale, block, global_scale=format.two_level, massive=format == AUTO_INT8)


def unscaled(encoding: Encoding) -> Encoding:
    element = INT8 if encoding.element.bits == 8 else encoding.element
    return Encoding(element, None, encoding.block * encoding.zero_points, encoding.zero_points)
