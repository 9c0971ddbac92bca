"""A layer both whole and spread over ranks, for tests that compare the two."""

import torch
import torch.distributed as dist
from test_moe import batch_of, weights_of

from mxtile.nn import Experts
from mxtile.parallel import ExpertParallel, share


def layers(group, experts=11, hidden=200, inter=48, format="mxfp4", input_format="auto", run=None, **options):
    """A whole layer, and this rank's part of the same one. What is drawn afterwards differs by rank."""
    torch.manual_seed(0)
    parts = *weights_of(experts, hidden, inter, format), torch.randn(experts, 2 * inter), torch.randn(experts, hidden)
    run = run or share(experts, group)
    local = Experts(*(part[run.start : run.stop] for part in parts), input_format=input_format)
    torch.manual_seed(1 + dist.get_rank())
    return Experts(*parts, input_format=input_format), ExpertParallel(local, group, **options)


def batch_for(layer, tokens, top_k=3, dtype=torch.bfloat16):
    x, ids, weights = batch_of(tokens, layer.num_experts + 2, layer.hidden_size, top_k, dtype)
    return x, ids - 1, weights


def assert_same(whole, sharded, *batch):
    got = sharded(*batch)
    torch.testing.assert_close(got, whole(*batch), rtol=0, atol=0, equal_nan=True)
    return got
