"""The processes that contenders run in."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing import get_context
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def huge_pages() -> dict[str, str]:
    """Return the variables that put a new process's large allocations on huge pages, where mxtile has its weights."""
    tunables = os.environ.get("GLIBC_TUNABLES"), "glibc.malloc.hugetlb=1"
    return {"GLIBC_TUNABLES": ":".join(filter(None, tunables))}


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _start(threads: int) -> None:
    os.dup2(2, 1)  # An engine's chatter stays out of the report.
    torch.set_num_threads(threads)


class Worker(ProcessPoolExecutor):
    """A process for one contender, with as many threads as this one has and with more environment `variables`."""

    def __init__(self, contender: str, variables: Mapping[str, str]) -> None:
        super().__init__(max_workers=1, mp_context=get_context("spawn"))
        self._contender = contender
        with _environment(variables):  # The process starts with its first call.
            self.call(_start, torch.get_num_threads())

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return what a function returns in the process, or raise what it raises."""
        try:
            return self.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise OSError(f"the process that times {self._contender} crashed or was killed") from error
