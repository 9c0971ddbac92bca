import math
import os
import subprocess

import numpy as np
import pytest

from mxtile.bench import parallel
from mxtile.bench.parallel import link, model
from mxtile.bench.workload import LAYERS

TINY = {"layer": "64,64,4,2", "tokens": 64, "megabits": (1000,)}


@pytest.mark.parametrize("ranks", [8, 256])
def test_the_model_counts_the_bytes_that_probability_gives(ranks):
    reached = 1 - math.comb(256 - 256 // ranks, 8) / math.comb(256, 8)
    want = (ranks - 1) * (reached * (7168 + 7168 // 64 * 4) + 8 / ranks * (8 + 2 * 7168))
    assert model.traffic(LAYERS["deepseek-v3"], ranks, 100, 1e9).total == pytest.approx(100 * want, rel=0.01)


def test_the_model_hides_all_but_the_first_and_last_transfers():
    load = model.Traffic(np.ones(4), np.full(4, 2.0))
    assert model.seconds(load, 100, 1) == 1 + 100 + 2
    assert model.seconds(load, 0.4, 1) == 12
    assert model.seconds(model.Traffic(np.array([4.0]), np.array([8.0])), 100, 1, latency=1) == 115


def test_the_benchmark_runs_and_leaves_no_namespace():
    sections = parallel.measure(1, **TINY)
    timed = [facts for facts in sections.values() if "plain all-to-all" in facts]
    assert len(timed) + ("slow links" in sections) == 3
    assert all(facts["same bits as one rank"] for facts in timed)
    if "slow links" not in sections:
        assert f"mxtile-{os.getpid()}-" not in subprocess.check_output(["ip", "netns"], text=True)


def test_namespaces_say_why_they_cannot_be_made(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(OSError, match="'ip'"), link.namespaces():
        pass
