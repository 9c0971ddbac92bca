"""`generate(use_mtp=True)` drafts with a checkpoint's multi-token prediction layers, as it does in transformers."""

import copy

import producers
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

import mxtile

PROMPT = tiny.IDS[:1]
GREEDY = {"max_new_tokens": 10, "do_sample": False, "eos_token_id": None}
LAYER = "model.layers.2."


def with_prediction_layer(folder, family, producer):
    """As DeepSeek-V3 and GLM-4.5 store it: one more layer, with the parts that join a token to a hidden state."""
    folders = producers.pair(folder, family, producer, num_hidden_layers=3)
    for each in folders:
        config, tensors = tiny.read(each)
        torch.manual_seed(0)
        tensors |= {
            f"{LAYER}{name}.weight": 1 + torch.randn(128) / 5 for name in ("enorm", "hnorm", "shared_head.norm")
        }
        tensors[f"{LAYER}eh_proj.weight"] = torch.randn(128, 256) / 10
        tensors[f"{LAYER}embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[f"{LAYER}shared_head.head.weight"] = tensors["lm_head.weight"]
        (each / "model.safetensors").unlink()
        tiny.write(each, config | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}, tensors, shards=2)
    return folders


def plain(folder):
    """transformers looks for these layers only at the numbers that the published models give them."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    return model


def drafts(model):
    """The generated ids, and the logits of every draft."""
    logits = []
    forward = MtpModel._project_to_logits
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MtpModel, "_project_to_logits", lambda *args: logits.append(out := forward(*args)) or out)
        ids = model.generate(PROMPT, use_mtp=True, **GREEDY)
    return ids, torch.cat([each.flatten() for each in logits])


@pytest.mark.parametrize(
    ("family", "producer", "format"),
    [
        ("deepseek_v3", producers.block_fp8(), "fp8_block"),
        ("glm4_moe", producers.compressed_tensors(producers.scheme("W4A16", group_size=32)), "int4"),
        ("glm4_moe", (None, lambda key, weight: ({"weight": weight}, weight)), "fp32"),
    ],
)
def test_drafts_are_those_of_transformers(family, producer, format, tmp_path):
    packed, twin = with_prediction_layer(tmp_path, family, producer)
    expected_ids, expected_drafts = drafts(plain(twin))
    model = mxtile.from_pretrained(tmp_path, subfolder=packed.name, input_format=None)
    ids, logits = drafts(model)
    assert torch.equal(ids, expected_ids) and torch.equal(ids, model.generate(PROMPT, **GREEDY))
    assert tiny.distance(logits, expected_drafts) < 1e-4

    for shard in packed.glob("*.safetensors"):  # They are read once.
        shard.write_bytes(b"")
    assert torch.equal(drafts(model)[1], logits)
    assert producers.experts_of(MtpModel.from_pretrained(model))[0].down.format == format


def test_beside_a_model_that_was_quantized_here(tmp_path):
    _, twin = with_prediction_layer(tmp_path, "glm4_moe", producers.block_fp8())
    loaded = mxtile.from_pretrained(twin, "mxfp4", dense="int8")
    in_place = mxtile.quantize_model(AutoModelForCausalLM.from_pretrained(twin), "mxfp4", dense="int8")
    for model in (loaded, copy.deepcopy(loaded), in_place):
        assert torch.equal(drafts(model)[0], model.generate(PROMPT, **GREEDY))


def test_a_prediction_layer_is_not_taken_for_an_ordinary_one(tmp_path):
    _, twin = with_prediction_layer(tmp_path, "glm4_moe", producers.block_fp8())
    with pytest.raises(ValueError, match=f"has {LAYER}eh_proj.weight, which its config gives the model no place"):
        mxtile.from_pretrained(twin, num_hidden_layers=3)


def test_a_checkpoint_without_them(tmp_path):
    model = mxtile.from_pretrained(tiny.saved("deepseek_v3", tmp_path))
    with pytest.raises(ValueError, match=r"use_mtp needs multi-token prediction layers, and .* has none"):
        model.generate(PROMPT, use_mtp=True, **GREEDY)
