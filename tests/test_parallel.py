"""Each test's inner work runs on every rank of a group of real processes, which also compute the whole layer alone."""

import copy
import os
from contextlib import contextmanager
from datetime import timedelta
from unittest.mock import patch

import oracle
import pytest
import torch
import torch.distributed as dist
from ranks import HANG, Ranks
from sharded import assert_same, batch_for, layers

import mxtile
from mxtile.parallel import share
from mxtile.parallel.channel import channel_of
from mxtile.parallel.steps import Steps
from mxtile.parallel.transfer import Transfer


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("ranks")) as started:
        yield started


@contextmanager
def traffic():
    """The bytes that each all-to-all sends and receives."""
    send, seen = Transfer.send, []

    def recording(self, sent, *rest):
        seen.append((sent.nbytes, self._received.nbytes))
        return send(self, sent, *rest)

    with patch.object(Transfer, "send", recording):
        yield seen


def _any_batch(group, rank, experts, options):
    whole, sharded = layers(group, experts, **options)
    for tokens in (
        [300, 7, 150, 0],
        [4, 0, 0, 0],
        [0, 0, 0, 0],
        [1, 2, 1, 3],
        [1, 1, 1, 1],
        [2, 0, 1, 2],
        [0, 400, 1, 90],
    ):
        batch = batch_for(whole, tokens[rank], top_k=2 + rank)
        assert_same(whole, sharded, *batch)
        counts = batch[1].add(1).flatten().bincount(minlength=experts + 2)[1:-1]
        dist.all_reduce(counts, group=group)
        assert torch.equal(sharded.expert_counts, counts[sharded.local_range])


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("experts", "options"),
    [(11, {}), (4, {"waves": 8}), (35, {"waves": 3}), (11, {"waves": 2, "buffer_bytes": 150_000})],
)
def test_any_batch_has_the_bits_of_one_process(ranks, size, experts, options):
    ranks.run(size, _any_batch, experts, options)


def _as_on_a_gpu(*arguments):
    with patch("mxtile.parallel.transfer._GLOO_DEVICE", None):
        _any_batch(*arguments)


def test_with_the_all_to_all_that_other_devices_use(ranks):
    ranks.run(3, _as_on_a_gpu, 11, {"waves": 4})


def _formats(group, rank, backend, format, input_format, dtype, hidden):
    with patch.dict(os.environ, MXTILE_BACKEND=backend):
        whole, sharded = layers(group, 5, hidden, format=format, input_format=input_format, waves=2)
        for tokens in (150, 1, 1):
            assert assert_same(whole, sharded, *batch_for(whole, tokens, 6, dtype)).any()


@pytest.mark.parametrize(
    "case",
    [
        ("cpu", "mxfp4", "mxfp8", torch.bfloat16, 200),
        ("cpu", "mxfp4", "mxfp4", torch.float16, 75),
        ("cpu", "nvfp4", "nvfp4", torch.float32, 200),
        ("cpu", "fp8_block", "fp8_block", torch.bfloat16, 200),
        ("cpu", "bf16", None, torch.bfloat16, 75),
        ("cpu", "bf16", "bf16", torch.float32, 200),
        ("reference", "mxfp4", "int8", torch.bfloat16, 200),
    ],
    ids=str,
)
def test_tokens_travel_in_any_format(ranks, case):
    ranks.run(2, _formats, *case)


def _against_float64(group, rank, return_format):
    whole, sharded = layers(group, input_format=None, return_format=return_format, waves=2)
    x, ids, weights = batch_for(whole, 200, dtype=torch.float32)
    operands, want = (whole.gate_up, whole.down, (whole.gate_up_bias, whole.down_bias)), 0
    for slot in range(3):
        routes = oracle.moe(x, ids[:, slot, None], torch.ones(200, 1), *operands)
        want = want + oracle.as_input(routes.float(), return_format) * weights[:, slot, None]
    errors = (sharded(x, ids, weights) - want).norm(dim=1) / want.norm(dim=1).clamp_min(1e-30)
    # A value on the edge between two codes may go either way.
    assert errors.median() < 1e-6 and errors.max() < (0.03 if return_format else 1e-5)


@pytest.mark.parametrize("return_format", [None, "mxfp8"])
def test_against_float64(ranks, return_format):
    ranks.run(3, _against_float64, return_format)


def _odd_inputs(group, rank, tokens):
    whole, sharded = layers(group, run=[range(9), range(9, 11)][rank])
    x, ids, weights = batch_for(whole, tokens)
    assert_same(whole, sharded, x, ids % 9, weights)  # rank 1 receives nothing
    assert bool(sharded.expert_counts.any()) == (rank == 0)
    assert_same(whole, sharded, x.mT.contiguous().mT, ids.mT.contiguous().mT.int(), weights.half())
    assert_same(whole, sharded, x[::2], ids[::2].to(torch.int8), weights[::2].bfloat16())
    assert not assert_same(whole, sharded, x, ids[:, :0], weights[:, :0]).any()
    assert not assert_same(whole, sharded, x, ids * 0 - 1, weights * torch.nan).any()
    x[3, 5], ids[3] = torch.nan, 10
    assert assert_same(whole, sharded, x, ids, weights).isnan().any(1).nonzero().tolist() == [[3]]
    with torch.inference_mode():
        assert_same(whole, sharded, x.float(), ids, weights)


@pytest.mark.parametrize("tokens", [40, 700], ids=["small", "in waves"])
def test_odd_inputs_and_unequal_runs(ranks, tokens):
    ranks.run(2, _odd_inputs, tokens)


