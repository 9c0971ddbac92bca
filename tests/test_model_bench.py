"""`mxtile bench model`, against a stand-in for llama-bench."""

import json
import sys

import pytest
import tiny
import torch

import mxtile
from mxtile.bench.model.llama_bench import IkLlamaCpp, LlamaCpp
from mxtile.bench.model.traffic import bytes_per_token
from mxtile.bench.model.work import Work

# A test's rate is its prompt + 1000 × its new tokens + its depth, and the better modes add fractions to that.
PROGRAM = """
import json, os, sys

if "--help" in sys.argv:
    sys.exit(print(HELP))
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
with open(flags["-m"], "a") as log:
    print(json.dumps(flags | {"tunables": os.environ["GLIBC_TUNABLES"]}), file=log)
tests = [(int(n), 0) for n in flags["-p"].split(",")] + [(0, int(flags["-n"]))]
tests += [tuple(map(int, flags.get("-gp", "0,0").split(",")))]
depth = {"n_depth": int(flags.get("-d", 0))} if "--n-depth" in HELP else {}
rows = []
for step in flags.get("-ub", "512").split(","):
    for prompt, new in filter(any, tests):
        rate = prompt + 1000 * new + depth.get("n_depth", 0) + (flags.get("-rtr") == "0") / 2 + (step == "2048") / 4
        rows.append({"n_prompt": prompt, "n_gen": new, "samples_ts": [1, rate, 2]} | depth)
print("[0] repacked")
print(json.dumps(rows, indent=1))
"""
IK_HELP = "-mmp, --mmap  -rtr, --run-time-repack"
LLAMA_HELP = "-mmp, --mmap  -d, --n-depth"


def program(path, help, body=PROGRAM):
    path.write_text(f"#!{sys.executable}\nHELP = {help!r}\n{body}")
    path.chmod(0o755)
    return path


@pytest.fixture
def gguf(tmp_path):
    """The stand-in notes its flags in this file."""
    path = tmp_path / "my model.gguf"
    path.touch()
    return path


def starts(gguf):
    return [json.loads(line) for line in gguf.read_text().splitlines()]


def test_a_model_races_both_engines(command, tmp_path, gguf):
    folder = tiny.saved("qwen3_moe", tmp_path / "model", max_position_embeddings=1024)
    peers = "--ik-bench", program(tmp_path / "ik", IK_HELP), "--llama-bench", program(tmp_path / "llama", LLAMA_HELP)
    code, out, err = command(
        "bench", "model", "--model", folder, "--gguf", gguf, *peers, "--depth", 40, "--rounds", 1, "--json"
    )
    assert code == 0, err
    report = json.loads(out)
    assert report["model"] == {"name": str(folder), "experts": "mxfp4", "dense layers": "int8"}
    expected = {
        "a prompt of 512 tokens": (512.5, 512),
        "a long prompt, of 40 tokens": (40.75, 40.25),
        "128 more tokens after 40": (None, 168),
        "one token": (32000.5, 32000),
        "one token after 40": (32040.5, 32040),
        "8 sequences of unequal lengths": (8.5, 8),
    }
    for work, (ik, llama) in expected.items():
        facts = report[work]
        assert (facts.get("ik_llama.cpp (tokens/s)"), facts["llama.cpp (tokens/s)"]) == (ik, llama)
        assert facts["mxtile over llama.cpp"] == facts["mxtile (tokens/s)"] / llama > 0
    call = report["one token, by a direct call"]
    speed = call["weights read (MB)"] / call["time (ms)"]
    assert call["share of memory bandwidth"] == pytest.approx(speed / call["memory (GB/s)"])
    for flags in starts(gguf):
        assert (flags["-fa"], flags["-mmp"], flags["-t"]) == ("1", "0", str(torch.get_num_threads()))
        assert "glibc.malloc.hugetlb=1" in flags["tunables"]


@pytest.mark.parametrize("depth", [8, 512])
def test_a_depth_may_equal_another_length(tmp_path, gguf, depth):
    rates = IkLlamaCpp(program(tmp_path / "ik", IK_HELP), gguf).rates(depth)
    assert (rates[Work.PROMPT], rates[Work.BATCH], rates[Work.LONG_PROMPT]) == (512.5, 8.5, depth + 0.75)


def test_newer_builds_get_their_own_flag_for_an_unmapped_file(tmp_path, gguf):
    LlamaCpp(program(tmp_path / "llama", "--load-mode --n-depth"), gguf).rates(40)
    assert {(flags["--load-mode"], "-mmp" in flags) for flags in starts(gguf)} == {("none", False)}


@pytest.mark.parametrize(
    ("ending", "cause"),
    [("exit('loading\\nunknown architecture')", "status 1: unknown architecture"), ("", "did not print the results")],
)
def test_a_failing_engine_is_named_with_its_cause(tmp_path, gguf, ending, cause):
    broken = program(tmp_path / "ik", IK_HELP, f"print(HELP)\n{ending}")
    with pytest.raises(OSError, match=cause):
        IkLlamaCpp(broken, gguf).rates(40)


def test_bad_options_get_one_line(command, tmp_path, gguf):
    ik = program(tmp_path / "ik", IK_HELP)
    (tmp_path / "a,b.gguf").touch()
    causes = {
        ("model", "--ik-bench", ik): "give --gguf",
        ("model", "--gguf", gguf): "give --ik-bench or --llama-bench",
        ("model", "--gguf", gguf, "--llama-bench", ik): "is not llama.cpp's llama-bench",
        ("model", "--gguf", tmp_path / "a,b.gguf", "--ik-bench", ik): "comma",
        ("moe", "--depth", 100): "--depth applies only to these suites: model",
    }
    for arguments, cause in causes.items():
        code, _, err = command("bench", *arguments)
        assert code and err.count("\n") == 1 and cause in err


@pytest.mark.parametrize("tied", [False, True])
def test_a_token_reads_its_experts_and_every_dense_layer(tied):
    model = mxtile.quantize_model(tiny.model("mixtral", tie_word_embeddings=tied), "mxfp4")
    hidden, intermediate, vocabulary = 128, 96, 96
    attention = 2 * hidden * hidden + 2 * hidden * 64
    floats_of_a_layer = attention + 2 * hidden + 4 * hidden  # with two norms and a router for four experts
    floats = 2 * floats_of_a_layer + hidden + hidden + vocabulary * hidden  # an embedding, the last norm and the head
    expert = 3 * hidden * intermediate * 17 // 32
    with torch.inference_mode():
        assert 0 <= bytes_per_token(model) - (4 * floats + 2 * 2 * expert) < 1000  # Packing adds a little.
