"""A whole model in mxtile, raced against the C++ engines in alternating rounds."""

from collections.abc import Mapping, Sequence
from statistics import median

from mxtile.bench.model.llama_bench import LlamaBench
from mxtile.bench.model.work import Rates, Work
from mxtile.bench.processes import Worker
from mxtile.models import require_transformers

Facts = dict[str, object]


def _compare(work: Work, ours: Sequence[Rates], peers: Mapping[str, Sequence[Rates]]) -> Facts:
    """Return each engine's rate in its best round, and mxtile's ratio to it.

    A virtual machine's memory can change its speed by half between two engines' turns, which spoils a round's ratio.
    """
    own = max(rates[work] for rates in ours)
    facts: Facts = {"mxtile (tokens/s)": own}
    for name, theirs in peers.items():
        if work in theirs[0]:
            best = max(rates[work] for rates in theirs)
            facts[f"{name} (tokens/s)"] = best
            facts[f"mxtile over {name}"] = own / best
    return facts


def measure(rounds: int, model: str, depth: int, peers: Sequence[LlamaBench]) -> dict[str, Facts]:
    """Return a table of facts for each piece of work. Only one engine holds the model in memory at a time."""
    require_transformers()
    from mxtile.bench.model.in_mxtile import time_round

    ours = []
    theirs: dict[str, list[Rates]] = {peer.name: [] for peer in peers}
    for _ in range(rounds):
        with Worker("mxtile", variables={}) as worker:
            ours.append(worker.call(time_round, model, depth))
        for peer in peers:
            theirs[peer.name].append(peer.rates(depth))

    sections: dict[str, Facts] = {"model": {"name": model, **ours[0].formats}}
    for work in Work:
        sections[work.value.format(depth=depth)] = _compare(work, [each.rates for each in ours], theirs)
    shares = [each.call_bytes / each.call_seconds / each.memory_bytes_per_second for each in ours]
    sections["one token, by a direct call"] = {
        "time (ms)": median(each.call_seconds for each in ours) * 1e3,
        "weights read (MB)": ours[0].call_bytes / 1e6,
        "memory (GB/s)": median(each.memory_bytes_per_second for each in ours) / 1e9,
        "share of memory bandwidth": median(shares),
    }
    return sections
