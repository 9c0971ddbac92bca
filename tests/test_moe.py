import copy
import io
import math

import oracle
import pytest
import torch
from conftest import guarded, sized
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_rows_close

import mxtile
from mxtile import QuantizedTensor, SwiGLU
from mxtile.nn import Experts
from mxtile.ops.operands import AUTO_INT8
from mxtile.schedule import Schedule


def weights_of(experts=4, hidden=None, inter=None, format="mxfp4"):
    hidden, inter = hidden or sized(200, 96), inter or sized(150, 64)
    shapes = (experts, 2 * inter, hidden), (experts, hidden, inter)
    return [mxtile.quantize(torch.randn(shape) * shape[-1] ** -0.5, format) for shape in shapes]


def batch_of(tokens=9, experts=4, hidden=None, top_k=2, dtype=torch.float32):
    hidden = hidden or sized(200, 96)
    return torch.randn(tokens, hidden).to(dtype), torch.randint(0, experts, (tokens, top_k)), torch.rand(tokens, top_k)


def assert_layer(got, want, step):
    """A value on the edge between two codes may go either way: a few rows may be off by one such `step`."""
    assert_rows_close(got, want, step)
    errors = (got.double() - want).norm(dim=1) / want.norm(dim=1).clamp_min(1e-30)
    assert len(got) < 5 or errors.median() < max(1e-5, 2 * torch.finfo(got.dtype).eps)


def test_any_size(kernels):
    sizes = given(
        experts=st.integers(1, sized(9, 3)),
        hidden=st.integers(1, sized(600, 150)),
        inter=st.integers(1, sized(300, 80)),
        tokens=st.integers(0, 40) | st.integers(*sized((200, 400), (60, 90))),
        top_k=st.integers(0, 5),
        threads=st.integers(1, 5),
        auto=st.booleans(),
    )
    settings(max_examples=sized(80, 15))(sizes(check_size))()


def check_size(experts, hidden, inter, tokens, top_k, threads, auto):
    torch.manual_seed(hidden)
    torch.set_num_threads(threads)
    matrices, (x, ids, weights) = weights_of(experts, hidden, inter), batch_of(tokens, experts, hidden, top_k)
    ids[torch.rand(ids.shape) < 0.1] = -1
    got = Experts(*matrices, input_format="auto" if auto else None)(x, ids, weights)
    auto &= sized(True, False)  # Triton leaves its inputs as they are
    want = oracle.moe(x, ids, weights, *matrices, formats=[AUTO_INT8 if auto else None] * 2)
    torch.testing.assert_close(got.double(), want, rtol=1e-4, atol=2e-2 if auto else 1e-5)


@pytest.mark.parametrize("format", mxtile.FORMATS)
def test_every_weight_format(format, kernels):
    matrices, batch = weights_of(format=format), batch_of(40, dtype=torch.bfloat16)
    experts = Experts(*matrices)
    inputs = AUTO_INT8 if mxtile.FORMATS[format].element.unit and kernels == "cpu" else None
    assert_layer(experts(*batch), oracle.moe(*batch, *matrices, formats=[inputs] * 2), 0.01)


@pytest.mark.parametrize(
    ("inputs", "format"),
    [
        *((name, "mxfp4") for name in mxtile.FORMATS),
        ("mxfp8", "mxfp8"),
        ("fp8_block", "fp8_block"),
        ("int8", "int8"),
        (("mxfp4", "mxfp8"), "mxfp4"),
    ],
    ids=str,
)
def test_every_input_format(inputs, format, backend):
    matrices, batch = weights_of(format=format), batch_of(40)
    want = oracle.moe(*batch, *matrices, formats=inputs if isinstance(inputs, tuple) else [inputs] * 2)
    assert_layer(Experts(*matrices, input_format=inputs)(*batch), want, 0.05)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gpt_oss_biases_and_activation(dtype, backend):
    matrices, (x, ids, weights) = weights_of(), batch_of(30, dtype=dtype)
    biases = torch.randn(matrices[0].shape[:2]).mul(4).to(dtype), torch.randn(matrices[1].shape[:2]).to(dtype)
    options = {"activation": SwiGLU(1.702, 7.0, 1.0, interleaved=True), "input_format": None}
    got = Experts(*matrices, *biases, **options)(x, ids.int(), weights.to(dtype))
    assert got.dtype == dtype
    assert_layer(got, oracle.moe(x, ids, weights.to(dtype), *matrices, biases, oracle.gpt_oss), 0.01)
    assert torch.equal(got, mxtile.moe(x, ids, weights.to(dtype), *matrices, *biases, **options))


