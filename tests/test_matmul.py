import math

import pytest
import torch
from conftest import guarded, sized
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import as_input, assert_product, dense, raw

import mxtile
from mxtile import QuantizedTensor


def integers(*shape, low=-128, high=128):
    return torch.randint(low, high, shape, dtype=torch.int8)


def test_shapes_broadcast_as_in_pytorch(kernels):
    settings(max_examples=sized(60, 20))(given(st.data(), *map(st.integers, (0, 0, 0), (9, 70, 140)))(broadcast))()


def broadcast(data, m, n, k):
    leading = st.lists(st.sampled_from([1, 3]), max_size=3)
    a = torch.randn(data.draw(st.just((k,)) | leading.map(lambda axes: (*axes, m, k))))
    w = mxtile.quantize(torch.randn(data.draw(st.just((k,)) | leading.map(lambda axes: (*axes, n, k)))), "mxfp4")
    w = w.pack() if data.draw(st.booleans()) else w
    b = w.mT if w.ndim > 1 else w
    assert_product(mxtile.matmul(a, b), a.double(), dense(b))


def test_batches_of_two_dimensional_blocks_with_their_own_bias(backend):
    a, w = (mxtile.quantize(torch.randn(shape), "fp8_block") for shape in ((2, 1, 130, 200), (3, 140, 200)))
    bias = torch.randn(2, 1, 1, 140)
    assert_product(mxtile.matmul(a, w.mT, bias), dense(a), dense(w).mT, bias)
    assert_product(mxtile.matmul(a, w[0].mT), dense(a), dense(w[0]).mT)


def test_global_scales_along_k(backend):
    q = mxtile.quantize(torch.randn(64, 48), "nvfp4")
    b = QuantizedTensor.from_parts(q.codes, q.scales, "nvfp4", global_scale=torch.tensor([0.5, 3.0]))
    a = torch.randn(5, 64)
    assert_product(mxtile.matmul(a, b), a.double(), dense(b))
    assert_product(mxtile.matmul(b.mT, a.T), dense(b).T, a.double().T)


def test_default_output_types(kernels):
    q, x = mxtile.quantize(torch.randn(4, 4), "int8"), torch.randn(4, 4)
    pairs = [(x.bfloat16(), q), (q, x.half()), (q, q), (x.half(), x.bfloat16()), (q.codes, q.codes)]
    assert [mxtile.matmul(*pair).dtype for pair in pairs] == [
        torch.bfloat16,
        torch.half,
        torch.float32,
        torch.float32,
        torch.int32,
    ]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ({"format": "int8"}, {"format": "int8"}),
        ({"format": "int8", "block": (1, 32)}, {"format": "int4", "zero_points": True}),
        ({"format": "int8", "zero_points": True}, {"format": "int8", "zero_points": True}),
        ({"format": "int4"}, {"format": "mxint8"}),
    ],
    ids=str,
)
def test_int32_sums_are_exact(left, right, backend):
    k = sized(3000, 600)
    a, w = mxtile.quantize(torch.randn(9, k) + 1, **left), mxtile.quantize(torch.randn(70, k) + 1, **right)
    bias = torch.randint(-1000, 1000, (70,), dtype=torch.int32)
    want = dense(a, scaled=False) @ dense(w, scaled=False).T * (64 if w.format == "mxint8" else 1) + bias
    for weights in (w, w.pack()):
        assert torch.equal(mxtile.matmul(a, weights.mT, bias, torch.int32), want.int())


def test_extreme_bytes_never_saturate_or_wrap():
    for x, y in ((-128, -128), (127, -128), (127, 127)):
        a, w = torch.full((5, 131071), x, dtype=torch.int8), torch.full((40, 131071), y, dtype=torch.int8)
        assert (mxtile.matmul(a, w.T) == x * y * 131071).all()
    a = torch.full((2, 1 << 19), -128, dtype=torch.int8)
    assert (mxtile.matmul(a, a.T, out_dtype=torch.float32) == 2.0**33).all()
    with pytest.raises(ValueError, match="K must be at most 131071"):
        mxtile.matmul(a, a.T)
    with pytest.raises(ValueError, match="could overflow"):
        mxtile.matmul(a[:, :8], a[:, :8].T, torch.full((2,), 2**31 - 5, dtype=torch.int32))


