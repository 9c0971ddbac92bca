"""`mxtile run`, `quantize`, `compare` and `info MODEL`."""

import os
import re
import signal
from pathlib import Path

import pytest
import tiny
import torch

import mxtile
from mxtile.models.writing import folders


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its name would be markup to Rich."""
    return tiny.add_tokenizer(tiny.saved("granitemoe", tmp_path_factory.mktemp("models") / "[bold]granite"))


def test_run_says_what_transformers_generates(source, command):
    ids = tiny.plain(source).generate(torch.tensor([[5, 17, 3]]), max_new_tokens=6, do_sample=False)[0, 3:]
    code, out, err = command("run", source, "w5 w17 w3", "--max-tokens", 6, "--experts-device", "cpu")
    assert (code, out.split()) == (0, [f"w{i}" for i in ids])
    assert re.fullmatch(r"prompt: 3 tokens, .* tokens/s; answer: 6 tokens, .* tokens/s; stopped at --max-tokens\n", err)


def test_quantize_then_run(source, command, tmp_path):
    code, out, err = command("quantize", source, tmp_path / "[red]out", "--format", "mxfp4", "--dense", "int8")
    assert (code, err) == (0, "") and "[red]out" in out
    experts = tiny.plain(source).model.layers[1].block_sparse_moe.experts
    weights = torch.cat([w.detach().view(-1, 32) for w in (experts.gate_up_proj, experts.down_proj)])
    error = tiny.distance(mxtile.quantize(weights, "mxfp4").dequantize(), weights)
    assert re.search(rf"layers.1.block_sparse_moe.experts +mxfp4 +{error:.4f}\n", out)
    assert re.search(r"lm_head +int8 +0.00", out)
    assert [path.name for path in tmp_path.iterdir()] == ["[red]out"]

    direct = command("run", source, "w5 w17", "--quantize", "mxfp4", "--dense", "int8", "--max-tokens", 5)
    assert command("run", tmp_path / "[red]out", "w5 w17", "--max-tokens", 5)[:2] == direct[:2]
    assert len(direct[1].split()) == 5


def test_nothing_is_overwritten_unasked(source, command, tmp_path):
    assert command("quantize", source, tmp_path, "--shard-size", 1e-5)[0] == 0
    (tmp_path / "notes.md").write_text("mine")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    code, _, err = command("quantize", source, tmp_path, "--format", "int8")
    assert code == 1 and "already holds a checkpoint" in err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before

    assert command("quantize", source, tmp_path, "--format", "int8", "--overwrite")[0] == 0
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]
    assert (tmp_path / "notes.md").read_text() == "mine"
    assert mxtile.from_pretrained(tmp_path).model.layers[0].block_sparse_moe.experts.down.format == "int8"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_nothing(number, source, command, tmp_path, monkeypatch):
    assert command("quantize", source, tmp_path / "old")[0] == 0
    before, save = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}, folders.save_file
    monkeypatch.setattr(folders, "save_file", lambda *args: (save(*args), os.kill(os.getpid(), number)))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
    try:
        for name in ("new", "old"):
            arguments = "--format", "int8", "--shard-size", 1e-5, "--overwrite"
            assert command("quantize", source, tmp_path / name, *arguments)[0] == 128 + number
    finally:
        signal.signal(signal.SIGINT, handler)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_an_overwrite_that_stops_halfway_is_undone(source, command, tmp_path, monkeypatch):
    assert command("quantize", source, tmp_path)[0] == 0
    before, rename = {path: path.read_bytes() for path in tmp_path.iterdir()}, Path.rename

    def failing(path, target):
        if path.parts[-2:] == ("new", "config.json"):
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    assert command("quantize", source, tmp_path, "--format", "int8", "--overwrite")[0] == 130
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_compare(source, command, tmp_path):
    ids = tiny.IDS[:1]
    (tmp_path / "text.txt").write_text(" ".join(f"w{i}" for i in ids[0]), "utf-8-sig")
    code, out, _ = command(
        "compare", source, tmp_path / "text.txt", "--quantize", "mxfp4", "--rule", "ceil", "--dense", "none"
    )
    with torch.no_grad():
        theirs, ours = (
            m(ids, labels=ids) for m in (tiny.plain(source), mxtile.from_pretrained(source, "mxfp4", rule="ceil"))
        )
    predictions = (each.logits[0, :-1].log_softmax(-1) for each in (ours, theirs))
    divergence = torch.nn.functional.kl_div(*predictions, reduction="batchmean", log_target=True)
    figures = [float(figure) for figure in re.findall(r"\d+\.\d+", out)]
    assert code == 0 and "mxfp4, ceil" in out
    expected = torch.stack([theirs.loss.exp(), ours.loss.exp(), divergence]).tolist()
    assert figures[:3] == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_info_reads_no_weights(source, command, monkeypatch):
    model = mxtile.from_pretrained(source, "mxfp4", dense="int8")
    held = sum(p.nbytes for p in model.parameters())
    held += sum(getattr(m, name).nbytes for m in model.modules() for name in getattr(m, "weight_names", ()))
    monkeypatch.setattr("mxtile.models.reading.files.Checkpoint.read", None)
    code, out, _ = command("info", source, "--quantize", "mxfp4", "--dense", "int8")
    assert code == 0 and f"in memory {held / 1000:.0f} kB" in " ".join(out.split())
    assert re.search(r"model.layers.\*.block_sparse_moe.experts.gate_up_proj +2 +4×192×128 +mxfp4 +104 kB +.*int", out)
    assert re.search(r"model.embed_tokens +1 +96×128 +fp32 +49.2 kB +PyTorch", out)
    assert "cpu tensors: cpu" in command("info")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run {tmp}/nowhere w1", "cannot find model"),
        ("run {tmp} w1", "has no config.json"),
        ("run {source}/config.json w1", "is a file"),
        ("run {source} w1 --quantize mxfp5", "unknown format 'mxfp5'"),
        ("run {source} w1 --dtype [red]", "got [red]"),
        ("run {source} w1 --max-tokens 0", "--max-tokens"),
        ("run {source} " + "w1," * 64, "128 tokens"),
        ("run {source} w1 --device gpu", "--device must be a device that this machine has, got 'gpu'"),
        ("run {source} w1 --experts-device cuda:99", "--experts-device must be"),
        ("compare {source} {tmp}/file --dense int8 --device meta", "--device must be"),
        ("info --quantize mxfp4", "name one"),
        ("quantize {source} {tmp}/out --format mxfp5", "--format must be one of"),
        ("info {tmp}/nowhere", "cannot find model"),
        ("info {source} --dense int9", "unknown format 'int9'"),
        ("quantize {source} {source} --overwrite", "[bold]granite holds the original"),
        ("quantize {source} {tmp} --overwrite", "neither empty nor a checkpoint"),
        ("quantize {source} {tmp}/file", "not a folder"),
        ("quantize {source} {tmp}/out --format hif8", "no checkpoint scheme holds hif8"),
        ("quantize {source} {tmp}/out --format bf16", "not a quantized format"),
        ("quantize {source} {tmp}/out --format none", "nothing left to quantize"),
        ("quantize {source} {tmp}/out --rule up", "rule must be"),
        ("run {source} w1 --chat", "--chat needs a chat template"),
        ("run {source} w1 --rule mse", "needs an MX format"),
        ("compare {source} {tmp}/file --quantize int8 --rule mse", "--rule picks MX scales"),
        ("compare {source} {tmp}/file --checkpoint {source} --rule up", "--rule picks MX scales"),
        ("compare {source} {tmp}/file --dense int8 --dense int4", "--dense takes one value"),
        ("compare {source} {tmp}/file", "nothing to compare"),
        ("compare {source} {tmp}/file --quantize mxfp4", "file is not UTF-8"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, source, command, tmp_path):
    (tmp_path / "file").write_bytes(b"\xff")
    code, out, err = command(*(word.format(source=source, tmp=tmp_path) for word in arguments.split()))
    assert code and not out
    assert err.count("\n") == 1 and err.startswith("mxtile: ") and message in err
    assert [path.name for path in tmp_path.iterdir()] == ["file"]
