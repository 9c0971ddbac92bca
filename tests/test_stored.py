"""What earlier versions wrote keeps opening, and gives the results that it gave then."""

import io
import pickle
import sys
from importlib import import_module
from pathlib import Path

import pytest
import tiny
import torch
import torch.distributed as dist
from conftest import python

import mxtile
from mxtile import migrations
from mxtile.import_hooks import after_import
from mxtile.tensor import PackedTensor

STORED = Path(__file__).with_name("stored") / "1"
IDS = torch.arange(3, 15)[None]
EXPECTED = torch.load(STORED / "expected.pt")


def load(name):
    return torch.load(STORED / name, weights_only=False)


@torch.no_grad()
def assert_logits(model, expected):
    assert tiny.distance(model(IDS).logits, expected) < 1e-4


def fast_modules(model):
    return {name: type(module.forward) for name, module in model.named_modules() if "forward" in vars(module)}


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe", "mixtral", "qwen3_moe"])
def test_checkpoints(family):
    assert_logits(mxtile.from_pretrained(STORED / family, input_format=None), EXPECTED[family])


def test_experts_and_their_state_dict():
    blank = [mxtile.quantize(torch.zeros(3, rows, 64), "mxfp6") for rows in (128, 64)]
    filled = mxtile.nn.Experts(*blank, input_format=None)
    filled.load_state_dict(torch.load(STORED / "experts.state"))
    for experts in (filled, load("experts.pickle")):
        assert tiny.distance(experts(*EXPECTED["inputs"]), EXPECTED["experts"]) < 1e-5


def test_tensors_layers_and_plans():
    stored = pickle.loads((STORED / "objects.pickle").read_bytes())
    for name, (tensor, values) in stored["tensors"].items():
        assert torch.equal(tensor.dequantize(), values), name
        assert isinstance(tensor, PackedTensor) == name.startswith("packed")
    for name, (module, inputs, output) in stored["modules"].items():
        assert tiny.distance(module(*inputs), output) < 1e-5, name
    plan, items = stored["plan"]
    assert plan.items == items and plan.schedule == mxtile.schedule.Schedule(split_k="tail")


def test_a_model_is_whole_again(tmp_path):
    model = load("model.pickle")
    assert_logits(model, EXPECTED["granitemoe"])
    assert fast_modules(model) == fast_modules(mxtile.from_pretrained(STORED / "granitemoe"))
    assert_logits(pickle.loads(pickle.dumps(model)), EXPECTED["granitemoe"])
    model.save_pretrained(tmp_path)
    assert tiny.read(tmp_path)[1].keys() == tiny.read(STORED / "granitemoe")[1].keys()
    assert_logits(mxtile.from_pretrained(tmp_path, input_format=None), EXPECTED["granitemoe"])


def test_models_that_had_run_and_their_cache():
    stored = load("models.pickle")
    for name, (model, logits) in stored["models"].items():
        assert_logits(model, logits)
        assert bool(fast_modules(model)) != name.endswith("without shortcuts")
    model, logits = stored["models"]["qwen3_moe"]
    with torch.no_grad():
        assert tiny.distance(model(IDS[:, -1:], cache=stored["cache"]).logits, logits[:, -1:]) < 1e-4


def test_a_sharded_model():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, logits = load("sharded.pickle")
        for each in (model, pickle.loads(pickle.dumps(model))):
            assert_logits(each, logits)
            assert "generate" in vars(each)
            assert each.generate(IDS, max_new_tokens=1)[0, -1] == logits[0, -1].argmax()
    finally:
        dist.destroy_process_group()


class WithoutOldModules(pickle.Unpickler):
    """Finds mxtile's names as if every module of format 1 had been deleted."""

    def find_class(self, module, name):
        return migrations.OLD_NAMES.get(module, {}).get(name) or super().find_class(module, name)


def test_old_shortcuts_give_way_to_todays():
    class pickle_module:
        Unpickler = WithoutOldModules

    model = torch.load(STORED / "model.pickle", weights_only=False, pickle_module=pickle_module)
    assert fast_modules(model) == fast_modules(mxtile.from_pretrained(STORED / "granitemoe"))
    assert not any("__setstate__" in vars(module) for module in model.modules())
    assert_logits(model, EXPECTED["granitemoe"])


def test_a_deleted_module_is_made_up_and_a_present_one_is_completed(tmp_path, monkeypatch):
    (tmp_path / "still_here.py").write_text("own = 1")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("still_here", "long_gone"):
        after_import(name, lambda module: setattr(module, "Old", int), create=True)
        assert pickle.load(io.BytesIO(f"c{name}\nOld\n.".encode())) is int
    assert import_module("still_here").own == 1
    del sys.modules["still_here"], sys.modules["long_gone"]


def test_in_a_process_that_has_imported_nothing():
    code = f"""
import pickle, sys
with open({str(STORED / "objects.pickle")!r}, "rb") as file:
    module, inputs, output = pickle.load(file)["modules"]["moe"]
assert "transformers" not in sys.modules
import torch
torch.testing.assert_close(module(*inputs), output, rtol=1e-4, atol=1e-4)
model = torch.load({str(STORED / "model.pickle")!r}, weights_only=False)
print(model(torch.arange(3, 15)[None]).logits.argmax(-1).tolist())
"""
    assert python(code) == str(EXPECTED["granitemoe"].argmax(-1).tolist())
