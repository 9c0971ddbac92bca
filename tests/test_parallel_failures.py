"""Expert parallelism when ranks disagree, have bad input, are slow, or die. None may be left waiting."""

import os
import time
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from ranks import HANG, Ranks
from sharded import assert_same, batch_for, layers

from mxtile.parallel import ExpertParallel
from mxtile.parallel.steps import Steps


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(3, tmp_path_factory.mktemp("ranks")) as started:
        yield started


def _bad_input(group, rank):
    whole, sharded = layers(group)
    x, ids, weights = good = batch_for(whole, 5)
    for bad, kind, message in [
        ((x[:, 1:], ids, weights), ValueError, r"x must have shape \[tokens, 200\]"),
        ((x, ids * 0 + 12, weights), ValueError, r"from 0 to 10.*ids\[0, 0\] = 12"),
        ((x, ids * 0 - 2, weights), ValueError, r"ids\[0, 0\] = -2"),
        ((x, ids[1:], weights[1:]), ValueError, "ids must have shape"),
        ((x, ids, weights[:, 1:]), ValueError, "weights must have the shape of ids"),
        ((x, ids.float(), weights), TypeError, "ids's dtype"),
        ((None, ids, weights), TypeError, "x must be a torch.Tensor"),
        ((x.to("meta"), ids, weights), ValueError, "x must be on device cpu"),
        ((x.float(), ids, weights), ValueError, "x's dtype: rank 0 has torch.bfloat16, rank 1 has torch.float32"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            sharded(*(bad if rank == 1 else good))
        assert rank == 1 or "rank 1" in str(caught.value)
        assert_same(whole, sharded, *good)


def test_bad_input_on_one_rank_raises_on_all_and_leaves_them_in_step(ranks):
    ranks.run(3, _bad_input)


def _disagreeing(group, rank):
    for odd, message in [
        ({"hidden": 64}, "the hidden size: rank 0 has 200, rank 1 has 64"),
        ({"format": "mxfp4_e1m2"}, "the weights' formats"),
        ({"input_format": "mxfp8"}, "input_format"),
        ({"return_format": "mxfp8"}, "return_format"),
        ({"waves": 2}, "waves: rank 0 has None"),
        ({"waves": 9}, "waves must be None or an integer from 1 to 8"),
        ({"buffer_bytes": 0}, "buffer_bytes must be a positive integer"),
        ({"return_format": "fp9"}, "return_format must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            layers(group, **(odd if rank else {}))
    (whole, first), (_, second) = layers(group), layers(group)
    with pytest.raises(TypeError, match=r"local_experts must be mxtile\.nn\.Experts"):
        ExpertParallel(None if rank else first.local_experts, group)
    batch = batch_for(whole, 4)
    first(*batch), second(*batch)
    with pytest.raises(ValueError, match="which layer they call"):
        (first, second)[rank](*batch)
    first.local_experts.input_format = ("auto", "mxfp8")[rank]
    with pytest.raises(ValueError, match="input_format"):
        first(*batch)
    first.local_experts.input_format = whole.input_format = "mxfp8"
    assert_same(whole, first, *batch)


def test_ranks_must_agree(ranks):
    ranks.run(2, _disagreeing)


def _regrouped(group, rank):
    whole, sharded = layers(group)
    batch = batch_for(whole, 4)
    assert_same(whole, sharded, *batch)
    sharded.group = dist.new_group()
    assert_same(whole, sharded, *batch)


def test_a_layer_carries_on_in_a_new_group(ranks):
    ranks.run(3, _regrouped)


def _slow_to_compile(group, rank):
    group = dist.new_group()
    build = Steps.__init__

    def slowly(*arguments):
        time.sleep(10 * (rank == 1))
        build(*arguments)

    whole, sharded = layers(group)
    group.set_timeout(timedelta(seconds=5))
    with patch.object(Steps, "__init__", slowly):
        assert_same(whole, sharded, *batch_for(whole, 4))


def test_slow_compiling_does_not_trip_the_timeout(ranks):
    ranks.run(3, _slow_to_compile)


def _failing(group, rank, exits, tokens, waves):
    group = dist.new_group()
    whole, sharded = layers(group, waves=waves)
    x, ids, weights = batch_for(whole, tokens)
    ids[0] = torch.tensor([0, 5, 10])  # one on each rank
    batch = x, ids, weights
    sharded(*batch)
    group.set_timeout(timedelta(seconds=5))

    def fail(*_):
        if exits:
            os._exit(1)
        raise MemoryError

    start = time.monotonic()
    with patch.object(Steps, "compute", fail if rank == 1 else Steps.compute):
        with pytest.raises(MemoryError if rank == 1 else RuntimeError):
            sharded(*batch)
    with pytest.raises(RuntimeError, match="out of step"):
        sharded(*batch)
    return time.monotonic() - start


@pytest.mark.parametrize(("tokens", "waves"), [(1, None), (400, 4)])
def test_survivors_raise_when_a_rank_fails_between_dispatch_and_combine(tmp_path, tokens, waves):
    with Ranks(3, tmp_path) as ranks:
        assert max(ranks.run(3, _failing, False, tokens, waves)) < 30
        first, dead, last = ranks.start(3, _failing, True, tokens, waves)
        assert dead.exception(HANG) and max(first.result(HANG), last.result(HANG)) < 30
