"""What a call costs beside its arithmetic: compiling, loading compiled code, and Python."""

import sys
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

import mxtile
from mxtile.bench import load
from mxtile.bench.race import Case, in_new_process, timer
from mxtile.bench.workload import Batch, Sizes


def _small_layer(hidden: int, format: str) -> tuple[mxtile.nn.Experts, Batch]:
    gate_up, down = (mxtile.quantize(torch.randn(2, n, hidden), format) for n in (2 * hidden, hidden))
    experts = mxtile.nn.Experts(gate_up, down)
    return experts, (torch.randn(1, hidden).bfloat16(), torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1))


def _first_layer(format: str) -> float:
    """Seconds to quantize, pack and call a layer."""
    start = time.perf_counter()
    experts, batch = _small_layer(256, format)
    experts(*batch)
    return time.perf_counter() - start


def _first_tokens(format: str) -> float:
    """Seconds to load a small model, quantizing it, and to generate two tokens. Importing transformers is left out."""
    from mxtile.bench.in_transformers import one_layer

    with TemporaryDirectory() as folder:
        load.write_random(Path(folder), one_layer(Sizes(256, 256, 2, 1)))
        start = time.perf_counter()
        mxtile.from_pretrained(folder, format, dense="int8").generate(torch.arange(8)[None], max_new_tokens=2)
        return time.perf_counter() - start


_FIRST = {"module": _first_layer, "transformers": _first_tokens}


def _cold_and_cached(interface: str, format: str) -> dict[str, float]:
    """Two new processes, of which the first finds the kernel cache empty."""
    with TemporaryDirectory() as folder:
        return {
            state: in_new_process(__name__, interface, format, MXTILE_CACHE_DIR=folder) for state in ("cold", "cached")
        }


def cases(format: str) -> Iterator[Case]:
    """Each is timed once, whatever the number of rounds: it takes seconds."""
    for interface in _FIRST if find_spec("transformers") else ["module"]:
        for state, seconds in _cold_and_cached(interface, format).items():
            yield Case(f"first call {interface}, {format} {state}", {"mxtile": partial(float, seconds)})


def measure(rounds: int) -> dict[str, dict[str, object]]:
    first = {f"first call, {state} (s)": seconds for state, seconds in _cold_and_cached("module", "mxfp4").items()}
    experts, batch = _small_layer(32, "mxfp4")
    one_round = timer(lambda _: experts(*batch))
    call = 1e6 * median(one_round() for _ in range(rounds))
    return {"startup": {**first, "a call that does almost nothing (µs)": call}}


if __name__ == "__main__":
    print(_FIRST[sys.argv[1]](sys.argv[2]))
