"""The list of commands."""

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
)
for _command in (demo, run, quantize, compare, plan, bench, info):
    app.command()(_command)
