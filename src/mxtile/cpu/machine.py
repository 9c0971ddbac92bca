"""Facts about this processor."""

import ctypes
import platform
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
# Linux's auxiliary vector and bit, and macOS's sysctl.
_ARM = {
    "neon": (16, 1, "neon"),
    "dotprod": (16, 20, "arm.FEAT_DotProd"),
    "i8mm": (26, 13, "arm.FEAT_I8MM"),
    "bf16": (26, 14, "arm.FEAT_BF16"),
}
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
    return f"{platform.machine()} {llvm.get_host_cpu_name()}"


@cache
def features() -> frozenset[str]:
    """What both the processor and the operating system allow, as LLVM names it."""
    if IS_X86:
        return frozenset(name for name, allowed in llvm.get_host_cpu_features().items() if allowed)
    if platform.machine() not in ("aarch64", "arm64"):
        return frozenset()
    return frozenset(name for name, where in _ARM.items() if _arm_has(*where))


def _arm_has(vector: int, bit: int, sysctl: str) -> bool:
    """LLVM does not report these on every system."""
    system = ctypes.CDLL(None)
    if platform.system() == "Linux":
        return bool(system.getauxval(vector) >> bit & 1)
    value, size = ctypes.c_int(0), ctypes.c_size_t(4)
    system.sysctlbyname(f"hw.optional.{sysctl}".encode(), ctypes.byref(value), ctypes.byref(size), None, 0)
    return bool(value)
