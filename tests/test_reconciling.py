"""A checkpoint's config, index and tensors must agree, and that is settled before any weight is read."""

import copy
import json
import shutil
import time
from pathlib import Path

import producers
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import mxtile
from mxtile.models.reading.files import Checkpoint
from mxtile.models.recipe import Recipe
from mxtile.models.summary import summarize

INDEX = "model.safetensors.index.json"
NORM = "model.norm.weight"


def logits_of(folder, **options):
    return tiny.logits(mxtile.from_pretrained(folder, input_format=None, **options))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """For a family, a fresh copy of its config and tensors, and transformers' logits."""
    made = {}

    def source(family):
        if family not in made:
            folder = tiny.saved(family, tmp_path_factory.mktemp(family))
            made[family] = *tiny.read(folder), tiny.logits(tiny.plain(folder))
        config, tensors, logits = made[family]
        return copy.deepcopy(config), dict(tensors), logits

    return source


@pytest.fixture
def refused(monkeypatch):
    """Describing and loading give the same single line, quickly, and without reading a tensor."""

    def check(folder, message):
        monkeypatch.setattr(Checkpoint, "read", None)
        start = time.process_time()
        with pytest.raises(ValueError, match=message) as described:
            summarize(str(folder), Recipe(), {})
        with pytest.raises(ValueError) as loaded:
            mxtile.from_pretrained(folder)
        assert str(described.value) == str(loaded.value) and "\n" not in str(loaded.value)
        assert time.process_time() - start < 5

    return check


SIZES = [
    ("qwen3_moe", {"num_hidden_layers": 1}, r"has model.layers.1\..*config gives the model no place"),
    ("qwen3_moe", {"num_hidden_layers": 3}, r"lacks \d+ of the weights that its config asks for, first model.layers.2"),
    ("qwen3_moe", {"num_hidden_layers": 1000}, "config.json.*num_hidden_layers is 1000, but .* 2 layers"),
    ("qwen3_moe", {"num_hidden_layers": -1}, "config.json.*num_hidden_layers"),
    ("gpt_oss", {"num_hidden_layers": 10**12, "layer_types": None}, "config.json.*num_hidden_layers is 10+,"),
    ("qwen3_moe", {"num_local_experts": 10**9}, "config.json.*num_local_experts is 10+,"),
    ("qwen3_moe", {"num_local_experts": 10**6}, r"config.*gate.weight must have shape \[1000000, 128\], got \[4"),
    ("qwen3_moe", {"vocab_size": 10**9}, r"config.*must have shape \[1000000000, 128\], got \[96, 128\]"),
    ("qwen3_moe", {"vocab_size": 2**70}, "config.json.*no model that transformers can build"),
    ("qwen3_moe", {"hidden_size": 10**9}, "config.json.*hidden_size is 10+,"),
    ("qwen3_moe", {"moe_intermediate_size": 256}, r"config.*down_proj.weight must have shape \[128, 256\]"),
    ("qwen3_moe", {"num_attention_heads": 8}, r"config.*o_proj.weight must have shape \[128, 256\]"),
    ("mixtral", {"num_attention_heads": 0}, "config.json"),
    ("qwen3_moe", {"hidden_act": "SiLU"}, "config.json.*hidden_act is 'SiLU'"),
    ("qwen3_moe", {"num_labels": 10**9}, "config.json.*num_labels"),
    ("qwen3_moe", {"attention_bias": True}, "lacks 8 of the weights.*q_proj.bias"),
    ("glm4_moe", {"attention_bias": False}, "has model.layers.0.self_attn.k_proj.bias.*nor for 5 more"),
    ("glm4_moe", {"first_k_dense_replace": 0}, "has model.layers.0.mlp.down_proj.weight"),
    ("granitemoe", {"tie_word_embeddings": False}, "lacks .*lm_head.weight"),
    ("granitemoe", {"num_local_experts": 8}, r"config.*input_linear.weight must have shape \[8, 192, 128\]"),
    ("deepseek_v3", {"num_hidden_layers": 1, "first_k_dense_replace": 0}, r"config gives the model no place"),
    ("qwen3_moe", {"num_experts_per_tok": 0}, "config.json.*num_experts_per_tok must be from 1 to the 4 experts"),
    ("qwen3_moe", {"num_experts_per_tok": 5}, "num_experts_per_tok must be from 1 to the 4 experts.*got 5"),
    ("gpt_oss", {"num_experts_per_tok": -1}, "num_experts_per_tok must be from 1"),
    ("deepseek_v3", {"num_experts_per_tok": None}, "num_experts_per_tok must be from 1"),
    ("deepseek_v3", {"n_group": 3}, "n_group must divide the 4 experts"),
    ("deepseek_v3", {"n_group": 0}, "n_group must divide the 4 experts"),
    ("deepseek_v3", {"topk_group": 3}, "topk_group must be from 1 to the 2 groups"),
    ("qwen3_5_moe", {"num_hidden_layers": 10**9, "layer_types": None}, "text_config.num_hidden_layers is 10+,"),
    ("qwen3_5_moe", {"num_experts_per_tok": 9}, "num_experts_per_tok must be from 1"),
    ("qwen3_vl_moe", {"vocab_size": 10**9}, r"config.*must have shape \[1000000000, 128\]"),
]


