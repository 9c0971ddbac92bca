import json
from collections.abc import Iterator
from dataclasses import asdict
from enum import StrEnum
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from mxtile.bench import limits, moe, products, schedules, sweep
from mxtile.bench.kt import KINDS
from mxtile.bench.model.llama_bench import IkLlamaCpp, LlamaBench, LlamaCpp
from mxtile.bench.race import Case, Result, race
from mxtile.bench.workload import LAYER_CHOICES, LAYERS, sizes_of
from mxtile.cli import options
from mxtile.cli.console import err, facts, out, timings
from mxtile.cli.info import describe
from mxtile.formats import FORMATS, get_format


class Suite(StrEnum):
    moe = "moe"
    int8 = "int8"
    linear = "linear"
    plain = "plain"
    grouped = "grouped"
    quantize = "quantize"
    schedules = "schedules"
    startup = "startup"
    sweep = "sweep"
    model = "model"
    load = "load"
    parallel = "parallel"
    gpu = "gpu"


# These have a module whose `measure` returns tables of facts.
_MEASURED = Suite.schedules, Suite.startup, Suite.model, Suite.load, Suite.parallel, Suite.gpu
_LAYER_SUITES = Suite.moe, Suite.sweep
_SUITES_BY_OPTION = {
    "layer": (Suite.moe,),
    "tokens": (Suite.moe,),
    "format": _LAYER_SUITES,
    "operator": (Suite.sweep,),
    "seed": (Suite.sweep,),
    "model": (Suite.model,),
    "depth": (Suite.model,),
    "gguf": (Suite.model,),
    "ik_bench": (Suite.model,),
    "llama_bench": (Suite.model,),
    "shape": (Suite.int8, Suite.linear, Suite.plain, Suite.grouped, Suite.quantize),
    "ik": _LAYER_SUITES,
    "llama_cpp": _LAYER_SUITES,
    "kt": _LAYER_SUITES,
}
_FORMATS_BY_ENGINE = {"ik": ["mxfp4"], "llama_cpp": ["mxfp4"], "kt": list(KINDS)}


def _refuse_idle_options(
    context: typer.Context, suites: list[Suite], formats: list[str] | None, operators: list[str] | None
) -> None:
    for option, users in _SUITES_BY_OPTION.items():
        if not set(suites) & set(users):
            options.refuse_given(context, [option], f"applies only to these suites: {', '.join(users)}")
    if Suite.moe not in suites and operators and "moe" not in operators:
        options.refuse_given(context, _FORMATS_BY_ENGINE, "times MoE layers, so it needs --operator moe")
    timed = formats or (FORMATS if Suite.sweep in suites else ["mxfp4"])
    for option, known in _FORMATS_BY_ENGINE.items():
        if not set(timed) & set(known):
            options.refuse_given(context, [option], f"applies only to these formats: {', '.join(known)}")


def _shape(text: str) -> tuple[int, int]:
    n, _, k = text.partition(",")
    if not (n.isdecimal() and k.isdecimal() and min(int(n), int(k)) >= 256):
        raise ValueError(f"--shape must be N,K with both at least 256, got {text!r}")
    return int(n), int(k)


def _folder(engine: str) -> Any:
    return typer.Option(exists=True, file_okay=False, help=f"Also time {engine} from this folder.")


def _file(help: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, help=help)


def _model_peers(gguf: Path | None, ik_bench: Path | None, llama_bench: Path | None) -> list[LlamaBench]:
    if gguf is None:
        if ik_bench or llama_bench:
            raise ValueError("llama-bench needs the model as a GGUF file; give --gguf")
        return []
    peers: list[LlamaBench] = []
    if ik_bench:
        peers.append(IkLlamaCpp(ik_bench, gguf))
    if llama_bench:
        peers.append(LlamaCpp(llama_bench, gguf))
    if not peers:
        raise ValueError("--gguf is the file that the peers run; give --ik-bench or --llama-bench")
    return peers


