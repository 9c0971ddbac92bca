"""The GPU that kernels are planned for, and launching them on it."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton

from mxtile.gpu.verdicts import KernelError, reason_of


class Machine(NamedTuple):
    capability: int  # 90 for Hopper
    processors: int
    shared_bytes: int  # that one program may use
    pass_rows: int = 1  # times as many rows for each program of a pass over memory

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89


# Tensors on the CPU go to the interpreter. It poses as a small Hopper, since it pays for each program in turn.
_INTERPRETER = Machine(90, 3, 227 << 10, pass_rows=32)
# Fused multiply-adds would round differently from the other back ends, so a kernel has to ask for them.
OPTIONS = {"enable_fp_fusion": False}


@cache
def describe(device: torch.device) -> Machine:
    if device.type != "cuda":
        return _INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    shared_bytes = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Machine(10 * gpu.major + gpu.minor, gpu.multi_processor_count, shared_bytes)


def pass_rows(device: torch.device, rows: int) -> int:
    """`Machine.pass_rows`, as far as there are rows to use it."""
    return min(describe(device).pass_rows, triton.next_power_of_2(max(rows, 1)))


def launch(kernel: Any, programs: int, beside: torch.Tensor, *arguments: Any, **options: Any) -> None:
    """On the current stream of the device that holds the tensor `beside`."""
    if not programs:
        return
    try:
        with torch.cuda.device_of(beside):
            kernel[programs,](*arguments, **OPTIONS | options)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # Triton, ptxas, the C compiler and the driver each have errors of their own.
        raise KernelError(reason_of(error)) from error


def check_size(name: str, size: int) -> None:
    """Offsets take 64 bits, but rows and columns are numbered in 32, with room for a last tile to overhang."""
    if size > 2**31 - 2**16:
        raise ValueError(f"{name} must be at most {2**31 - 2**16} on a GPU, got {size}")
