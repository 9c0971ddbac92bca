"""State dicts, assignments and resizing: a packed layer takes a change whole, or refuses it."""

import copy

import pytest
import safetensors.torch
import tiny
import torch

import mxtile
from mxtile.nn import Experts, Linear, MoE


def weight(format, shape=(64, 64), **options):
    return mxtile.quantize(torch.randn(shape), format, **options)


def without_formats(state):
    """As mxtile wrote it in format 1."""
    return {key: tensor for key, tensor in state.items() if not key.endswith(".format")}


def contents(module):
    return safetensors.torch.save(module.state_dict())


def assert_refused(module, state, message):
    before = contents(module)
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(state, strict=strict)
    assert contents(module) == before


@pytest.mark.parametrize("format", mxtile.FORMATS)
def test_state_dicts_survive_safetensors(format, backend, tmp_path):
    source, target, old = (Linear(weight(format, (20, 70)), torch.randn(20)) for _ in range(3))
    safetensors.torch.save_model(source, tmp_path / "layer.safetensors")
    target.load_state_dict(safetensors.torch.load_file(tmp_path / "layer.safetensors"))
    old.load_state_dict(without_formats(source.state_dict()))
    for loaded in (target, old):
        assert torch.equal(loaded.weight.dequantize(), source.weight.dequantize())
        assert torch.equal(loaded.bias, source.bias)


@pytest.mark.parametrize(
    ("source", "target", "fact"),
    [
        (lambda: weight("mxfp4"), lambda: weight("mxfp4_e1m2"), "element"),
        (lambda: weight("mxfp6"), lambda: weight("mxfp6_e3m2"), "element"),
        (lambda: weight("mxfp6"), lambda: weight("mxfp8"), "element"),
        (lambda: weight("hif8"), lambda: weight("int8"), "element"),
        (lambda: weight("bf16"), lambda: weight("fp16"), "element"),
        (lambda: weight("int8", block=(1, 32)), lambda: weight("int8", block=(1, 48)), "block"),
        (lambda: weight("mxfp8", block=(1, 16)), lambda: weight("nvfp4"), "element"),
        (lambda: weight("fp8", scale_dtype=torch.bfloat16), lambda: weight("fp8"), "scale"),
        (lambda: weight("int4", zero_points=True), lambda: weight("int4"), "zero_points"),
        (lambda: weight("int4"), lambda: weight("int4", zero_points=True), "zero_points"),
        (lambda: weight("int8").mT, lambda: weight("int8"), "transposed"),
        (lambda: weight("mxfp4", (64, 63)), lambda: weight("mxfp4"), "shape"),
    ],
)
def test_another_format_is_refused(source, target, fact):
    state = Linear(source(), torch.randn(64)).state_dict()
    assert_refused(Linear(target(), torch.randn(64)), state, f"cannot load weight: .* {fact}=")


def test_what_else_is_refused():
    symmetric, asymmetric = (Linear(weight("int4", zero_points=wanted)) for wanted in (False, True))
    assert_refused(symmetric, without_formats(asymmetric.state_dict()), "has zero_points")
    assert_refused(asymmetric, without_formats(symmetric.state_dict()), "has no zero_points")
    assert_refused(symmetric, torch.nn.Linear(64, 64).state_dict(), "plain weight")
    state = Linear(weight("int4")).state_dict()
    assert_refused(symmetric, {key: tensor.half() for key, tensor in state.items()}, "no entry may be cast")
    assert_refused(symmetric, state | {"weight.scales": state["weight.scales"].half()}, "scales must have the type")


def test_blocks_that_cover_the_same_values_are_one_format():
    source, target = Linear(weight("int8", block=(1, 64))), Linear(weight("int8"))
    target.load_state_dict(source.state_dict())
    assert torch.equal(target.weight.dequantize(), source.weight.dequantize())


def test_entries_may_come_one_at_a_time():
    source, target = (Linear(weight("nvfp4")) for _ in range(2))
    for key, tensor in source.state_dict().items():
        target.load_state_dict({key: tensor}, strict=False)
    assert contents(target) == contents(source)


