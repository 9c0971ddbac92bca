"""Where commands print.

Text may come from files or from a model. So it is never read as markup, and its control characters are shown as
escapes such as `\\x1b`. That includes a newline, with which a name could forge a line: print a blank one with
`out.line()`.
"""

import errno
import os
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

if TYPE_CHECKING:
    from mxtile.bench.race import Result

_CONTROL = re.compile(
    r"[\x00-\x1f\x7f-\x9f"  # C0, delete and C1
    r"\u2028\u2029"  # line and paragraph separators
    r"\u202a-\u202e\u2066-\u2069"  # these reorder the text around them
    r"\ud800-\udfff]"  # surrogates, which Python may write as raw bytes
)
_LONGEST_REPORT = 2000  # characters; an error may quote a value of any length


def printable(text: str, keep: str = "") -> str:
    """Return the text with an escape in place of each control character that is not in `keep`."""

    def escape(match: re.Match[str]) -> str:
        character = match[0]
        return character if character in keep else character.encode("unicode_escape").decode()

    return _CONTROL.sub(escape, text)


class _LiteralConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Rich passes every string through here, whether it is printed alone or as a table's cell."""
        return super().render_str(printable(text), **options)

    def on_broken_pipe(self) -> None:
        """Raise, where Rich would exit without saying why."""
        self.quiet = True
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


out = _LiteralConsole(markup=False, emoji=False, highlight=False)
err = _LiteralConsole(markup=False, emoji=False, highlight=False, stderr=True)


def stream(text: str) -> None:
    """Write a piece of a model's answer at once, with its newlines and tabs."""
    sys.stdout.write(printable(text.replace("\r\n", "\n"), keep="\n\t"))
    sys.stdout.flush()


def _write_error(text: str) -> None:
    """Write to standard error without Rich, which may import more when there is no memory left for it."""
    if sys.stderr is not None:
        sys.stderr.write(text)


def report(message: str) -> None:
    """Write a failure or a warning as one line."""
    line = " ".join(message.split())
    if len(line) > _LONGEST_REPORT:
        half = _LONGEST_REPORT // 2
        line = f"{line[:half]} ... {line[-half:]}"
    _write_error(f"mxtile: {printable(line)}\n")


def report_traceback(error: BaseException) -> None:
    _write_error(printable("".join(traceback.format_exception(error)), keep="\n"))


def facts(values: Mapping[str, object]) -> Table:
    table = Table("", "", show_header=False, box=None, pad_edge=False)
    table.columns[0].style, table.columns[1].overflow = "bold", "fold"
    for name, value in values.items():
        table.add_row(name, f"{value:.4g}" if isinstance(value, float) else str(value))
    return table


def timings(results: Sequence["Result"]) -> Table:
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
