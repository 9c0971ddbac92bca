"""Timing that survives a noisy machine. Cores can halve their speed for seconds, so contenders take turns."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from statistics import median
from typing import Any

import torch

from mxtile.bench import limits

Timer = Callable[[], float]  # the median seconds of one round


def timer(
    step: Callable[[int], object], seconds: float = 0.08, prepare: Callable[[int], object] = lambda _: None
) -> Timer:
    """Return a timer of `step`, which takes a number that rises from call to call, to cycle through its inputs with.

    Before each step, `prepare` gets the same number. Its time does not count.
    """
    calls = count()

    def one_step() -> float:
        number = next(calls)
        prepare(number)
        start = time.perf_counter()
        step(number)
        return time.perf_counter() - start

    def one_round() -> float:
        one_step()
        times: list[float] = []
        end = time.perf_counter() + seconds
        while len(times) < 2 or time.perf_counter() < end:
            times.append(one_step())
        return median(times)

    return one_round


def cycling(function: Callable[[Any], object], weights: list[Any]) -> Timer:
    """Calls `function` on each of the weights in turn."""
    for w in weights:
        function(w)
    return timer(lambda i: function(weights[i % len(weights)]))


def in_new_process(module: str, *arguments: str, **variables: str) -> Any:
    """The JSON that a module prints when it is run, on as many threads as this process has."""
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())} | variables
    done = subprocess.run([sys.executable, "-m", module, *arguments], capture_output=True, text=True, env=environment)
    if done.returncode:
        raise OSError(f"{module} failed with status {done.returncode}: {done.stderr.strip()[-300:]}")
    return json.loads(done.stdout)


@dataclass
class Case:
    """One piece of work. The first contender is mxtile."""

    name: str
    contenders: Mapping[str, Timer]
    operations: float = 0
    arithmetic: str = "int8"
    bytes: float = 0  # that must come from memory
    errors: Mapping[str, float] = field(default_factory=dict)
    in_float32: float = 0  # the share of the operations that the arithmetic is too narrow for


@dataclass
class Result:
    case: str
    contender: str
    ms: float  # the median round's
    ratio: float  # to mxtile's time in the same round: the median over rounds
    gops: float | None = None
    gb_per_s: float | None = None
    limit: str | None = None  # the one that binds
    of_limit: float | None = None  # the median over rounds, each against the limit measured in that round
    error: float | None = None


def race(case: Case, rounds: int) -> list[Result]:
    times: dict[str, list[float]] = {name: [] for name in case.contenders}
    floors: list[dict[str, float]] = []
    for _ in range(rounds):
        time.sleep(0.04)  # some engines' threads spin this much longer
        floors.append({"memory": case.bytes and case.bytes / limits.bytes_per_second()})
        shares = (case.arithmetic, 1 - case.in_float32), ("float32", case.in_float32)
        work = [(name, share * case.operations) for name, share in shares]
        floors[-1][case.arithmetic] = sum(n / limits.operations_per_second(name) for name, n in work if n)
        for name, one_round in case.contenders.items():
            times[name].append(one_round())
            time.sleep(0.02)  # lets its threads stop spinning
    ours = next(iter(times.values()))
    results = []
    for name, each in times.items():
        seconds, ratio = median(each), median(theirs / mine for theirs, mine in zip(each, ours))
        results.append(Result(case.name, name, 1e3 * seconds, ratio, case.operations / seconds / 1e9 or None))
        results[-1].error = case.errors.get(name)
    if case.bytes or case.operations:
        results[0].gb_per_s = case.bytes / median(ours) / 1e9 or None
        results[0].limit = max(floors[0], key=lambda kind: median(floor[kind] for floor in floors))
        results[0].of_limit = median(max(floor.values()) / seconds for floor, seconds in zip(floors, ours))
    return results
