"""Kernels compiled for GPUs that are not here. MXTILE_TEST_TRITON=all adds every format and size on Hopper."""

import json
import os
import subprocess
import sys

import offline
import pytest
import torch
import triton  # noqa: F401  (it reads TRITON_INTERPRET now)

import mxtile
from mxtile.bench.gpu import measure
from mxtile.ops import backends

ALL = os.environ.get("MXTILE_TEST_TRITON") == "all"
WGMMA_TYPES = {"bf16": "f32.bf16.bf16", "fp16": "f32.f16.f16", "int8": "s32.s8.s8", "fp8": "f32.e"}


def compiled(capability, cases, folder):
    """In a process of its own, since Triton decides whether to interpret when it is imported."""
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, offline.__file__, str(capability), *cases]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["case"] for kernel in kernels} == set(cases)
    for kernel in kernels:
        assert kernel["shared"] <= offline.GPUS[capability][1], kernel
        assert all(atomic.endswith("32") and "f32" not in atomic for atomic in kernel["atomics"]), kernel
        assert not kernel["flushes"], kernel
    return kernels


def uses(kernel, instruction):
    return any(instruction in each for each in kernel["instructions"])


@pytest.mark.parametrize(("capability", "dot"), [(80, "mma.sync"), (100, "mma"), *[(89, "mma.sync")] * ALL])
def test_each_family_compiles(capability, dot, tmp_path):
    kernels = compiled(capability, list(offline.CASES), tmp_path)
    assert {kernel["kernel"] for kernel in kernels} == {"dispatch", "product", "combine", "convert", "finish_rows"}
    for kernel in kernels:
        assert kernel["kernel"] != "product" or uses(kernel, dot), kernel
        assert capability > 80 or not uses(kernel, "e4m3"), kernel


@pytest.mark.parametrize("cases", [offline.CASES, offline.HOPPER_CASES, *[offline.SWEEP] * ALL], ids=len)
def test_hopper_kernels_are_fit_to_be_fast(cases, tmp_path):
    for kernel in compiled(90, list(cases), tmp_path):
        # FP8 with scales by row spills eight registers in its epilogue, outside the main loop.
        allowed = 32 if kernel["case"] == "fp8 x fp8, 4096 rows" else 0
        assert kernel["spills"] <= allowed and not kernel["serialized"], kernel
        if kernel["kernel"] == "product":
            assert uses(kernel, "wgmma") and uses(kernel, WGMMA_TYPES[kernel["dot"]]), kernel
            assert uses(kernel, "cp.async") and not kernel["registers_in_flight"], kernel
            assert kernel["resident"] * kernel["warps"] * 32 * kernel["registers"] <= 1 << 16, kernel
            assert kernel["resident"] * (kernel["shared"] + 1024) <= 228 << 10, kernel
            assert kernel["reading"] != "words" or not kernel["moves_in_loop"], kernel


def test_devices_without_kernels_get_the_reference(monkeypatch):
    assert [backends.name_for(torch.device(name)) for name in ("cpu", "mps", "xpu")] == ["cpu", *["reference"] * 2]
    for capability, name in (((7, 5), "reference"), ((8, 0), "triton"), ((9, 0), "triton")):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, found=capability: found)
        assert backends.name_for(torch.device("cuda")) == name


def test_forcing_triton_on_the_cpu_needs_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1; got cpu"):
        backends.name_for(torch.device("cpu"), "triton")


def test_sizes_that_kernels_cannot_number_are_refused(monkeypatch):
    monkeypatch.setenv("MXTILE_BACKEND", "triton")
    for k in (2**31 - 1, 2**30):  # float32 takes three terms
        long = torch.ones(1, 1).expand(1, k)
        with pytest.raises(ValueError, match=r"the length of a row.* must be at most"):
            mxtile.matmul(long, long.T, schedule="data_parallel")


@pytest.mark.skipif(torch.cuda.is_available(), reason="tests/on_gpu.sh runs the real ones")
def test_the_benchmarks_run_and_check_their_results(monkeypatch):
    with pytest.raises(ValueError, match="need Triton and an NVIDIA GPU"):
        measure(1)
    monkeypatch.setenv("MXTILE_BACKEND", "triton")
    offline.hasten_interpreter(monkeypatch)
    facts = [str(fact) for section in measure(1).values() for fact in section.values()]
    errors = [float(fact.split("error ")[1]) for fact in facts if "error " in fact]
    assert len(errors) == 6 and max(errors) < 0.03