@pytest.mark.parametrize("block", [(1, None), (None, None)])
def test_int32_bias_comes_before_the_scales(block, backend):
    a, w = mxtile.quantize(torch.randn(7, 100), "int8", block), mxtile.quantize(torch.randn(50, 100), "int8", block)
    bias = torch.randint(-9999, 9999, (50,), dtype=torch.int32)
    want = (dense(a, False) @ dense(w, False).T + bias) * a.scales.double() * w.scales.double().T
    torch.testing.assert_close(mxtile.matmul(a, w.mT, bias).double(), want, rtol=1e-6, atol=0)


@pytest.mark.parametrize("inputs", [torch.bfloat16, torch.float32, "auto"])
@pytest.mark.parametrize(("byte", "x"), [(0, 2.0**127), (3, 2.0**100), (250, 2.0**-120), (254, 2.0**-100)])
def test_scales_at_the_ends_of_their_range(inputs, byte, x, kernels):
    codes = torch.full((40, 128), 0x22, dtype=torch.uint8)
    w = QuantizedTensor.from_parts(codes, torch.full((40, 8), byte, dtype=torch.uint8), "mxfp4").pack()
    a = torch.full((5, 256), x, dtype=torch.float32 if inputs == "auto" else inputs)
    got = mxtile.linear(a, w, input_format="auto" if inputs == "auto" else None)
    torch.testing.assert_close(
        got.double(), torch.full((5, 40), 256 * x * 2.0 ** (byte - 127), dtype=torch.float64), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("spread", [0, 3, 4, 40])
def test_scales_too_far_apart_to_fold(spread):
    codes, scales = torch.randint(0, 256, (200, 160), dtype=torch.uint8), torch.full((200, 10), 120, dtype=torch.uint8)
    scales[64:130] -= torch.randint(0, spread + 1, (66, 10), dtype=torch.uint8)
    scales[129, 4], scales[129, 5] = 120, 120 - spread
    codes[150, :16], scales[150, 0], scales[199, 9] = 0x88, 0, 255
    w = QuantizedTensor.from_parts(codes, scales, "mxfp4")
    assert w.pack().folds[:12].tolist() == [1] * 4 + [int(spread < 4)] * 5 + [1] * 3
    a = mxtile.quantize(torch.eye(320), "int8", (1, 64))
    for weights in (w, w.pack()):
        got = mxtile.matmul(a, weights.mT)
        assert_product(got[:, :199], dense(a), dense(w)[:199].T)
        assert got[:, 199].isnan().all()


def test_tf32_rounds_ties_away_and_is_not_the_default():
    a, one = torch.tensor([[1 + 2**-11], [-1 - 2**-11], [1 + 2**-12], [math.inf]]), torch.ones(1, 1)
    assert mxtile.matmul(a, one, precision="tf32").flatten().tolist() == [1 + 2**-10, -1 - 2**-10, 1, math.inf]
    assert torch.equal(mxtile.matmul(a, one), a)


@pytest.mark.parametrize("strided", [False, True])
def test_accumulating_into_an_output(strided, backend):
    a, w = torch.randn(2, 9, 300), mxtile.quantize(torch.randn(70, 300), "mxfp4")
    target = torch.randn(2, 9, 140)[..., ::2] if strided else torch.randn(2, 9, 70)
    before = target.clone()
    assert mxtile.matmul(a, w.mT, accumulate_into=target, schedule="split_k") is target
    assert_product(target, a.double(), dense(w).T, before)


def test_partial_outputs(backend):
    a, w, bias = (
        mxtile.quantize(torch.randn(5, 300), "mxfp8"),
        mxtile.quantize(torch.randn(70, 300), "mxfp4").pack(),
        torch.randn(70),
    )
    partials = mxtile.matmul(a, w.mT, bias, partial_k=128)
    assert len(partials) == 3
    for i, (x, y) in enumerate(zip(dense(a).split(128, 1), dense(w).split(128, 1))):
        assert_product(partials[i], x, y.T, None if i else bias)


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((name, {}) for name in ("mxfp4", "mxfp8", "int8", "hif8", "int4", "nvfp4", "fp8_block")),
        (mxtile.get_format("int8", (1, 48)), {}),
        ("int8", {"block": (None, None), "scales": 0.25, "zero_points": torch.full((2, 1, 1), 3)}),
    ],
    ids=str,
)
def test_quantized_outputs_equal_quantizing_afterwards(format, options, backend):
    a, w = torch.randn(2, 9, 64), mxtile.quantize(torch.randn(601, 64), "mxfp4")
    got = mxtile.matmul(a, w.mT, out_format=format, out_options=options)
    want = mxtile.quantize(mxtile.matmul(a, w.mT), format, **options)
    assert (
        got.shape == want.shape
        and torch.equal(raw(got.codes), raw(want.codes))
        and torch.equal(raw(got.scales), raw(want.scales))
    )


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "int8", "nvfp4", "fp8_block", "bf16"])
def test_linear_quantizes_each_row_of_its_inputs(format, backend):
    x, w, bias = guarded(torch.randn(2, 7, 300)), mxtile.quantize(torch.randn(70, 300), "mxfp4"), torch.randn(70)
    assert_product(mxtile.linear(x, w, bias, format), as_input(x, format), dense(w).T, bias)


