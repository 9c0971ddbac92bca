"""The MoE layer against PyTorch and the C++ engines."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch

from mxtile.bench import workload
from mxtile.bench.ggml import Ggml
from mxtile.bench.kt import KINDS, Kt
from mxtile.bench.race import Case, Timer, timer
from mxtile.bench.workload import Layer, Run
from mxtile.formats import get_format


class Contender:
    """Enough copies of a layer that, taken in turn, their weights always come from memory."""

    def __init__(self, layer: Layer, build: Callable[[Layer], Run]) -> None:
        self.layer, self.runs = layer, [build(layer) for _ in range(layer.copies)]

    def start(self, tokens: int) -> float:
        """Get ready for this many tokens, and return the error."""
        batches, runs = self.layer.batches(tokens), self.runs
        for run in runs[1:]:
            run(*batches[0])
        self.round = timer(lambda i: runs[i % len(runs)](*batches[i % len(batches)]))
        return self.layer.error(runs[0], tokens)


_remote: list[Contender] = []


def _in_worker(action: str, *arguments: Any) -> Any:
    if action != "build":
        return getattr(_remote[0], action)(*arguments)
    name, format, build = arguments
    _remote.append(Contender(Layer(name, format), build))
    torch.set_num_threads(1)  # PyTorch's idle workers would spin against the engine's


def engines(
    format: str, tokens: int, ik: Path | None, llama_cpp: Path | None, kt: Path | None
) -> dict[str, Callable[[Layer], Run]]:
    threads = torch.get_num_threads()
    found: dict[str, Callable[[Layer], Run]] = {}
    for name, folder in (("ik_llama.cpp", ik), ("llama.cpp", llama_cpp)):
        for repack in (True, False) if folder and format == "mxfp4" else ():
            build = partial(Ggml, folder=str(folder), threads=threads, fork=folder is ik, repack=repack)
            found[name + ("" if repack else ", not repacked")] = build
    if kt and format in KINDS:
        found["kt-kernel"] = partial(Kt, folder=str(kt), threads=threads, most_tokens=tokens)
    return found


def cases(name: str, format: str, sizes: Sequence[int], peers: dict[str, Callable[[Layer], Run]]) -> Iterator[Case]:
    """Each C++ engine lives in a process of its own, since their symbols and thread pools clash."""
    layer = Layer(name, format)
    if peers and (layer.hidden % 32 or layer.inter % 32):
        raise ValueError(f"the C++ engines need sizes that are multiples of 32, got {name}")
    local = {"mxtile": Contender(layer, workload.ours), "PyTorch bf16": Contender(layer, workload.pytorch)}
    with ExitStack() as stack:
        workers = {peer: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for peer in peers}

        def ask(peer: str, *request: Any) -> Any:
            return workers[peer].submit(_in_worker, *request).result()

        for peer, build in peers.items():
            ask(peer, "build", name, format, build)
        for tokens in sizes:
            errors = {who: contender.start(tokens) for who, contender in local.items()}
            errors |= {peer: ask(peer, "start", tokens) for peer in peers}
            timers: dict[str, Timer] = {who: contender.round for who, contender in local.items()}
            timers |= {peer: partial(ask, peer, "round") for peer in peers}
            arithmetic = "int8" if get_format(format).element.unit else "bf16"
            yield Case(
                f"{name} {format} T={tokens}", timers, layer.operations(tokens), arithmetic, layer.bytes(tokens), errors
            )
