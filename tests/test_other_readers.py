"""What mxtile writes, as transformers alone, compressed-tensors, vLLM and SGLang read it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import producers
import pytest
import saving
import tiny
import torch
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme
from compressed_tensors.utils.match import match_name

import mxtile
from mxtile.models.writing.groups import WRITTEN

ways = pytest.mark.parametrize("write", saving.WAYS)


@pytest.fixture(scope="module")
def alone():
    """Gives a folder's logits in a process that has never imported mxtile, or the error from loading it."""
    script = Path(__file__).with_name("alone.py")
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as child:

        def load(folder, class_name=None):
            class_name = class_name or json.loads((folder / "config.json").read_text())["architectures"][0]
            print(json.dumps([str(folder), class_name]), file=child.stdin, flush=True)
            answer = json.loads(child.stdout.readline())
            return answer if isinstance(answer, str) else torch.tensor(answer)

        yield load


def is_read(alone, folder):
    """Return whether transformers loads a folder. Its logits must then be right, and otherwise the card must say so."""
    theirs = alone(folder)
    is_refused = isinstance(theirs, str)
    assert is_refused == ("stops with an error" in (folder / "README.md").read_text()), theirs
    if not is_refused:
        ours = tiny.logits(mxtile.from_pretrained(folder, input_format=None))
        has_bfloat16 = "nvfp4" in (folder / "config.json").read_text()
        assert tiny.distance(theirs, ours) < (0.03 if has_bfloat16 else 1e-3)
    return not is_refused


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def groups_for(settings, module):
    """Return the groups that a reader finds for a module. It looks at `ignore` first."""
    if any(match_name(module, each) for each in settings["ignore"]):
        return []
    groups = settings["config_groups"].values()
    return [group for group in groups if any(match_name(module, target) for target in group["targets"])]


def inputs_of(group):
    return QuantizationArgs(**group["input_activations"]).model_dump(exclude={"observer", "zp_dtype"})


def preset_inputs(name):
    return inputs_of(preset_name_to_scheme(name, ["Linear"]).model_dump())


# transformers has no way to read quantized experts of these families, but for those that their makers publish.
STACKED = "gpt_oss", "granitemoe", "qwen3_vl_moe"


@pytest.mark.parametrize("family", saving.FAMILIES)
def test_transformers_reads_each_family_right_or_not_at_all(family, alone, tmp_path):
    source = saving.saved(family, tmp_path / "float")
    is_plain = family not in (*STACKED, "deepseek_v4")
    assert is_read(alone, saving.by_converting(source, tmp_path / "a")) == (family not in STACKED[1:])
    assert is_read(alone, saving.by_saving(source, tmp_path / "b", "int8", "int8")) == is_plain
    is_read(alone, saving.by_converting(source, tmp_path / "c", "fp8_block", "fp8_block"))
    is_read(alone, saving.by_saving(source, tmp_path / "d", None, "int8"))


@pytest.mark.parametrize("format", WRITTEN)
def test_transformers_reads_each_format_right_or_not_at_all(format, alone, tmp_path):
    source = tiny.saved("qwen3_moe", tmp_path / "float", num_hidden_layers=1, moe_intermediate_size=256)
    is_known = format not in ("mxfp8", "nvfp4")
    assert is_read(alone, saving.by_converting(source, tmp_path / "a", format)) == is_known
    assert is_read(alone, saving.by_saving(source, tmp_path / "b", format, format)) == is_known
    assert is_read(alone, saving.by_saving(source, tmp_path / "c", "mxfp4", format))


@pytest.mark.parametrize("format", ["int8", "fp8_block"])
def test_a_layer_whose_name_ends_in_weight_is_not_misplaced(format, alone, tmp_path):
    source = tiny.saved("qwen4_moe_text", tmp_path / "float", **tiny.FAMILIES["qwen3_next"])
    out = saving.by_converting(source, tmp_path / "out", format, format)
    assert any(key.endswith("_weight.weight_scale") for key in tiny.read(out)[1])
    assert is_read(alone, out) == (format == "int8")


