"""Published checkpoints load as their makers spell them: at full size from their headers, and tiny with weights."""

import json
import re
from math import prod

import producers
import published
import pytest
import tiny
import torch
from producers import check

import mxtile
from mxtile.models.reading.files import Checkpoint, Entry
from mxtile.models.recipe import Recipe
from mxtile.models.summary import summarize

FULL_SIZE = "moonshotai/Kimi-K2-Instruct"  # The others keep their first layers, to save time.
KEPT_LAYERS = 4


@pytest.mark.parametrize("name", published.CHECKPOINTS)
def test_the_headers_fit_the_config(name, tmp_path, monkeypatch):
    checkpoint = published.CHECKPOINTS[name]
    counts = [(prod(map(len, runs)), prod(shape)) for _, runs, shape, _ in checkpoint.table]
    assert checkpoint.tensors in (None, sum(count for count, _ in counts))
    assert checkpoint.numbers in (None, sum(count * size for count, size in counts))

    config = json.loads(json.dumps(checkpoint.config))
    text = config.get("text_config", config)
    dropped = range(0 if name == FULL_SIZE else text["num_hidden_layers"])[KEPT_LAYERS:]
    text["num_hidden_layers"] -= len(dropped)
    table = [
        (key, [[n for n in runs[0] if n not in dropped], *runs[1:]] if "layers.{}" in key else runs, shape, dtype)
        for key, runs, shape, dtype in checkpoint.table
    ]
    entries = {key: Entry("", dtype, shape) for key, shape, dtype in checkpoint._replace(table=table).headers()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(Checkpoint, "entries", entries)

    summary = summarize(str(tmp_path), Recipe(), {})
    assert summary.family == checkpoint.model
    assert {row.format for row in summary.rows if row.is_experts} == {checkpoint.experts}
    # Nothing large is expanded, so the model takes about as much memory as its files.
    assert sum(row.nbytes for row in summary.rows) < 1.12 * summary.disk_bytes


def test_minimax_m2(tmp_path):
    producer = published.MINIMAX_FP8, producers.block_fp8()[1]
    check(*producers.pair(tmp_path, "minimax_m2", producer), "fp8_block")


@pytest.mark.parametrize("release", ["Instruct", "Thinking"])
def test_kimi_k2_needs_none_of_its_own_code(release, tmp_path):
    extras = {"model_type": "kimi_k2", "auto_map": published.KIMI_CODE, "num_nextn_predict_layers": 0}
    if release == "Instruct":
        packed, twin = producers.pair(tmp_path, "deepseek_v3", producers.block_fp8(), 2, extras)
    else:
        producer = published.KIMI_INT4, producers.compressed_tensors(producers.scheme("W4A16", group_size=32))[1]
        packed, twin = producers.pair(tmp_path, "deepseek_v3", producer, 2, extras, which=producers.EXPERT)
    ran = tmp_path / "ran"
    for file in ("configuration_deepseek.py", "modeling_deepseek.py"):
        (packed / file).write_text(f"open({str(ran)!r}, 'w').close()\nfrom transformers import is_torch_fx_available\n")
    model = check(packed, twin, "fp8_block" if release == "Instruct" else "int4", dense=release == "Instruct")
    assert not ran.exists()

    if release == "Instruct":  # Its tokenizer needs trust, and its model's code no longer imports.
        with pytest.MonkeyPatch.context() as patch, pytest.warns(match="not on its own code"):
            patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
            trusted = mxtile.from_pretrained(packed, input_format=None, trust_remote_code=True)
        assert torch.equal(tiny.logits(trusted), tiny.logits(model))


def test_kimi_k25_with_a_quantized_vision_tower(tmp_path):
    """transformers cuts the tower's wqkv in three and permutes its rows, so that one is expanded."""
    producer = producers.compressed_tensors(producers.scheme("W4A16", group_size=32))
    which = re.compile(rf"{producers.EXPERT.pattern}|.*\.(wqkv|wo)\.weight")
    packed, twin = producers.pair(tmp_path, "kimi_k25", producer, which=which)
    config, tensors = tiny.read(packed)
    assert any(key.endswith("wqkv.weight_packed") for key in tensors)
    config["architectures"] = ["KimiK25ForConditionalGeneration"]
    config["text_config"] |= {"model_type": "kimi_k2", "quantization_config": config.pop("quantization_config")}
    model = check(tiny.write(packed, config, tensors), twin, "int4")
    ours, theirs = (each.model.vision_tower.layers[0].attn for each in (model, tiny.plain(twin)))
    assert torch.equal(ours.k_proj.weight, theirs.k_proj.weight)


@pytest.mark.parametrize("inner", [64, 128, 192])
@pytest.mark.parametrize("quantized", [True, False])
def test_qwen3_vl_stores_its_experts_transposed(inner, quantized, tmp_path):
    """The hidden size is 128, so one stack or the other is square, and only its neighbour shows which way it lies."""
    config, floats = tiny.read(tiny.saved("qwen3_vl_moe", tmp_path / "source", moe_intermediate_size=inner))
    settings, quantize = producers.block_fp8(block=(64, 64) if inner < 192 else (128, 128))
    stored = dict(floats)
    for key in [key for key in floats if ".experts." in key]:
        if quantized:
            parts, floats[key] = producers.stacked(quantize, key, floats[key])
            stored |= {key + name.removeprefix("weight"): part.mT for name, part in parts.items()}
        else:
            stored[key] = floats[key].mT
    packed = tiny.write(tmp_path / "packed", config | {"quantization_config": settings}, stored)
    check(packed, tiny.write(tmp_path / "twin", config, floats), "fp8_block" if quantized else "fp32", dense=False)


def test_deepseek_v4_without_a_word_of_its_fp4_experts(tmp_path):
    check(*producers.pair(tmp_path, "deepseek_v4", producers.deepseek_v4()), "mxfp4")


def test_step_stacks_its_gates_apart_from_its_up_projections(tmp_path):
    config, floats = tiny.read(tiny.saved("step3p7", tmp_path / "source"))
    settings, quantize = producers.block_fp8()
    stored = dict(floats)
    for key in [key for key in floats if re.search(r"\.moe\.(gate|up|down)_proj", key)]:
        parts, floats[key] = producers.stacked(quantize, key, floats[key])
        stored |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    packed = tiny.write(tmp_path / "packed", config | {"quantization_config": settings}, stored)
    check(packed, tiny.write(tmp_path / "twin", config, floats), "fp8_block", dense=False)
