"""Facts about this processor."""

import platform
from functools import cache
from pathlib import Path

_USUAL = {1: 32 << 10, 2: 1 << 20, 3: 32 << 20}


@cache
def cache_bytes(level: int) -> int:
    """The size of a core's data cache of this level, or a usual one where the system does not tell."""
    for entry in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"):
        found, kind = (entry.with_name(name).read_text().strip() for name in ("level", "type"))
        if int(found) == level and kind != "Instruction":
            return int(entry.read_text().strip().removesuffix("K")) << 10 or _USUAL[level]
    return _USUAL[level]


def name() -> str:
    import llvmlite.binding as llvm

    return f"{platform.machine()} {llvm.get_host_cpu_name()}"
