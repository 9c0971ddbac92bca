"""The faster norms, routers and attention give what the family's own code gives, and step aside when unsure."""

import copy

import pytest
import tiny
import torch
from conftest import at_page_end
from transformers import DynamicCache

import mxtile
from mxtile.cpu.block_jobs import Heads
from mxtile.cpu.blocks import CausalAttention
from mxtile.models.shortcuts import Norm, Residuals, Router
from mxtile.tensor.dtypes import FLOATS

SMALL = {"intermediate_size": 64, "num_local_experts": 4}
SETTINGS = {
    "granitemoe": {},
    "granitemoeshared": SMALL | {"shared_intermediate_size": 32},
    "granitemoehybrid": SMALL | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"},
    "mixtral": {"head_dim": 96, "num_key_value_heads": 1},
    "olmoe": {},
    "qwen2_moe": {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "num_experts": 4},
    "qwen3_moe": {"norm_topk_prob": True},
}


def twins(family, dtype=torch.float32, dense="int8", **settings):
    model = tiny.model(family, dtype, **SETTINGS[family] | settings)
    return [mxtile.quantize_model(copy.deepcopy(model), "mxfp4", None, dense=dense, shortcuts=s) for s in (True, False)]


@pytest.fixture
def calls(monkeypatch):
    """How many tokens each call of the attention kernels took."""
    found, call = [], CausalAttention.__call__
    monkeypatch.setattr(CausalAttention, "__call__", lambda *args: found.append(args[-1]) or call(*args))
    return found


@torch.no_grad()
def in_steps(model, ids, steps, **options):
    cache = DynamicCache(config=model.config)
    return torch.cat([model(part, cache=cache, **options).logits.float() for part in ids.split(steps, 1)], 1)


@pytest.mark.parametrize("family", SETTINGS)
def test_family(family, calls):
    fast, own = twins(family, dense=None if family == "mixtral" else "int8")
    ids, steps = torch.randint(96, (2, 25)), [19, 1, 1, 3, 1]
    assert tiny.distance(in_steps(fast, ids, steps), in_steps(own, ids, 25)) < 1e-4
    assert calls == [19, 19] + [1] * 6  # several tokens after a past are the family's to handle
    kinds = [type(vars(module).get("forward")) for module in fast.modules()]
    assert kinds.count(Router) == 2 and kinds.count(Norm) >= 5
    assert kinds.count(Residuals) == 2 * (family == "granitemoe")


@pytest.mark.parametrize("isa", [None, "portable"])
def test_long_sequences_outgrow_their_room(isa, calls, monkeypatch):
    if isa:
        monkeypatch.setenv("MXTILE_ISA", isa)
    fast, own = twins("granitemoe", dense=None, num_hidden_layers=1, max_position_embeddings=512)
    ids = torch.randint(96, (1, 290))
    assert tiny.distance(in_steps(fast, ids, [131] + [1] * 159), in_steps(own, ids, 290)) < 1e-4
    assert len(calls) == 160


@pytest.mark.parametrize(("dtype", "width", "tolerance"), [(torch.bfloat16, 64, 4e-3), (torch.float32, 128, 1e-5)])
def test_attention_kernels_against_float64(dtype, width, tolerance):
    """The cache starts full of NaN, and every tensor ends at an unmapped page."""
    attend, tokens, room = CausalAttention(Heads(FLOATS[dtype], width, 2, 3, 0.3)), 151, 160
    q, k, v = (torch.randn(2, tokens, heads, width).to(dtype) for heads in (6, 2, 2))
    keys, values = (at_page_end(torch.full((2, 2, room, width), torch.nan, dtype=dtype)) for _ in range(2))
    found = []
    for start, stop in ((0, 149), (149, 150), (150, 151)):
        parts = [at_page_end(t[:, start:stop]) for t in (q, k, v)]
        projected = tuple(word for t in parts for word in (t.data_ptr(), t[0, 0].nbytes))
        cos, sin = (at_page_end(torch.full((1, stop - start, width), value, dtype=dtype)) for value in (1, 0))
        found.append(attend(projected, cos, sin, (keys.data_ptr(), values.data_ptr(), room), start, 2, stop - start))
    exact = [t.double().transpose(1, 2) for t in (q, k, v)]
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True, scale=0.3, enable_gqa=True)
    expected = expected.transpose(1, 2).flatten(2)
    assert ((torch.cat(found, 1) - expected).norm(dim=2) < tolerance * expected.norm(dim=2)).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_lose_no_more_than_the_family_does(dtype):
    settings = {"dense": None, "num_hidden_layers": 1, "num_experts_per_tok": 4}
    fast, own = twins("granitemoe", dtype, **settings)
    exact = in_steps(copy.deepcopy(own).to(torch.float32), tiny.IDS, 11)
    ours, theirs = (tiny.distance(in_steps(model, tiny.IDS, [8, 1, 1, 1]), exact) for model in (fast, own))
    assert ours < 1.1 * theirs < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"attention_mask": torch.tensor([[0, 0] + [1] * 9, [1] * 11])},
    ],
)
def test_generate(options):
    fast, own = (model.generate(tiny.IDS, max_new_tokens=8, **options) for model in twins("granitemoe"))
    assert torch.equal(fast, own)


