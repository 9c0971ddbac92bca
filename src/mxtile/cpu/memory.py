"""Aligned buffers, records in memory, and each calling thread's scratch."""

import threading
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from mxtile.formats.strips import round_up

_HUGE_PAGE, _RECYCLED = 2 << 20, 32 << 20
_CPU = torch.device("cpu")
SCRATCH_BUDGET = 128 << 20  # for what grows with the rows; longer batches go in chunks


def allocate(size: int) -> torch.Tensor:
    """Uninitialised bytes. NumPy asks the system to back large arrays with huge pages."""
    align = _HUGE_PAGE if size >= _HUGE_PAGE else 64
    raw = np.empty(size + align, np.uint8)
    start = -raw.ctypes.data % align
    return torch.from_numpy(raw[start : start + size])


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """On huge pages if too large for malloc to recycle: faulting in small ones takes longer than filling them."""
    if (size := prod(shape) * dtype.itemsize) < _RECYCLED:
        return torch.empty(shape, dtype=dtype, device=_CPU)
    return allocate(size).view(dtype).view(*shape)


def words(record: Iterable[Any]) -> list[int]:
    """Return the fields of a record, and of the records inside it."""
    flat: list[int] = []
    for field in record:
        if isinstance(field, tuple):
            flat += words(field)
        else:
            flat.append(field)
    return flat


class Record:
    """A record in memory. It keeps alive the objects that its addresses point into."""

    def __init__(self, record: Iterable[Any], *owners: object) -> None:
        self.words = np.array(words(record), np.int64)
        self.address = self.words.ctypes.data
        self._owners = owners


class Space:
    def __init__(self, size: int) -> None:
        tensor = allocate(round_up(size, 64))
        self.size, self.address, self.bytes = len(tensor), tensor.data_ptr(), tensor.numpy().data
        self.words = self.bytes.cast("q")


class _Scratch(threading.local):
    space: Space | None = None

    def reserve(self, size: int) -> Space:
        """At least this many bytes, the caller's until its next call. More than the budget allows is not kept."""
        space = self.space
        if space is None or size > space.size:
            if size > 2 * SCRATCH_BUDGET:
                return Space(size)
            space = self.space = None  # frees the old buffer first
            space = self.space = Space(size + size // 4)
        return space


scratch = _Scratch()
