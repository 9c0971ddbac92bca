"""The `mxtile` command."""

import mmap
import os
import sys
import warnings
from typing import Any, NoReturn

import typer

from mxtile.cli import console, failures

_INTERRUPTED = 130
_RESERVE = 4 << 20  # bytes of address space, given back on a failure so that there is room to report it


def _run(arguments: list[str]) -> None:
    """Parse the arguments and run their command.

    Calling the app itself would turn a broken pipe or an early end of file into an exit without a cause.
    """
    from mxtile.cli.app import app  # It loads the compiler, which can fail for want of memory.

    command = typer.main.get_command(app)
    with command.make_context("mxtile", arguments) as context:
        command.invoke(context)
    sys.stdout.flush()


def _show_warning(message: Warning | str, *origin: Any) -> None:
    console.report(f"warning: {message}")


def _abandon_unwritable_output() -> None:
    """Keep Python from reporting a closed pipe or a full disk a second time, when it flushes at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> NoReturn:
    """Run the command line, and report any failure in one line."""
    if sys.stdout is None:
        console.report("standard output is closed")
        sys.exit(1)
    try:
        with mmap.mmap(-1, _RESERVE), warnings.catch_warnings():
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            _run(sys.argv[1:])
    except typer.Exit as stop:
        sys.exit(stop.exit_code)
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except SystemExit:
        raise
    except BaseException as error:  # A panic in a library that is written in Rust is no `Exception`.
        if os.environ.get("MXTILE_TRACEBACK") == "1":
            console.report_traceback(error)
        if cause := failures.describe(error):  # A bare `mxtile` has shown the help instead.
            console.report(cause)
        _abandon_unwritable_output()
        sys.exit(2 if failures.is_usage_error(error) else 1)
    sys.exit(0)
