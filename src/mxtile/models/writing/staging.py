"""Putting a checkpoint in its folder whole or not at all, however the writer ends.

The files are written in a scratch folder, which the writer holds a lock on. It lies beside a destination that does not
exist yet, and inside one that does, because that may be a mount point. The system releases the lock when a process
dies, so the next writer can tell an abandoned scratch folder from a live one.

Files cannot all be replaced at once. So config.json leaves first and arrives last, and the folder is no checkpoint in
between. A journal of the moves lets this writer or the next take them back.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from mxtile.models.writing.folders import write_json

SCRATCH = ".mxtile-partial"
_CONFIG = "config.json"
_NEW = "new"
_OLD = "old"
_JOURNAL = "journal.json"
_LOCK = "lock"


def _inside(out: Path) -> Path:
    return out / SCRATCH


def _beside(out: Path) -> Path:
    return out.parent / f".{out.name}{SCRATCH}"


def _move(name: str, source: Path, target: Path) -> None:
    (target / name).parent.mkdir(parents=True, exist_ok=True)
    (source / name).rename(target / name)


def _take_back(scratch: Path, out: Path) -> None:
    """Undo the moves of a replacement that did not finish. This can itself be interrupted, and run again."""
    journal = json.loads((scratch / _JOURNAL).read_bytes())
    for name in journal["arriving"]:
        if not os.path.lexists(scratch / _NEW / name) and os.path.lexists(out / name):
            _move(name, out, scratch / _NEW)
    for name in reversed(journal["leaving"]):
        if os.path.lexists(scratch / _OLD / name):
            _move(name, scratch / _OLD, out)


def _clear(scratch: Path, out: Path) -> None:
    """Empty a scratch folder, once the destination needs nothing from it."""
    if (scratch / _JOURNAL).exists() and not os.path.lexists(out / _CONFIG):
        _take_back(scratch, out)
    (scratch / _JOURNAL).unlink(missing_ok=True)
    for path in scratch.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        elif path.name != _LOCK:
            path.unlink()


@contextmanager
def _claimed(scratch: Path, out: Path) -> Iterator[None]:
    """Hold an empty scratch folder, and remove it afterwards."""
    if scratch.is_symlink():
        raise FileExistsError(f"{scratch} is a link, where mxtile needs a folder of its own")
    lock = FileLock(scratch / _LOCK, timeout=0)
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise BlockingIOError(f"another process is writing {out}; wait for it, or choose another folder") from None
    except OSError as error:
        raise type(error)(f"cannot write {out}: {error.strerror or error}") from error
    try:
        _clear(scratch, out)
        yield
    finally:
        try:
            _clear(scratch, out)
            (scratch / _LOCK).unlink(missing_ok=True)
        finally:
            lock.release()
        with suppress(OSError):  # Another writer may have claimed it already.
            scratch.rmdir()


def recover(out: Path) -> None:
    """Undo and remove what a killed writer left of its work on `out`. Raise if that writer is alive."""
    out = out.resolve()
    for scratch in (_beside(out), _inside(out)):
        if scratch.is_dir():
            with _claimed(scratch, out):
                pass


def _flush(path: Path) -> None:
    """Wait until a file is on the disk. Some file systems report that they are full only now."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _arrivals(new: Path, out: Path, leaving: set[Path]) -> Iterator[Path]:
    """Yield what to move from `new`. A folder that stays in `out` is added to, so that it keeps its other files."""
    for path in sorted(new.iterdir()):
        target = out / path.name
        if path.is_dir() and target.is_dir() and not target.is_symlink() and target not in leaving:
            yield from _arrivals(path, target, leaving)
        else:
            yield path


def _replace_files(scratch: Path, out: Path, stale: Iterable[Path]) -> None:
    new = scratch / _NEW
    outgoing = set(stale)
    arriving = [str(path.relative_to(new)) for path in _arrivals(new, out, outgoing)]
    outgoing.update(out / name for name in arriving if os.path.lexists(out / name))
    leaving = [str(path.relative_to(out)) for path in sorted(outgoing)]
    leaving.sort(key=lambda name: name != _CONFIG)
    arriving.sort(key=lambda name: name == _CONFIG)

    draft = scratch / f"{_JOURNAL}.draft"
    write_json(draft, {"leaving": leaving, "arriving": arriving})
    _flush(draft)
    draft.rename(scratch / _JOURNAL)
    for name in leaving:
        _move(name, out, scratch / _OLD)
    for name in arriving:
        _move(name, new, out)


@contextmanager
def staged(out: Path, find_stale: Callable[[Path], Iterable[Path]]) -> Iterator[Path]:
    """Yield an empty folder to write a checkpoint in, and then move its files to `out`.

    If `out` exists by then, `find_stale` is called with it. It returns the files to remove besides those that are
    replaced, or raises to leave the folder as it is.
    """
    out = out.resolve()
    recover(out)
    scratch = _inside(out) if out.is_dir() else _beside(out)
    with _claimed(scratch, out):
        new = scratch / _NEW
        new.mkdir()
        yield new
        for path in new.rglob("*"):
            if path.is_file():
                _flush(path)
        if out.exists():
            _replace_files(scratch, out, find_stale(out))
        else:
            new.rename(out)