def test_without_a_gate_and_with_separate_global_scales(backend):
    up, down = weights_of(inter=sized(75, 32), format="nvfp4")[0], weights_of(format="nvfp4")[1]
    up = QuantizedTensor.from_parts(up.codes, up.scales, "nvfp4", global_scale=torch.rand(4, 2) * 1e-4)
    batch = batch_of()
    want = oracle.moe(*batch, up, down, activation=lambda sums: sums.relu().square())
    assert_rows_close(Experts(up, down, activation=mxtile.ReLU2(), input_format=None)(*batch), want, 1e-5)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("options", "want"),
    [({}, -99.9955), ({"limit": 7}, -48.9554), ({"alpha": 1.702, "limit": 7, "up_offset": 1}, -41.9997)],
)
def test_swiglu_variants(options, want, interleaved, backend):
    rows = torch.tensor([10.0, -10, 10, -10] if interleaved else [10.0, 10, -10, -10]).view(1, 4, 1)
    experts = Experts(rows, torch.full((1, 1, 2), 0.5), activation=SwiGLU(**options, interleaved=interleaved))
    assert experts(torch.ones(1, 1), torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1)).item() == pytest.approx(
        want, abs=1e-4
    )


def test_the_last_block_of_k_reads_no_further():
    """K = 2880 ends inside a group of four scales, at the end of a page."""
    gate_up, down = (guarded(mxtile.quantize(torch.ones(shape), "mxfp4")) for shape in ((2, 64, 2880), (2, 2880, 32)))
    x, ids, weights = (
        guarded(torch.ones(1, 2880)),
        guarded(torch.ones(1, 1, dtype=torch.long)),
        guarded(torch.ones(1, 1)),
    )
    for got in (mxtile.moe(x, ids, weights, gate_up, down), Experts(gate_up, down)(x, ids, weights)):
        torch.testing.assert_close(got, torch.full((1, 2880), 32 * 2880.0**2))
    assert (mxtile.matmul(x, gate_up[1].mT) == 2880).all()


def test_rows_far_apart():
    x = torch.empty(2**31 + 200, dtype=torch.bfloat16).as_strided((3, 200), (2**30, 1)).copy_(torch.randn(3, 200))
    experts, (_, ids, weights) = Experts(*weights_of()), batch_of(3)
    assert torch.equal(experts(x, ids, weights)[2:], experts(x[2:].clone(), ids[2:], weights[2:]))


def test_ids_that_name_no_expert(backend):
    gate_up, down = weights_of()
    down.scales.view(torch.uint8)[3] = 255
    experts, x, ones = Experts(gate_up, down), torch.randn(2, down.shape[1]), torch.ones(2, 2)
    alone = experts(x[:1], torch.tensor([[0]]), ones[:1, :1])
    for none in (-1, 4):
        got = experts(x, torch.tensor([[0, none], [none, none]]), torch.tensor([[1, math.nan], [1, 1]]))
        assert torch.equal(got[:1], alone) and alone.isfinite().all() and not got[1].any()
    for wrong in (5, -2, 2**40):
        if backend == "triton":  # raising would make the host wait for the GPU
            assert torch.equal(experts(x, torch.tensor([[0, wrong], [wrong, -1]]), ones), got)
            continue
        with pytest.raises(ValueError, match=rf"from 0 to 3.*ids\[1, 0\] = {wrong}"):
            experts(x, torch.tensor([[0, 1], [wrong, 1]]), ones)


@pytest.mark.parametrize("bad", [math.nan, -math.inf, 0.0])
@pytest.mark.parametrize("options", [{}, {"scoring": "sigmoid", "groups": 4, "top_groups": 2}], ids=str)
def test_routing_always_gives_distinct_experts(bad, options):
    ids = mxtile.route(torch.full((3, 8), bad), 4, **options)[0]
    assert all(len(set(row)) == 4 and set(row) <= set(range(8)) for row in ids.tolist())


def test_no_tokens(backend):
    out = Experts(*weights_of(hidden=64))(torch.empty(0, 64), torch.empty(0, 2, dtype=torch.long), torch.empty(0, 2))
    assert out.shape == (0, 64)


def test_routes_are_summed_in_slot_order():
    down = torch.tensor([-(2.0**24), 2.0**24, 1]).view(3, 1, 1)
    experts = Experts(torch.ones(3, 1, 1), down, activation=mxtile.ReLU2())
    x, weights = torch.ones(2, 1), torch.ones(2, 3)
    for run in range(100):
        torch.set_num_threads(1 + run % 4)
        assert experts(x, torch.tensor([[1, 2, 0], [1, 0, 2]]), weights).flatten().tolist() == [0, 1]


