import ctypes
import mmap
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

os.environ.setdefault("MXTILE_CACHE_DIR", str(Path(__file__).parents[1] / ".kernel_cache"))
os.environ.setdefault("TRITON_INTERPRET", "1")  # these tests hold their tensors on the CPU

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _fresh_state():
    """Seeds each test, and leaves NaN in the scratch so that nothing can rely on what it held."""
    from mxtile.cpu.memory import scratch

    torch.manual_seed(0)
    threads, space = torch.get_num_threads(), scratch.reserve(8 << 20)
    ctypes.memset(space.address, 0xFF, min(space.size, 16 << 20))
    yield
    torch.set_num_threads(threads)


def use_backend(name, monkeypatch):
    monkeypatch.setenv("MXTILE_BACKEND", name)
    if name == "triton":
        from offline import hasten_interpreter

        hasten_interpreter(monkeypatch)
    return name


@pytest.fixture(params=["cpu", "reference", "triton"])
def backend(request, monkeypatch):
    return use_backend(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "triton"])
def kernels(request, monkeypatch):
    """The back ends that have kernels of their own."""
    return use_backend(request.param, monkeypatch)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `mxtile` in this process, and gives its status, output and errors."""
    from mxtile import cli

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mxtile", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


def sized(full, small):
    """Triton's interpreter takes milliseconds over a tile, so it gets small sizes."""
    return small if os.environ.get("MXTILE_BACKEND") == "triton" else full


def pytest_configure(config):
    """The interpreter computes with NumPy, which remarks on every NaN."""
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")


def at_page_end(tensor):
    """A copy whose last byte is followed by a page that cannot be touched."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def guarded(q):
    """A tensor, or every part of a quantized one, moved to the end of a page."""
    if isinstance(q, torch.Tensor):
        return at_page_end(q)
    stored = q.stored
    codes, scales, zeros = (
        t if t is None else at_page_end(t) for t in (stored.codes, stored.scales, stored.zero_points)
    )
    moved = q.from_parts(codes, scales, q.format, None, zeros, q.global_scale, stored.shape)
    return moved.mT if q.transposed else moved


def start_python(code, cwd=None, **env):
    command = [sys.executable, "-c", code]
    return subprocess.Popen(
        command, env=os.environ | env, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def output_of(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip()


def python(code, **options):
    return output_of(start_python(code, **options))