@pytest.mark.parametrize(("family", "settings", "message"), SIZES, ids=[f"{f} {s}" for f, s, _ in SIZES])
def test_a_config_that_the_headers_contradict(family, settings, message, sources, refused, tmp_path):
    config, tensors, _ = sources(family)
    config.get("text_config", config).update(settings)
    refused(tiny.write(tmp_path, config, tensors), message)


def test_sizes_of_a_vision_tower(sources, refused, tmp_path):
    config, tensors, _ = sources("kimi_k25")
    key = next(key for key in tensors if key.endswith("wqkv.weight"))
    refused(tiny.write(tmp_path, config, tensors | {key: tensors[key][:, 1:]}), r"config.*must have shape \[32, 32\]")
    config["vision_config"]["pos_emb_time"] = 10**9
    refused(tiny.write(tmp_path, config, tensors), "config.json.*pos_emb.* takes over 1 GiB")
    config["vision_config"]["num_hidden_layers"] = 10**7
    refused(tiny.write(tmp_path, config, tensors), "vision_config.num_hidden_layers is 10+,")


@pytest.mark.parametrize(
    "key",
    [
        "model.layers.0.mlp.experts.0.other_proj.weight",
        "model.layers.0.mlp.experts.0.up_proj.bias",
        "model.layers.0.mlp.shared_expert.up_proj.weight",
        "model.layers.0.self_attn.q_proj.lora_A.weight",
        "model.layers.2.input_layernorm.weight",
        "score.weight",
    ],
)
def test_a_tensor_that_belongs_to_no_layer(key, sources, refused, tmp_path):
    config, tensors, _ = sources("qwen3_moe")
    refused(tiny.write(tmp_path, config, tensors | {key: torch.ones(128)}), f"has {key}, which")


def test_experts_that_are_stored_twice(sources, refused, tmp_path):
    config, tensors, _ = sources("qwen3_moe")
    stack = {"model.layers.0.mlp.experts.down_proj": torch.ones(4, 128, 128)}
    refused(tiny.write(tmp_path, config, tensors | stack), "experts.down_proj and .*0.down_proj.weight both hold")


def test_extras_that_sound_checkpoints_have(sources, tmp_path):
    config, tensors, expected = sources("granitemoe")
    codes = torch.zeros(8, 8, dtype=torch.float8_e4m3fn)
    extras = {
        "lm_head.weight": tensors["model.embed_tokens.weight"],
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16),
        "model.layers.0.self_attn.k_scale": torch.ones(()),
        "model.layers.2.eh_proj.weight": torch.ones(128, 256),
        "model.layers.2.mlp.experts.0.up_proj.weight": codes,
        "mtp.layers.0.mlp.experts.0.up_proj.weight": codes,
        "mtp.layers.0.mlp.experts.0.up_proj.weight_scale_inv": torch.ones(1, 1),
        "mtp.layers.0.eh_proj.weight": torch.ones(128, 256),
        "model.visual.blocks.0.attn.qkv.weight": torch.ones(8, 8),
    }
    model = mxtile.from_pretrained(tiny.write(tmp_path, config, tensors | extras), input_format=None)
    assert tiny.distance(tiny.logits(model), expected) < 1e-4
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_tied_embedding_that_is_stored_as_the_head(sources, tmp_path):
    config, tensors, expected = sources("granitemoe")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    folder = tiny.write(tmp_path, config, tensors)
    assert tiny.distance(logits_of(folder), expected) < 1e-4
    assert tiny.distance(logits_of(folder, dense="fp32"), expected) < 1e-4


