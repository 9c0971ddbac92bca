"""The decoder gives what each family's own code gives, and the same bits however its tokens arrive."""

import copy

import oracle
import pytest
import tiny
import torch
from transformers import DynamicCache

import mxtile
from mxtile.cpu import isa
from mxtile.decoder import step
from mxtile.models.families import FAMILIES
from mxtile.models.inference import path_of

DENSE = {"intermediate_size": 96}
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
QWEN2 = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96, "num_experts": 4}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
SETTINGS = {
    "glm4_moe": {"use_qk_norm": True, "routed_scaling_factor": 2.5},
    "gpt_oss": {},
    "granite": DENSE | {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "mlp_bias": True},
    "granitemoe": {},
    "llama": DENSE | {"hidden_act": "gelu"},
    "minimax_m2": {"intermediate_size": 64, "num_local_experts": 4, "head_dim": 32},
    "mistral": DENSE | {"sliding_window": 6},
    "mixtral": {"head_dim": 24, "num_key_value_heads": 1},
    "olmoe": {"clip_qkv": 0.8},
    "qwen2": DENSE | SLIDING,
    "qwen2_moe": QWEN2 | SLIDING,
    "qwen3": DENSE | {"head_dim": 32, "rope_parameters": YARN},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [0], "intermediate_size": 96},
}


def twins(family, dtype=torch.float32, dense=None, input_format=None, **settings):
    """The same weights, on mxtile's paths and on the family's own code."""
    model = tiny.model(family, dtype, **SETTINGS.get(family, {}) | settings)
    has_experts = any("experts" in name for name in model.state_dict())
    formats = {"quantize": "mxfp4" if has_experts else None, "dense": dense}
    return [
        mxtile.quantize_model(copy.deepcopy(model), input_format=input_format, shortcuts=shortcuts, **formats)
        for shortcuts in (True, False)
    ]


@pytest.fixture
def steps(monkeypatch):
    """How many tokens each step of the decoder took."""
    found, run = [], step.Decoder.step

    def counted(self, batch, *args):
        found.append(sum(len(each.ids) for each in batch))
        return run(self, batch, *args)

    monkeypatch.setattr(step.Decoder, "step", counted)
    return found


@torch.no_grad()
def in_steps(model, ids, sizes):
    cache = DynamicCache(config=model.config)
    return torch.cat([model(part, cache=cache).logits for part in ids.split(sizes, 1)], 1)


def test_every_description_is_tested():
    tested = {type(tiny.model(family, **settings)).__name__ for family, settings in SETTINGS.items()}
    assert tested | {"Qwen3VLMoeForConditionalGeneration"} == set(FAMILIES)


@pytest.mark.parametrize("family", SETTINGS)
def test_family(family, steps):
    fast, own = twins(family)
    assert path_of(fast) == "decoder" and path_of(own) == "the family's own code"
    ids = torch.randint(96, (2, 100))
    oracle.assert_rows_close(in_steps(fast, ids, [70, 1, 1, 27, 1]), in_steps(own, ids, 100), 1e-4)
    assert steps == [140, 2, 2, 54, 2]


@pytest.mark.parametrize("dense", ["int8", "mxfp4", "fp8_block"])
def test_quantized_dense_layers(dense, steps):
    fast, own = twins("qwen2_moe", dense=dense)
    oracle.assert_rows_close(in_steps(fast, tiny.IDS, [9, 1, 1]), in_steps(own, tiny.IDS, 11), 1e-4)
    assert steps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_types_lose_no_more_than_the_family_does(dtype):
    fast, own = twins("granitemoe", dtype, num_experts_per_tok=4)
    ids = torch.randint(96, (2, 80))
    exact = in_steps(copy.deepcopy(own).to(torch.float32), ids, 80)
    ours, theirs = (tiny.distance(in_steps(model, ids, [77, 1, 1, 1]).float(), exact) for model in (fast, own))
    assert ours < theirs < 0.05


