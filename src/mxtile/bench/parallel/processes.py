"""A process for each rank, and calling a method of `Rank` in all of them at once."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from typing import Any

from mxtile.bench.parallel.ranks import RANKS, Rank

Ask = Callable[..., Any]  # takes a method of `Rank` and its arguments, and returns the first rank's answer

_rank: Rank  # of this process, if it is one of them


def _join(rank: int, layer: str, store: str) -> None:
    global _rank
    _rank = Rank(rank, layer, store)


def _call(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return method(_rank, *arguments, **options)


@contextmanager
def started(layer: str) -> Iterator[Ask]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        workers = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in range(RANKS)]
        for joining in [worker.submit(_join, rank, layer, f"{folder}/store") for rank, worker in enumerate(workers)]:
            joining.result()

        def ask(*request: Any, **options: Any) -> Any:
            futures = [worker.submit(_call, *request, **options) for worker in workers]
            first, _ = (future.result() for future in futures)
            return first

        yield ask
        ask(Rank.stop)
