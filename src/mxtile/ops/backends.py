"""Which back end runs an operator."""

import os
import threading
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import cast

import torch

from mxtile import reference
from mxtile.gpu.verdicts import Verdicts, reason_of
from mxtile.problems import Backend

_MODULES = {"reference": "mxtile.reference", "cpu": "mxtile.cpu.backend", "triton": "mxtile.gpu.backend"}
_checked: dict[tuple[torch.device, str | None], Backend] = {}
_starting = threading.Lock()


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


def _compiles_for(device: torch.device) -> bool:
    """Return whether Triton compiles kernels for a device. Tensors on the CPU only ever reach its interpreter."""
    return device.type != "cpu"


def checked_kernels(device: torch.device, may_fall_back: bool) -> Backend:
    """Return Triton's kernels behind their checks; or the reference, if Triton cannot start and that is allowed."""
    verdicts = Verdicts(device, may_fall_back)
    try:
        return import_module("mxtile.gpu.checked").CheckedBackend(device, verdicts)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A broken installation or a missing C compiler raises no particular class.
        verdicts.fall_back("all operators", reason_of(error))
    return cast(Backend, reference)


@cache
def _load(device: torch.device, forced: str | None) -> Backend:
    name = name_for(device, forced)
    if name != "triton" or not _compiles_for(device):
        return cast(Backend, import_module(_MODULES[name]))
    with _starting:  # Threads that arrive together must share one set of verdicts, and so one warning.
        if (device, forced) not in _checked:
            _checked[device, forced] = checked_kernels(device, may_fall_back=not forced)
        return _checked[device, forced]


def forced() -> str | None:
    return os.environ.get("MXTILE_BACKEND")


def backend(device: torch.device) -> Backend:
    return _load(device, forced())


def name_in_use(device: torch.device) -> str:
    """Start a device's back end and return its name, which is the reference's if Triton cannot start."""
    return "reference" if backend(device) is reference else name_for(device, forced())