@pytest.mark.parametrize(
    ("format", "inputs"),
    [("mxfp4", "auto"), ("mxfp4", None), ("int8", "int8"), ("fp8_block", "auto"), ("int4", "auto")],
)
@pytest.mark.parametrize("n", [40, 700])
def test_linear_gives_a_token_the_same_bits_in_any_company(format, inputs, n):
    x, q = torch.randn(300, 9000).bfloat16(), mxtile.quantize(torch.randn(n, 9000), format)
    x[1] = math.nan
    for w in (q, q.pack()):
        whole = mxtile.linear(x, w, input_format=inputs)
        assert whole[1].isnan().all()
        for threads, rows in ((1, slice(2, 300)), (3, slice(7, 8)), (7, slice(10, 15)), (2, slice(0, 1))):
            torch.set_num_threads(threads)
            assert torch.equal(mxtile.linear(x[rows], w, input_format=inputs), whole[rows])


def test_linear_gives_a_quantized_token_the_same_bits_on_any_threads():
    x, w = (mxtile.quantize(torch.randn(rows, 1 << 16), "mxfp4") for rows in (3, 40))
    torch.set_num_threads(1)
    alone = mxtile.linear(x, w)
    torch.set_num_threads(4)
    assert torch.equal(mxtile.linear(x[1:2], w), alone[1:2])


def test_rows_far_apart(kernels):
    """Offsets past 2^31 bytes. The pages between the rows are never touched."""
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 64), (2**30, 1)).copy_(torch.randn(3, 64))
    w = mxtile.quantize(torch.randn(40, 64), "mxfp4")
    assert_product(mxtile.matmul(x, w.mT), x.double(), dense(w).T)
    assert_product(mxtile.matmul(w, x.T), dense(w), x.double().T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 300, 500), (40, 50, 60), (3, 16, 1 << 16)])
def test_plain_products(dtype, m, n, k):
    a, w = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype)
    assert_product(mxtile.matmul(a, w.T), a.double(), w.double().T)
    assert_product(mxtile.linear(a, w), a.double(), w.double().T)


def test_gradients(kernels):
    w = mxtile.quantize(torch.randn(40, 64), "mxfp4").pack()
    x, plain, bias = (torch.randn(shape, requires_grad=True) for shape in ((2, 5, 64), (2, 64, 40), (40,)))
    upstream, wide = torch.randn(2, 5, 40), dense(w).float()
    for got, want, inputs in (
        (mxtile.linear(x, w, bias), x @ wide.T + bias, (x, bias)),
        (mxtile.matmul(x, w.mT, bias), x @ wide.T + bias, (x, bias)),
        (mxtile.matmul(x, plain, bias), x @ plain + bias, (x, plain, bias)),
    ):
        torch.testing.assert_close(
            *(torch.autograd.grad(y, inputs, upstream) for y in (got, want)), rtol=1e-4, atol=1e-4
        )