@torch.no_grad()
@pytest.mark.parametrize("name", sorted({isa.supported()[0], isa.supported()[-1]}))
def test_a_sequence_has_the_same_bits_in_any_company(name, monkeypatch):
    monkeypatch.setenv("MXTILE_ISA", name)
    monkeypatch.setattr(step, "_LONGEST_CHUNK", 200)
    model, _ = twins("gpt_oss", torch.bfloat16, dense="int8", input_format="auto", sliding_window=90)
    ids = torch.randint(96, (1, 600))
    whole = model(ids).logits
    for threads, sizes in ((1, [1, 2, 63, 300, 231, 1, 1, 1]), (5, [510, 1, 1, 87, 1])):
        torch.set_num_threads(threads)
        assert torch.equal(in_steps(model, ids, sizes), whole)
    assert torch.equal(model(ids, logits_to_keep=3).logits, whole[:, -3:])

    batch = torch.randint(96, (3, 640))
    mask = torch.ones_like(batch)
    columns = torch.cat([torch.arange(21, 300), torch.arange(312, 633)])  # with padding before, between and after
    batch[1, columns], mask[1], mask[2, :500] = ids, 0, 0
    mask[1, columns] = 1
    padded = model(batch, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    assert torch.equal(padded[1, columns], whole[0])
    assert not padded[mask == 0].any()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"use_cache": False},
        {"do_sample": True, "num_return_sequences": 2},
        {"prefill_chunk_size": 4},
        {"attention_mask": torch.tensor([[0, 0, 0] + [1] * 8, [1] * 11])},
    ],
)
@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe"])
def test_generate(family, options, steps):
    outputs = []
    for model in twins(family):
        torch.manual_seed(3)
        outputs.append(model.generate(tiny.IDS, max_new_tokens=70, eos_token_id=None, **options))
    assert torch.equal(*outputs) and len(steps) >= 70


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_drafted_tokens_are_checked_and_cropped(family, steps):
    fast, own = twins(family)
    ids = torch.randint(1, 8, (1, 150))
    want = own.generate(ids, max_new_tokens=40, eos_token_id=None)
    assert torch.equal(fast.generate(ids, max_new_tokens=40, eos_token_id=None, prompt_lookup_num_tokens=4), want)
    assistant = twins(family, num_hidden_layers=1)[0]
    assert torch.equal(fast.generate(ids, max_new_tokens=40, eos_token_id=None, assistant_model=assistant), want)
    assert max(steps[1:]) > 1


@torch.no_grad()
def test_other_arguments_of_forward(steps):
    fast, own = twins("granitemoe")
    embeddings = torch.randn(2, 11, 128)
    calls = [
        ((), {"inputs_embeds": embeddings}),
        ((tiny.IDS.int(), torch.ones(2, 11, dtype=torch.bool), torch.arange(500, 511)[None]), {}),
        ((tiny.IDS,), {"labels": tiny.IDS, "use_cache": False, "output_attentions": False}),
        ((tiny.IDS,), {"logits_to_keep": 50, "return_dict": False, "past_key_values": None}),
    ]
    for args, kwargs in calls:
        ours, theirs = fast(*args, **kwargs), own(*args, **kwargs)
        assert type(ours) is type(theirs) and len(ours) == len(theirs)
        torch.testing.assert_close(ours[0], theirs[0], atol=1e-4, rtol=1e-4)
    assert len(steps) == len(calls)
    for wrong in (96, -1):
        with pytest.raises(IndexError):
            fast(torch.tensor([[wrong]]))


@torch.no_grad()
def test_a_nan_stays_in_its_sequence():
    fast, _ = twins("glm4_moe")
    embeddings = torch.randn(3, 9, 128)
    want = fast(inputs_embeds=embeddings).logits
    embeddings[1, 4, 0] = torch.nan
    got = fast(inputs_embeds=embeddings).logits
    assert torch.equal(got[::2], want[::2]) and got[1, 4:].isnan().all()
