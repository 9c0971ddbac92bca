"""Instruction sets, and the choice among them."""

import os
import platform
from functools import cache

import llvmlite.binding as llvm

from mxtile.cpu.isa.avx2 import Avx2
from mxtile.cpu.isa.avx512 import Avx512
from mxtile.cpu.isa.portable import Isa, Portable

_X86 = platform.machine().lower() in ("x86_64", "amd64")
_V2 = ("sse2", "ssse3", "sse4.1", "sse4.2")  # NumPy's own baseline
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

# Slowest first.
INSTRUCTION_SETS: dict[str, Isa] = {
    isa.name: isa
    for isa in (
        Portable("portable", _V2 if _X86 else ()),
        Avx2("avx2", _V3),
        Avx512("avx512_vnni", _V4),
        Avx512("avx512_vbmi", (*_V4, "avx512vbmi")),
        Avx512("avx512_bf16", (*_V4, "avx512vbmi", "avx512bf16")),
    )
}


@cache
def supported() -> tuple[str, ...]:
    """The instruction sets that both the processor and the operating system allow."""
    host = llvm.get_host_cpu_features() if _X86 else {}
    return tuple(name for name, isa in INSTRUCTION_SETS.items() if all(map(host.get, isa.features)))


@cache
def _best(cap: str | None) -> Isa:
    names = list(INSTRUCTION_SETS)
    if cap and cap not in names:
        raise ValueError(f"MXTILE_ISA must be one of {', '.join(names)}; got {cap!r}")
    allowed = names[: names.index(cap) + 1] if cap else names
    return next((INSTRUCTION_SETS[name] for name in reversed(allowed) if name in supported()), Portable())


def current() -> Isa:
    """The best instruction set that runs here, up to the one that MXTILE_ISA names."""
    return _best(os.environ.get("MXTILE_ISA"))
