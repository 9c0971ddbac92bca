"""The list of commands, and the parsing that they share."""

from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand

from mxtile.cli.bench import bench
from mxtile.cli.compare import compare
from mxtile.cli.demo import demo
from mxtile.cli.info import info
from mxtile.cli.plan import plan
from mxtile.cli.quantize import quantize
from mxtile.cli.run import run


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse a repeated option that takes one value. Typer would keep the last, and drop the others."""
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for parameter, times in Counter(given).items():
            if times > 1 and not parameter.multiple:
                ctx.fail(f"{parameter.opts[0]} takes one value, and was given {times} times")
        return super().parse_args(ctx, args)


app = typer.Typer(
    help="Quantized matrix products and fused MoE layers for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
)
for _command in (demo, run, quantize, compare, plan, bench, info):
    app.command(cls=_Command)(_command)