def test_a_refusal_leaves_every_part_of_a_block_or_model_alone():
    def block(down_format):
        experts = Experts(weight("mxfp4", (2, 64, 64)), weight(down_format, (2, 64, 32)), down_bias=torch.randn(2, 64))
        return MoE(torch.randn(2, 64), experts, 1, correction_bias=torch.randn(2))

    assert_refused(block("mxfp4"), block("mxfp4_e1m2").state_dict(), r"experts\.down")
    assert_refused(block("mxfp4").experts, block("mxfp4_e1m2").experts.state_dict(), "down")
    model = mxtile.quantize_model(tiny.model("mixtral"), "mxfp4")
    floats = tiny.model("mixtral", initializer_range=0.3)
    assert_refused(model, floats.state_dict(), r"layers\.0.*plain gate_up_proj")
    assert_refused(
        copy.deepcopy(model), mxtile.quantize_model(floats, "mxfp4_e1m2").state_dict(), r"layers\.0.*element"
    )


def test_an_assigned_weight_is_used():
    layer, new, x = Linear(weight("int8"), input_format=None), weight("mxfp4"), torch.randn(3, 64)
    layer(x)
    layer.weight = new
    torch.testing.assert_close(layer(x), x @ new.dequantize().T, rtol=1e-4, atol=1e-4)
    layer.weight = torch.eye(64)
    torch.testing.assert_close(layer(x), x)


def test_an_edited_bias_is_used_after_a_cast():
    experts = Experts(weight("int8", (2, 64, 64)), weight("int8", (2, 64, 32)), down_bias=torch.zeros(2, 64)).half()
    batch = torch.zeros(1, 64), torch.tensor([[1]]), torch.ones(1, 1)
    for value in (1.0, 2.0):
        experts(*batch)
        experts.down_bias.fill_(value)
        assert (experts(*batch) == value).all()
        experts.down_bias = experts.down_bias.bfloat16()


def test_changes_that_could_not_take_effect_are_refused():
    model = mxtile.quantize_model(tiny.model("granitemoe"), dense="int8")
    head, experts, before = model.lm_head, model.model.layers[0].block_sparse_moe.experts, contents(model)
    with pytest.raises(ValueError, match=r"lm_head\.weight must keep its shape"):
        head.weight = weight("int8")
    with pytest.raises(ValueError, match=r"lm_head\.weight must keep its format"):
        head.weight = torch.randn(96, 128)
    with pytest.raises(TypeError, match=r"lm_head\.weight is packed"):
        head.weight = model.get_input_embeddings().weight
    with pytest.raises(AttributeError, match="cannot be changed in place"):
        head.weight.data = torch.randn(96, 128)
    with pytest.raises(AttributeError, match=r"experts\.down_proj would not be used"):
        experts.down_proj = torch.nn.Parameter(torch.randn(4, 128, 96))
    with pytest.raises(ValueError, match=r"experts\.down_bias is frozen"):
        experts.down_bias = torch.nn.Parameter(torch.randn(4, 128))
    with pytest.raises(ValueError, match="lm_head has packed weights"):
        head.requires_grad_()
    with pytest.raises(ValueError, match="cannot be trained"):
        head.weight.requires_grad = True
    head.requires_grad_(False).weight.requires_grad_(False)
    model.tie_weights()
    assert model.lm_head is head and contents(model) == before
    model.config.tie_word_embeddings = True
    with pytest.raises(TypeError, match=r"lm_head\.weight is packed"):
        model.tie_weights()


@pytest.mark.parametrize(("arguments", "size"), [((100,), 100), ((92,), 92), ((None, 64), 128)])
def test_resizing_keeps_a_packed_heads_values(arguments, size, tmp_path):
    model = mxtile.quantize_model(tiny.model("granitemoe"), "mxfp4", None, dense="int8")
    head, before = model.lm_head, tiny.logits(model)
    assert model.resize_token_embeddings() is model.resize_token_embeddings(96, 32) is model.get_input_embeddings()
    assert model.lm_head is head
    model.resize_token_embeddings(*arguments)
    after = tiny.logits(model)
    assert after.shape[-1] == model.config.vocab_size == size
    assert tiny.distance(after[..., :92], before[..., :92]) < 1e-5
    model.save_pretrained(tmp_path)
    assert tiny.distance(tiny.logits(mxtile.from_pretrained(tmp_path, input_format=None)), after) < 1e-5
