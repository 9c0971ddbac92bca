"""Families, quantizing in memory, writing checkpoints, and a loaded model as an ordinary PyTorch one."""

import copy
import pickle

import pytest
import tiny
import torch
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer
from peft import LoraConfig, PeftModel, get_peft_model
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from transformers import Qwen3VLMoeConfig, Qwen3VLMoeForConditionalGeneration

import mxtile
from mxtile.models.recipe import Recipe
from mxtile.models.writing.conversion import Conversion


def convert(source, out, *recipe, **options):
    losses = []
    Conversion(str(source), out, Recipe.checked(*recipe)).run(losses.append, **options)
    return losses


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    return tiny.saved("granitemoe", tmp_path_factory.mktemp("granite"))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family(family, tmp_path):
    """Against the family's own code, on float experts and on those that torchao has rounded to MXFP4."""
    theirs = tiny.plain(tiny.saved(family, tmp_path / "float"), experts_implementation="eager")
    ours = mxtile.from_pretrained(tmp_path / "float")
    assert tiny.distance(tiny.logits(ours), tiny.logits(theirs)) < 1e-4
    ours.save_pretrained(tmp_path / "again")
    assert tiny.distance(tiny.logits(tiny.plain(tmp_path / "again")), tiny.logits(theirs)) < 1e-5

    in_memory = mxtile.quantize_model(copy.deepcopy(theirs), "mxfp4", None)
    for weight in theirs.state_dict().values():
        if weight.ndim == 3 and len(weight) == 4:
            rows = weight.mT if family == "gpt_oss" else weight
            rows.copy_(MXTensor.to_mx(rows.contiguous(), torch.float4_e2m1fn_x2).dequantize(torch.float32))
    convert(tmp_path / "float", tmp_path / "converted", "mxfp4")
    in_memory.save_pretrained(tmp_path / "saved")
    loaded = [mxtile.from_pretrained(tmp_path / name, input_format=None) for name in ("converted", "saved")]
    for model in (in_memory, mxtile.from_pretrained(tmp_path / "float", "mxfp4", None), *loaded):
        assert tiny.distance(tiny.logits(model), tiny.logits(theirs)) < 1e-4


def test_a_family_that_is_no_causal_language_model_and_stores_experts_transposed(tmp_path):
    sizes = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 128}
    text = sizes | {"num_key_value_heads": 2, "moe_intermediate_size": 96, "num_experts": 4, "num_experts_per_tok": 2}
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 128, "deepstack_visual_indexes": [0]}
    theirs = Qwen3VLMoeForConditionalGeneration(Qwen3VLMoeConfig(text_config=text, vision_config=vision)).eval()
    theirs.save_pretrained(tmp_path / "float")
    config, tensors = tiny.read(tmp_path / "float")
    for name, weight in theirs.named_parameters():
        if ".experts." in name:
            tensors[name] = weight.detach().mT
    tiny.write(tmp_path / "float", config, tensors)
    assert tiny.distance(tiny.logits(mxtile.from_pretrained(tmp_path / "float")), tiny.logits(theirs)) < 1e-5
    convert(tmp_path / "float", tmp_path / "converted", "mxfp4")
    ours = mxtile.from_pretrained(tmp_path / "converted", input_format=None)
    assert type(ours) is type(theirs)
    assert tiny.distance(tiny.logits(ours), tiny.logits(mxtile.quantize_model(theirs, "mxfp4", None))) < 1e-5


def test_a_loaded_model_can_be_quantized_once(granite):
    model = mxtile.quantize_model(mxtile.from_pretrained(granite, device_map="cpu"), "mxfp4", dense="int8")
    assert tiny.distance(tiny.logits(model), tiny.logits(mxtile.from_pretrained(granite, "mxfp4", dense="int8"))) < 1e-5
    assert mxtile.quantize_model(model, "mxfp4") is model
    with pytest.raises(ValueError, match="already quantized to mxfp4"):
        mxtile.quantize_model(model, "int8")


def test_experts_that_do_more_are_refused_by_name():
    model = tiny.model("olmoe")
    model.model.layers[1].mlp.experts.scale = torch.nn.Parameter(torch.ones(4))
    with pytest.raises(ValueError, match=r"layers.1.mlp.experts \(OlmoeExperts\) is not two"):
        mxtile.quantize_model(model)
    assert not any(isinstance(module, mxtile.nn.Experts) for module in model.modules())


