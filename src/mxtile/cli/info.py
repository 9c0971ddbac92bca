import re
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from math import prod
from typing import Annotated, Any

import torch
import typer
from rich.table import Table

from mxtile.cli import options, preflight
from mxtile.cli.console import facts, out, size
from mxtile.cpu import isa, machine, team
from mxtile.cpu.jit import cache
from mxtile.models.recipe import Recipe
from mxtile.ops import backends

_OVERHEAD = 10**9  # PyTorch, the compiler, scratch, and a layer on its way from the disk


def _devices() -> list[torch.device]:
    """Return the CPU and the accelerator, if there is one, as far as a forced back end runs on them."""
    devices = [torch.device("cpu")]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices.append(torch.device(accelerator.type, torch.accelerator.current_device_index()))
    return {"cpu": devices[:1], "triton": devices[-1:]}.get(backends.forced() or "", devices)


def describe() -> dict[str, object]:
    return {
        "versions": ", ".join(f"{name} {version(name)}" for name in ("mxtile", "torch", "numba")),
        "processor": machine.name(),
        "instruction set": f"{isa.current().name} (available: {', '.join(isa.supported())})",
        "threads": f"{torch.get_num_threads()}, on {team.kind()}",
        "back ends": ", ".join(f"{device.type} tensors: {backends.name_in_use(device)}" for device in _devices()),
    }


def _layers(rows: Sequence[Any], every: bool) -> Table:
    """Matrices that differ only in the numbers in their names share a line."""
    groups: dict[Any, list[Any]] = defaultdict(list)
    for row in rows:
        if every or len(row.shape) > 1:
            name = row.name if every else re.sub(r"\.\d+\.", ".*.", row.name)
            groups[name.removesuffix(".weight"), row.shape, row.format, row.kernel].append(row)
    table = Table(box=None, pad_edge=False)
    for title in ("layer", "count", "shape", "format", "size", "kernel"):
        table.add_column(title, justify="right" if title in ("count", "size") else "left", overflow="fold")
    for (name, shape, format, kernel), members in groups.items():
        total = size(sum(row.nbytes for row in members))
        table.add_row(name, str(len(members)), "×".join(map(str, shape)), format, total, kernel)
    return table


def info(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help="A folder, or a name on the Hugging Face Hub.")] = None,
    quantize: options.Quantize = None,
    dense: options.Dense = None,
    input_format: options.Inputs = "auto",
    dtype: options.Dtype = "auto",
    every: Annotated[bool, typer.Option("--all", help="A line for every tensor.")] = False,
    trust_remote_code: options.Trust = False,
) -> None:
    """Show the instruction set, threads and back ends in use; or a model's layers, without loading its weights."""
    if model is None:
        options.refuse_given(context, context.params, "describes a model, so name one")
        out.print(facts(describe() | {"kernel cache": cache.directory()}))
        return
    quantize, dense, inputs = map(options.unless_none, (quantize, dense, input_format))
    recipe = Recipe.checked(quantize, dense, input_format=inputs)
    with options.quietly():
        from mxtile.models.inference import path_of
        from mxtile.models.summary import summarize

        summary = summarize(model, recipe, {"dtype": dtype, "trust_remote_code": trust_remote_code})
        path = path_of(summary.skeleton)
    preflight.refuse_idle_options(model, summary, recipe)
    table = _layers(summary.rows, every)
    if not out.is_terminal:  # a file or a pipe takes each line whole
        table.width = out.measure(table, options=out.options.update_width(1000)).maximum
    out.print(table, crop=False)
    memory = sum(row.nbytes for row in summary.rows)
    totals = {
        "model": summary.family,
        "path": path,
        "instruction set": isa.current().name,
        "scheme": summary.scheme or "float",
        "parameters": f"{sum(prod(row.shape) for row in summary.rows):,}",
        "on disk": size(summary.disk_bytes),
        "in memory": f"{size(memory)} of weights; allow {size(memory + _OVERHEAD)}, and more for long contexts",
    }
    out.print("", facts(totals))
