"""The `mxtile` command."""

import sys

import typer

from mxtile.cli.bench import bench
from mxtile.cli.compare import compare
from mxtile.cli.demo import demo
from mxtile.cli.info import info
from mxtile.cli.plan import plan
from mxtile.cli.quantize import quantize
from mxtile.cli.run import run

app = typer.Typer(
    help="Quantized matrix products and fused MoE layers for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (demo, run, quantize, compare, plan, bench, info):
    app.command()(_command)


def main() -> None:
    """Whatever is wrong with the input is reported in one line."""
    try:
        sys.exit(app(standalone_mode=False))
    except typer.Abort:
        sys.exit(130)
    except Exception as error:
        usage = hasattr(error, "format_message")
        if not usage and not isinstance(error, ValueError | OSError | ImportError | MemoryError):
            raise
        message = " ".join((error.format_message() if usage else str(error)).split())  # type: ignore[attr-defined]
        if message:
            print(f"mxtile: {message}", file=sys.stderr)
        sys.exit(2 if usage else 1)
