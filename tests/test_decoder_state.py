"""Caches that are copied, cropped and reused, models that change, and threads that share one."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import tiny
import torch
from test_decoder import steps, twins  # noqa: F401
from transformers import DynamicCache

from mxtile.decoder import stages, step
from mxtile.models.paged_cache import PagedCache

IDS = torch.randint(1, 96, (2, 300), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def models():
    return twins("gpt_oss", sliding_window=20)


def test_copies_share_a_past_and_then_stay_apart(models):
    model = models[0]
    cache = model(IDS[:, :100]).cache
    assert type(cache) is PagedCache
    copies = [copy.copy(cache), copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache]
    assert b"mxtile" not in pickle.dumps(cache)
    for number, each in enumerate(copies):
        model(IDS[:, number : number + 3], cache=each)
    for number, each in enumerate(copies):
        ids = torch.cat([IDS[:, :100], IDS[:, number : number + 3], IDS[:, :1]], 1)
        assert torch.equal(model(ids[:, -1:], cache=each).logits, model(ids, logits_to_keep=1).logits)


def test_layers_hold_what_transformers_would(models):
    mask = torch.ones_like(IDS)
    mask[1, :290] = 0
    ours, theirs = (model(IDS, attention_mask=mask).cache for model in models)
    assert (ours.is_sliding, ours.get_seq_length(), len(ours)) == (theirs.is_sliding, 300, 2)
    for mine, own in zip(ours.layers, theirs.layers, strict=True):
        assert type(mine) is type(own) and mine.get_seq_length() == 300
        is_token = mask[:, None, -own.keys.shape[2] :, None]
        torch.testing.assert_close(
            (mine.keys, mine.values), (own.keys * is_token, own.values * is_token), atol=1e-4, rtol=0
        )


def test_a_cache_passes_between_the_paths(models, steps):  # noqa: F811
    fast, own = models
    cache = DynamicCache()
    pieces = [model(ids, cache=cache).logits for model, ids in zip([own, fast] * 2, IDS.split([70, 131, 98, 1], 1))]
    oracle.assert_rows_close(torch.cat(pieces, 1), own(IDS).logits, 1e-4)
    assert steps == [262, 2]


def test_a_token_that_is_masked_for_a_while_is_not_lost(models):
    masks = torch.ones(2, 2, 40, dtype=torch.int64)
    masks[0, :, 5:15] = 0
    found = []
    for model in models:
        cache = model(IDS[:, :38]).cache
        found.append([model(IDS[:, i : i + 1], masks[i - 38, :, : i + 1], cache=cache).logits for i in (38, 39)])
    oracle.assert_rows_close(*map(torch.cat, found), 1e-4)


def test_cropping(models):
    model = models[0]
    whole = model(IDS).logits
    recording = DynamicCache(config=model.config)
    recording.activate_past_recording()
    for cache, length in ((recording, 33), (DynamicCache(), 128), (DynamicCache(config=model.config), 261)):
        model(torch.cat([IDS[:, :length], IDS[:, : 300 - length]], 1), cache=cache)
        cache.crop(length - 300)
        assert torch.equal(model(IDS[:, length:], cache=cache).logits, whole[:, length:])
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-200)


def test_a_window_holds_little_more_than_it_sees(models):
    cache = models[0](IDS[:1].repeat(1, 10), logits_to_keep=1).cache
    whole, windowed = ([page for page in pages if page is not None] for pages in cache.contents.sequences[0]._pages)
    assert len(whole) == 47 and len(windowed) <= 3


def test_rows_are_selected_and_repeated(models):
    model = models[0]
    cache = model(IDS[:, :70]).cache
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    ids = torch.cat([IDS[[1, 0, 0], :70], torch.tensor([[1], [2], [3]])], 1)
    assert torch.equal(model(ids[:, -1:], cache=cache).logits, model(ids, logits_to_keep=1).logits)


def test_a_later_turn_reuses_the_cache(models, steps):  # noqa: F811
    options = {"max_new_tokens": 5, "eos_token_id": None, "return_dict_in_generate": True}
    found = []
    for model in models:
        first = model.generate(IDS[:1, :90], **options)
        ids = torch.cat([first.sequences, IDS[1:, :30]], 1)
        found.append(model.generate(ids, attention_mask=torch.ones_like(ids), cache=first.cache, **options).sequences)
    assert torch.equal(*found) and 31 in steps


def test_an_interrupted_step_leaves_the_cache_as_it_was(monkeypatch):
    monkeypatch.setattr(step, "_LONGEST_CHUNK", 100)
    model = twins("gpt_oss")[0]
    cache = model(IDS[:, :50]).cache
    runs = iter([stages.Stages.run] * 3)
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(stages.Stages, "run", lambda *args: next(runs)(*args))
        model(IDS.flip(1), cache=cache)
    assert torch.equal(model(IDS[:, 50:], cache=cache).logits, model(IDS).logits[:, 50:])


def test_threads_generate_at_once(models):
    def generate(row):
        return models[0].generate(IDS[row % 2, None, row : row + 50], max_new_tokens=30, eos_token_id=None)

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(generate, range(8)), map(generate, range(8))))


def _load_other_scales(model):
    state = model.state_dict()
    state["model.layers.1.mlp.experts.down.scales"].view(torch.uint8).add_(1)
    model.load_state_dict(state)


def _assign(tensor):
    tensor.data = -tensor.data


CHANGES = {
    "in place": lambda model: model.model.layers[0].self_attn.q_proj.weight.data.mul_(-1),
    "a bias in place": lambda model: model.model.layers[1].mlp.router.bias.data[0].add_(9),
    "new data": lambda model: _assign(model.model.norm.weight),
    "a new parameter": lambda model: setattr(model.lm_head, "weight", torch.nn.Parameter(-model.lm_head.weight)),
    "a state dict": _load_other_scales,
    "swapped modules": lambda model: model.model.layers[0].register_module("mlp", model.model.layers[1].mlp),
    "an input format": lambda model: setattr(model.model.layers[1].mlp.experts, "input_format", "mxfp4"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_shows_in_the_very_next_token(change, steps):  # noqa: F811
    found = []
    for model in twins("gpt_oss"):
        cache = model(IDS[:, :9]).cache
        before = model(IDS[:, 9:10], cache=copy.deepcopy(cache)).logits
        change(model)
        found.append(model(IDS[:, 9:10], cache=cache).logits)
    assert tiny.distance(*found) < 1e-4 and tiny.distance(before, found[0]) > 0.01 and len(steps) == 3


def test_new_settings_and_types_show_in_the_next_prompt(steps):  # noqa: F811
    fast, own = twins("qwen3_moe")
    for change in (lambda m: setattr(m.model.layers[1].mlp.gate, "top_k", 1), lambda m: m.half()):
        fast(tiny.IDS)
        change(fast), change(own)
        assert tiny.distance(tiny.logits(fast), tiny.logits(own)) < 0.01
    assert len(steps) == 4 and fast(tiny.IDS).logits.dtype == torch.float16


def test_pythons_share_of_a_step_does_not_grow_with_the_layers():
    def calls(layers):
        model = twins("qwen3_moe", num_hidden_layers=layers)[0]
        cache = model(IDS[:1, :5]).cache
        model(IDS[:1, :1], cache=cache)
        events = []
        sys.setprofile(lambda *event: events.append(event[1]))
        try:
            model(IDS[:1, :1], cache=cache)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(2) == calls(9)
