"""Which back end runs an operator."""

import os
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import cast

import torch

from mxtile.problems import Backend

_MODULES = {"reference": "mxtile.reference", "cpu": "mxtile.cpu.backend", "triton": "mxtile.gpu.backend"}


def _has_tensor_cores(device: torch.device) -> bool:
    """NVIDIA's, from Ampere on. PyTorch calls AMD's GPUs "cuda" too."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)


def _interpreting() -> bool:
    return import_module("triton").knobs.runtime.interpret


def name_for(device: torch.device, forced: str | None = None) -> str:
    if not forced:
        if device.type == "cpu":
            return "cpu"
        return "triton" if _has_tensor_cores(device) and find_spec("triton") else "reference"
    if forced not in _MODULES:
        raise ValueError(f"MXTILE_BACKEND must be {' or '.join(_MODULES)}, got {forced!r}")
    if forced == "cpu" and device.type != "cpu":
        raise ValueError(f"MXTILE_BACKEND=cpu needs tensors on the CPU, got {device}")
    if forced == "triton" and not (_has_tensor_cores(device) or (device.type == "cpu" and _interpreting())):
        raise ValueError(
            "MXTILE_BACKEND=triton needs tensors on an NVIDIA GPU from Ampere on, or on the CPU with "
            f"TRITON_INTERPRET=1; got {device}"
        )
    return forced


@cache
def _load(device: torch.device, forced: str | None) -> Backend:
    return cast(Backend, import_module(_MODULES[name_for(device, forced)]))


def forced() -> str | None:
    return os.environ.get("MXTILE_BACKEND")


def backend(device: torch.device) -> Backend:
    return _load(device, forced())
