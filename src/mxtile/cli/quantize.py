"""`mxtile quantize`."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.progress import Progress

from mxtile.cli import options
from mxtile.cli.console import err, out, size
from mxtile.formats import get_format
from mxtile.models.recipe import Recipe

if TYPE_CHECKING:
    from mxtile.models.writing.conversion import Conversion, Loss


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn a termination or a closed terminal into an exception, which removes what was written so far."""
    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
                previous = signal.signal(number, lambda received, _: sys.exit(128 + received))
                restore.callback(signal.signal, number, previous)
        yield


def _run(conversion: "Conversion", shard_bytes: int) -> int:
    width = max(len(output.layer.name) for output in conversion.outputs)
    with Progress(console=err, transient=True, disable=not err.is_terminal, redirect_stdout=out.is_terminal) as bar:
        task = bar.add_task("Quantizing", total=len(conversion.outputs))

        def report(loss: "Loss | None") -> None:
            if loss:
                out.print(f"{loss.layer:{width}}  {loss.format!s:9}  {loss.error:.4f}", soft_wrap=True)
            bar.advance(task)

        return conversion.run(report, shard_bytes)


def quantize(
    model: options.Model,
    folder: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write.", show_default=False)],
    format: Annotated[str, typer.Option(help="For the experts; none leaves them as they are.")] = "mxfp4",
    dense: options.Dense = None,
    rule: options.Rule = "floor",
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a checkpoint that is in OUT.")] = False,
    shard_size: Annotated[float, typer.Option(min=1e-9, max=1e6, help="In GB.")] = 2.0,
    trust_remote_code: options.Trust = False,
) -> None:
    """Write a quantized checkpoint, and show each layer's relative error."""
    experts = None if format == "none" else get_format(format, argument="--format")
    dense_format = None if dense is None or dense == "none" else get_format(dense, argument="--dense")
    recipe = Recipe.checked(experts, dense_format, rule)
    with options.quietly(), _exiting_on_signals():
        from mxtile.models.writing.conversion import Conversion

        conversion = Conversion(model, folder, recipe, overwrite, trust_remote_code=trust_remote_code)
        written = _run(conversion, int(shard_size * 1e9))
    out.print(f"Wrote {size(written)} of weights to {folder}", soft_wrap=True)
