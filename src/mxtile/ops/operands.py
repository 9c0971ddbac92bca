"""Checks that the products share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from mxtile.epilogue import Activation
from mxtile.formats import Format, get_format
from mxtile.formats.elements import INT8
from mxtile.formats.presets import AUTO_INT8
from mxtile.ops import backends
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOAT_FORMATS, FLOATS, PLAIN, check_device, check_dtype, check_tensor, dtype_of

Operand = QuantizedTensor | torch.Tensor
InputFormat = str | Format | None
Options = Mapping[str, Any] | None  # further arguments of `quantize`
Sizes = torch.Tensor | Sequence[int] | None  # of groups of rows

INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_PLAIN_FORMATS = {**FLOAT_FORMATS, torch.int8: Format("int8", INT8)}


def as_quantized(name: str, operand: Operand, device: torch.device | None = None) -> QuantizedTensor:
    """A plain tensor is wrapped, without a copy, in a format that has no scales."""
    if isinstance(operand, QuantizedTensor):
        if device is not None:
            check_device(name, operand.device, device)
        return operand
    if not isinstance(operand, torch.Tensor):
        raise TypeError(f"{name} must be a QuantizedTensor or a torch.Tensor, got {type(operand).__name__}")
    check_tensor(name, operand, _PLAIN_FORMATS, device)
    operand = operand.resolve_neg()
    if operand.ndim > 1 and operand.stride(-1) != 1 and operand.stride(-2) == 1:
        return QuantizedTensor(_PLAIN_FORMATS[operand.dtype], operand.mT.shape, operand.detach().mT).mT
    return QuantizedTensor(_PLAIN_FORMATS[operand.dtype], operand.shape, operand.detach())


def row_format(format: str | Format, name: str) -> Format:
    """A format in which each row is quantized on its own, so that no row's result depends on another."""
    format = get_format(format, argument=name)
    if format.element.bits == 4 and (format.block[1] or 0) % 2:
        raise ValueError(f"{name} must have blocks of even length for 4-bit elements, got {format.block}")
    if format.scale and format.scale.bits == 16:
        raise ValueError(f"{name} cannot have {format.scale.name} scales; use its preset, {format.name!r}")
    return format if format.block[0] == 1 or not format.scale else replace(format, block=(1, format.block[1]))


def resolve_input_format(format: InputFormat, w: QuantizedTensor) -> Format | None:
    """ "auto" is int8 wherever the weights are small integers too, since byte dots are then the faster."""
    if isinstance(format, str) and format == "auto":
        is_cpu = w.device.type == "cpu" and backends.forced() != "triton"  # its interpreter stands in for a GPU
        return AUTO_INT8 if is_cpu and w.encoding.element.unit and w.encoding.block % 16 == 0 else None
    return None if format is None else row_format(format, "input_format")


def check_activation(activation: Any, n: int, name: str) -> None:
    if not isinstance(activation, Activation):
        raise TypeError(f"activation must be mxtile.SwiGLU(), GeGLU() or ReLU2(), got {activation!r}")
    if activation.gated and n % 2:
        raise ValueError(f"{name} must have an even number of outputs for a gated activation, got {n}")


def output_type(
    operands: tuple[Operand, ...],
    out_dtype: torch.dtype | None,
    out_format: str | Format | None,
    out_options: Options,
    activated: bool = False,
) -> torch.dtype | Format:
    """By default the type of the plain float operands; int32 for two plain int8 ones; otherwise float32."""
    if out_format is not None:
        if out_dtype is not None:
            raise ValueError(f"give out_dtype or out_format, not both; got {out_dtype} and {out_format}")
        return get_format(out_format, argument="out_format")
    if out_options:
        raise ValueError("out_options are arguments for quantizing the output, so they need an out_format")
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, PLAIN)
        return out_dtype
    plain = [
        t.dtype if isinstance(t, torch.Tensor) else None if t.format.scale else dtype_of(t.format.element)
        for t in operands
    ]
    if plain == [torch.int8, torch.int8] and not activated:
        return torch.int32
    floats = [dtype for dtype in plain if dtype in FLOATS]
    return floats[0] if floats and floats[0] == floats[-1] else torch.float32


def group_ends(counts: Sizes, offsets: Sizes, groups: int | None, rows: int) -> list[int]:
    if (counts is None) == (offsets is None):
        raise ValueError("give the groups' sizes as either counts or offsets, and not both")
    name, sizes = ("counts", counts) if offsets is None else ("offsets", offsets)
    if isinstance(sizes, torch.Tensor):
        check_tensor(name, sizes, INDEX_TYPES)
        sizes = None if sizes.is_meta else sizes.tolist()
    if not isinstance(sizes, Sequence) or {*map(type, sizes)} - {int} or len(sizes) != (groups or len(sizes)):
        raise ValueError(f"{name} must be {groups or 'some'} integers, one for each group; got {sizes!r:.100}")
    ends = [*(accumulate(sizes) if offsets is None else sizes)]
    if (bounds := [0, *ends, rows]) != sorted(bounds):
        i = next(i for i, end in enumerate(ends) if not bounds[i] <= end <= rows)
        raise ValueError(
            f"{name} must give groups that end in order within the {rows} rows; got {name}[{i}] = {sizes[i]}"
        )
    return ends
