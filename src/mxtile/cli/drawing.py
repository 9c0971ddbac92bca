"""Pictures of plans and of benchmarks."""

from itertools import accumulate
from pathlib import Path
from typing import Any

from mxtile.bench.race import Result
from mxtile.schedule import Plan
from mxtile.schedule.cost import item_cycles

try:
    from matplotlib import colormaps
    from matplotlib.collections import PatchCollection
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle
except ImportError as error:
    raise ImportError("--plot needs matplotlib: install mxtile with its plot extra") from error

_MOST_ITEMS = 50_000


def check_target(path: Path) -> None:
    """Before the work that the picture would show."""
    if path.exists():
        raise FileExistsError(f"{path} already exists")
    if not path.parent.is_dir() or path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must be a .png, .svg or .pdf file in a folder that exists, got {path}")


def _colour(worker: int, workers: int) -> Any:
    return (
        colormaps["tab10" if workers <= 10 else "tab20"](worker)
        if workers <= 20
        else colormaps["turbo"](worker / workers)
    )


def _tile_map(axes: Any, plan: Plan) -> None:
    """A tile that is cut along K shows its parts as stripes, first to last from the left."""
    shape, boxes, colours = plan.shape, [], []
    labelled = sum(map(len, plan.items)) <= 120
    for worker, items in enumerate(plan.items):
        for item in items:
            x, width = item.column + item.columns * item.k / shape.k, item.columns * item.depth / shape.k
            y = item.batch * shape.m + item.row
            boxes.append(Rectangle((x, y), width, item.rows))
            colours.append(_colour(worker, len(plan.items)))
            if labelled and width > shape.n / 40:
                axes.text(
                    x + width / 2, y + item.rows / 2, str(worker), ha="center", va="center", fontsize=8, color="white"
                )
    axes.add_collection(
        PatchCollection(boxes, facecolors=colours, edgecolors="white", linewidths=1.0 if labelled else 0.2)
    )
    axes.set(xlim=(0, shape.n), ylim=(shape.m * shape.batch, 0), xlabel="N", ylabel="M")


def _timelines(axes: Any, plan: Plan, unit: float) -> None:
    for worker, items in enumerate(plan.items):
        lengths = [item_cycles(plan.device, item.rows, item.columns, item.depth) / unit for item in items]
        bars = list(zip(accumulate(lengths, initial=0), lengths))
        axes.broken_barh(
            bars, (worker - 0.4, 0.8), facecolors=_colour(worker, len(plan.items)), edgecolors="white", linewidths=0.8
        )
    axes.set(ylim=(len(plan.items) - 0.5, -0.5), xlabel="predicted time", ylabel="worker")
    axes.yaxis.get_major_locator().set_params(integer=True)


def draw(plans: dict[str, Plan], path: Path) -> None:
    if any(sum(map(len, plan.items)) > _MOST_ITEMS for plan in plans.values()):
        raise ValueError(f"--plot draws at most {_MOST_ITEMS} work items")
    figure = Figure((11, 3.2 * len(plans)), layout="constrained")
    grid = figure.subplots(len(plans), 2, sharex="col", squeeze=False)
    for (name, plan), (left, right) in zip(plans.items(), grid):
        _tile_map(left, plan)
        _timelines(right, plan, min(each.cycles for each in plans.values()))
        left.set_title(f"{name}: tiles by worker", loc="left")
        right.set_title(f"{plan.utilisation:.0%} utilisation", loc="left")
    figure.savefig(path, dpi=100)


def chart(results: list[Result], path: Path) -> None:
    """A panel for each piece of work, with each contender in the best of its modes."""
    panels: dict[str, dict[str, Result]] = {}
    for result in sorted(results, key=lambda r: r.ratio):
        panels.setdefault(result.case, {}).setdefault(result.contender.partition(",")[0], result)
    figure = Figure((10, 1.7 * -(-len(panels) // 3)), layout="constrained")
    for i, case in enumerate(dict.fromkeys(result.case for result in results)):
        axes, best = figure.add_subplot(-(-len(panels) // 3), 3, i + 1), panels[case]
        colours = ["tab:blue" if name == "mxtile" else "darkgray" for name in best]
        bars = axes.barh(list(best), [1 / r.ratio for r in best.values()], color=colours)
        axes.bar_label(bars, [f"{r.ms:.3g} ms" for r in best.values()], padding=3)
        axes.set(xticks=[], xlabel="speed", xmargin=0.35, frame_on=False)
        axes.set_title(case, loc="left", fontsize=10)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    figure.savefig(path, dpi=100)
