import gc
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mxtile
from mxtile.ops.flatten import flatten


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def randn(*shape, grad=False):
    return torch.randn(shape, requires_grad=grad)


def q(format, *shape, **options):
    return mxtile.quantize(randn(*shape), format, **options)


def routing(tokens, experts=4):
    return mxtile.route(randn(tokens, experts), 2)


def experts(format="mxfp4"):
    activation = mxtile.SwiGLU(1.702, 7.0, 1.0, interleaved=True)
    return mxtile.nn.Experts(q(format, 4, 96, 64), q(format, 4, 64, 48), randn(4, 96), randn(4, 64), activation)


def call(name, *args, **kwargs):
    return name, args, kwargs


CALLS = {
    "quantize": lambda: call("quantize", randn(5, 63), "mxfp4", rule="ceil"),
    "quantize two levels": lambda: call("quantize", randn(2, 32, 5), "nvfp4", axis=-2),
    "quantize zero points": lambda: call("quantize", randn(5, 64), "int4", (1, 32), zero_points=True),
    "quantize given scales": lambda: call("quantize", randn(64), "fp8", scales=0.5),
    "matmul": lambda: call("matmul", randn(2, 5, 64, grad=True), q("mxfp4", 48, 64).pack().mT, randn(48, grad=True)),
    "matmul requantized": lambda: call("matmul", q("int8", 5, 64), q("int8", 48, 64).mT, out_format="mxfp8"),
    "matmul partials": lambda: call("matmul", q("int8", 64), q("int8", 48, 64).mT, partial_k=48),
    "matmul scheduled": lambda: call("matmul", randn(3, 64), randn(64), schedule=mxtile.schedule.Schedule((1, 64))),
    "linear": lambda: call("linear", randn(5, 64, grad=True), q("nvfp4", 48, 64).pack(), input_format=None),
    "grouped_matmul": lambda: call(
        "grouped_matmul", q("int8", 9, 64), q("int8", 3, 96, 64), torch.tensor([4, 0, 5]), activation=mxtile.SwiGLU()
    ),
    "dequant_swiglu": lambda: call("dequant_swiglu", randn(5, 64).int(), randn(5), randn(64), out_format="int8"),
    "moe": lambda: call(
        "moe",
        randn(5, 64, grad=True),
        routing(5)[0],
        randn(5, 2, grad=True),
        q("mxfp4", 4, 96, 64).pack(),
        q("mxfp4", 4, 64, 48).pack(),
    ),
}


@pytest.mark.parametrize("case", CALLS)
def test_operators_pass_opcheck(case):
    name, args, kwargs = CALLS[case]()
    tensors = []
    text = repr(flatten((args, kwargs), tensors))
    op = getattr(torch.ops.mxtile, name)
    for overload, given in ((op.default, tensors), (op.inference, [t.detach() for t in tensors])):
        assert set(torch.library.opcheck(overload, (given, text)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("case", CALLS)
def test_compiled_calls_give_the_eager_bits_and_gradients(case):
    name, args, kwargs = CALLS[case]()
    function, leaves = getattr(mxtile, name), [t for t in args if getattr(t, "requires_grad", False)]
    want, got = (f(*args, **kwargs) for f in (function, torch.compile(function, fullgraph=True, backend="aot_eager")))
    if isinstance(want, mxtile.QuantizedTensor):
        assert (got.format, got.shape, got.nbytes) == (want.format, want.shape, want.nbytes)
        want, got = want.dequantize(), got.dequantize()
    assert got.dtype == want.dtype and torch.equal(got, want)
    if leaves:
        upstream = torch.randn_like(want)
        torch.testing.assert_close(*(torch.autograd.grad(y, leaves, upstream) for y in (got, want)), rtol=0, atol=0)


def test_quantized_tensors_live_inside_a_graph():
    w = q("mxfp4", 48, 64)

    def chain(x, total):
        a = mxtile.quantize(x.relu(), "mxfp8")
        mxtile.matmul(a, w.pack().mT, accumulate_into=total)
        return a.dequantize(torch.bfloat16)

    compiled = torch.compile(chain, fullgraph=True, backend="aot_eager")
    for rows in (3, 7, 20):
        x, totals = randn(rows, 64), [torch.ones(rows, 48) for _ in range(2)]
        assert torch.equal(compiled(x, totals[0]), chain(x, totals[1]))
        assert torch.equal(*totals)


def test_routing_causes_no_recompiles():
    layer, counter = experts(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    counts = []
    for tokens in (1, 7, 33, 1, 7, 33, 100):
        batch = randn(tokens, 64), *routing(tokens)
        assert torch.equal(compiled(*batch), layer(*batch))
        counts.append(counter.frame_count)
    assert counts == [1, 2, 2, 2, 2, 2, 2]


def test_layers_that_share_compiled_code_keep_their_own_weights_and_settings():
    batch = randn(5, 64), *routing(5)
    layers = [experts(), experts(), experts("int8"), experts()]
    layers[-1].activation = mxtile.SwiGLU(1.5, 3.0, interleaved=True)
    for layer in layers:
        assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*batch), layer(*batch))


def test_a_whole_block_compiles_with_inductor_and_exports():
    block = mxtile.nn.MoE(randn(4, 64), experts(), 2, mxtile.nn.Linear(q("int8", 64, 64), randn(64)))
    x = randn(2, 5, 64)
    torch.testing.assert_close(torch.compile(block, fullgraph=True)(x), block(x))
    torch.testing.assert_close(torch.export.export(block, (x,)).module()(x), block(x))


def test_compiled_calls_still_name_bad_ids():
    compiled = torch.compile(experts(), fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match=r"ids\[0, 1\] = 9"):
        compiled(randn(1, 64), torch.tensor([[0, 9]]), torch.ones(1, 2))


def test_the_function_sees_changed_biases_and_frees_its_weights_at_once():
    gate_up, down, bias = q("mxfp4", 4, 96, 64).pack(), q("mxfp4", 4, 64, 48).pack(), torch.zeros(4, 64)
    batch = randn(5, 64), *routing(5)
    before = mxtile.moe(*batch, gate_up, down, down_bias=bias)
    torch.testing.assert_close(mxtile.moe(*batch, gate_up, down, down_bias=bias.add_(64)), before + 64)
    gc.disable()
    try:
        alive = weakref.ref(gate_up.strips.untyped_storage())
        del gate_up
        assert alive() is None
    finally:
        gc.enable()
