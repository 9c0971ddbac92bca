"""The layer benchmark gives every contender the same work, and times the same part of it."""

import os
import time

import pytest
import torch

from mxtile.bench import moe, workload
from mxtile.bench.processes import Worker, huge_pages
from mxtile.bench.workload import Engine, Layer


@pytest.mark.parametrize("format", ["mxfp4", "int4", "nvfp4", "mxfp6", "fp8_block", "bf16"])
def test_the_wrong_expert_shows_as_an_error(format):
    layer = Layer("256,128,8,2", format)
    run = workload.pytorch(layer)
    assert layer.error(run, 20) < 0.01
    assert layer.error(lambda x, ids, weights: run(x, (ids + 1) % 8, weights), 20) > 1


class SlowToFeed(Engine):
    def feed(self, x, ids, weights):
        time.sleep(0.05)
        self.x = x

    def compute(self):
        time.sleep(0.001)

    def result(self):
        time.sleep(0.05)
        return torch.zeros_like(self.x)


def test_only_an_engines_compute_is_timed():
    layer = Layer("256,128,8,2", "mxfp4")
    layer.copies = 2
    contender = moe.Contender(layer, lambda _: SlowToFeed())
    assert contender.start(3) == 1
    assert 0.001 <= contender.round() < 0.05


def test_only_the_peers_process_gets_huge_pages(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.arena_max=2")
    with Worker("a peer", huge_pages()) as worker:
        assert worker.call(os.getenv, "GLIBC_TUNABLES") == "glibc.malloc.arena_max=2:glibc.malloc.hugetlb=1"
        with pytest.raises(OSError, match="a peer crashed"):
            worker.call(os._exit, 1)
    assert os.environ["GLIBC_TUNABLES"] == "glibc.malloc.arena_max=2"
