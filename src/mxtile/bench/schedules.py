"""The cost model's choices against the fixed schedules."""

import random
from collections.abc import Iterator
from statistics import geometric_mean, mean
from typing import Any

import torch

import mxtile
from mxtile.bench.race import Case, Timer, timer
from mxtile.schedule import plan
from mxtile.schedule.options import NAMED


def _timer(a: Any, b: Any, schedule: str, seconds: float = 0.08) -> Timer:
    return timer(lambda _: mxtile.matmul(a, b, schedule=schedule), seconds)


def long_k() -> Iterator[Case]:
    k = 1 << 20
    a, w = (mxtile.quantize(torch.randn(16, k), "int8") for _ in range(2))
    x, y = (torch.randn(rows, k).bfloat16() for rows in (8, 16))
    for name, left, right, peer in (
        ("int8 16×16×2^20", a, w.mT, lambda _: torch._int_mm(a.codes, w.codes.T)),
        ("bf16 8×16×2^20", x, y.T, lambda _: x @ y.T),
    ):
        contenders = {f"mxtile, {schedule}": _timer(left, right, schedule) for schedule in ("auto", "data_parallel")}
        yield Case(name, contenders | {"PyTorch": timer(peer)})


def regret(shapes: int, rounds: int) -> dict[str, Any]:
    """How much longer "auto" takes than the best fixed schedule, over random shapes and formats."""
    rng = random.Random(0)
    ratios: dict[str, float] = {}
    while len(ratios) < shapes:
        m, n, k = (round(2 ** rng.uniform(*exponents)) for exponents in ((0, 10), (4, 13), (6, 17)))
        format = rng.choice(["int8", "mxfp4", "fp8_block"])
        if m * n * k > 2**32 or max(m, n) * k > 2**26:
            continue
        a = mxtile.quantize(torch.randn(m, k), "int8") if format != "fp8_block" else torch.randn(m, k).bfloat16()
        b = mxtile.quantize(torch.randn(n, k), format).pack().mT
        timers = [_timer(a, b, schedule, 0.005) for schedule in ("auto", *NAMED)]
        auto, *fixed = map(min, zip(*([one_round() for one_round in timers] for _ in range(rounds))))
        ratios[f"{format} {m}×{n}×{k}"] = auto / min(fixed)
    worst = max(ratios, key=ratios.__getitem__)
    return {
        "shapes": shapes,
        "geometric mean": geometric_mean(ratios.values()),
        "worst": ratios[worst],
        "worst shape": worst,
    }


def utilisation(workers: int, shapes: int) -> dict[str, float]:
    """By counting, over random shapes with at least 8 steps of 128 along K for each worker, in 256 × 256 tiles."""
    rng = random.Random(workers)
    chosen: list[list[int]] = []
    while len(chosen) < shapes:
        m, n, k = shape = [round(2 ** rng.uniform(4, 14)) for _ in range(3)]
        if -(-m // 256) * -(-n // 256) * -(-k // 128) >= 8 * workers:
            chosen.append(shape)
    return {s: mean(plan(m, n, k, workers, s).utilisation for m, n, k in chosen) for s in ("auto", "data_parallel")}


def measure(rounds: int) -> dict[str, dict[str, Any]]:
    counted = {f"mean utilisation of {workers} workers": utilisation(workers, 1000) for workers in (32, 132)}
    return {"auto's time over the best fixed schedule's": regret(200, rounds), **counted}
