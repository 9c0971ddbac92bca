"""For tests that run on a GPU if there is one, and otherwise under Triton's interpreter.

They need only PyTorch, Triton and pytest, and none of conftest.py. See on_gpu.sh.
"""

import os
import warnings
from unittest.mock import patch

import pytest
import torch
import triton
from offline import hasten_interpreter

import mxtile
from mxtile.gpu.verdicts import Verdicts
from mxtile.reference.products import values

ON_GPU = not triton.knobs.runtime.interpret
DEVICE, BF16 = "cuda" if ON_GPU else "cpu", torch.bfloat16
ALL = ON_GPU or os.environ.get("MXTILE_TEST_TRITON") == "all"
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    """A forced back end never falls back. In deterministic mode, new tensors hold NaN or the largest integer.

    These tests compare every result themselves, so the checks on first use are left to test_gpu_checks.py.
    """
    monkeypatch.setenv("MXTILE_BACKEND", "triton")
    monkeypatch.setattr(Verdicts, "allows", lambda verdicts, family: True)
    if not ON_GPU:
        hasten_interpreter(monkeypatch)
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")  # of every NaN
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with torch.device(DEVICE):
        yield
    torch.use_deterministic_algorithms(False)


def by_reference(function, *args, **kwargs):
    with patch.dict(os.environ, MXTILE_BACKEND="reference"):
        return function(*args, **kwargs)


def quantized(x, format, **options):
    return x.to(format) if isinstance(format, torch.dtype) else by_reference(mxtile.quantize, x, format, **options)


def dense(q):
    return q.double() if isinstance(q, torch.Tensor) else values(q)


def assert_near(got, want, tolerance):
    """Row by row. A row that should be zero must be."""
    error, size = (got.double() - want.double()).norm(dim=-1), want.double().norm(dim=-1)
    assert size.any() and (error <= tolerance * size).all(), f"off by {(error / size).nan_to_num(0).max():.3g}"
