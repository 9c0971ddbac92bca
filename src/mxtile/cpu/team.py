"""Runs a driver on PyTorch's own OpenMP team.

PyTorch's workers spin after each operator, so a second pool would fight them. Sharing theirs also inherits
`torch.set_num_threads`. Python threads stand in where there is no such team, and in a forked child, where the
parent's is gone and waiting for it would hang.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import torch

_Driver = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_runtime = ctypes.CDLL(torch._C.__file__)  # resolves symbols among the libraries that PyTorch loaded
_parallel = getattr(_runtime, "GOMP_parallel", None)
if _parallel is not None:
    _parallel.argtypes, _parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None

RELAX = ctypes.cast(getattr(_runtime, "sched_yield", 0), ctypes.c_void_p).value or 0


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), "mxtile")


def _after_fork() -> None:
    global _parallel
    _parallel = None
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def kind() -> str:
    return "Python threads" if _parallel is None else "PyTorch's OpenMP team"


def run(driver: int, job: int, threads: int) -> None:
    """Run `driver(job)` on this thread if `threads` is 1, and otherwise on the whole team.

    libgomp ends the threads that a smaller team leaves out, and has to create them again for the next operator.
    """
    if threads == 1:
        _Driver(driver)(job)
    elif _parallel is not None:
        _parallel(driver, job, torch.get_num_threads(), 0)
    else:
        _run_on_pool(driver, job, threads)


def _run_on_pool(driver: int, job: int, threads: int) -> None:
    helpers = []
    try:
        for _ in range(threads - 1):
            helpers.append(_pool().submit(_Driver(driver), job))
        _Driver(driver)(job)
    finally:
        # Even after Ctrl-C, no helper may outlive the buffers of the call.
        wait([helper for helper in helpers if not helper.cancel()])
