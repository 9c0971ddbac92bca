"""Instruction sets, and the choice among them."""

import os
from functools import cache

from mxtile.cpu import machine
from mxtile.cpu.isa.avx2 import Avx2
from mxtile.cpu.isa.avx512 import Avx512
from mxtile.cpu.isa.neon import Neon
from mxtile.cpu.isa.portable import Isa, Portable

_V2 = ("sse2", "ssse3", "sse4.1", "sse4.2")  # NumPy's own baseline
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Each architecture's, slowest first.
X86 = (
    Avx2("avx2", _V3),
    Avx2("avx_vnni", (*_V3, "avxvnni")),
    Avx512("avx512bw", _V4),
    Avx512("avx512_vnni", (*_V4, "avx512vnni")),
    Avx512("avx512_vbmi", (*_V4, "avx512vnni", "avx512vbmi")),
    Avx512("avx512_bf16", (*_V4, "avx512vnni", "avx512vbmi", "avx512bf16")),
)
ARM = (
    Neon("neon", ("neon", "dotprod")),
    Neon("neon_i8mm", ("neon", "dotprod", "i8mm")),
    Neon("neon_bf16", ("neon", "dotprod", "i8mm", "bf16")),
)
INSTRUCTION_SETS: dict[str, Isa] = {
    isa.name: isa for isa in ((Portable("portable", _V2), *X86) if machine.IS_X86 else (Portable(), *ARM))
}


@cache
def supported() -> tuple[str, ...]:
    """The instruction sets that both the processor and the operating system allow."""
    return tuple(name for name, isa in INSTRUCTION_SETS.items() if machine.features().issuperset(isa.features))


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
