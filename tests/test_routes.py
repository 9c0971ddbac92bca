"""A layer taken apart, as expert parallelism uses it: quantize, each route alone, combine."""

import pytest
import torch
from conftest import guarded
from test_moe import batch_of, weights_of

import mxtile
from mxtile.ops.backends import backend as backend_for
from mxtile.ops.moe import SILU, expert_weights
from mxtile.parallel.wire import travelling_format
from mxtile.problems import route_dtype
from mxtile.reference.conversion import quantize_rows


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("auto", torch.bfloat16),
        ("mxfp8", torch.bfloat16),
        ("nvfp4", torch.float32),
        ("int8", torch.float16),
        ("bf16", torch.float32),
        (None, torch.float32),
    ],
)
def test_the_steps_give_the_bits_of_the_whole(backend, format, dtype):
    matrices, (x, ids, weights) = weights_of(), batch_of(70, top_k=3, dtype=dtype)
    ids[::5, 1], ids[3], weights[3] = -1, -1, torch.nan
    checked, steps = expert_weights(*matrices, None, None, SILU, format), backend_for(x.device)
    rows, sent = x.repeat_interleave(3, 0), travelling_format(checked.input_formats[0])
    tokens = quantize_rows(rows, sent) if sent else rows
    layer = steps.experts(checked, route_dtype(dtype), torch.float32)
    routes = layer(tokens if format == "nvfp4" else guarded(tokens), ids.view(-1, 1), torch.ones(210, 1))
    positions = torch.where(ids < 0, -1, torch.arange(210).view(70, 3))
    got = steps.combine(guarded(routes), positions, weights).to(dtype)
    assert got.any()
    assert torch.equal(got, mxtile.moe(x, ids, weights, *matrices, input_format=format))
