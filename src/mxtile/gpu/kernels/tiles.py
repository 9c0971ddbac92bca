"""`schedule.tiles`, compiled for the GPU from the same source that the CPU runs."""

import inspect
from types import FunctionType
from typing import Any

import triton.language as tl

from mxtile.gpu.kernels.numerics import inline
from mxtile.schedule import tiles


def _compiled() -> dict[str, Any]:
    """A kernel sees only compiled functions and constants that are marked as such, so it gets its own globals."""
    scope: dict[str, Any] = {"__name__": tiles.__name__, "tl": tl, "bool": tl.int1, "Tiling": tiles.Tiling}
    scope |= {name: tl.constexpr(value) for name, value in vars(tiles).items() if type(value) is int}
    for name, function in inspect.getmembers(tiles, inspect.isfunction):
        if function.__module__ == tiles.__name__:
            scope[name] = inline(FunctionType(function.__code__, scope))
    return scope


_SCOPE = _compiled()
count, place, region = (_SCOPE[name] for name in ("count", "place", "region"))