def test_the_error_says_how_to_load_and_other_readers_pass_over_it(alone, tmp_path):
    out = saving.by_converting(tiny.saved("granitemoe", tmp_path / "float"), tmp_path / "out")
    assert "load this with mxtile.from_pretrained" in alone(out, "AutoModelForCausalLM")
    (group,) = QuantizationConfig.model_validate(settings_of(out)).config_groups.values()
    assert group.format == "mxfp4-pack-quantized"


def test_the_card_names_what_engines_would_misread(tmp_path):
    for family, format in (("gpt_oss", "mxfp4"), ("qwen3_moe", "fp8_block")):
        for dense in (None, format):
            out = tmp_path / f"{family}-{dense}"
            mxtile.quantize_model(tiny.model(family), format, dense=dense).save_pretrained(out)
            assert ("Do not give it to vLLM or SGLang" in (out / "README.md").read_text()) == bool(dense)


@pytest.mark.parametrize("rows", [192, 320])
def test_partial_fp8_blocks_are_not_misread(rows, alone, tmp_path):
    """transformers takes 192 rows for two blocks of 96, and fails by itself on 320."""
    packed, twin = producers.pair(tmp_path, "qwen3_moe", producers.block_fp8(), moe_intermediate_size=rows)
    assert not is_read(alone, saving.by_converting(twin, tmp_path / "new", "fp8_block"))
    assert not is_read(alone, saving.by_saving(packed, tmp_path / "again", None))
    assert settings_of(tmp_path / "again")["quant_method"] == "fp8"
    mxtile.from_pretrained(tmp_path / "again")


@pytest.mark.parametrize("preset", ["W4A16_ASYM", "W8A8", "FP8", "NVFP4"])
def test_a_checkpoint_that_is_saved_again_is_read_right_or_not_at_all(preset, alone, tmp_path):
    producer = producers.compressed_tensors(producers.scheme(preset))
    packed, _ = producers.pair(tmp_path, "qwen3_moe", producer, num_hidden_layers=1)
    assert is_read(alone, saving.by_saving(packed, tmp_path / "again", None)) == (preset == "FP8")


@ways
def test_a_vision_tower_is_kept(write, alone, tmp_path):
    source = saving.saved("qwen3_5_moe", tmp_path / "float")
    out = write(source, tmp_path / "out", "mxfp4", "int8")
    (old_config, before), (config, after) = tiny.read(source), tiny.read(out)
    tower = [key for key in before if ".visual." in key]
    assert tower and all(torch.equal(before[key], after[key]) for key in tower)
    assert all(config[key] == old_config[key] for key in ("architectures", "model_type", "vision_config"))
    assert "model.visual.blocks.0.attn.qkv" in settings_of(out)["ignore"]
    assert tiny.distance(alone(out, "AutoModelForCausalLM"), alone(out)) < 1e-5
    assert is_read(alone, out)


def test_a_tower_follows_saves_over_its_source_and_is_missed_aloud(tmp_path):
    source = saving.saved("qwen3_5_moe", tmp_path / "float")
    tower = {key for key in tiny.read(source)[1] if ".visual." in key}
    model = mxtile.from_pretrained(source, "mxfp4")
    model.save_pretrained(source, max_shard_size="1MB")
    model.save_pretrained(tmp_path / "second")
    assert tower < tiny.read(tmp_path / "second")[1].keys()

    for shard in source.glob("*.safetensors"):
        shard.write_bytes(b"")
    with pytest.warns(UserWarning, match="has changed since it was loaded.*visual"):
        model.save_pretrained(tmp_path / "third")
    assert torch.equal(tiny.logits(mxtile.from_pretrained(tmp_path / "third")), tiny.logits(model))