A, W = (
    torch.ones(3, 64),
    mxtile.QuantizedTensor.from_parts(
        torch.ones(5, 32, dtype=torch.uint8), torch.ones(5, 2, dtype=torch.uint8), "mxfp4"
    ),
)
BLOCKED = mxtile.QuantizedTensor.from_parts(integers(5, 64), torch.ones(5, 2), "int8", (1, 32))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: mxtile.matmul(A, W), ValueError, r"agree on K.*\[3, 64\] and \[5, 64\]"),
        (lambda: mxtile.matmul(A, A), ValueError, "agree on K"),
        (lambda: mxtile.matmul(A.expand(2, 3, 64), A.T.expand(3, 64, 3)), ValueError, "must broadcast"),
        (lambda: mxtile.matmul(A.double(), W.mT), TypeError, "a's dtype.*float64"),
        (lambda: mxtile.matmul(A.numpy(), W.mT), TypeError, "a must be a QuantizedTensor or a torch.Tensor"),
        (lambda: mxtile.matmul(A.to_sparse(), W.mT), TypeError, "dense"),
        (lambda: mxtile.matmul(A.to("meta"), W.mT), ValueError, "b must be on device meta"),
        (lambda: mxtile.matmul(A, W.mT, torch.ones(4)), ValueError, r"bias must have shape \[5\]"),
        (lambda: mxtile.matmul(A, W.mT, torch.ones(5, dtype=torch.int32)), ValueError, "needs integer operands"),
        (
            lambda: mxtile.matmul(BLOCKED, BLOCKED.mT, torch.ones(5, dtype=torch.int32)),
            ValueError,
            "scales change along K",
        ),
        (lambda: mxtile.matmul(BLOCKED, BLOCKED.mT, torch.ones(5), torch.int32), ValueError, "only an int32 bias"),
        (lambda: mxtile.matmul(A, W.mT, out_dtype=torch.int32), ValueError, "needs integer operands"),
        (lambda: mxtile.matmul(A, W.mT, out_dtype=torch.int8), TypeError, "out_dtype must be"),
        (lambda: mxtile.matmul(A, W.mT, out_dtype=torch.half, out_format="int8"), ValueError, "not both"),
        (lambda: mxtile.matmul(A, W.mT, out_format="int3"), ValueError, "out_format must be one of"),
        (lambda: mxtile.matmul(A, W.mT, schedule="fast"), ValueError, "schedule must be"),
        (lambda: mxtile.matmul(A, W.mT, precision="high"), ValueError, "precision must be"),
        (lambda: mxtile.matmul(A, W.mT, partial_k=48), ValueError, "multiple of 32"),
        (lambda: mxtile.matmul(A, W.mT, partial_k=0), ValueError, "partial_k must be"),
        (lambda: mxtile.matmul(A, W.mT, accumulate_into=A[:, :5]), ValueError, "share memory"),
        (lambda: mxtile.matmul(A, W.mT, accumulate_into=torch.ones(3, 4)), ValueError, "product's shape"),
        (lambda: mxtile.linear(A[:, :60], W), ValueError, r"x must have shape \[..., 64\]"),
        (lambda: mxtile.linear(A, W, input_format="fp7"), ValueError, "input_format must be one of"),
        (lambda: mxtile.linear(A, W.pack(), torch.ones(6)), ValueError, "bias must have shape"),
        (lambda: mxtile.nn.Linear(torch.ones(2, 3, 4)), ValueError, r"must have shape \[N, K\]"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_an_int32_bias_counts_in_the_elements_steps(backend):
    a, w = (mxtile.quantize(torch.randn(rows, 64), "mxint8", (1, None)) for rows in (3, 20))
    assert_product(mxtile.matmul(a, w.mT, torch.zeros(20, dtype=torch.int32)), dense(a), dense(w).T)
