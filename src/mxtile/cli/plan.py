from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.table import Table

from mxtile import schedule
from mxtile.cli.console import out, size
from mxtile.cpu.matmul import device_for
from mxtile.formats import get_format
from mxtile.schedule import Plan
from mxtile.schedule.options import NAMED


def _summary(p: Plan) -> str:
    t = p.tiling
    tile = f"{min(t.tile_m, p.shape.m)}×{min(t.tile_n, t.n)}"
    text = f"{t.tiles} tile{'s' * (t.tiles > 1)} of up to {tile}, in {p.schedule.order} order"
    parts = f"{t.parts_k} parts along K" if t.parts_k > 1 else f"{t.parts_m}×{t.parts_n} parts"
    return text + (f"; {'all' if t.cut == t.tiles else f'the last {t.cut}'} cut into {parts}" if t.cut else "")


def plan(
    m: Annotated[int, typer.Argument(min=1)],
    n: Annotated[int, typer.Argument(min=1)],
    k: Annotated[int, typer.Argument(min=1)],
    workers: Annotated[int | None, typer.Option(min=1, help="PyTorch's threads by default.")] = None,
    format: Annotated[str, typer.Option(help="Of the packed weights.")] = "mxfp4",
    batch: Annotated[int, typer.Option(min=1)] = 1,
    plot: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Draw the tiles and timelines in this new image file.")
    ] = None,
) -> None:
    """Show how this processor would schedule an M × N × K product, beside the alternatives."""
    if plot:
        from mxtile.cli.drawing import check_target, draw

        check_target(plot)
    device, workers = device_for(get_format(format, argument="--format"), k), workers or torch.get_num_threads()
    plans = {name: schedule.plan(m, n, k, workers, name, batch, device) for name in ("auto", *NAMED)}
    out.print(f"{m}×{n}×{k} on {workers} workers. auto chooses {_summary(plans['auto'])}.")
    out.line()
    table = Table("schedule", box=None, pad_edge=False)
    for name in ("items", "utilisation", "bytes moved", "workspace", "predicted time"):
        table.add_column(name, justify="right")
    for name, p in plans.items():
        figures = (
            f"{p.utilisation:.1%}",
            size(p.bytes_moved),
            size(p.workspace),
            f"{p.cycles / plans['auto'].cycles:.2f}×",
        )
        table.add_row(name, str(sum(map(len, p.items))), *figures)
    out.print(table)
    if plot:
        draw({name: plans[name] for name in ("data_parallel", "auto")}, plot)
        out.line()
        out.print(f"Drawn in {plot}")
