"""The commands that need no model."""

import json

import pytest
from matplotlib.image import imread

from mxtile.bench import limits, sweep, workload
from mxtile.cpu import isa


@pytest.fixture(autouse=True)
def _wide_terminal_and_small_caches(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    for module in (limits, workload):
        monkeypatch.setattr(module, "past_the_caches", lambda: 4 << 20)


def test_info_names_the_instruction_set(command):
    code, out, _ = command("info")
    assert code == 0 and isa.current().name in out


def test_demo_checks_and_times_a_layer(command):
    code, out, _ = command("demo", "--layer", "256,128,8,2")
    assert code == 0 and "matches the reference" in out and "PyTorch" in out


def test_plan_prints_the_alternatives_and_draws_without_overwriting(command, tmp_path):
    picture = tmp_path / "plan.png"
    code, out, _ = command("plan", 700, 700, 8192, "--workers", 8, "--plot", picture)
    assert code == 0 and all(name in out for name in ("auto", "data_parallel", "split_k", "stream_k", "utilisation"))
    assert imread(picture).std() > 0.1
    code, _, err = command("plan", 1, 1, 1, "--plot", picture)
    assert code == 1 and "already exists" in err and imread(picture).std() > 0.1


def test_bench_reports_json_and_a_chart(command, tmp_path):
    chart = tmp_path / "chart.png"
    code, out, _ = command("bench", "--layer", "256,128,8,2", "--tokens", 3, "--rounds", 1, "--json", "--plot", chart)
    assert imread(chart).std() > 0.05
    report = json.loads(out)
    ours, peer = report["results"]
    assert code == 0 and report["limits"]["memory (GB/s)"] > 0
    assert (ours["contender"], ours["ratio"], peer["contender"]) == ("mxtile", 1, "PyTorch")
    assert 0 < ours["error"] < 0.02 and ours["of_limit"] > 0


def test_the_sweep_covers_every_operator_and_interface(command, monkeypatch):
    monkeypatch.setattr(sweep.Sweep, "_sizes", lambda _: sweep.Sizes(512, 256, 4, 2))
    monkeypatch.setattr(sweep, "TOKENS", (1, 5))
    monkeypatch.setattr(sweep, "_compiled", lambda f: sweep.torch.compile(f, fullgraph=True, backend="eager"))
    code, out, _ = command("bench", "sweep", "--format", "mxfp4", "--rounds", 1, "--json")
    ours = {row["case"]: row for row in json.loads(out)["results"] if row["contender"] == "mxtile"}
    rows = [case.split(",")[0] for case, row in ours.items() if row["of_limit"]]
    assert code == 0 and {*rows} >= {"moe transformers", "linear transformers", "matmul torch.compile", "pack"}
    assert len({*rows}) == 17 and rows.count("load transformers") == 2
    first = {case.rpartition(",")[0]: row["ms"] for case, row in ours.items() if case.startswith("first call")}
    for interface in ("module", "transformers"):
        assert first[f"first call {interface}, mxfp4 cold"] > first[f"first call {interface}, mxfp4 cached"] > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["plan", 0, 1, 1], "Invalid value"),
        (["plan", 1, 1, 1, "--format", "[bold]fp3"], "'[bold]fp3'"),
        (["plan", 10**6, 10**6, 10**9], "at most"),
        (["plan", 1, 1, 1, "--plot", "picture"], ".png"),
        (["demo", "--layer", "tiny"], "'tiny'"),
        (["bench", "--shape", "1,x"], "--shape"),
        (["bench", "sweep", "--operator", "add"], "'add'"),
        (["bench", "startup", "--plot", "chart.png"], "only a table"),
        (["bench", "int8", "--layer", "256,128,8,2"], "--layer applies only to these suites: moe"),
        (["bench", "linear", "--format", "nvfp4"], "--format applies only"),
        (["bench", "--seed", 0], "--seed applies only to these suites: sweep"),
        (["bench", "--model", "granite"], "--model applies only"),
        (["bench", "--shape", "256,256"], "--shape applies only"),
        (["bench", "--format", "nvfp4", "--llama-cpp", "."], "--llama-cpp applies only to these formats: mxfp4"),
        (["bench", "sweep", "--operator", "linear", "--kt", "."], "--kt times MoE layers"),
        (["info", "--dtype", "float16"], "--dtype describes a model"),
        (["info", "--input-format", "auto"], "--input-format describes a model"),
        (["info", "--trust-remote-code"], "--trust-remote-code describes a model"),
        (["plan", 1, 1, 1, "--format", "int8", "--format=mxfp4"], "--format takes one value, and was given 2 times"),
        (["frobnicate"], "frobnicate"),
    ],
)
def test_bad_input_gets_one_line(command, arguments, cause):
    code, _, err = command(*arguments)
    assert code and err.count("\n") == 1 and cause in err
