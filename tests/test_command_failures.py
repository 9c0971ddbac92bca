"""Any failure of a command is one line, and nothing that it prints can drive a terminal."""

import errno
import importlib
import json
import mmap
import os
import subprocess
import sys
import unicodedata
import warnings

import numpy as np
import pytest
import torch

from mxtile.cli import console

HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b31m\r\x08\x00\x7f\u202e\udc9bz"
ESCAPED = r"a\x1b]0;title\x07\x1b[2J\x9b31m\r\x08\x00\x7f\u202e\udc9bz"


def controls_in(text):
    return {character for character in text if unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")}


importlib.import_module("mxtile.cli.app")  # now, or the commands would keep whatever a test has patched


@pytest.fixture
def failing(command, monkeypatch):
    """Runs `mxtile info` with an action in place of its work, and gives its one line."""

    def run(action):
        monkeypatch.setattr("mxtile.cli.info.describe", action)
        code, out, err = command("info")
        assert (code, out) == (1, "") and err.startswith("mxtile: ") and err.count("\n") == 1, err
        assert controls_in(err) == {"\n"}
        return err

    return run


def raising(error):
    def action():
        raise error

    return action


def wrapped_shortage():
    try:
        torch.empty(1 << 60, dtype=torch.uint8)
    except RuntimeError as error:
        raise ValueError("config.json describes no model") from error


@pytest.mark.parametrize(
    "action",
    [
        lambda: torch.empty(1 << 60, dtype=torch.uint8),
        lambda: np.empty(1 << 60, np.uint8),
        lambda: bytearray(1 << 60),
        lambda: mmap.mmap(-1, 1 << 60),
        wrapped_shortage,
        raising(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation.")),
        raising(RuntimeError("unable to mmap 4096 bytes from file <model>: Cannot allocate memory (12)")),
        raising(ImportError("libllvmlite.so: failed to map segment from shared object")),
    ],
)
def test_a_lack_of_memory_is_called_that(action, failing):
    assert failing(action).startswith("mxtile: out of memory")


class Panic(BaseException):
    pass


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (KeyError("rope_type"), "KeyError: 'rope_type'"),
        (RuntimeError("first\n\tsecond"), "RuntimeError: first second"),
        (AssertionError(), "AssertionError"),
        (ValueError(), "ValueError"),
        (EOFError("Ran out of input"), "Ran out of input"),
        (Panic("no entry found for key"), "no entry found for key"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left"),
        (ValueError("unknown model_type 'out of memory'"), "mxtile: unknown model_type"),
        (ValueError(f"no layer takes {HOSTILE}"), ESCAPED.replace(r"\r", " ")),
        (ValueError("got " + "x" * 10**6 + ", which is too long"), "which is too long"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_error_is_one_short_line_with_its_cause(error, cause, failing):
    line = failing(raising(error))
    assert cause in line and len(line) < 2100


def test_a_traceback_can_be_asked_for(command, monkeypatch):
    monkeypatch.setenv("MXTILE_TRACEBACK", "1")
    monkeypatch.setattr("mxtile.cli.info.describe", raising(RuntimeError(HOSTILE)))
    code, _, err = command("info")
    assert code == 1 and "Traceback" in err and controls_in(err) == {"\n"}


def test_tables_and_warnings_show_control_characters_as_escapes(command, monkeypatch):
    def describe():
        warnings.warn(f"beware\nof {HOSTILE}", stacklevel=1)
        return {"name\nforged": HOSTILE}

    monkeypatch.setattr("mxtile.cli.info.describe", describe)
    code, out, err = command("info")
    assert code == 0 and controls_in(out + err) == {"\n"}
    assert out.splitlines()[0].split() == [r"name\nforged", ESCAPED]
    assert err.startswith("mxtile: warning: beware of a") and err.count("\n") == 1


def test_an_answer_keeps_its_newlines_tabs_and_letters(capsys):
    letters = "né 猫 👩\u200d🚀 می\u200cخواهم \\x1b"
    console.stream(f"{letters}\n\t{HOSTILE}\r\n")
    assert capsys.readouterr().out == f"{letters}\n\t{ESCAPED}\n"


def test_every_control_character_is_escaped():
    assert not controls_in(console.printable("".join(map(chr, range(sys.maxunicode + 1)))))


def test_a_value_from_a_config_cannot_drive_the_terminal(command, tmp_path):
    folder = tmp_path / "model\x1b[2J"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"model_type": HOSTILE}))
    code, out, err = command("info", folder)
    assert code == 1 and controls_in(out + err) == {"\n"} and r"model\x1b[2J" in err


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "wb")


def full_disk():
    if not os.path.exists("/dev/full"):
        pytest.skip("needs /dev/full")
    return open("/dev/full", "wb")


@pytest.mark.parametrize(("output", "cause"), [(closed_pipe, "broken pipe"), (full_disk, "No space left")])
def test_output_that_cannot_be_written_is_reported_once(output, cause):
    with output() as stdout:
        done = subprocess.run(
            [sys.executable, "-m", "mxtile", "info"], stdout=stdout, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and cause in done.stderr, done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("spare", [16, 300], ids=["for the compiler", "for the weights"])
def test_an_address_space_limit_gets_one_line(spare):
    """The limit leaves this many megabytes once PyTorch has been imported."""
    code = f"""
import resource, sys
from mxtile import cli
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + ({spare} << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
sys.argv = ["mxtile", "demo", "--layer", "4096,4096,64,2"]
cli.main()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.count("\n") == 1, done.stderr
    assert done.stderr.startswith("mxtile: out of memory") and "ulimit -v" in done.stderr


def test_help_is_no_failure(command):
    code, out, err = command("run", "--help")
    assert (code, err) == (0, "") and "--max-tokens" in out
    _, out, err = command()
    assert "compare" in out and not err
