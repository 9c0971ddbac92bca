"""Whatever the decoder does not take runs the family's own code, with mxtile's attention, and gives its results."""

import copy
import re
import sys
from pathlib import Path

import every_family
import oracle
import pytest
import tiny
import torch
from conftest import python
from test_decoder import steps, twins  # noqa: F401

import mxtile
from mxtile.models import general_attention
from mxtile.models.families import FAMILIES
from mxtile.models.inference import path_of


@pytest.fixture
def kernel_calls(monkeypatch):
    found, attention = [], general_attention.attention
    monkeypatch.setattr(
        general_attention, "attention", lambda *args, **options: found.append(1) or attention(*args, **options)
    )
    return found


@torch.no_grad()
def logits_of_a_padded_batch(model):
    ids = torch.randint(3, 90, (2, 21), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    direct = model(ids, use_cache=False).logits
    if model.config.model_type == "diffusion_gemma":  # which does not generate token by token
        return direct
    options = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "output_logits": True}
    generated = model.generate(ids, attention_mask=mask, return_dict_in_generate=True, **options)
    return torch.cat([direct, torch.stack(generated.logits, 1)], 1)


@pytest.mark.parametrize("family", every_family.NAMES)
def test_every_family_matches_its_own_code(family):
    model = every_family.model(family)
    torch.manual_seed(0)
    want = logits_of_a_padded_batch(model)
    torch.manual_seed(0)
    oracle.assert_rows_close(logits_of_a_padded_batch(mxtile.quantize_model(model, None, None)), want, 1e-4)


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_long_prompts_fit(family):
    code = f"""
import resource, sys, torch, mxtile
sys.path.insert(0, "tests")
import tiny
model = mxtile.quantize_model(tiny.model({family!r}), "mxfp4")
model.model.layers[0].register_forward_hook(lambda *_: None)
with torch.no_grad():
    mask = torch.ones(1, 16000, dtype=torch.int64)
    mask[0, :5] = 0
    model(mask[:, :50], attention_mask=mask[:, :50])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    model(mask, attention_mask=mask, logits_to_keep=1)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(python(code, cwd=Path(__file__).parents[1])) < 250_000  # kB; a boolean mask alone is more


@torch.no_grad()
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_hooks_run_and_then_the_decoder_returns(family, steps, kernel_calls):  # noqa: F811
    fast, own = twins(family)
    cache = fast(tiny.IDS[:, :8]).cache
    handles = [
        model.model.layers[1].self_attn.register_forward_hook(lambda *a: (-a[2][0], None)) for model in (fast, own)
    ]
    assert "layers.1.self_attn has a hook" in path_of(fast)
    hooked = fast(tiny.IDS[:, 8:9], cache=cache).logits
    oracle.assert_rows_close(hooked, own(tiny.IDS[:, :9]).logits[:, 8:], 1e-4)
    assert kernel_calls and len(steps) == 1
    for handle in handles:
        handle.remove()
    oracle.assert_rows_close(fast(tiny.IDS[:, 9:], cache=cache).logits, own(tiny.IDS).logits[:, 9:], 1e-4)
    assert len(steps) == 2


@torch.no_grad()
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_further_outputs(family, steps):  # noqa: F811
    fast, own = twins(family)
    own.set_attn_implementation("eager")
    wanted = {"output_attentions": True, "output_hidden_states": True, "output_router_logits": True}
    ours, theirs = fast(tiny.IDS, **wanted), own(tiny.IDS, **wanted)
    for name in ("logits", "attentions", "hidden_states", "router_logits"):
        torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=1e-4)
    fast(tiny.IDS)
    assert steps == [22]


@torch.no_grad()
def test_masks_that_the_kernel_does_not_know(steps):  # noqa: F811
    fast, own = twins("qwen3_moe")
    blocks = torch.rand(2, 1, 11, 11).tril() + torch.eye(11) > 0.5
    packed = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]])
    for options in ({"attention_mask": blocks}, {"position_ids": packed, "use_cache": False}, {"is_causal": False}):
        oracle.assert_rows_close(fast(tiny.IDS, **options).logits, own(tiny.IDS, **options).logits, 1e-4)
    static = {"max_new_tokens": 5, "cache_implementation": "static"}
    assert torch.equal(fast.generate(tiny.IDS, **static), own.generate(tiny.IDS, **static))
    assert not steps


def test_a_description_that_no_longer_holds_is_not_used(monkeypatch, steps):  # noqa: F811
    family = sys.modules[type(tiny.model("mixtral")).__module__]
    monkeypatch.setattr(family, "rotate_half", lambda x: x.roll(1, -1))
    fast, own = twins("mixtral")
    assert "away from its description" in path_of(fast)
    assert tiny.distance(tiny.logits(fast), tiny.logits(own)) < 1e-4 and not steps


def test_eager_attention_that_is_not_the_usual_one_is_kept(monkeypatch):
    family = sys.modules[type(tiny.model("gpt_oss")).__module__]
    usual = family.eager_attention_forward
    monkeypatch.setattr(family, "eager_attention_forward", lambda m, q, *a, **k: usual(m, q.tanh(), *a, **k))
    monkeypatch.setattr(general_attention, "_SCORES", 300)  # so that it gets a few queries at a time
    fast, own = twins("gpt_oss")
    assert tiny.distance(tiny.logits(fast), tiny.logits(own)) < 1e-4


def test_rotation_that_depends_on_the_length_is_left_to_the_family():
    fast, own = twins("llama", rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    assert "dynamic" in path_of(fast) and tiny.distance(tiny.logits(fast), tiny.logits(own)) < 1e-4


def test_loading_leaves_the_random_state_alone():
    model = tiny.model("mixtral")
    state = torch.get_rng_state()
    assert path_of(mxtile.quantize_model(model)) == "decoder" and torch.equal(torch.get_rng_state(), state)


def test_gradients_and_compiling():
    fast, own = twins("granitemoe", num_hidden_layers=1)
    for model in (fast, own):
        model(tiny.IDS, labels=tiny.IDS).loss.backward()
    torch.testing.assert_close(fast.model.embed_tokens.weight.grad, own.model.embed_tokens.weight.grad)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert tiny.distance(compiled(tiny.IDS, use_cache=False).logits, tiny.logits(own)) < 1e-4


@torch.no_grad()
def test_text_after_an_image_returns_to_the_decoder(steps):  # noqa: F811
    own = every_family.model("qwen3_vl_moe")
    own.config.image_token_id = 100
    fast = mxtile.quantize_model(copy.deepcopy(own), None, None)
    vision = own.config.vision_config
    ids = torch.tensor([[5, 6, *[100] * 4, 7, 8]])
    patches = torch.randn(16, 3 * vision.temporal_patch_size * vision.patch_size**2)
    image = {
        "pixel_values": patches,
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
        "mm_token_type_ids": (ids == 100).int(),
    }
    options = {"max_new_tokens": 4, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}
    for inputs in (image, {}):
        ours, theirs = (model.generate(ids, **inputs, **options).logits for model in (fast, own))
        oracle.assert_rows_close(torch.stack(ours), torch.stack(theirs), 1e-4)
    assert steps == [1, 1, 1, 8, 1, 1, 1]


def test_info_names_the_path(command, tmp_path):
    for family, path in (("gpt_oss", "decoder"), ("deepseek_v3", "general, because DeepseekV3ForCausalLM has no")):
        code, out, _ = command("info", tiny.saved(family, tmp_path / family))
        assert code == 0 and f"path {path}" in " ".join(out.split())


def test_the_docs_list_the_described_families():
    page = (Path(__file__).parents[1] / "docs/decoder.md").read_text("utf-8")
    assert set(re.findall(r"`(\w+For\w+)`", page)) == set(FAMILIES)
