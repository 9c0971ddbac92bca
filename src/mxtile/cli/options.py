"""What the commands for models have in common."""

import logging
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich.progress import track

from mxtile.cli.console import err
from mxtile.gpu.verdicts import FallbackWarning
from mxtile.models import require_transformers
from mxtile.models.recipe import Recipe, usable_device

Model = Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face Hub.", show_default=False)]
Quantize = Annotated[str | None, typer.Option(help="Quantize float experts to this format.")]
Dense = Annotated[str | None, typer.Option(help="Quantize float dense layers and the output head to this format.")]
Rule = Annotated[str, typer.Option(help="How MX scales are picked: floor, ceil or mse.")]
Inputs = Annotated[str, typer.Option(help="What products quantize their inputs to: a format, auto or none.")]
Dtype = Annotated[str, typer.Option(help="Of activations and float weights: bfloat16, float16, float32 or auto.")]
Device = Annotated[str, typer.Option(help="Where the model runs, such as cuda.")]
ExpertsDevice = Annotated[str | None, typer.Option(help="Keep the experts here instead, such as cpu.")]
Trust = Annotated[bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")]


def unless_none(name: str | None) -> str | None:
    return None if name == "none" else name


def refuse_given(context: typer.Context, names: Collection[str], reason: str) -> None:
    """Raise if the user gave any of these parameters, even at its default value, where it would have no effect."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name in names and source is not None and source.name == "COMMANDLINE":
            raise ValueError(f"{parameter.opts[0]} {reason}")


def arguments_for(recipe: Recipe) -> dict[str, Any]:
    """Return the arguments with which `from_pretrained` follows a recipe."""
    return {"quantize": recipe.experts, "dense": recipe.dense, "rule": recipe.rule, "input_format": recipe.input_format}


def placement(device: str, experts_device: str | None) -> dict[str, Any]:
    """Arguments for `from_pretrained`."""
    return {
        "device_map": None if (where := usable_device("--device", device)).type == "cpu" else where,
        "experts_device": None if experts_device is None else usable_device("--experts-device", experts_device),
    }


@contextmanager
def quietly() -> Iterator[None]:
    """Send the progress of transformers to Rich, and its warnings and logs, which quote files raw, nowhere."""
    require_transformers()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("always", FallbackWarning)
            from transformers.utils.logging import set_tqdm_hook

            def bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                if not args or not isinstance(args[0], Iterable):
                    return factory(*args, **kwargs)
                return track(args[0], kwargs.get("desc", ""), console=err, transient=True, disable=not err.is_terminal)

            previous = set_tqdm_hook(bar)
            try:
                yield
            finally:
                set_tqdm_hook(previous)
    finally:
        logging.disable(logging.NOTSET)
