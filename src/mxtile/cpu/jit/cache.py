"""Compiled kernels on disk.

An entry's name digests all that its code depends on, so edits and other processors miss instead of loading stale code.
Entries are renamed into place and carry a checksum. Any failure here costs a compilation and nothing more.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

_PACKAGE = Path(__file__).parents[2]
_SOURCES = ("cpu/**/*.py", "formats/*.py", "schedule/*.py", "epilogue.py")
_CHECKSUM = hashlib.sha256().digest_size


def directory() -> Path:
    """Raises RuntimeError for a user with no home."""
    chosen, caches = os.environ.get("MXTILE_CACHE_DIR"), os.environ.get("XDG_CACHE_HOME")
    return Path(chosen or Path(caches or "~/.cache", "mxtile")).expanduser()


@cache
def _toolchain() -> bytes:
    digest = hashlib.sha256(f"{version('numba')} {version('llvmlite')}".encode())
    for path in sorted(path for pattern in _SOURCES for path in _PACKAGE.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.digest()


def key(description: str) -> str:
    return hashlib.sha256(_toolchain() + description.encode()).hexdigest()[:40]


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def load(key: str) -> bytes | None:
    try:
        entry = (directory() / key).read_bytes()
    except (OSError, RuntimeError):
        return None
    code = entry[_CHECKSUM:]
    return code if entry[:_CHECKSUM] == _checksum(key, code) else None


def store(key: str, code: bytes) -> None:
    with suppress(OSError, RuntimeError):
        folder = directory()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as private:
            draft = Path(private, key)
            draft.write_bytes(_checksum(key, code) + code)
            draft.replace(folder / key)
