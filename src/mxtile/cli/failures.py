"""From an exception to the cause that a command reports."""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from mxtile.cli.console import size

if sys.platform != "win32":
    import resource  # Once memory has run out, it could not be loaded.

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
    if isinstance(error, SystemError):  # This is what C code that does not report a failed allocation leads to.
        return _address_space_limit() is not None
    # A ValueError may quote a file, whose text proves nothing.
    return not isinstance(error, ValueError) and bool(_NO_MEMORY.search(str(error)))


def _address_space_limit() -> int | None:
    if sys.platform == "win32":
        return None
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def _about_the_limit() -> str:
    limit = _address_space_limit()
    return "" if limit is None else f" (ulimit -v allows {size(limit)} of address space)"


def _describe_out_of_memory(error: BaseException) -> str:
    cause = "out of memory"
    if requested := _REQUESTED_BYTES.search(str(error)):
        cause += f": could not allocate {size(int(requested[1]))}"
    elif detail := str(error).removeprefix("out of memory").lstrip(": "):
        cause += f": {detail}"
    return cause + _about_the_limit()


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
    return f"{name}: {message or 'no message'} (MXTILE_TRACEBACK=1 shows where){_about_the_limit()}"


@contextmanager
def _standard_error_discarded() -> Iterator[None]:
    descriptor = 2
    saved = os.dup(descriptor)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        os.dup2(saved, descriptor)
        os.close(saved)


@contextmanager
def tokenizer_panics(model: str) -> Iterator[None]:
    """Make an ordinary error of a panic in the tokenizers library, which some damaged files cause.

    Rust prints a backtrace before Python hears of the panic, so standard error is discarded meanwhile. It is kept under
    an address-space limit: there an allocation can fail, and Rust's message as it aborts is the only cause given.
    """
    with ExitStack() as stack:
        if sys.stderr is not None and _address_space_limit() is None:
            stack.enter_context(_standard_error_discarded())
        try:
            yield
        except BaseException as error:
            if type(error).__name__ != "PanicException":  # No module exports its class.
                raise
            raise ValueError(f"the tokenizer of {model} fails: {error}") from error
