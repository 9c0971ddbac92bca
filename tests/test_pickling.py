"""A pickle names one function of ours, and holds the checkpoint layout."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import tiny
import torch
from conftest import python
from peft import LoraConfig, get_peft_model

import mxtile
from mxtile import pickling
from mxtile.nn import Experts, Linear, MoE

RESTORE = {"mxtile.pickling.restore"}


def through_torch(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


def copies(value):
    yield copy.copy(value)
    yield copy.deepcopy(value)
    yield through_torch(value)
    yield pickle.loads(ForkingPickler.dumps(value))
    for protocol in (2, pickle.HIGHEST_PROTOCOL):
        yield pickle.loads(pickle.dumps(value, protocol))


def our_names(value):
    names = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(value))).load()
    return {name for name in names if name.startswith("mxtile")}


def fast_modules(model):
    return {name for name, module in model.named_modules() if "forward" in vars(module)}


def test_tensors():
    stack = mxtile.quantize(torch.randn(2, 6, 33), "nvfp4")
    asymmetric = mxtile.quantize(torch.randn(6, 50), "int4", block=(2, 16), zero_points=True)
    tensors = [stack, stack.pack().mT, stack[0][2], stack[0][1:4], stack[0][:0], asymmetric.pack()]
    tensors += [mxtile.quantize(torch.randn(4, 40), format) for format in mxtile.FORMATS]
    assert our_names(tensors) == RESTORE
    for twins in copies(tensors):
        for twin, tensor in zip(twins, tensors):
            assert (type(twin), twin.format, twin.transposed) == (type(tensor), tensor.format, tensor.transposed)
            assert torch.equal(twin.dequantize(), tensor.dequantize())


def test_a_tensor_opens_with_weights_only(tmp_path):
    tensor = mxtile.quantize(torch.randn(4, 64), "mxfp8").pack()
    torch.save(tensor, tmp_path / "tensor.pt")
    with torch.serialization.safe_globals([pickling.restore]):
        assert torch.equal(torch.load(tmp_path / "tensor.pt").dequantize(), tensor.dequantize())


def test_layers():
    gate_up, down = (mxtile.quantize(torch.randn(shape), "mxfp4") for shape in ((2, 48, 64), (2, 64, 24)))
    experts = Experts(
        gate_up,
        down,
        activation=mxtile.GeGLU(),
        input_format=(mxtile.get_format("int8", (1, 32)), None),
        schedule=mxtile.schedule.Schedule(order="swizzle"),
    )
    block, x = MoE(torch.randn(2, 64), experts, 1, shared=experts), torch.randn(3, 64)
    experts.parent_list = [block]
    expected = block(x)
    assert our_names(block) == RESTORE
    for twin in copies(block):
        assert torch.equal(twin(x), expected)
        assert twin.shared is twin.experts and twin.experts.parent_list[0].experts is twin.experts


class Doubled(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_a_users_subclass_stays_one():
    layer, x = Doubled(mxtile.quantize(torch.randn(8, 32), "fp8")), torch.randn(2, 32)
    expected = layer(x)
    assert all(torch.equal(twin(x), expected) for twin in copies(layer))


@pytest.mark.parametrize(("family", "shortcuts"), [("granitemoe", True), ("gpt_oss", True), ("mixtral", False)])
def test_models(family, shortcuts, tmp_path):
    folder = tiny.saved(family, tmp_path / "floats", num_hidden_layers=1)
    model = mxtile.from_pretrained(folder, "mxfp4", dense="int8", shortcuts=shortcuts)
    expected = tiny.logits(model)
    assert our_names(model) == our_names(model.model) == RESTORE
    for twin in copies(model):
        assert fast_modules(twin) == fast_modules(model) and bool(fast_modules(twin)) == shortcuts
        assert torch.equal(tiny.logits(twin), expected)
    model.save_pretrained(tmp_path / "model")
    twin.save_pretrained(tmp_path / "twin")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "model" / name).read_bytes() == (tmp_path / "twin" / name).read_bytes()


def doubled_forward(x):
    return 2 * x


def test_a_users_own_forward_is_kept():
    model = mxtile.quantize_model(tiny.model("mixtral", num_hidden_layers=1))
    model.model.norm.forward = doubled_forward
    assert all(twin.model.norm.forward is doubled_forward for twin in copies(model))


def test_a_model_with_adapters_opens_in_a_fresh_process(tmp_path):
    model = mxtile.quantize_model(tiny.model("qwen3_moe", num_hidden_layers=1), dense="int8")
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    assert our_names(model) == RESTORE
    torch.save((model, tiny.IDS, tiny.logits(model)), tmp_path / "model.pt")
    code = """
import torch
model, ids, expected = torch.load("model.pt", weights_only=False)
with torch.no_grad():
    print(torch.equal(model(ids).logits, expected))
"""
    assert python(code, cwd=tmp_path) == "True"


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="upgrade mxtile"):
        pickling.restore(pickling.VERSION + 1, "Linear", {})