def test_a_model_without_experts(tmp_path):
    folder = tiny.saved("llama", tmp_path, intermediate_size=128)
    for arguments in ({"quantize": "mxfp4"}, {"quantize": "mxfp4", "dense": "int8"}):
        with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
            mxtile.from_pretrained(folder, **arguments)
    assert tiny.distance(tiny.logits(mxtile.from_pretrained(folder)), tiny.logits(tiny.plain(folder))) < 1e-5
    dense = mxtile.from_pretrained(folder, dense="int8", input_format=None)
    assert 0 < tiny.distance(tiny.logits(dense), tiny.logits(tiny.plain(folder))) < 0.05


@pytest.mark.parametrize(
    ("family", "experts", "dense"),
    [
        ("granitemoe", "mxfp4", "int8"),
        ("gpt_oss", "nvfp4", "fp8"),
        ("qwen3_moe", "int4", "fp8_block"),
        ("deepseek_v4", "mxfp8", "int8"),
    ],
)
def test_compressed_tensors_reads_what_is_written(family, experts, dense, tmp_path):
    source = tiny.saved(family, tmp_path / "float")
    model = mxtile.from_pretrained(source, experts, None, dense=dense)
    model.save_pretrained(tmp_path / "saved")
    losses = convert(source, tmp_path / "converted", experts, dense, shard_bytes=100_000)
    assert len(list((tmp_path / "converted").glob("*.safetensors"))) > 2
    assert all(0 < loss.error < 0.13 for loss in losses)

    (config, converted), (saved_config, saved) = tiny.read(tmp_path / "converted"), tiny.read(tmp_path / "saved")
    assert converted.keys() == saved.keys()
    assert all(torch.equal(converted[key].float(), saved[key].float()) for key in saved)
    assert config["quantization_config"]["config_groups"] == saved_config["quantization_config"]["config_groups"]
    assert config["tie_word_embeddings"] is saved_config["tie_word_embeddings"] is False

    values = CompressedTensorsDequantizer(tmp_path / "converted", dtype=torch.float32).validate(converted)
    assert all(tensor.dtype in (torch.float32, torch.int64) for tensor in values.values())
    del config["quantization_config"]
    decoded = mxtile.from_pretrained(tiny.write(tmp_path / "decoded", config, values))
    for name, module in model.named_modules():
        for weight in getattr(module, "weight_names", ()):
            theirs = getattr(decoded.get_submodule(name), weight)
            theirs = theirs if isinstance(theirs, torch.Tensor) else theirs.dequantize()
            rounding = 2**-7 if getattr(module, weight).format == "nvfp4" else 0  # theirs goes through bfloat16
            torch.testing.assert_close(getattr(module, weight).dequantize(), theirs, rtol=rounding, atol=0)
    again = mxtile.from_pretrained(tmp_path / "converted", input_format=None)
    assert tiny.distance(tiny.logits(again), tiny.logits(model)) < 1e-5


@pytest.mark.parametrize(("experts", "dense"), [("mxfp4", None), ("fp8_block", "fp8_block"), ("fp8", "int8")])
def test_transformers_reads_what_is_written(experts, dense, tmp_path):
    model = mxtile.quantize_model(tiny.model("qwen3_moe"), experts, None, dense=dense)
    model.save_pretrained(tmp_path)
    theirs = torch.nn.Module.float(tiny.plain(tmp_path))  # it expands MXFP4 to bfloat16
    assert tiny.distance(tiny.logits(theirs), tiny.logits(model)) < 1e-4


def test_dense_leaves_routers_and_the_embedding(granite):
    original, model = tiny.plain(granite), mxtile.from_pretrained(granite, "mxfp4", dense="int8", rule="mse")
    assert torch.equal(model.model.embed_tokens.weight, original.model.embed_tokens.weight)
    assert torch.equal(model.lm_head.weight.codes, mxtile.quantize(original.lm_head.weight, "int8").codes)
    model.tie_weights()
    assert model.lm_head.weight.format == "int8"
    down = original.model.layers[0].block_sparse_moe.experts.down_proj
    expected = mxtile.quantize(down, "mxfp4", rule="mse").dequantize()
    assert torch.equal(model.model.layers[0].block_sparse_moe.experts.down.dequantize(), expected)
    gate = mxtile.quantize_model(tiny.model("qwen3_next"), dense="int8").model.layers[0].mlp.shared_expert_gate
    assert type(gate) is torch.nn.Linear


def test_formats_that_no_scheme_holds_are_not_saved(granite, tmp_path):
    for format, message in (("hif8", "no checkpoint scheme holds hif8"), ("int4", "96 columns.*multiple of 128")):
        with pytest.raises(ValueError, match=message):
            mxtile.from_pretrained(granite, format).save_pretrained(tmp_path)
        assert not list(tmp_path.iterdir())


