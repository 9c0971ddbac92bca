"""The Triton back end's MoE layer."""

import math
from unittest.mock import patch

import pytest
import torch
from on_gpu import ALL, BF16, ON_GPU, assert_near, by_reference, dense, needs_gpu, quantized
from on_gpu import on_triton as on_triton

import mxtile
from mxtile import SwiGLU
from mxtile.gpu import machine
from mxtile.nn import Experts
from mxtile.schedule import Schedule
from mxtile.tensor.dtypes import bits


def layer_of(format="mxfp4", experts=4, hidden=160, inter=96):
    shapes = (experts, 2 * inter, hidden), (experts, hidden, inter)
    return [quantized(torch.randn(shape) * shape[-1] ** -0.5, format) for shape in shapes]


def batch_of(tokens, experts=4, hidden=160, top_k=2):
    ids = torch.randint(-1, experts + 1, (tokens, top_k))
    return torch.randn(tokens, hidden).to(BF16), ids, torch.rand(tokens, top_k)


@pytest.mark.parametrize(
    ("format", "inputs", "tokens", "launches"),
    [
        ("mxfp4", None, 9, 4),
        ("mxfp4", None, 1500, 4),
        ("mxfp4", "mxfp8", 9, 4),
        ("fp8_block", "fp8_block", 700, 4),
        ("int8", "int8", 9, 5),
        ("nvfp4", "nvfp4", 9, 5),
        ("mxfp4", mxtile.get_format("int8", (1, 48)), 9, 5),
    ],
    ids=str,
)
def test_layers(format, inputs, tokens, launches):
    experts, hidden, inter = (4, 2880, 1024) if ON_GPU else (2, 160, 256 if format == "fp8_block" else 96)
    matrices, batch = layer_of(format, experts, hidden, inter), batch_of(tokens, experts, hidden)
    options = {"down_bias": torch.randn(experts, hidden), "activation": SwiGLU(1.702, 7.0, 1.0), "input_format": inputs}
    with patch.object(machine, "launch", wraps=machine.launch) as launch:
        got = mxtile.moe(*batch, *matrices, **options)
    assert sum(call.args[1] > 0 for call in launch.call_args_list) <= launches
    # A value on the edge between two codes may go either way.
    assert_near(got, by_reference(mxtile.moe, *batch, *matrices, **options), 0.05 if inputs else 0.004)


def test_a_layer_in_the_callers_tiles():
    matrices, batch = layer_of(), batch_of(60)
    got, want = (
        mxtile.moe(*batch, *matrices, input_format="mxfp8", schedule=schedule)
        for schedule in (Schedule((24, 96), "windowed"), "auto")
    )
    assert_near(got, want, 0.02)
    with pytest.raises(ValueError, match=r"tile must be .* at most"):
        mxtile.moe(*batch, *matrices, schedule=Schedule((512, 64)))


def test_routing_to_many_experts_and_all_to_one():
    """Expert e multiplies by e, so the output names the routes."""
    experts, tokens = 70, 300
    down = torch.arange(experts).float().view(-1, 1, 1)
    layer = Experts(torch.ones(experts, 1, 1), down, activation=mxtile.ReLU2(), input_format=None)
    ids, weights = torch.tensor([0, 31, 32, 69])[torch.randint(0, 4, (tokens, 8))], torch.rand(tokens, 8)
    for routes in (ids, torch.full_like(ids, 69)) if ALL else (ids,):
        assert_near(layer(torch.ones(tokens, 1), routes, weights), (routes * weights).sum(1, keepdim=True), 1e-6)


def test_routes_are_summed_in_slot_order():
    down = torch.tensor([-(2.0**24), 2.0**24, 1]).view(3, 1, 1)
    layer = Experts(torch.ones(3, 1, 1), down, activation=mxtile.ReLU2(), input_format=None)
    for _ in range(100 if ON_GPU else 1):
        got = layer(torch.ones(2, 1), torch.tensor([[1, 2, 0], [1, 0, 2]]), torch.ones(2, 3))
        assert got.flatten().tolist() == [0, 1]


@pytest.mark.parametrize("inputs", [None, "int8", "mxfp8"])
def test_float16_routes_may_pass_its_range_until_they_are_weighted_and_summed(inputs):
    """The experts give 2^18, -2^18 and 3. The second token's routes are out of range even once weighted."""
    down = torch.tensor([2.0**18, -(2.0**18), 3]).view(3, 1, 1)
    layer = Experts(torch.ones(3, 1, 1), down, activation=mxtile.ReLU2(), input_format=inputs)
    ids = torch.tensor([[0, -1, -1], [0, 1, 2]])
    weights = torch.tensor([[2.0**-6, 0, 0], [1, 1, 1]], dtype=torch.float16)
    got = layer(torch.ones(2, 1, dtype=torch.float16), ids, weights)
    assert got.dtype == torch.float16 and got.flatten().tolist() == [4096, 3]


def test_bad_ids_and_bad_tokens_touch_nothing_else():
    gate_up, down = layer_of()
    bits(down.scales)[3] = 255
    layer, (x, _, weights) = Experts(gate_up, down, input_format=None), batch_of(5)
    x[4, 7], weights[1] = math.nan, math.nan
    got = layer(x, torch.tensor([[0, -1], [-1, 4], [5, -2], [2**40, 2**32], [0, 0]]), weights)
    want = by_reference(mxtile.moe, x[:1], torch.tensor([[0]]), weights[:1, :1], gate_up, down, input_format=None)
    assert_near(got[:1], want, 0.004)
    assert not got[1:4].any() and got[4].isnan().all()


def test_no_tokens():
    assert Experts(*layer_of())(*batch_of(0)).shape == (0, 160)


def test_rows_far_apart():
    """Offsets past 2^31 elements, in tokens and in weights."""
    torch.use_deterministic_algorithms(False)  # it would touch every page
    x = torch.empty(2**31 + 160, dtype=BF16).as_strided((3, 160), (2**30, 1)).copy_(torch.randn(3, 160))
    layer, (_, ids, weights) = Experts(*layer_of(), input_format=None), batch_of(3)
    ids[2] = 1
    assert torch.equal(layer(x, ids, weights), layer(x.contiguous(), ids, weights))
    a = quantized(torch.randn(5, 160), "mxfp4")
    assert_near(mxtile.matmul(a, x.T, out_dtype=torch.float32), dense(a) @ x.double().T, 3e-5)


@needs_gpu
def test_routes_past_two_billion_values():
    layer = Experts(*layer_of(experts=8, hidden=7168, inter=128), input_format=None)
    x, ids, weights = batch_of(37450, 8, 7168, top_k=8)
    ids[-1] = torch.arange(8)
    assert_near(layer(x, ids, weights)[-1:], layer(x[-1:], ids[-1:], weights[-1:]), 0.004)


@needs_gpu
def test_a_captured_layer_survives_a_larger_call():
    layer, batch = Experts(*layer_of(), input_format=None), batch_of(4)
    layer(*batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = layer(*batch)
    layer(*batch_of(4096))
    dirt = [torch.full((1 << size,), math.nan) for size in range(6, 26)]
    for old, new in zip(batch, batch_of(4)):
        old.copy_(new)
    graph.replay()
    assert captured.any() and torch.equal(captured, layer(*batch)) and dirt[0].isnan().all()


@needs_gpu
def test_a_layer_never_waits_for_the_gpu():
    layer, batch = Experts(*layer_of(), input_format=None), batch_of(4)
    want = layer(*batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = layer(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(got, want)
