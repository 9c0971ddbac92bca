"""Checks that codes, scales and the rest fit a format and each other."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from mxtile.formats import Format
from mxtile.formats.elements import E8M0, FP32, Integer, Minifloat
from mxtile.tensor.dtypes import FLOATS, check_tensor, dtype_of


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """A vector counts as one row."""
    return shape[-2] if len(shape) > 1 else 1, shape[-1]


def scales_shape(format: Format, shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], *format.grid(*matrix_shape(shape)))[-len(shape) :]


def checked_codes(format: Format, codes: torch.Tensor, shape: Sequence[int] | None) -> tuple[torch.Tensor, torch.Size]:
    element = format.element
    raw = {4: [torch.uint8, torch.int8], 8: [torch.uint8]}.get(element.bits, [])
    raw += [torch.float4_e2m1fn_x2] if element.name == "e2m1" else []
    check_tensor(f"{format} codes", codes, dict.fromkeys([dtype_of(element), *raw]))
    if codes.ndim == 0:
        raise ValueError("codes must have at least one axis, got a scalar")
    if shape is None:
        shape = (*codes.shape[:-1], codes.shape[-1] * (2 if element.bits == 4 else 1))
    if not isinstance(shape, Sequence) or not shape or not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ValueError(f"shape must be a sequence of sizes, got {shape!r}")
    expected = (*shape[:-1], element.items(shape[-1]))
    if codes.shape != expected:
        raise ValueError(f"codes for shape {list(shape)} must have shape {list(expected)}, got {list(codes.shape)}")
    return codes.detach().resolve_neg().view(dtype_of(element)), torch.Size(shape)


def with_scale_dtype(format: Format, dtype: torch.dtype, name: str = "scales") -> Format:
    """The format with the scale type that this dtype means for it."""
    assert format.scale is not None
    meanings = {dtype_of(format.scale): format.scale}
    if format.scale in FLOATS.values():
        meanings |= {**FLOATS, dtype_of(E8M0): E8M0}
    if format.scale.bits == 8 or isinstance(format.element, Minifloat):
        meanings[torch.uint8] = format.scale if format.scale.bits == 8 else E8M0
    if not isinstance(dtype, torch.dtype) or dtype not in meanings:
        raise TypeError(f"{name} for {format} must be {' or '.join(map(str, meanings))}, got {dtype}")
    return replace(format, scale=meanings[dtype])


def checked_scales(
    format: Format, shape: Sequence[int], scales: torch.Tensor | None, device: torch.device
) -> tuple[Format, torch.Tensor | None]:
    if format.scale is None:
        if scales is not None:
            raise ValueError(f"scales must be None for {format}, which has none")
        return format, None
    check_tensor("scales", scales, [getattr(scales, "dtype", dtype_of(FP32))], device)
    assert scales is not None
    format = with_scale_dtype(format, scales.dtype)
    assert format.scale is not None
    _check_grid("scales", scales, format, shape)
    return format, scales.detach().resolve_neg().view(dtype_of(format.scale))


def _check_grid(name: str, tensor: torch.Tensor, format: Format, shape: Sequence[int]) -> None:
    expected = scales_shape(format, shape)
    if tensor.shape != expected:
        raise ValueError(
            f"{name} for shape {list(shape)} in blocks of {format.block} must have shape {list(expected)}, "
            f"got {list(tensor.shape)}"
        )


def checked_zero_points(
    format: Format, shape: Sequence[int], zero_points: torch.Tensor | None, device: torch.device
) -> torch.Tensor | None:
    if zero_points is None:
        return None
    element = check_has_zero_points(format)
    check_tensor("zero_points", zero_points, (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64), device)
    _check_grid("zero_points", zero_points, format, shape)
    if zero_points.numel() and not zero_points.is_meta:
        low, high = int(zero_points.min()), int(zero_points.max())
        if low < element.lowest or high > element.max:
            raise ValueError(
                f"zero_points must be signed, from {element.lowest} to {element.max:g}; got {low} to {high}"
            )
    return zero_points.to(torch.int8)


def check_has_zero_points(format: Format) -> Integer:
    if not isinstance(format.element, Integer) or format.element.step != 1:
        raise ValueError(f"zero_points have no meaning for {format}: only int4 and int8 take them")
    return format.element


def checked_global_scale(
    format: Format, shape: Sequence[int], global_scale: torch.Tensor | float | None, device: torch.device
) -> torch.Tensor | None:
    if global_scale is None:
        return None
    if format.scale is None:
        raise ValueError(f"global_scale has no meaning for {format}, which has no scales")
    if isinstance(global_scale, int | float):
        global_scale = torch.tensor(float(global_scale), device=device)
    check_tensor("global_scale", global_scale, (*FLOATS, torch.float64), device)
    leading, rows, found = tuple(shape[:-2]), matrix_shape(shape)[0], tuple(global_scale.shape)
    while len(found) > len(leading) and found[-1] == 1:
        found = found[:-1]
    if found != leading and global_scale.numel() == 1:
        found = ()
    is_per_row = found == (*leading, rows)
    divides_rows = bool(found) and found[:-1] == leading and found[-1] > 0 and rows % found[-1] == 0
    if found not in ((), leading) and not is_per_row and not divides_rows:
        raise ValueError(
            f"global_scale must be a scalar, or have shape {list(leading)} or {[*leading, 'S']} with S dividing "
            f"the {rows} rows; got {list(global_scale.shape)}"
        )
    return global_scale.detach().float().reshape(found)


def row_factors(global_scale: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A global scale for each row: [..., N]."""
    leading, rows = shape[:-2], matrix_shape(shape)[0]
    if global_scale.ndim <= len(leading):
        return global_scale.unsqueeze(-1).expand(*leading, rows)
    return global_scale.repeat_interleave(rows // max(global_scale.shape[-1], 1), -1)
