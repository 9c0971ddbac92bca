"""Which back end runs an operator."""

import os
from functools import cache
from importlib import import_module
from typing import cast

import torch

from mxtile.problems import Backend

_MODULES = {"reference": "mxtile.reference", "cpu": "mxtile.cpu.backend"}


def name_for(device: torch.device, forced: str | None = None) -> str:
    if not forced:
        return "cpu" if device.type == "cpu" else "reference"
    if forced not in _MODULES:
        raise ValueError(f"MXTILE_BACKEND must be {' or '.join(_MODULES)}, got {forced!r}")
    if forced == "cpu" and device.type != "cpu":
        raise ValueError(f"MXTILE_BACKEND=cpu needs tensors on the CPU, got {device}")
    return forced


@cache
def _load(device: torch.device, forced: str | None) -> Backend:
    return cast(Backend, import_module(_MODULES[name_for(device, forced)]))


def forced() -> str | None:
    return os.environ.get("MXTILE_BACKEND")


def backend(device: torch.device) -> Backend:
    return _load(device, forced())
