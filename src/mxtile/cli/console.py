"""Where commands print. Text that came from users or models is never read as markup."""

from collections.abc import Mapping

from rich.console import Console
from rich.table import Table

out = Console(markup=False, emoji=False, highlight=False)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)


def facts(values: Mapping[str, object]) -> Table:
    table = Table("", "", show_header=False, box=None, pad_edge=False)
    table.columns[0].style, table.columns[1].overflow = "bold", "fold"
    for name, value in values.items():
        table.add_row(name, f"{value:.4g}" if isinstance(value, float) else str(value))
    return table


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