FUSED = {
    "granitemoe": [("q_proj", "k_proj", "v_proj")],
    "deepseek_v3": [("q_a_proj", "kv_a_proj_with_mqa"), ("gate_proj", "up_proj")],
    "qwen3_5_moe": [("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"), ("gate_proj", "up_proj")],
}


@pytest.mark.parametrize("family", FUSED)
def test_layers_that_engines_fuse_share_the_global_scale_of_the_largest(family, tmp_path):
    source = saving.saved(family, tmp_path / "float")
    floats = tiny.read(source)[1]
    outs = [write(source, tmp_path / write.__name__, "nvfp4", "nvfp4") for write in saving.WAYS]
    mxtile.quantize_model(mxtile.from_pretrained(source), "nvfp4", dense="nvfp4").save_pretrained(tmp_path / "later")
    for out in (*outs, tmp_path / "later"):
        tensors = tiny.read(out)[1]
        for names in FUSED[family]:
            parents = [key.removesuffix(f"{names[0]}.weight") for key in floats if key.endswith(f".{names[0]}.weight")]
            assert parents
            for parent in parents:
                (scale,) = {tensors[f"{parent}{name}.weight_global_scale"].item() for name in names}
                largest = max(floats[f"{parent}{name}.weight"].abs().max() for name in names)
                assert scale == pytest.approx(448 * 6 / largest)


