"""What a call costs beside its arithmetic: compiling, loading compiled code, and Python."""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import torch

import mxtile
from mxtile.bench.race import timer


def _small_layer(hidden: int) -> tuple[mxtile.nn.Experts, tuple[torch.Tensor, ...]]:
    gate_up, down = (mxtile.quantize(torch.randn(2, n, hidden), "mxfp4") for n in (2 * hidden, hidden))
    experts = mxtile.nn.Experts(gate_up, down)
    return experts, (torch.randn(1, hidden).bfloat16(), torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1))


def first_call() -> float:
    """Seconds to quantize, pack and call a layer for the first time in a process."""
    start = time.perf_counter()
    experts, batch = _small_layer(256)
    experts(*batch)
    return time.perf_counter() - start


def measure(rounds: int) -> dict[str, dict[str, object]]:
    command = [sys.executable, "-c", f"from {__name__} import first_call; print(first_call())"]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"MXTILE_CACHE_DIR": folder}
        cold, cached = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
    experts, batch = _small_layer(32)
    one_round = timer(lambda _: experts(*batch))
    call = 1e6 * median(one_round() for _ in range(rounds))
    first = {"first call, cold (s)": cold, "first call, from the cache (s)": cached}
    return {"startup": {**first, "a call that does almost nothing (µs)": call}}
