from importlib.metadata import version

import torch

from mxtile.cli.console import facts, out
from mxtile.cpu import isa, machine, team
from mxtile.cpu.jit import cache
from mxtile.ops import backends


def describe() -> dict[str, object]:
    cpu, accelerator = torch.device("cpu"), torch.accelerator.current_accelerator(check_available=True)
    devices = [cpu] if accelerator is None or backends.forced() == "cpu" else [cpu, accelerator]
    return {
        "versions": ", ".join(f"{name} {version(name)}" for name in ("mxtile", "torch", "numba")),
        "processor": machine.name(),
        "instruction set": f"{isa.current().name} (available: {', '.join(isa.supported())})",
        "threads": f"{torch.get_num_threads()}, on {team.kind()}",
        "back ends": ", ".join(
            f"{device.type} tensors: {backends.name_for(device, backends.forced())}" for device in devices
        ),
    }


def info() -> None:
    """Show the instruction set, threads and back ends in use."""
    out.print(facts(describe() | {"kernel cache": cache.directory()}))
