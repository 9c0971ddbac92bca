"""Expert parallelism: two ranks against one, against a plain all-to-all on slow links, and a prediction for many."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from mxtile.bench.parallel import link, model
from mxtile.bench.parallel.ranks import ALONE, NARROW, ONE_WAVE, OURS, PLAIN, RANKS, started
from mxtile.bench.race import Case, Result, race
from mxtile.bench.workload import Sizes, sizes_of

Sections = dict[str, dict[str, object]]
_NO_LIMIT = "on loopback"

DEEPSEEK_V3 = Sizes(7168, 2048, 256, 8)
# What the prediction assumes of a rank, which is about one socket.
_TOKENS, _OPERATIONS, _LATENCY = 512, 10e12, 50e-6


def _timed(result: Result) -> str:
    return f"{result.ms:.{2 if result.ms < 10 else 1}f} ms, {result.ratio:.2f}×"


def _loopback(ask: Callable[..., Any], tokens: int, rounds: int) -> dict[str, object]:
    ask("start", tokens)
    exact = ask("exact", False)
    case = Case("", {name: partial(ask, "round", name, False) for name in (OURS, ALONE, ONE_WAVE, PLAIN)})
    facts: dict[str, object] = {result.contender: _timed(result) for result in race(case, rounds)}
    return facts | {"same bits as one rank": exact}


def _slow_link(ask: Callable[..., Any], sizes: Sizes, tokens: int, megabits: int, rounds: int) -> dict[str, object]:
    each, speed = tokens // RANKS, megabits * 1e6 / 8 * link.PAYLOAD
    loads = {
        OURS: model.traffic(sizes, RANKS, each, speed),
        ONE_WAVE: model.traffic(sizes, RANKS, each, speed, waves=1),
        NARROW: model.traffic(sizes, RANKS, each, speed, back="mxfp8"),
        PLAIN: model.plain_traffic(sizes, RANKS, each),
    }
    exact = ask("exact", True)
    timers = {name: partial(ask, "round", name, True) for name in loads}
    *results, free = race(Case("", timers | {_NO_LIMIT: partial(ask, "round", OURS, False)}), rounds)
    facts: dict[str, object] = {}
    for result in results:
        predicted = model.seconds(loads[result.contender], free.ms / 1e3, speed)
        facts[result.contender] = f"{_timed(result)} (the model gives {1e3 * predicted:.1f} ms)"
    return facts | {_NO_LIMIT: _timed(free), "same bits as one rank": exact}


def prediction() -> Sections:
    sizes, order = DEEPSEEK_V3, "default / MXFP8 return / plain"
    arithmetic = 6 * _TOKENS * sizes.top_k * sizes.hidden * sizes.inter / _OPERATIONS
    volumes: dict[str, object] = {}
    sections: Sections = {f"DeepSeek-V3, kB per token: {order}": volumes}
    for gigabits in (10, 25, 100):
        speed, times = gigabits * 1e9 / 8, sections.setdefault(f"predicted ms at {gigabits} Gbit/s: {order}", {})
        for ranks in (8, 16, 32, 64, 128, 256):
            loads = [model.traffic(sizes, ranks, _TOKENS, speed, back=back) for back in (None, "mxfp8")]
            loads.append(model.plain_traffic(sizes, ranks, _TOKENS))
            seconds = [model.seconds(load, arithmetic, speed, _LATENCY) for load in loads]
            volumes[f"{ranks} ranks"] = " / ".join(f"{load.total / _TOKENS / 1e3:.0f}" for load in loads)
            times[f"{ranks} ranks"] = " / ".join(f"{1e3 * each:.0f}" for each in seconds)
    return sections


def measure(
    rounds: int, layer: str = "gpt-oss-20b", tokens: int = 512, megabits: tuple[int, ...] = (1000, 300, 100)
) -> Sections:
    """Each contender's time, and its ratio to `ExpertParallel`'s in the same round."""
    sections: Sections = {}
    with ExitStack() as stack:
        ask = stack.enter_context(started(layer))
        for count in (RANKS, tokens):
            sections[f"{layer}, {count} tokens on two ranks of one thread"] = _loopback(ask, count, rounds)
        sections["weights"] = {"on each rank (MB)": ask("weight_bytes") / 1e6}
        try:
            names = stack.enter_context(link.namespaces())
        except OSError as error:
            sections["slow links"] = {"skipped": f"they need Linux, iproute2 and root: {error}"}
        else:
            for rate in megabits:
                link.limit(names, rate)
                ask("connect", names)
                sections[f"{tokens} tokens at {rate} Mbit/s"] = _slow_link(ask, sizes_of(layer), tokens, rate, rounds)
    return sections | prediction()
