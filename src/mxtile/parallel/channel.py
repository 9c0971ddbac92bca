"""A process group's collectives, and what all the layers that use one group share."""

import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mxtile.parallel.transfer import Transfer

# Loading and compiling take some ranks much longer than others, so waits for those ignore the group's timeout.
PATIENCE = timedelta(minutes=30)
_SMALL_BYTES = 128 << 10  # the most that a rank sends, padding included, to save a collective
_PROBE_BYTES = 1 << 20


class Channel:
    def __init__(self, group: "dist.ProcessGroup") -> None:
        self._group = weakref.proxy(group)
        self.rank, self.ranks = group.rank(), group.size()
        self.layers = 0  # that have been made on it
        self.bytes_per_second = 0.0  # that this rank sends, once `probe` has run
        self._needs: deque[int] = deque([0], maxlen=8)
        self._failure: str | None = None
        self._open: list[Transfer] = []  # kept after a failure: Gloo spins on data that has nowhere to go

    @property
    def room(self) -> int:
        """Bytes for a batch in a round's opening message: enough for the latest small batches."""
        return max(self._needs)

    def expect(self, need: int) -> None:
        """Every rank must pass the same figure."""
        if 0 < need * max(self.ranks - 1, 1) <= _SMALL_BYTES:
            self._needs.append(need)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """A rank that leaves this block early has skipped collectives, and its next would meet the wrong one."""
        if self._failure:
            raise RuntimeError(f"this process group is out of step after {self._failure}; make a new group")
        try:
            yield
        except BaseException as error:
            self._failure = repr(error)
            error.add_note(f"Rank {self.rank} stopped in the middle of an expert-parallel exchange.")
            raise
        self._open.clear()

    def receive(self, received: torch.Tensor, expected: list[int], bulk: bool = False) -> Transfer:
        """For use inside `in_step`."""
        self._open.append(Transfer(self._group, received, expected, bulk))
        return self._open[-1]

    def swap(self, sent: torch.Tensor, timeout: timedelta | None = None) -> torch.Tensor:
        """Row r goes to rank r, and row r of the result comes from it. For use inside `in_step`."""
        ones = [1] * self.ranks
        return self.receive(torch.empty_like(sent), ones).send(sent, ones, timeout).wait()

    def probe(self, device: torch.device) -> None:
        """Time the link, once for the group."""
        if self.bytes_per_second:
            return
        sizes = [0 if rank == self.rank else _PROBE_BYTES // (self.ranks - 1) for rank in range(self.ranks)]
        sent, received = torch.zeros(2, sum(sizes), dtype=torch.uint8, device=device)
        with self.in_step():
            for _ in range(8):
                start = time.perf_counter()
                self.receive(received, sizes, bulk=True).send(sent, sizes).wait()[:1].cpu()  # which waits for a GPU
                self.bytes_per_second = max(self.bytes_per_second, _PROBE_BYTES / (time.perf_counter() - start))

    def gather(self, value: Any, problem: Exception | None = None) -> list[Any]:
        """Every rank's value, however late it comes. If any rank has a problem instead, all raise."""
        found: list[Any] = [None] * self.ranks
        kind = next((kind for kind in (TypeError, ValueError) if isinstance(problem, kind)), RuntimeError)
        options = dist.distributed_c10d.BarrierOptions()
        options.timeout = PATIENCE
        with self.in_step():
            self._group.barrier(options).wait()
            dist.all_gather_object(found, (value, problem and (kind, str(problem))), self._group)
        if problem:
            raise problem
        for rank, (_, theirs) in enumerate(found):
            if theirs:
                raise theirs[0](f"on rank {rank}: {theirs[1]}")
        return [value for value, _ in found]


_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, Channel]" = weakref.WeakKeyDictionary()


def channel_of(group: "dist.ProcessGroup | None") -> Channel:
    if group is None and (group := dist.group.WORLD) is None:
        raise RuntimeError("expert parallelism needs torch.distributed.init_process_group() to be called first")
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be None or a ProcessGroup that this rank belongs to, got {group!r}")
    if group not in _channels:
        _channels[group] = Channel(group)
    return _channels[group]
