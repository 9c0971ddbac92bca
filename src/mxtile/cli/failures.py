"""From an exception to the cause that a command reports."""

import errno
import os
import re
import sys
from collections.abc import Iterator

import torch

from mxtile.cli.console import size

# Libraries that are written in C++ or Rust report a lack of memory as a general error, with one of these texts.
_NO_MEMORY = re.compile(
    "|".join(
        [
            os.strerror(errno.ENOMEM),  # mmap
            "can't allocate memory",  # PyTorch's allocator
            "could not allocate memory",
            "not enough memory",
            "out of memory",
            "bad_alloc",
            "failed to map segment from shared object",  # the dynamic loader
            "cannot map zero-fill pages",
            "can't start new thread",  # no room for its stack
        ]
    ),
    re.IGNORECASE,
)
_REQUESTED_BYTES = re.compile(r"(?:allocate|mmap) (\d+) bytes")
# These are raised on purpose, with a message that stands on its own.
_EXPECTED = (ValueError, OSError, ImportError, NotImplementedError)


def is_usage_error(error: BaseException) -> bool:
    """Return whether Typer refused the arguments. Its versions share no public class for that."""
    return hasattr(error, "format_message")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    # A ValueError may quote a file, whose text proves nothing.
    return not isinstance(error, ValueError) and bool(_NO_MEMORY.search(str(error)))


def _address_space_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def _describe_out_of_memory(error: BaseException) -> str:
    cause = "out of memory"
    if requested := _REQUESTED_BYTES.search(str(error)):
        cause += f": could not allocate {size(int(requested[1]))}"
    elif detail := str(error).removeprefix("out of memory").lstrip(": "):
        cause += f": {detail}"
    if limit := _address_space_limit():
        cause += f" (ulimit -v allows {size(limit)} of address space)"
    return cause


def describe(error: BaseException) -> str:
    """Return the cause of a failure. A lack of memory is the cause even if another error was made of it."""
    if is_usage_error(error):
        return error.format_message()  # type: ignore[attr-defined]
    if shortages := [each for each in _chain(error) if _is_out_of_memory(each)]:
        return _describe_out_of_memory(shortages[-1])
    if isinstance(error, BrokenPipeError):
        return "the output was closed before all of it was written (broken pipe)"
    message = str(error).strip()
    if isinstance(error, _EXPECTED) and message:
        return message
    name = type(error).__name__
    return f"{name}: {message or 'no message'} (MXTILE_TRACEBACK=1 shows where)"