def test_sliding_windows_and_clipping_are_left_to_the_family():
    for family, settings in (("mixtral", {"sliding_window": 4}), ("olmoe", {"clip_qkv": 0.5})):
        fast, own = twins(family, dense=None, **settings)
        assert tiny.distance(in_steps(fast, tiny.IDS, [2, 1, 6, 1, 1]), in_steps(own, tiny.IDS, 11)) < 1e-4


@torch.no_grad()
def test_copied_and_cropped_caches_stay_apart():
    (fast, own), ids = twins("granitemoe"), tiny.IDS[:1]
    cache = fast(ids[:, :9]).cache
    deep, shallow = copy.deepcopy(cache), copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    fast(ids[:, 9:10], cache=cache)
    for other in (deep, shallow):
        fast(ids[:, :1], cache=other)
        other.crop(-1)
        fast(ids[:, 1:2], cache=other)
    assert tiny.distance(fast(ids[:, 10:], cache=cache).logits, own(ids).logits[:, 10:]) < 1e-4
    branch = torch.cat([ids[:, :9], ids[:, 1:3]], 1)
    for other in (deep, shallow):
        assert tiny.distance(fast(ids[:, 2:3], cache=other).logits, own(branch).logits[:, 10:]) < 1e-4


def test_merged_projections_follow_their_modules():
    fast, own = twins("qwen2_moe")
    before = tiny.logits(fast)
    attention = fast.model.layers[0].self_attn
    assert attention.k_proj.weight.strips.untyped_storage() is attention.q_proj.weight.strips.untyped_storage()
    state = own.state_dict()
    state["model.layers.0.self_attn.k_proj.weight.scales"] *= 3
    state["model.layers.1.self_attn.v_proj.bias"] += 1
    for model in (fast, own):
        model.load_state_dict(state)
    assert tiny.distance(tiny.logits(fast), tiny.logits(own)) < 1e-4 < 0.1 < tiny.distance(tiny.logits(fast), before)
    for model in (fast, own):
        model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, __, out: -out)
    assert tiny.distance(tiny.logits(fast), tiny.logits(own)) < 1e-4


def test_a_router_beside_attention_of_another_kind():
    model = tiny.model("qwen3_next")
    fast, own = (mxtile.quantize_model(copy.deepcopy(model), "mxfp4", None, shortcuts=s) for s in (True, False))
    assert type(fast.model.layers[0].mlp.gate.forward) is Router
    assert tiny.distance(in_steps(fast, tiny.IDS[:1], 11), in_steps(own, tiny.IDS[:1], 11)) < 1e-4


def test_norms_of_another_form_are_left_alone():
    norm = tiny.model("olmoe").model.norm
    assert Norm.suits(norm)
    shifted = type("ShiftedRMSNorm", (type(norm),), {"forward": lambda self, x: type(norm).forward(self, x) + 0.01 * x})
    assert not Norm.suits(shifted(128))


@torch.no_grad()
def test_routers_pick_distinct_experts_whatever_the_token():
    router = twins("granitemoe")[0].model.layers[0].block_sparse_moe.router
    x = torch.tensor([0.0, torch.nan, torch.inf, -torch.inf])[:, None].expand(4, 128).contiguous()
    _, weights, ids = router(x)
    assert ((ids >= 0) & (ids < 4)).all() and (ids[:, 0] != ids[:, 1]).all()
    assert weights[0].tolist() == [0.5, 0.5] and weights[1].isnan().all()


def test_a_model_compiles_whole():
    fast, own = twins("granitemoe", num_hidden_layers=1)
    compiled = torch.compile(fast, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert tiny.distance(compiled(tiny.IDS, use_cache=False).logits, tiny.logits(own)) < 1e-4