def test_a_caller_may_leave_layers_out(sources, tmp_path):
    folder = tiny.write(tmp_path, *sources("qwen3_moe")[:2])
    expected = tiny.logits(tiny.AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1))
    assert tiny.distance(logits_of(folder, num_hidden_layers=1), expected) < 1e-4
    assert (
        tiny.distance(logits_of(folder, config=AutoConfig.from_pretrained(folder, num_hidden_layers=1)), expected)
        < 1e-4
    )


@pytest.fixture
def sharded(sources, tmp_path):
    config, tensors, expected = sources("qwen3_moe")
    return tiny.write(tmp_path / "shards", config, tensors, shards=3), tensors, expected


def add_to(shard, tensors):
    save_file({key: tensor.clone() for key, tensor in load_file(shard).items()} | tensors, shard)


@pytest.mark.parametrize("key", [NORM, "model.layers.1.mlp.experts.2.up_proj.weight"])
def test_the_index_decides_between_two_copies(key, sharded, refused):
    folder, tensors, expected = sharded
    index = json.loads((folder / INDEX).read_text())
    for shard in folder.glob("*.safetensors"):
        if shard.name != index["weight_map"][key]:
            add_to(shard, {key: torch.zeros_like(tensors[key])})
    assert tiny.distance(logits_of(folder), expected) < 1e-4
    del index["weight_map"][key]
    (folder / INDEX).write_text(json.dumps(index))
    refused(folder, f"safetensors and .*safetensors of .* both hold {key}")


def test_an_old_single_file_beside_new_shards(sharded):
    folder, tensors, expected = sharded
    save_file({key: torch.zeros_like(tensor) for key, tensor in tensors.items()}, folder / "model.safetensors")
    assert tiny.distance(logits_of(folder), expected) < 1e-4
    next(folder.glob("model-00002*")).unlink()
    with pytest.raises(OSError, match="has no model-00002"):
        mxtile.from_pretrained(folder)


def test_an_old_index_beside_a_new_single_file(sharded):
    folder, tensors, expected = sharded
    for shard in folder.glob("*.safetensors"):
        shard.unlink()
    save_file(tensors, folder / "model.safetensors")
    assert tiny.distance(logits_of(folder), expected) < 1e-4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_settings_file_as_windows_saves_it(encoding, sharded):
    folder, _, expected = sharded
    (folder / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3}))
    for file in folder.glob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), indent="\t") + "\n\n", encoding, newline="\r\n")
    model = mxtile.from_pretrained(folder, input_format=None)
    assert tiny.distance(tiny.logits(model), expected) < 1e-4
    assert model.generation_config.max_new_tokens == 3


def test_a_subfolder_and_a_variant(sources, tmp_path):
    config, tensors, expected = sources("qwen3_moe")
    inner = tiny.write(tmp_path / "inner", config, tensors)
    (inner / "model.safetensors").rename(inner / "model.small.safetensors")
    assert tiny.distance(logits_of(tmp_path, subfolder="inner", variant="small"), expected) < 1e-4


@pytest.mark.parametrize("quantized", [False, True])
def test_a_loaded_model_owes_nothing_to_its_files(quantized, tmp_path):
    folders = producers.gpt_oss_pair(tmp_path)
    file = folders[not quantized] / "model.safetensors"
    model = mxtile.from_pretrained(file.parent, input_format=None)
    expected = tiny.logits(model)
    if (maps := Path("/proc/self/maps")).exists():
        assert str(file) not in maps.read_text()
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    assert torch.equal(tiny.logits(model), expected)
    file.write_bytes(b"")
    shutil.rmtree(file.parent)
    assert torch.equal(tiny.logits(model), expected)