def bench(
    context: typer.Context,
    suites: Annotated[
        list[Suite] | None, typer.Argument(help="What to time; moe by default.", show_default=False)
    ] = None,
    layer: Annotated[list[str] | None, typer.Option(help=f"{LAYER_CHOICES}.")] = None,
    tokens: Annotated[list[int] | None, typer.Option(min=1, help="1, 16 and 512 by default.")] = None,
    format: Annotated[list[str] | None, typer.Option(help="mxfp4 by default, and all for the sweep.")] = None,
    operator: Annotated[list[str] | None, typer.Option(help=f"To sweep: {', '.join(sweep.OPERATORS)}.")] = None,
    seed: Annotated[int, typer.Option(help="Of the sweep's shapes.")] = 0,
    model: Annotated[str, typer.Option(help="For the model suite.")] = "ibm-granite/granite-3.1-1b-a400m-instruct",
    depth: Annotated[int, typer.Option(min=1, help="Tokens in the model suite's long prompt.")] = 4096,
    gguf: Annotated[Path | None, _file("The same model as a GGUF file, for llama-bench.")] = None,
    ik_bench: Annotated[Path | None, _file("Race the model against this llama-bench of ik_llama.cpp.")] = None,
    llama_bench: Annotated[Path | None, _file("Race the model against this llama-bench of llama.cpp.")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="N,K of the dense products.")] = None,
    ik: Annotated[Path | None, _folder("ik_llama.cpp's libggml.so")] = None,
    llama_cpp: Annotated[Path | None, _folder("llama.cpp's libggml-cpu.so")] = None,
    kt: Annotated[Path | None, _folder("kt-kernel's unpacked wheel")] = None,
    rounds: Annotated[int | None, typer.Option(min=1, help="9 by default, and 3 for the model suite.")] = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Chart the results in this new image file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Time mxtile beside its peers and this machine's limits. Options that take a list can be repeated."""
    suites, layers, sizes = suites or [Suite.moe], layer or list(LAYERS)[:3], tokens or [1, 16, 512]
    shapes = [_shape(text) for text in shape] if shape else products.SHAPES
    for name in format or ():
        get_format(name, argument="--format")
    if unknown := set(operator or ()) - set(sweep.OPERATORS):
        raise ValueError(f"--operator must be one of {', '.join(sweep.OPERATORS)}; got {unknown.pop()!r}")
    _refuse_idle_options(context, suites, format, operator)
    for name in layers:
        sizes_of(name)
    if plot and set(suites) <= set(_MEASURED) - {Suite.schedules}:
        raise ValueError(f"--plot charts timings beside peers, and {suites[0]} gives only a table")
    if plot:
        from mxtile.cli.drawing import chart, check_target

        check_target(plot)

    model_settings = {"model": model, "depth": depth, "peers": _model_peers(gguf, ik_bench, llama_bench)}
    model_rounds = rounds or 3
    rounds = rounds or 9

    def engines(format: str) -> moe.Peers:
        return moe.engines(format, max(*sizes, *sweep.TOKENS), ik, llama_cpp, kt)

    def cases() -> Iterator[Case]:
        for suite in suites:
            if suite == Suite.moe:
                for name, each in product(layers, format or ["mxfp4"]):
                    yield from moe.cases(name, each, sizes, engines(each))
            elif suite == Suite.sweep:
                yield from sweep.Sweep(seed, engines).cases(operator or sweep.OPERATORS, format or list(FORMATS))
            elif suite == Suite.schedules:
                yield from schedules.long_k()
            elif suite not in _MEASURED:
                yield from getattr(products, suite)(shapes)

    results: list[Result] = []
    sections: dict[str, Any] = {"machine": describe()}
    with torch.no_grad(), err.status("Measuring limits") as status:
        sections["limits"] = limits.measure(rounds)
        for case in cases():
            status.update(case.name)
            results += race(case, rounds)
        for suite in (suite for suite in suites if suite in _MEASURED):
            status.update(suite)
            measure = import_module(f"mxtile.bench.{suite}").measure
            sections |= measure(model_rounds, **model_settings) if suite == Suite.model else measure(rounds)
    if plot:
        chart(results, plot)
    if as_json:
        print(json.dumps(sections | {"results": [asdict(result) for result in results]}, indent=1))
        return
    for title, values in sections.items():
        out.rule(title, align="left")
        out.print(facts(values))
    if results:
        out.rule("results", align="left")
        out.print(timings(results))
