import json
from collections.abc import Iterator
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.table import Table

from mxtile.bench import limits, moe, products, schedules, startup
from mxtile.bench.race import Case, Result, race
from mxtile.bench.workload import LAYERS, sizes_of
from mxtile.cli.console import err, facts, out
from mxtile.cli.info import describe
from mxtile.formats import get_format


class Suite(StrEnum):
    moe = "moe"
    int8 = "int8"
    linear = "linear"
    plain = "plain"
    grouped = "grouped"
    quantize = "quantize"
    schedules = "schedules"
    startup = "startup"


def table(results: list[Result]) -> Table:
    grid = Table(box=None, pad_edge=False)
    for name in ("work", "contender", "ms", "time", "GOP/s", "of the limit", "error"):
        grid.add_column(name, justify="left" if name in ("work", "contender") else "right", overflow="fold")
    for previous, r in zip([None, *results], results):
        first = previous is None or previous.case != r.case
        limit = f"{r.of_limit:.0%} {r.limit}" if r.of_limit else ""
        figures = (
            f"{r.ms:.3f}" if r.ms < 10 else f"{r.ms:.1f}",
            f"{r.ratio:.2f}×",
            f"{r.gops:.0f}" if r.gops else "",
            limit,
        )
        grid.add_row(
            r.case if first else "",
            r.contender,
            *figures,
            f"{r.error:.4f}" if r.error else "",
            style="bold" if first else None,
        )
    return grid


def _shape(text: str) -> tuple[int, int]:
    n, _, k = text.partition(",")
    if not (n.isdecimal() and k.isdecimal() and min(int(n), int(k)) >= 256):
        raise ValueError(f"--shape must be N,K with both at least 256, got {text!r}")
    return int(n), int(k)


def _folder(engine: str) -> Any:
    return typer.Option(exists=True, file_okay=False, help=f"Also time {engine} from this folder.")


def bench(
    suites: Annotated[
        list[Suite] | None, typer.Argument(help="What to time; moe by default.", show_default=False)
    ] = None,
    layer: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(LAYERS)}, or hidden,intermediate,experts,top-k.")
    ] = None,
    tokens: Annotated[list[int] | None, typer.Option(min=1, help="1, 16 and 512 by default.")] = None,
    format: Annotated[str, typer.Option(help="Of the experts.")] = "mxfp4",
    shape: Annotated[list[str] | None, typer.Option(help="N,K of the dense products.")] = None,
    ik: Annotated[Path | None, _folder("ik_llama.cpp's libggml.so")] = None,
    llama_cpp: Annotated[Path | None, _folder("llama.cpp's libggml-cpu.so")] = None,
    kt: Annotated[Path | None, _folder("kt-kernel's unpacked wheel")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = 9,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Time mxtile beside its peers and this machine's limits. Options that take a list can be repeated."""
    suites, layers, sizes = suites or [Suite.moe], layer or list(LAYERS)[:3], tokens or [1, 16, 512]
    shapes = [_shape(text) for text in shape] if shape else products.SHAPES
    get_format(format, argument="--format")
    for name in layers:
        sizes_of(name)

    def cases() -> Iterator[Case]:
        for suite in suites:
            if suite == Suite.moe:
                for name in layers:
                    yield from moe.cases(name, format, sizes, moe.engines(format, max(sizes), ik, llama_cpp, kt))
            elif suite == Suite.schedules:
                yield from schedules.long_k()
            elif suite != Suite.startup:
                yield from getattr(products, suite)(shapes)

    results: list[Result] = []
    sections: dict[str, Any] = {"machine": describe()}
    with torch.no_grad(), err.status("Measuring limits") as status:
        sections["limits"] = {"memory (GB/s)": limits.bytes_per_second() / 1e9}
        sections["limits"] |= {f"{name} (GOP/s)": limits.operations_per_second(name) / 1e9 for name in limits.cores()}
        for case in cases():
            status.update(case.name)
            results += race(case, rounds)
        if Suite.schedules in suites:
            status.update("Random shapes")
            sections["auto's time over the best fixed schedule's"] = schedules.regret(200, rounds)
            sections |= {
                f"mean utilisation of {workers} workers": schedules.utilisation(workers, 1000) for workers in (32, 132)
            }
        if Suite.startup in suites:
            sections["startup"] = startup.measure()
    if as_json:
        print(json.dumps(sections | {"results": [asdict(result) for result in results]}, indent=1))
        return
    for title, values in sections.items():
        out.rule(title, align="left")
        out.print(facts(values))
    if results:
        out.rule("results", align="left")
        out.print(table(results))