@pytest.mark.parametrize("inputs", ["auto", None, "int8"])
def test_a_token_gets_the_same_bits_in_any_company(inputs, monkeypatch):
    matrices, (x, ids, weights) = weights_of(hidden=520, inter=260), batch_of(700, hidden=520, dtype=torch.bfloat16)
    x[5, 7] = math.nan
    experts = Experts(*matrices, input_format=inputs)
    whole = experts(x, ids, weights)
    assert whole.isnan().any(1).nonzero().tolist() == [[5]]
    for threads, rows in ((1, slice(6, None)), (2, slice(9, 10)), (3, slice(20, 31)), (7, slice(100, 400))):
        torch.set_num_threads(threads)
        assert torch.equal(experts(x[rows], ids[rows], weights[rows]), whole[rows])
    monkeypatch.setattr("mxtile.cpu.moe.SCRATCH_BUDGET", 200_000)
    for schedule in ("auto", Schedule((16, 256), "windowed"), Schedule(order="swizzle", band=2)):
        chunked = mxtile.moe(x, ids, weights, *matrices, input_format=inputs, schedule=schedule)
        assert torch.equal(chunked[6:], whole[6:])


def test_scratch_is_bounded():
    from mxtile.cpu.memory import SCRATCH_BUDGET, scratch

    experts = Experts(*weights_of(hidden=2048, inter=32))
    x, ids, weights = batch_of(12_000, hidden=2048, top_k=8)
    got = experts(x, ids, weights)
    assert scratch.space.size < 2 * SCRATCH_BUDGET < ids.numel() * 2048 * 4
    assert torch.equal(got[-1:], experts(x[-1:], ids[-1:], weights[-1:]))
    ids[-1, -1] = 9
    with pytest.raises(ValueError, match=r"ids\[11999, 7\] = 9"):
        experts(x, ids, weights)


def test_strided_inputs_are_read_and_left_alone(kernels):
    experts, batch = Experts(*weights_of()), batch_of()
    strided = [t.T.contiguous().T for t in batch]
    assert torch.equal(experts(*strided), experts(*batch))
    assert all(map(torch.equal, strided, batch))


def test_gradients_reach_tokens_and_routing_weights(backend):
    matrices, (x, ids, weights) = weights_of(), batch_of(5)
    ids = torch.tensor([[0, 2], [0, 2], [2, -1], [2, 2], [4, 0]])
    inputs = x.requires_grad_(), weights.requires_grad_()
    results = Experts(*matrices, input_format=None)(x, ids, weights), oracle.moe(x, ids, weights, *matrices)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in results), rtol=1e-4, atol=1e-5)


def test_saving_copying_and_casting():
    matrices, batch = weights_of(format="nvfp4"), batch_of()
    experts = Experts(*matrices, down_bias=torch.randn(4, 200).bfloat16())
    want, state, file = experts(*batch), experts.state_dict(), io.BytesIO()
    assert torch.equal(state["gate_up.codes"], matrices[0].codes)
    other = Experts(*weights_of(format="nvfp4"), down_bias=torch.zeros(4, 200))
    other(*batch)
    other.load_state_dict(state)
    torch.save(experts, file)
    file.seek(0)
    for duplicate in (other, copy.deepcopy(experts), torch.load(file, weights_only=False), experts.to(torch.bfloat16)):
        assert torch.equal(duplicate(*batch), want)
    with pytest.raises(RuntimeError, match=r"Missing key.*down\.scales"):
        other.load_state_dict({key: value for key, value in state.items() if key != "down.scales"})
    with pytest.raises(RuntimeError, match="down: codes for shape"):
        other.load_state_dict(state | {"down.codes": state["down.codes"][:2]})


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": torch.ones(9, 201)}, ValueError, r"x must have shape \[tokens, 200\], got \[9, 201\]"),
        ({"x": torch.ones(1, 9, 200)}, ValueError, "x must have shape"),
        ({"x": torch.ones(9, 200).double()}, TypeError, "x's dtype.*float64"),
        ({"x": torch.ones(9, 200, device="meta")}, ValueError, "x must be on device cpu"),
        ({"x": None}, TypeError, "x must be a torch.Tensor"),
        ({"ids": torch.ones(9, 2)}, TypeError, "ids's dtype"),
        ({"ids": torch.ones(8, 2).long()}, ValueError, r"ids must have shape \[9, k\]"),
        ({"weights": torch.ones(9, 3)}, ValueError, "weights must have the shape of ids"),
        ({"gate_up": torch.ones(300, 200)}, ValueError, "gate_up must have shape"),
        ({"gate_up": torch.ones(4, 301, 200)}, ValueError, "even number"),
        ({"down": torch.ones(4, 150, 200)}, ValueError, r"down must have shape \[4, 200, 150\]"),
        ({"down": torch.ones(4, 200, 150, device="meta")}, ValueError, "down must be on device cpu"),
        ({"down_bias": torch.ones(200)}, ValueError, "down_bias must have shape"),
        ({"activation": torch.nn.SiLU()}, TypeError, "activation must be"),
        ({"input_format": "int7"}, ValueError, "input_format must be one of"),
        ({"schedule": "stream_k"}, ValueError, "whole tiles"),
    ],
)
def test_bad_arguments(change, error, words):
    arguments = dict(zip(("x", "ids", "weights", "gate_up", "down"), (*batch_of(), *weights_of())))
    with pytest.raises(error, match=words):
        mxtile.moe(**arguments | change)
