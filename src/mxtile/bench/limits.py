"""This machine's limits on all of PyTorch's threads: reading memory, and each dot instruction alone."""

import time
from collections.abc import Callable
from functools import cache, partial

import torch

from mxtile.cpu import isa, machine, operands
from mxtile.cpu.isa.cores import FLOAT_FMA, Core
from mxtile.cpu.jit.compiler import kernel
from mxtile.cpu.kernels import probes
from mxtile.cpu.memory import allocate
from mxtile.cpu.passes import Pass

_ROW = 1 << 16
_READ_PATTERNS = ((1, 0), (1, 4096), (4, 2048), (8, 1024))  # streams, and bytes prefetched ahead


def past_the_caches() -> int:
    """Enough bytes that cycling through them never finds one cached."""
    return max(384 << 20, 4 * machine.cache_bytes(3))


@cache
def _buffer() -> torch.Tensor:
    return allocate(past_the_caches() // _ROW * _ROW).fill_(0x3C).view(-1, _ROW)


def _seconds(code: int, rows: int) -> float:
    source, run = operands.plain_rows(_buffer(), []), Pass(isa.current(), code, (rows, _ROW))
    start = time.perf_counter()
    run(source, source)
    return time.perf_counter() - start


def bytes_per_second() -> float:
    """By the best of several access patterns."""
    codes = [kernel(probes.read, isa.current(), *pattern) for pattern in _READ_PATTERNS]
    return _buffer().numel() / min(_seconds(code, len(_buffer())) for code in codes)


def cores() -> dict[str, Core]:
    """Some processors have exact byte dots for 4-bit weights only. Wider ones then meet their inputs as int16."""
    narrow, wide = (isa.current().integer_core(bits) for bits in (4, 8))
    floats = {"bf16": isa.current().bf16_core(), "float32": FLOAT_FMA}
    return {"int8": narrow} | ({} if wide == narrow else {"int16": wide}) | floats


def operations_per_second(arithmetic: str) -> float:
    """Multiplications and additions, on operands in the first cache."""
    current, core, rows = isa.current(), cores()[arithmetic], min(32 * torch.get_num_threads(), len(_buffer()))
    each = 2 * probes.chains(current) * current.lanes * core.depth
    return rows * _ROW * each / min(_seconds(kernel(probes.dots, current, core), rows) for _ in range(2))


def measure(rounds: int) -> dict[str, float]:
    """The best round of each, after a few in which the system spreads the threads over its cores."""
    measured: dict[str, Callable[[], float]] = {"memory (GB/s)": bytes_per_second}
    measured |= {f"{name} (GOP/s)": partial(operations_per_second, name) for name in cores()}
    each = [{name: probe() for name, probe in measured.items()} for _ in range(rounds + 3)]
    return {name: max(found[name] for found in each) / 1e9 for name in measured}