def _wide(group, rank):
    whole, sharded = layers(group, 2, 2880)
    return assert_same(whole, sharded, *batch_for(whole, 3)).shape


def test_a_padded_width_does_not_leak(ranks):
    assert ranks.run(2, _wide) == [(3, 2880)] * 2


def _skewed(group, rank):
    whole, sharded = layers(group, 8, buffer_bytes=500_000)
    x, ids, weights = batch_for(whole, 2304, 1)
    sharded(x[:0], ids[:0], weights[:0])
    with traffic() as seen:
        assert_same(whole, sharded, x, ids * 0, weights)
    assert max(map(max, seen)) <= 500_000
    return sharded.expert_counts.tolist()


def test_skewed_routing_drops_nothing_and_fits_the_buffer(ranks):
    assert ranks.run(4, _skewed) == [[9216, 0], [0, 0], [0, 0], [0, 0]]


def _bytes_sent(group, rank):
    whole, sharded = layers(group, 16, 256, input_format="mxfp8", waves=4)
    x, _, weights = batch_for(whole, 1000, 4)
    ids = torch.tensor([0, 3, 5, 7]).expand(1000, 4) + 8 * (1 - rank)  # one expert of each wave
    sharded(x, ids, weights)
    with traffic() as seen:
        sharded(x, ids, weights)
    tokens, outputs = (sum(sent for sent, _ in part) for part in (seen[1:5], seen[5:]))
    assert len(seen) == 9 and outputs == 4000 * 256 * 2
    assert 1000 * (256 + 8) < tokens <= 1000 * (256 + 16 + 4 * 8)


def test_a_token_goes_to_a_rank_once_and_quantized(ranks):
    ranks.run(2, _bytes_sent)


def _collectives(group, rank):
    whole, sharded = layers(group, waves=2)
    counts = []
    for tokens in (2, 2, 500, 1):
        with traffic() as seen:
            assert_same(whole, sharded, *batch_for(whole, tokens))
        counts.append(len(seen))
    return counts[1:]


def test_a_small_batch_takes_one_round_trip(ranks):
    assert ranks.run(3, _collectives) == [[2, 5, 2]] * 3


def _mixed_sizes(group, rank):
    whole, sharded = layers(group, waves=1)
    assert_same(whole, sharded, *batch_for(whole, 2))
    counts = []
    for tokens in ([700, 0, 0], [700, 2, 1]):
        with traffic() as seen:
            assert_same(whole, sharded, *batch_for(whole, tokens[rank]))
        counts.append(len(seen))
    return counts


def test_small_batches_beside_a_large_one_cost_one_more_message(ranks):
    assert ranks.run(3, _mixed_sizes) == [[3, 4]] * 3


def _default_waves(group, rank):
    whole, sharded = layers(group)
    batch, channel, counts = batch_for(whole, 1000), channel_of(group), []
    small = batch_for(whole, 20)
    sharded(*small)
    assert channel.bytes_per_second > 0
    for speeds in ([1e10, 1e10], [1e10, 1e6]):
        with patch.object(channel, "bytes_per_second", speeds[rank]), traffic() as seen:
            assert_same(whole, sharded, *batch)
            counts.append(len(seen) // 2)
            assert_same(whole, sharded, *small)
    return counts


def test_the_slowest_link_sets_the_number_of_waves(ranks):
    assert ranks.run(2, _default_waves) == [[1, 8]] * 2


def _overlap(group, rank):
    """Rank 1 computes nothing until rank 0 has computed everything."""
    whole, sharded = layers(group, 16, waves=4)
    batch, store, compute, calls = batch_for(whole, 600), group.get_group_store(), Steps.compute, []
    sharded(*batch)

    def in_turn(self, *arguments):
        calls.append(None)
        if rank:
            store.wait(["computed"], timedelta(seconds=HANG))
        elif len(calls) == 4:
            store.set("computed", "")
        return compute(self, *arguments)

    with patch.object(Steps, "compute", in_turn):
        assert_same(whole, sharded, *batch)


def test_arithmetic_never_waits_for_outputs_to_travel(ranks):
    ranks.run(2, _overlap)


def _as_a_module(group, rank):
    whole, sharded = layers(group)
    x, ids, weights = batch = batch_for(whole, 6)
    before = assert_same(whole, sharded, *batch)
    assert_same(whole, copy.deepcopy(sharded), *batch)
    for layer in (whole, sharded):
        layer.load_state_dict({name: t.flip(1) for name, t in layer.state_dict().items() if "bias" in name}, False)
        layer.bfloat16()
    assert not torch.equal(assert_same(whole, sharded, *batch), before)
    with pytest.raises(NotImplementedError, match="no gradients"):
        sharded(x, ids, weights.requires_grad_()).sum().backward()


def test_copies_follows_its_weights_and_refuses_gradients(ranks):
    ranks.run(4, _as_a_module)


def _compiled(group, rank):
    whole, sharded = layers(group)
    assert_same(whole, torch.compile(sharded, backend="eager"), *batch_for(whole, 6))


def test_runs_inside_a_compiled_model(ranks):
    ranks.run(2, _compiled)


def _shares(group, rank):
    with pytest.raises(ValueError, match="at least 3"):
        share(2, group)
    return share(8, group)


def test_shares(ranks):
    assert ranks.run(3, _shares) == [range(3), range(3, 6), range(6, 8)]
    with pytest.raises(RuntimeError, match="init_process_group"):
        mxtile.parallel.share(8)