def test_arguments_for_transformers_are_passed_on(granite):
    options = {"dtype": torch.bfloat16, "attn_implementation": "eager", "num_hidden_layers": 1}
    model, report = mxtile.from_pretrained(granite, "mxfp4", output_loading_info=True, **options)
    assert (model.dtype, model.config._attn_implementation, len(model.model.layers)) == (torch.bfloat16, "eager", 1)
    assert report["unexpected_keys"] and not any("layers.0" in key for key in report["unexpected_keys"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantize": "mxfp5"}, "quantize must be one of"),
        ({"dense": "int9"}, "dense must be one of"),
        ({"input_format": "fast"}, "input_format must be one of"),
        ({"quantize": "int8", "rule": "mse"}, "needs an MX format"),
        ({"experts_device": "cuda:99"}, "experts_device must be a device that this machine has"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config cannot"),
    ],
)
def test_bad_arguments(arguments, message, granite):
    with pytest.raises(ValueError, match=message):
        mxtile.from_pretrained(granite, **arguments)


def test_copies_and_state(granite, tmp_path):
    model = mxtile.from_pretrained(granite, "mxfp4", dense="int8")
    expected = tiny.logits(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert tiny.distance(tiny.logits(twin), expected) < 1e-5
    twin.save_pretrained(tmp_path)
    assert tiny.distance(tiny.logits(mxtile.from_pretrained(tmp_path)), expected) < 1e-5

    state = model.state_dict()
    assert state["model.layers.0.block_sparse_moe.experts.down.codes"].shape == (4, 128, 48)
    other = mxtile.quantize_model(tiny.model("granitemoe", initializer_range=0.3), dense="int8")
    assert tiny.distance(tiny.logits(other), expected) > 0.5
    other.load_state_dict(state)
    assert tiny.distance(tiny.logits(other), expected) < 1e-5
    assert torch.equal(other.half().state_dict()["lm_head.weight.codes"], state["lm_head.weight.codes"])
    assert tiny.distance(tiny.logits(other), expected) < 0.2


def test_lora_trains_over_packed_weights(granite, tmp_path):
    def adapted(base):
        torch.manual_seed(2)
        return get_peft_model(base, LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))

    base, floats = mxtile.from_pretrained(granite, "mxfp4", None, dense="int8"), tiny.plain(granite)
    for name, module in base.model.named_modules():
        twin = floats.model.get_submodule(name)
        for ours, theirs in {"weight": "weight", "gate_up": "gate_up_proj", "down": "down_proj"}.items():
            if ours in getattr(module, "weight_names", ()):
                getattr(twin, theirs).data = getattr(module, ours).dequantize()
    floats.lm_head.weight = torch.nn.Parameter(base.lm_head.weight.dequantize())
    model, floats = adapted(base), adapted(floats)
    for each in (model, floats):
        each(tiny.IDS, labels=tiny.IDS).loss.backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert len(trained) == 8
    assert all(tiny.distance(p.grad, floats.get_parameter(name).grad) < 1e-3 for name, p in trained.items())

    optimizer, losses = torch.optim.Adam(trained.values(), 1e-2), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model.train()(tiny.IDS, labels=tiny.IDS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_bytes((granite / "config.json").read_bytes())
    with pytest.raises(ValueError, match="holds an adapter"):
        mxtile.from_pretrained(tmp_path)
    again = PeftModel.from_pretrained(mxtile.from_pretrained(granite, "mxfp4", None, dense="int8"), tmp_path)
    assert tiny.distance(tiny.logits(again), tiny.logits(model.eval())) < 1e-5


class Elsewhere(torch.Tensor):
    """Claims to be on another device, and can do nothing but come to the CPU."""

    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype, device="meta")
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs):
        assert function is torch.ops.aten._to_copy.default and kwargs["device"].type == "cpu"
        return args[0].held


def test_experts_stay_on_the_cpu_when_the_model_moves(granite, monkeypatch):
    model = mxtile.from_pretrained(granite, "mxfp4", dense="int8", experts_device="cpu")
    experts = model.model.layers[0].block_sparse_moe.experts
    x, ids, weights = torch.randn(3, 128), torch.tensor([[0, 1], [3, 2], [1, 3]]), torch.rand(3, 2)
    expected, computed, forward = experts(x, ids, weights), [], mxtile.nn.Experts.forward
    model.to("meta")
    assert (model.device.type, model.lm_head.weight.device.type, experts.down.device.type) == ("meta", "meta", "cpu")

    monkeypatch.setattr(mxtile.nn.Experts, "forward", lambda *args: computed.append(forward(*args)) or computed[0])
    out = experts(Elsewhere(x), top_k_weights=Elsewhere(weights), top_k_index=Elsewhere(ids))
    assert out.device.type == "meta" and torch.equal(computed[0], expected)
