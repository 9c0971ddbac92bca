"""Processes that stay in one torch.distributed world and run the functions that tests hand them."""

import os
import socket
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from multiprocessing import active_children, get_context

import torch
import torch.distributed as dist

HANG = 120  # seconds
_groups = {}


def _join(store, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=HANG), size, rank)
    # The last processes, so that ranks in a group differ from those in the world.
    _groups.update({n: dist.new_group(range(size - n, size), timedelta(seconds=HANG)) for n in range(1, size)})
    return os.getpid()


def _call(function, size, *arguments):
    group = _groups.get(size)
    return function(group, dist.get_rank(group), *arguments)


class Ranks:
    def __init__(self, size, folder):
        self.workers = [ProcessPoolExecutor(1, get_context("spawn")) for _ in range(size)]
        joining = [worker.submit(_join, folder / "store", rank, size) for rank, worker in enumerate(self.workers)]
        self._ids = [future.result(HANG) for future in joining]

    def start(self, size, function, *arguments):
        """`function(group, rank, *arguments)` on a group of this size. The whole world's group is None."""
        return [worker.submit(_call, function, size, *arguments) for worker in self.workers[-size:]]

    def run(self, size, function, *arguments):
        return [future.result(HANG) for future in self.start(size, function, *arguments)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in active_children():
            if process.pid in self._ids:
                process.kill()
        for worker in self.workers:
            worker.shutdown()
