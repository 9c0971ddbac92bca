"""Expert parallelism: two ranks against one, against a plain all-to-all on slow links, and a prediction for many."""

from contextlib import ExitStack
from functools import partial

from mxtile.bench.parallel import link, model
from mxtile.bench.parallel.prediction import predict
from mxtile.bench.parallel.processes import Ask, started
from mxtile.bench.parallel.ranks import ALONE, NARROW, ONE_WAVE, OURS, PLAIN, RANKS, Rank
from mxtile.bench.race import Case, Result, race
from mxtile.bench.workload import Sizes, sizes_of

Sections = dict[str, dict[str, object]]
_NO_LIMIT = "on loopback"


def _timed(result: Result) -> str:
    return f"{result.ms:.{2 if result.ms < 10 else 1}f} ms, {result.ratio:.2f}×"


def _loopback(ask: Ask, tokens: int, rounds: int) -> dict[str, object]:
    ask(Rank.draw, tokens)
    exact = ask(Rank.warm, slow=False)
    case = Case("", {name: partial(ask, Rank.seconds, name, slow=False) for name in (OURS, ALONE, ONE_WAVE, PLAIN)})
    facts: dict[str, object] = {result.contender: _timed(result) for result in race(case, rounds)}
    return facts | {"same bits as one rank": exact}


def _slow_link(ask: Ask, sizes: Sizes, tokens: int, megabits: int, rounds: int) -> dict[str, object]:
    each, speed = tokens // RANKS, megabits * 1e6 / 8 * link.PAYLOAD
    loads = {
        OURS: model.traffic(sizes, RANKS, each, speed),
        ONE_WAVE: model.traffic(sizes, RANKS, each, speed, waves=1),
        NARROW: model.traffic(sizes, RANKS, each, speed, back="mxfp8"),
        PLAIN: model.plain_traffic(sizes, RANKS, each),
    }
    exact = ask(Rank.warm, slow=True)
    timers = {name: partial(ask, Rank.seconds, name, slow=True) for name in loads}
    *results, free = race(Case("", timers | {_NO_LIMIT: partial(ask, Rank.seconds, OURS, slow=False)}), rounds)
    facts: dict[str, object] = {}
    for result in results:
        predicted = model.seconds(loads[result.contender], free.ms / 1e3, speed)
        facts[result.contender] = f"{_timed(result)} (the model gives {1e3 * predicted:.1f} ms)"
    return facts | {_NO_LIMIT: _timed(free), "same bits as one rank": exact}


def measure(
    rounds: int, layer: str = "gpt-oss-20b", tokens: int = 512, megabits: tuple[int, ...] = (1000, 300, 100)
) -> Sections:
    """Each contender's time, and its ratio to `ExpertParallel`'s in the same round."""
    sections: Sections = {}
    sizes = sizes_of(layer)
    with ExitStack() as stack:
        ask = stack.enter_context(started(layer))
        for count in (RANKS, tokens):
            sections[f"{layer}, {count} tokens on two ranks of one thread"] = _loopback(ask, count, rounds)
        sections["weights"] = {"on each rank (MB)": ask(Rank.weight_bytes) / 1e6}
        try:
            names = stack.enter_context(link.namespaces())
        except OSError as error:
            sections["slow links"] = {"skipped": f"they need Linux, iproute2 and root: {error}"}
        else:
            for rate in megabits:
                link.limit(names, rate)
                ask(Rank.connect, names)
                sections[f"{tokens} tokens at {rate} Mbit/s"] = _slow_link(ask, sizes, tokens, rate, rounds)
    return sections | predict()