@pytest.mark.parametrize(
    ("family", "experts", "dense"),
    [
        ("mixtral", "int8", None),
        ("granitemoe", "mxfp4", None),
        ("nemotron_h", "mxfp4", "int8"),
        ("deepseek_v3", None, "int8"),
        ("qwen3_vl_moe", "fp8", "int8"),
    ],
)
@ways
def test_every_layer_is_targeted_once_or_ignored(write, family, experts, dense, tmp_path):
    """SGLang refuses a linear layer that is neither."""
    out = write(saving.saved(family, tmp_path / "float"), tmp_path / "out", experts, dense)
    settings, tensors = settings_of(out), tiny.read(out)[1]
    quantized = {key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")}
    matrices = {key.removesuffix(".weight") for key, t in tensors.items() if key.endswith(".weight") and t.ndim == 2}
    for module in (matrices | {"lm_head"}) - quantized:
        assert any(match_name(module, each) for each in settings["ignore"]), module
    for module in quantized:
        (group,) = groups_for(settings, module)
        # vLLM moves the language model of a multimodal one, and SGLang has its own names for all experts' projections.
        aliases = [module.replace("model.language_model.", "language_model.model.")]
        if match := re.fullmatch(r"(.*\.experts)\.0\.\w+", module):
            aliases += [f"{match[1]}.0.{name}" for name in ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")]
        # Nor does it know, in every family, what its fused layers are made of.
        aliases.append(module.replace("attn.k_proj", "attn.qkv_proj").replace("mlp.up_proj", "mlp.gate_up_proj"))
        assert all(groups_for(settings, alias) == [group] for alias in aliases)


def test_layers_that_differ_from_their_namesakes_get_targets_of_their_own(tmp_path):
    first_layer = re.compile(r".*layers\.0\.self_attn\.\w+_proj\.weight")
    producer = producers.compressed_tensors(producers.scheme("W4A16"))
    packed, _ = producers.pair(tmp_path, "qwen3_moe", producer, which=first_layer)
    settings = settings_of(saving.by_converting(packed, tmp_path / "out", "mxfp4", "int8"))
    for layer, bits in enumerate((4, 8)):
        (group,) = groups_for(settings, f"model.layers.{layer}.self_attn.q_proj")
        assert group["weights"]["num_bits"] == bits


@pytest.mark.parametrize(("format", "preset"), [("fp8", "FP8_DYNAMIC"), ("mxfp8", "MXFP8"), ("fp8_block", "FP8_BLOCK")])
def test_fp8_states_its_inputs_as_the_presets_do(format, preset, tmp_path):
    mxtile.quantize_model(tiny.model("qwen3_moe"), format, dense="int8").save_pretrained(tmp_path)
    (experts,) = groups_for(settings_of(tmp_path), "model.layers.0.mlp.experts.0.up_proj")
    (dense,) = groups_for(settings_of(tmp_path), "model.layers.0.self_attn.q_proj")
    assert inputs_of(experts) == preset_inputs(preset)
    assert (dense["format"], dense["input_activations"]) == ("pack-quantized", None)


@pytest.mark.parametrize("preset", ["W8A8", "FP8", "FP8_DYNAMIC", "NVFP4"])
@ways
def test_stated_inputs_and_their_scales_are_kept(write, preset, tmp_path):
    scheme = producers.scheme(preset)
    packed, _ = producers.pair(tmp_path, "mixtral", producers.compressed_tensors(scheme), num_hidden_layers=1)
    config, before = tiny.read(packed)
    before |= {key: torch.rand(1) for key in before if ".input_" in key and key.endswith("scale")}
    before |= {f"model.layers.0.self_attn.{name}_scale": torch.rand(1) for name in "kv"}
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    config["quantization_config"]["kv_cache_scheme"] = cache
    out = write(tiny.write(packed, config, before), tmp_path / "out", None, "int8")

    settings, after = settings_of(out), tiny.read(out)[1]
    assert settings["kv_cache_scheme"] == cache
    for module in ("self_attn.k_proj", "block_sparse_moe.experts.3.w3"):
        (group,) = groups_for(settings, f"model.layers.0.{module}")
        assert group["format"] == scheme.format
        assert inputs_of(group) == preset_inputs(preset)
    for key in filter(re.compile(r".*layers\.").match, before):
        torch.testing.assert_close(after[key].float(), before[key].float(), rtol=1e-6, atol=0)


def test_the_input_scales_of_modelopt_become_those_of_compressed_tensors(tmp_path):
    packed, _ = producers.pair(tmp_path, "qwen3_moe", producers.modelopt_nvfp4(), num_hidden_layers=1)
    out = saving.by_saving(packed, tmp_path / "out", None)
    module = "model.layers.0.mlp.experts.2.up_proj"
    assert inputs_of(*groups_for(settings_of(out), module)) == preset_inputs("NVFP4")
    assert tiny.read(out)[1][f"{module}.input_global_scale"].item() == pytest.approx(1 / 0.01)


@pytest.mark.parametrize("dense", ["fp8_block", "int8"])
@ways
def test_fp8_prediction_layers_stay_quantized_and_are_declared_so(write, dense, tmp_path):
    packed, twin = producers.pair(tmp_path, "glm4_moe", producers.block_fp8(), num_hidden_layers=3)
    config, before = tiny.read(packed)
    before["model.layers.2.eh_proj.weight"] = torch.randn(128, 256)
    tiny.write(packed, config | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}, before)
    out = write(packed, tmp_path / "out", None, dense)

    settings, after = settings_of(out), tiny.read(out)[1]
    modules = [key.removesuffix(".weight_scale_inv") for key in before if re.match(r".*layers\.2\..*_inv", key)]
    floats = settings.get("ignore") or settings["modules_to_not_convert"]
    assert modules and "model.layers.2.eh_proj" in floats
    assert not any(module.startswith(name + ".") or match_name(module, name) for module in modules for name in floats)
    if dense == "fp8_block":
        assert all(torch.equal(after[key].float(), before[key].float()) for key in before if ".layers.2." in key)
    else:
        values, expected = CompressedTensorsDequantizer(out, dtype=torch.float32).validate(after), tiny.read(twin)[1]
        assert all(torch.equal(values[f"{module}.weight"], expected[f"{module}.weight"]) for module in modules)
    assert tiny.distance(tiny.logits(mxtile.from_pretrained(out)), tiny.logits(mxtile.from_pretrained(packed))) < 0.1
