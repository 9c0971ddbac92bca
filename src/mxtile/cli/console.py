"""Where commands print. Text that came from users or models is never read as markup."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table

from mxtile.bench.race import Result

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def facts(values: Mapping[str, object]) -> Table:
    table = Table("", "", show_header=False, box=None, pad_edge=False)
    table.columns[0].style, table.columns[1].overflow = "bold", "fold"
    for name, value in values.items():
        table.add_row(name, f"{value:.4g}" if isinstance(value, float) else str(value))
    return table


def timings(results: Sequence[Result]) -> Table:
    table = Table(box=None, pad_edge=False)
    for name in ("work", "contender", "ms", "time", "GOP/s", "of the limit", "error"):
        table.add_column(name, justify="left" if name in ("work", "contender") else "right", overflow="fold")
    for previous, r in zip([None, *results], results):
        first = previous is None or previous.case != r.case
        table.add_row(
            r.case if first else "",
            r.contender,
            f"{r.ms:.3f}" if r.ms < 10 else f"{r.ms:.1f}",
            f"{r.ratio:.2f}×",
            f"{r.gops:.0f}" if r.gops else "",
            f"{r.of_limit:.0%} {r.limit}" if r.of_limit else "",
            f"{r.error:.4f}" if r.error else "",
            style="bold" if first else None,
        )
    return table


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
