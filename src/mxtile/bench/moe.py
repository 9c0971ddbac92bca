"""The MoE layer against PyTorch and the C++ engines."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mxtile.bench import workload
from mxtile.bench.ggml import Ggml
from mxtile.bench.kt import KINDS, Kt
from mxtile.bench.processes import Worker, huge_pages
from mxtile.bench.race import Case, Timer, timer
from mxtile.bench.workload import Batch, Engine, Layer, Run, arithmetic

Peers = dict[str, Callable[[Layer], Run]]


def _timer(runs: Sequence[Run], batches: Sequence[Batch]) -> Timer:
    """Return a timer that takes the copies of a layer, and the batches, in turn."""
    copies = [run for run in runs if isinstance(run, Engine)]
    if not copies:
        return timer(lambda i: runs[i % len(runs)](*batches[i % len(batches)]))
    return timer(
        prepare=lambda i: copies[i % len(copies)].feed(*batches[i % len(batches)]),
        step=lambda i: copies[i % len(copies)].compute(),
    )


class Contender:
    """Enough copies of a layer that, taken in turn, their weights always come from memory."""

    def __init__(self, layer: Layer, build: Callable[[Layer], Run]) -> None:
        self.layer, self.runs = layer, [build(layer) for _ in range(layer.copies)]

    def start(self, tokens: int, skewed: bool = False, wrap: Callable[[Any], Run] | None = None) -> float:
        """Get ready for this many tokens, through another interface if `wrap` makes one. Return the error."""
        batches, runs = self.layer.batches(tokens, skewed), [*map(wrap, self.runs)] if wrap else self.runs
        for run in runs[1:]:
            run(*batches[0])
        self.round = _timer(runs, batches)
        return self.layer.error(runs[0], tokens)


_remote: list[Contender] = []


def _in_worker(action: str, *arguments: Any) -> Any:
    if action != "build":
        return getattr(_remote[0], action)(*arguments)
    name, format, build = arguments
    _remote.append(Contender(Layer(name, format), build))
    torch.set_num_threads(1)  # PyTorch's idle workers would spin against the engine's


def engines(format: str, tokens: int, ik: Path | None, llama_cpp: Path | None, kt: Path | None) -> Peers:
    threads = torch.get_num_threads()
    found: Peers = {}
    for name, folder in (("ik_llama.cpp", ik), ("llama.cpp", llama_cpp)):
        for repack in (True, False) if folder and format == "mxfp4" else ():
            build = partial(Ggml, folder=str(folder), threads=threads, fork=folder is ik, repack=repack)
            found[name + ("" if repack else ", not repacked")] = build
    if kt and format in KINDS:
        found["kt-kernel"] = partial(Kt, folder=str(kt), threads=threads, most_tokens=tokens)
        if threads > 1:  # its caller spins too, and needs a core when calls are short
            found["kt-kernel, one core spare"] = partial(Kt, folder=str(kt), threads=threads - 1, most_tokens=tokens)
    return found


class Field(ExitStack):
    """All contenders on one layer. Each C++ engine has a process, since their symbols and thread pools clash."""

    def __init__(self, layer: Layer, peers: Peers) -> None:
        if peers and (layer.hidden % 32 or layer.inter % 32):
            raise ValueError(f"the C++ engines need sizes that are multiples of 32, got {layer.name}")
        super().__init__()
        self.layer = layer
        self.ours = Contender(layer, workload.in_mxtile)
        self.pytorch = Contender(layer, workload.pytorch)
        self.workers = {peer: self.enter_context(Worker(peer, huge_pages())) for peer in peers}
        for peer, build in peers.items():
            self._ask(peer, "build", layer.name, layer.format, build)

    def _ask(self, peer: str, *request: Any) -> Any:
        return self.workers[peer].call(_in_worker, *request)

    def case(self, tokens: int, skewed: bool = False, wrap: Callable[[Any], Run] | None = None) -> Case:
        errors = {"mxtile": self.ours.start(tokens, skewed, wrap), "PyTorch": self.pytorch.start(tokens, skewed)}
        errors |= {peer: self._ask(peer, "start", tokens, skewed) for peer in self.workers}
        timers: dict[str, Timer] = {"mxtile": self.ours.round, "PyTorch": self.pytorch.round}
        timers |= {peer: partial(self._ask, peer, "round") for peer in self.workers}
        layer = self.layer
        work = layer.operations(tokens), arithmetic(layer.format), layer.bytes(tokens, skewed)
        second = 0 if layer.down.format.element.unit else 1 / 3  # intermediates that are not requantized stay float32
        return Case(f"{layer.name} {layer.format} T={tokens}", timers, *work, errors, second)


def cases(name: str, format: str, sizes: Sequence[int], peers: Peers) -> Iterator[Case]:
    with Field(Layer(name, format), peers) as field:
        yield from map(field.case, sizes)
