"""Aligned buffers, records in memory, and each calling thread's scratch."""

import struct
import threading
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch

from mxtile.cpu.jobs import JOB

_HUGE_PAGE = 2 << 20
SCRATCH_BUDGET = 128 << 20  # for what grows with the rows; longer batches go in chunks


def allocate(size: int) -> torch.Tensor:
    """Uninitialised bytes. NumPy asks the system to back large arrays with huge pages."""
    align = _HUGE_PAGE if size >= _HUGE_PAGE else 64
    raw = np.empty(size + align, np.uint8)
    start = -raw.ctypes.data % align
    return torch.from_numpy(raw[start : start + size])


def words(record: Iterable[Any]) -> list[int]:
    flat: list[int] = []
    for field in record:
        if isinstance(field, tuple):
            flat += field
        else:
            flat.append(field)
    return flat


class Record:
    """A record in memory. It keeps alive the objects that its addresses point into."""

    def __init__(self, record: Iterable[Any], *owners: object) -> None:
        self._words, self._owners = np.array(words(record), np.int64), owners
        self.address = self._words.ctypes.data


@cache
def _header(count: int) -> struct.Struct:
    return struct.Struct(f"{JOB}x{count}q")


class _Scratch(threading.local):
    size = 0

    def reserve(self, size: int) -> int:
        """The address of at least this many bytes, the caller's until its next call."""
        if size > self.size:
            self.size, self.bytes = 0, np.empty(0, np.uint8)  # frees the old buffer first
            self.bytes = allocate(size + size // 4).numpy()
            self.size, self.address = len(self.bytes), self.bytes.ctypes.data
        return self.address

    def post(self, job: Iterable[int]) -> None:
        """Zero the counters and write a job's words after them."""
        flat = tuple(job)
        _header(len(flat)).pack_into(self.bytes.data, 0, *flat)

    def word(self, offset: int) -> int:
        return struct.unpack_from("q", self.bytes.data, offset)[0]


scratch = _Scratch()
