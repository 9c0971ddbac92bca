"""PyTorch's types for elements, and the checks that every argument starts with."""

from collections.abc import Collection
from typing import Any

import torch

from mxtile.formats import FORMATS, elements
from mxtile.formats.elements import Element

FLOATS = {torch.float32: elements.FP32, torch.bfloat16: elements.BF16, torch.float16: elements.FP16}
PLAIN = {**FLOATS, torch.int32: elements.INT32}
FLOAT_FORMATS = {dtype: FORMATS[element.name] for dtype, element in FLOATS.items()}
MAX_AXIS = 1 << 31
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def dtype_of(element: Element) -> torch.dtype:
    return getattr(torch, element.dtype)


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, on which every operator works."""
    return tensor.view(_BITS[tensor.element_size()])


def check_dtype(name: str, dtype: Any, allowed: Collection[torch.dtype]) -> None:
    if not isinstance(dtype, torch.dtype) or dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {dtype}")


def check_tensor(name: str, value: Any, dtypes: Collection[torch.dtype], device: torch.device | None = None) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.dtype not in dtypes:
        check_dtype(f"{name}'s dtype", value.dtype, dtypes)
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")
    if value.ndim and max(value.shape) >= MAX_AXIS:
        raise ValueError(f"{name} must have axes shorter than 2^31, got shape {list(value.shape)}")
    if device is not None:
        check_device(name, value.device, device)


def check_device(name: str, found: torch.device, device: torch.device) -> None:
    if found != device:
        raise ValueError(f"{name} must be on device {device} like the other operands, got {found}")
