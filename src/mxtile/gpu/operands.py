"""Tensors as kernels read and write them."""

from functools import cache
from math import prod
from typing import NamedTuple

import torch

from mxtile.formats import Format
from mxtile.formats.elements import Element, Integer, Plain
from mxtile.formats.strips import Encoding
from mxtile.gpu.kernels.elements import TABLE_SHIFT
from mxtile.gpu.kernels.records import Operand
from mxtile.gpu.layout import Layout, Output, number
from mxtile.gpu.machine import check_size
from mxtile.reference import codes
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOAT_FORMATS, PLAIN, dtype_of
from mxtile.tensor.relayout import transposable


class Matrices(NamedTuple):
    """`stacked` matrices of `rows` by `columns`."""

    operand: Operand
    layout: Layout
    encoding: Encoding
    stacked: int
    rows: int
    columns: int

    def aligned(self, size: int) -> bool:
        """Whether each row is contiguous, and starts and ends on a multiple of `size` bytes."""
        x, bits = self.operand, self.encoding.element.bits
        offsets = x.codes.data_ptr(), x.matrix_stride * x.codes.itemsize, x.row_stride * x.codes.itemsize
        contiguous = x.column_stride == 1 and not self.layout.nibbles_down
        return contiguous and self.columns * bits % (8 * size) == 0 and all(offset % size == 0 for offset in offsets)

    @property
    def tidy(self) -> bool:
        """Whether rows can be loaded in whole vectors, with no mask inside one."""
        return self.aligned(16) and self.columns % 16 == 0

    def unscaled(self) -> "Matrices":
        operand = self.operand._replace(scales=None, factors=None)
        return self._replace(operand=operand, encoding=self.encoding._replace(scale=None, global_scale=False))

    def typed(self) -> "Matrices":
        """With codes in the element's own type, for tensor cores that take it."""
        return self._replace(
            operand=self.operand._replace(codes=self.operand.codes.view(dtype_of(self.encoding.element)))
        )


class Target(NamedTuple):
    """Where a kernel's values go, and what is done with them on the way."""

    operand: Operand
    output: Output


@cache
def table(element: Element, device: torch.device) -> torch.Tensor | None:
    """See `kernels.elements`. Ties go away from zero, so the bits that are cut off never change a code."""
    if number(element).family != "table":
        return None
    shift = TABLE_SHIFT.value
    values = (torch.arange(1 << 32 - shift, dtype=torch.int32, device="cpu") << shift).view(torch.float32)
    decoded = codes.decode(element, torch.arange(256, dtype=torch.uint8, device="cpu"))
    return torch.cat([decoded, codes.encode(element, values, "away").float()]).to(device)


def raw(tensor: torch.Tensor, element: Element) -> torch.Tensor:
    """Kernels decode narrow floats from bytes, so that a GPU needs none of their types."""
    return tensor if isinstance(element, Plain | Integer) else tensor.view(torch.uint8)


def _stacked(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim == 3 else tensor.reshape(prod(tensor.shape[:-2]), *tensor.shape[-2:])


def _strides(tensor: torch.Tensor) -> tuple[int, int, int]:
    """Of a stack. The stride of a lone matrix varies with its size, and would have kernels compiled again."""
    return tensor.stride(0) if len(tensor) > 1 else 0, tensor.stride(1), tensor.stride(2)


def of_stack(codes: torch.Tensor) -> Operand:
    return Operand(codes, *_strides(codes))


def with_scales(x: Operand, scales: torch.Tensor) -> Operand:
    between, down, across = _strides(scales)
    return x._replace(scales=scales, scale_matrix_stride=between, scale_row_stride=down, scale_column_stride=across)


@cache
def _shifts(device: torch.device) -> torch.Tensor:
    return torch.tensor([0, 8, 16, 24], dtype=torch.int32, device=device)


def with_shifts(x: Operand) -> Operand:
    """If its scales and zero points lie in memory that starts and ends on whole words."""
    memories = [tensor.untyped_storage() for tensor in (x.scales, x.zeros) if tensor is not None]
    whole = all(memory.data_ptr() % 4 == memory.nbytes() % 4 == 0 for memory in memories)
    return x._replace(shifts=_shifts(x.codes.device)) if whole else x


def matrices(q: QuantizedTensor) -> Matrices:
    """Of a tensor with at least two axes. Its codes are not copied unless its leading axes cannot be merged."""
    q = transposable(q.unpack()) if q.transposed else q.unpack()
    format, (rows, columns), count = q.format, q.shape[-2:], prod(q.shape[:-2])
    check_size("the number of rows", count * rows)
    check_size("the length of a row", columns)
    operand = of_stack(_stacked(raw(q.codes, format.element)))._replace(table=table(format.element, q.device))
    layout = Layout(number(format.element))
    if format.scale:
        scales, zeros = _stacked(raw(q.scales, format.scale)), q.zero_points
        if zeros is not None and (zeros := _stacked(zeros)).stride() != scales.stride():
            scales, zeros = scales.contiguous(), zeros.contiguous()
        operand = with_scales(operand, scales)._replace(zeros=zeros)
        height = format.block[q.transposed] or 0
        nibbles_down = q.transposed and format.element.bits == 4
        layout = Layout(layout.element, number(format.scale), height, q.encoding.block, nibbles_down)
    if (scale := q.global_scale) is not None:
        sections = scale.shape[-1] if scale.ndim == q.ndim - 1 else 1
        stride = sections if scale.ndim and count > 1 else 0
        operand = operand._replace(factors=scale.contiguous(), factor_stride=stride, factor_rows=rows // sections)
    return Matrices(operand, layout, q.encoding, count, rows, columns)


def wrapped(x: torch.Tensor) -> QuantizedTensor:
    return QuantizedTensor(FLOAT_FORMATS[x.dtype], x.shape, x.detach().resolve_neg())


def target(out: torch.Tensor | QuantizedTensor, rule: str = "floor", rounding: str = "nearest") -> Target:
    """Of a contiguous tensor. `rule` and `rounding` are for a quantized one."""
    if isinstance(out, torch.Tensor):
        return Target(of_stack(_stacked(out)), Output(Layout(number(PLAIN[out.dtype]))))
    described = matrices(out)
    return Target(described.operand, Output(described.layout, rule, rounding))


def row_encoding(format: Format, k: int) -> Encoding:
    """Of rows of `k` values that are each quantized on their own."""
    block = format.block[1] or 0
    return Encoding(format.element, format.scale, block if block < k else 0, False, format.two_level)
