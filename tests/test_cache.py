"""Compiled kernels on disk."""

import shutil
from pathlib import Path

from conftest import output_of, python, start_python

import mxtile
from mxtile.cpu import isa

ONES = """
import sys, torch, mxtile
for format in {formats}:
    assert (mxtile.quantize(torch.ones(4, 64), format).dequantize() - 1).abs().max() < 1e-6
print("numba" in sys.modules)
"""


def compiles(formats=("mxfp4",), **options):
    return python(ONES.format(formats=formats), **options) == "True"


def test_racing_writers_then_corruption_then_another_processor(tmp_path):
    orders = [("mxfp4", "int8", "fp8")[i:] + ("mxfp4", "int8", "fp8")[:i] for i in range(4)]
    for writer in [start_python(ONES.format(formats=order), MXTILE_CACHE_DIR=str(tmp_path)) for order in orders]:
        output_of(writer)
    assert not compiles(orders[0], MXTILE_CACHE_DIR=str(tmp_path))

    entries = sorted(tmp_path.iterdir())
    whole = [entry.read_bytes() for entry in entries]
    for i, entry in enumerate(entries):
        entry.write_bytes([b"", whole[i][:-100], whole[i - 1], whole[i][:200] + b"\xcc" * 64 + whole[i][264:]][i % 4])
    assert compiles(orders[0], MXTILE_CACHE_DIR=str(tmp_path))
    assert all(entry.stat().st_size > 200 for entry in entries) and entries == sorted(tmp_path.iterdir())

    if len(isa.supported()) > 1:
        assert compiles(MXTILE_CACHE_DIR=str(tmp_path), MXTILE_ISA="portable")


def test_an_edit_to_a_helper_is_seen(tmp_path):
    copy = shutil.copytree(Path(mxtile.__file__).parent, tmp_path / "mxtile")
    code = "import torch, mxtile; print(mxtile.quantize(torch.ones(1, 32), 'mxfp8').dequantize()[0, 0].item())"
    options = {"cwd": tmp_path, "MXTILE_CACHE_DIR": str(tmp_path / "cache")}
    assert python(code, **options) == "1.0"
    with (copy / "cpu/kernels/numerics.py").open("a") as helper:
        helper.write("\n_narrow = narrow\nnarrow = lambda isa, element, x: _narrow(isa, element, x * 2.0)\n")
    assert python(code, **options) == "2.0"


def test_nothing_needs_to_be_writable(tmp_path):
    """A file in place of a folder stops root too."""
    (tmp_path / "file").touch()
    nowhere = str(tmp_path / "file" / "home")
    assert compiles(cwd=tmp_path, MXTILE_CACHE_DIR="", XDG_CACHE_HOME="", HOME=nowhere, PYTHONDONTWRITEBYTECODE="1")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
