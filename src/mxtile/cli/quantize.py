import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.progress import Progress

from mxtile.cli import options
from mxtile.cli.console import err, out, size
from mxtile.formats import get_format
from mxtile.models.recipe import Recipe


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
    recipe = Recipe.checked(experts, options.unless_none(dense), rule)
    with options.quietly():
        from mxtile.models.writing.conversion import Conversion

        conversion = Conversion(model, folder, recipe, overwrite, trust_remote_code=trust_remote_code)
        width = max(len(output.layer.name) for output in conversion.outputs)
        # An exception removes what was written so far, which a plain termination would leave behind.
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        try:
            with Progress(
                console=err, transient=True, disable=not err.is_terminal, redirect_stdout=out.is_terminal
            ) as bar:
                task = bar.add_task("Quantizing", total=len(conversion.outputs))

                def report(loss: Any) -> None:
                    if loss:
                        out.print(f"{loss.layer:{width}}  {loss.format!s:9}  {loss.error:.4f}", soft_wrap=True)
                    bar.advance(task)

                written = conversion.run(report, int(shard_size * 1e9))
        finally:
            signal.signal(signal.SIGTERM, previous)
    out.print(f"Wrote {size(written)} of weights to {folder}", soft_wrap=True)
