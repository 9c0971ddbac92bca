"""Checkpoints of other libraries load packed, give their logits, and are written back to the same values."""

import json
import re

import producers
import pytest
import tiny
import torch
from producers import check, compressed_tensors, experts_of, scheme

import mxtile

SCHEMES = {
    "fp8 blocks": ("deepseek_v3", producers.block_fp8(), "fp8_block"),
    "fp8 blocks, e8m0": ("qwen3_moe", producers.block_fp8("e8m0"), "fp8_block"),
    "fp8 blocks, e8m0 as bytes": ("mixtral", producers.block_fp8("uint8", (32, 32)), "fp8_block"),
    "fp8 blocks, powers of two as floats": ("glm4_moe", producers.block_fp8("powers"), "fp8_block"),
    "modelopt nvfp4": ("qwen3_moe", producers.modelopt_nvfp4(), "nvfp4"),
    "ct int8": ("mixtral", compressed_tensors(scheme("W8A8")), "int8"),
    "ct int8, packed": ("olmoe", compressed_tensors(scheme("W8A16", group_size=32, strategy="group")), "int8"),
    "ct fp8 by channel": ("qwen3_next", compressed_tensors(scheme("FP8_DYNAMIC")), "fp8"),
    "ct fp8 by tensor": ("qwen3_moe", compressed_tensors(scheme("FP8")), "fp8"),
    "ct fp8 blocks": ("qwen3_moe", compressed_tensors(scheme("FP8_BLOCK")), "fp8_block"),
    "ct int4": ("qwen3_moe", compressed_tensors(scheme("W4A16")), "int4"),
    "ct int4, asymmetric": ("deepseek_v3", compressed_tensors(scheme("W4A16_ASYM", group_size=32)), "int4"),
    "ct mxfp4": ("nemotron_h", compressed_tensors(scheme("MXFP4A16")), "mxfp4"),
    "ct mxfp8": ("olmoe", compressed_tensors(scheme("MXFP8")), "mxfp8"),
    "ct nvfp4": ("glm4_moe", compressed_tensors(scheme("NVFP4")), "nvfp4"),
    "ct mixed": (
        "qwen3_moe",
        compressed_tensors(scheme("MXFP4A16", [r"re:.*experts\.\d+\..*"]), scheme("W8A8")),
        "mxfp4",
    ),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_scheme(name, tmp_path):
    family, producer, format = SCHEMES[name]
    # compressed-tensors rounds NVFP4 to bfloat16 as it decodes.
    tolerance = 2e-2 if name == "ct nvfp4" else 1e-4
    check(*producers.pair(tmp_path, family, producer, shards=1 + len(name) % 2 * 2), format, tolerance)


def test_gpt_oss_comes_back_byte_for_byte(tmp_path):
    packed, twin = producers.gpt_oss_pair(tmp_path, shards=2)
    model = check(packed, twin, "mxfp4", dense=False)
    assert experts_of(model)[0].activation == mxtile.SwiGLU(1.702, 1.5, 1.0, interleaved=True)
    (_, before), (config, after) = tiny.read(packed), tiny.read(tmp_path / "again")
    assert config["quantization_config"]["quant_method"] == "mxfp4"
    assert before.keys() == after.keys()
    assert all(before[key].dtype == after[key].dtype and torch.equal(before[key], after[key]) for key in before)


def test_deepseek_v4(tmp_path):
    packed, twin = producers.pair(tmp_path, "deepseek_v4", producers.deepseek_v4(), 2, {"expert_dtype": "fp4"})
    model = check(packed, twin, "mxfp4")
    assert experts_of(model)[0].activation == mxtile.SwiGLU(limit=1.5)
    before, after = tiny.read(packed)[1], tiny.read(tmp_path / "again")[1]
    for key in filter(re.compile(r".*\.experts\.").match, before):
        assert before[key].dtype == after[key].dtype
        assert torch.equal(before[key].view(torch.uint8), after[key].view(torch.uint8))
    assert tiny.distance(tiny.logits(tiny.plain(tmp_path / "again")), tiny.logits(model)) < 1e-4


def test_a_gate_that_ends_inside_a_block(tmp_path):
    """192 rows: the second block of the gate is short, and the up projection starts blocks of its own."""
    packed, twin = producers.pair(tmp_path, "qwen3_moe", producers.block_fp8(), moe_intermediate_size=192)
    check(packed, twin, "fp8_block")
    before, after = tiny.read(packed)[1], tiny.read(tmp_path / "again")[1]
    assert all(torch.equal(before[key].float(), after[key].float()) for key in before)


def test_experts_that_are_stored_stacked(tmp_path):
    config, floats = tiny.read(tiny.saved("granitemoe", tmp_path / "source"))
    settings, quantize = producers.block_fp8(block=(32, 64))
    packed = dict(floats)
    for key in [key for key in floats if key.endswith("put_linear.weight")]:
        parts, floats[key] = producers.stacked(quantize, key, floats[key])
        packed |= {key.removesuffix("weight") + name: part for name, part in parts.items()}
    quantized = tiny.write(tmp_path / "packed", config | {"quantization_config": settings}, packed)
    check(quantized, tiny.write(tmp_path / "twin", config, floats), "fp8_block", dense=False)


def test_modelopt_with_settings_in_their_own_file(tmp_path):
    nvfp4 = producers.modelopt_nvfp4()[1]

    def quantize(key, weight):
        if producers.EXPERT.match(key):
            return nvfp4(key, weight)
        parts, values = producers.compress(weight, scheme("FP8"))
        return parts | {"weight_scale": parts["weight_scale"][0]}, values

    packed, twin = producers.pair(tmp_path, "qwen3_moe", (None, quantize))
    listed = {f"model.layers.{i}.self_attn.{p}_proj": {"quant_algo": "FP8"} for i in range(2) for p in "qkvo"}
    listed |= {f"model.layers.{i}.mlp.experts": {"quant_algo": "NVFP4", "group_size": 16} for i in range(2)}
    settings = {
        "producer": {"name": "modelopt"},
        "quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed},
    }
    (packed / "hf_quant_config.json").write_text(json.dumps(settings))
    check(packed, twin, "nvfp4")


def test_quantized_head_and_embedding(tmp_path):
    everything = re.compile(rf"{producers.LINEAR.pattern}|lm_head\.weight|.*embed_tokens\.weight")
    packed, twin = producers.pair(tmp_path, "olmoe", compressed_tensors(scheme("W8A8")), which=everything)
    model = check(packed, twin, "int8")
    assert isinstance(model.lm_head, mxtile.nn.Linear)


def test_dense_layers_are_added_to_a_quantized_checkpoint(tmp_path):
    packed, twin = producers.gpt_oss_pair(tmp_path)
    model = mxtile.from_pretrained(packed, "mxfp4", None, dense="int8")
    assert model.lm_head.weight.format == model.model.layers[1].self_attn.o_proj.weight.format == "int8"
    assert 0 < tiny.distance(tiny.logits(model), tiny.logits(tiny.plain(twin))) < 0.1
    model.save_pretrained(tmp_path / "again")
    again = mxtile.from_pretrained(tmp_path / "again", input_format=None)
    assert tiny.distance(tiny.logits(again), tiny.logits(model)) < 1e-5


# What is wrong with a checkpoint, and what the error must name.
GATE = "model.layers.1.mlp.experts.2.gate_proj"
QUERY = "model.layers.0.self_attn.q_proj"


def _setting(**changes):
    return lambda config, _: config["quantization_config"].update(changes)


def _weights(**changes):
    return lambda config, _: config["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes)


def _tensor(key, change):
    return lambda _, tensors: tensors.update({key: change(tensors.get(key))})


def _without(prefix):
    return lambda _, tensors: [tensors.pop(key) for key in list(tensors) if key.startswith(prefix)]


FAULTS = {
    "unknown scheme": (_setting(quant_method="awq"), "config.json.*unknown quantization scheme, 'awq'"),
    "no scheme": (lambda config, _: config.pop("quantization_config"), "weight_packed.*no quantization_config"),
    "no groups": (lambda config, _: config["quantization_config"].pop("config_groups"), "lacks 'config_groups'"),
    "three bits": (_weights(num_bits=3), "proj.weight: rows of codes must be 12 int32"),
    "nine bits": (_weights(num_bits=9), "proj.weight: .*9-bit int"),
    "rotations": (_setting(transform_config={"config_groups": {"u": {}}}), "transform_config"),
    "sparse": (_setting(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    "another group size": (_weights(group_size=64), r"proj.weight: scales .* must have shape \[\d+, 2\]"),
    "zero points promised": (_weights(symmetric=False), "needs .*weight_zero_point"),
    "short scales": (_tensor(f"{GATE}.weight_scale", lambda t: t[1:]), rf"{GATE}.weight: scales .*\[127, 1\]"),
    "short codes": (_tensor(f"{QUERY}.weight_packed", lambda t: t[:, 1:]), f"{QUERY}.weight: .*16 int32"),
    "another shape": (_tensor(f"{GATE}.weight_shape", lambda t: t - 1), f"{GATE}.weight: its shape"),
    "integer scales": (_tensor(f"{QUERY}.weight_scale", torch.Tensor.int), f"{QUERY}.weight: scales .*int32"),
    "one expert differs": (_tensor(f"{GATE}.weight_scale", torch.Tensor.half), f"{GATE}.weight and .* alike"),
    "reordered columns": (_tensor(f"{QUERY}.weight_g_idx", lambda _: torch.arange(128)), f"{QUERY}.*g_idx reorders"),
    "no scales": (_without(f"{GATE}.weight_scale"), f"needs .*{GATE}.weight_scale"),
    "no expert": (_without(GATE), "lacks model.layers.1.mlp.experts.gate_up_proj for expert 2"),
    "no experts": (_without("model.layers.1.mlp.experts"), "lacks .*model.layers.1.mlp.experts"),
    "no dense layer": (_without(QUERY), f"lacks .*{QUERY}.weight"),
    "no norm": (_without("model.norm"), "lacks .*model.norm.weight"),
    "short norm": (_tensor("model.norm.weight", lambda t: t[1:]), r"model.norm.weight must have shape \[128\]"),
    "extra expert": (lambda config, _: config.update(num_experts=3, num_local_experts=3), "experts.3.*beyond the 3"),
    "unknown activation": (lambda config, _: config.update(hidden_act="mish"), "Qwen3MoeExperts.*activation"),
    "unknown family": (lambda config, _: config.update(model_type="qwen99"), "config.json.*'qwen99'"),
    "text for a number": (lambda config, _: config.update(hidden_size="128"), "(?s)config.json.*hidden_size"),
}


@pytest.fixture(scope="module")
def int4(tmp_path_factory):
    return tiny.read(producers.pair(tmp_path_factory.mktemp("int4"), *SCHEMES["ct int4"][:2])[0])


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_are_named(fault, int4, tmp_path):
    config, tensors = json.loads(json.dumps(int4[0])), dict(int4[1])
    spoil, message = FAULTS[fault]
    spoil(config, tensors)
    with pytest.raises(ValueError, match=message):
        mxtile.from_pretrained(tiny.write(tmp_path, config, tensors))


def test_damaged_shards_are_named(int4, tmp_path):
    shard = tiny.write(tmp_path, *int4, shards=3) / "model-00002-of-00003.safetensors"
    whole = shard.read_bytes()
    for length in (len(whole) - 1, 100, 0):
        shard.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
            mxtile.from_pretrained(tmp_path)
    shard.write_bytes((tmp_path / "model-00001-of-00003.safetensors").read_bytes())
    with pytest.raises(ValueError, match=f"{shard.name} .*lacks"):
        mxtile.from_pretrained(tmp_path)
    shard.unlink()
    with pytest.raises(OSError, match=f"has no {shard.name}"):
        mxtile.from_pretrained(tmp_path)


def test_quantized_experts_are_not_quantized_again(int4, tmp_path):
    with pytest.raises(ValueError, match="already quantized to int4"):
        mxtile.from_pretrained(tiny.write(tmp_path, *int4), "mxfp4")


def test_pickles_are_never_read(int4, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(int4[0]))
    torch.save(int4[1], tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="only safetensors"):
        mxtile.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="only safetensors"):
        mxtile.from_pretrained(tmp_path, use_safetensors=False)


def test_code_in_a_checkpoint_is_not_run_unasked(int4, tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    config = int4[0] | {"auto_map": {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}}
    assert experts_of(mxtile.from_pretrained(tiny.write(tmp_path, config, int4[1])))
    with pytest.raises(ValueError, match="trust_remote_code"):
        mxtile.from_pretrained(tiny.write(tmp_path, config | {"model_type": "custom"}, int4[1]))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_windows_saves_it(encoding, int4, tmp_path):
    expected = tiny.logits(mxtile.from_pretrained(tiny.write(tmp_path, *int4)))
    (tmp_path / "config.json").write_text(json.dumps(int4[0], indent=2), encoding, newline="\r\n")
    assert torch.equal(tiny.logits(mxtile.from_pretrained(tmp_path)), expected)
