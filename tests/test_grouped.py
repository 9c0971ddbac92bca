import math

import pytest
import torch
import torch.nn.functional as F
from conftest import sized
from oracle import assert_product, assert_rows_close, dense, gpt_oss, raw, silu_mul

import mxtile
from mxtile import GeGLU, ReLU2, SwiGLU


def halves(function):
    return lambda sums: function(*sums.chunk(2, -1))


ACTIVATIONS = {
    SwiGLU(): silu_mul,
    SwiGLU(1.702, 7.0, 1.0, interleaved=True): gpt_oss,
    SwiGLU(gate_first=False): halves(lambda u, g: F.silu(g) * u),
    SwiGLU(limit=3): halves(lambda g, u: F.silu(g.clamp(max=3)) * u.clamp(-3, 3)),
    SwiGLU(limit=3, limit_after=True): halves(lambda g, u: F.silu(g).clamp(max=3) * u.clamp(-3, 3)),
    SwiGLU(soft_limit=4, soft_up_limit=25): halves(
        lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh()
    ),
    GeGLU(): halves(lambda g, u: F.gelu(g) * u),
    GeGLU(approximate=True): halves(lambda g, u: F.gelu(g, approximate="tanh") * u),
    ReLU2(): lambda sums: sums.relu().square(),
}


def by_group(a, w, counts, bias=None):
    rows = dense(a)[: sum(counts)].split(counts)
    return torch.cat(
        [x @ matrix.T + (0 if bias is None else bias[e]) for e, (x, matrix) in enumerate(zip(rows, dense(w)))]
    )


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: type(a).__name__)
@pytest.mark.parametrize("n", [22, 2 * 77, 2 * 288])
def test_fused_epilogue(activation, n, backend):
    counts, bias, k = [3, 0, 41, 1, sized(300, 20)], torch.randn(5, n), sized(200, 96)
    a, w = mxtile.quantize(torch.randn(sum(counts), k), "int8"), mxtile.quantize(torch.randn(5, n, k) / 4, "int8")
    want = ACTIVATIONS[activation](by_group(a, w, counts, bias))
    for weights in (w, w.pack()):
        assert_rows_close(
            mxtile.grouped_matmul(a, weights, torch.tensor(counts), bias=bias, activation=activation), want, 3e-6
        )


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: type(a).__name__)
def test_activations_over_their_whole_range(activation, backend):
    sizes = torch.cat([torch.logspace(-6, 6, 200), -torch.logspace(-6, 6, 200), torch.tensor([0, math.nan])])
    sums = torch.cartesian_prod(sizes, torch.tensor([-30, -1e-3, 2.0]))
    got, want = mxtile.dequant_swiglu(sums, activation=activation), ACTIVATIONS[activation](sums.double())
    torch.testing.assert_close(
        got.double(), want, rtol=2e-5, atol=3e-5 if activation == GeGLU() else 1e-12, equal_nan=True
    )


@pytest.mark.parametrize("format", ["int8", "fp8", "mxfp8", "mxfp4"])
def test_requantizing_equals_quantizing_afterwards(format, backend):
    n, k = sized((301, 200), (101, 96))
    a, w = mxtile.quantize(torch.randn(90, k), "mxfp8"), mxtile.quantize(torch.randn(3, 2 * n, k), "mxfp4")
    arguments = {"offsets": torch.tensor([50, 50, 83], dtype=torch.int32), "activation": SwiGLU()}
    got, want = (
        mxtile.grouped_matmul(a, w, **arguments, out_format=format),
        mxtile.quantize(mxtile.grouped_matmul(a, w, **arguments), format),
    )
    assert torch.equal(raw(got.codes), raw(want.codes)) and torch.equal(raw(got.scales), raw(want.scales))
    assert not got.dequantize()[83:].any()


def test_every_small_group_size():
    w = mxtile.quantize(torch.ones(2, 48, 128), "mxfp8").pack()
    for m in range(1, 66):
        x = (torch.arange(2 * m) % 4).float()[:, None].expand(-1, 128)
        assert torch.equal(mxtile.grouped_matmul(mxtile.quantize(x, "mxfp8"), w, [m, m]), 128 * x[:, :48])


def test_padding_leaves_real_rows_alone(kernels):
    w, real, results = mxtile.quantize(torch.randn(8, 64, 64), "int8"), torch.randn(64), []
    for padding in (0, math.nan, 1e30):
        x = torch.full((8, 64, 64), float(padding))
        x[:, 0] = real
        out = mxtile.grouped_matmul(
            mxtile.quantize(x.view(-1, 64), "int8"), w, [64] * 8, activation=SwiGLU(), out_format="mxfp8"
        )
        results.append(out.dequantize()[::64])
    assert results[0].isfinite().all() and torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_empty_groups_and_their_gradients(backend):
    counts, w = [2, 0, 3, 0], mxtile.quantize(torch.randn(4, 40, 64), "mxfp4")
    x = torch.randn(5, 64, requires_grad=True)
    got = mxtile.grouped_matmul(x, w, counts, activation=SwiGLU())
    want = silu_mul(torch.cat([rows @ matrix.T for rows, matrix in zip(x.double().split(counts), dense(w))]))
    assert_rows_close(got, want, 1e-5)
    assert_rows_close(*(torch.autograd.grad(y.sum(), x)[0] for y in (got, want)), 1e-5)
    assert not mxtile.grouped_matmul(x, w, [0] * 4).any()
    assert mxtile.grouped_matmul(x[:0], w, [0] * 4, out_format="int8").shape == (0, 40)


def test_weights_stored_with_k_first(backend):
    a, stored = torch.randn(9, 100).bfloat16(), mxtile.quantize(torch.randn(2, 100, 70), "int8", (None, 1))
    got = mxtile.grouped_matmul(a, stored.mT, [4, 5])
    for rows, e in ((slice(4), 0), (slice(4, 9), 1)):
        assert_product(got[rows], a[rows].double(), dense(stored)[e])


def test_the_epilogue_alone(backend):
    acc, bias = (torch.randint(-5000, 5000, shape, dtype=torch.int32) for shape in ((40, 2 * 77), (3, 2 * 77)))
    rows, columns, counts = torch.rand(40) / 50, torch.rand(3, 2 * 77) / 20, [10, 0, 25]
    group = torch.arange(3).repeat_interleave(torch.tensor(counts))
    want = silu_mul((acc[:35].double() + bias[group]) * rows[:35, None] * columns[group])
    got = mxtile.dequant_swiglu(acc, rows, columns, bias, counts=counts)
    assert_rows_close(got[:35], want, 1e-6)
    assert not got[35:].any()
    smooth = torch.rand(77)
    q = mxtile.dequant_swiglu(
        acc, rows, columns, bias, out_format="int8", counts=counts, out_options={"smooth": smooth}
    )
    assert torch.equal(q.codes, mxtile.quantize(got * smooth, "int8").codes)
    floats = torch.randn(2, 3, 64).bfloat16()
    assert_rows_close(mxtile.dequant_swiglu(floats), silu_mul(floats.double()), 2**-8)


@pytest.mark.parametrize("counts", [None, [100, 0, 150]], ids=["whole", "groups"])
@pytest.mark.parametrize("format", ["int8", "mxfp4", "nvfp4", "fp8_block", "bf16"])
def test_the_epilogue_alone_requantizes_as_quantizing_afterwards(format, counts, backend):
    n = sized(2 * 1101, 2 * 45)
    acc, groups = torch.randint(-999, 999, (2, 131, n), dtype=torch.int32), (3,) * bool(counts)
    arguments = acc, torch.rand(2, 131), torch.rand(*groups, n) / 99, torch.randn(*groups, n)
    got = mxtile.dequant_swiglu(*arguments, counts=counts, out_format=format)
    want = mxtile.quantize(mxtile.dequant_swiglu(*arguments, counts=counts), format)
    assert got.shape == want.shape
    for ours, theirs in zip(got.tensors(), want.tensors(), strict=True):
        assert torch.equal(raw(ours), raw(theirs))


X, W = torch.ones(5, 8), torch.ones(2, 6, 8)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: mxtile.grouped_matmul(X, W), ValueError, "either counts or offsets"),
        (lambda: mxtile.grouped_matmul(X, W, [2, 3], [2, 5]), ValueError, "not both"),
        (lambda: mxtile.grouped_matmul(X, W, [5]), ValueError, "counts must be 2 integers"),
        (lambda: mxtile.grouped_matmul(X, W, [-1, 6]), ValueError, r"counts\[0\] = -1"),
        (lambda: mxtile.grouped_matmul(X, W, [3, 3]), ValueError, "within the 5 rows"),
        (lambda: mxtile.grouped_matmul(X, W, offsets=[4, 2]), ValueError, r"offsets\[1\] = 2"),
        (lambda: mxtile.grouped_matmul(X, W, torch.ones(2)), TypeError, "counts's dtype"),
        (lambda: mxtile.grouped_matmul(X, W.mT, [2, 3]), ValueError, r"w \[E, N, K\]"),
        (lambda: mxtile.grouped_matmul(X, W, [2, 3], bias=torch.ones(3, 6)), ValueError, "bias must have shape"),
        (lambda: mxtile.grouped_matmul(X, W, [2, 3], activation="silu"), TypeError, "activation must be"),
        (lambda: mxtile.grouped_matmul(X, W[:, :5], [2, 3], activation=SwiGLU()), ValueError, "even number"),
        (lambda: mxtile.dequant_swiglu(X, torch.ones(4)), ValueError, "row_scales must have shape"),
        (lambda: mxtile.dequant_swiglu(X, None, torch.ones(4)), ValueError, "column_scales must have shape"),
        (lambda: mxtile.dequant_swiglu(X, bias=torch.ones(8, dtype=torch.int32)), ValueError, "needs an int32 acc"),
        (lambda: SwiGLU(limit=-1), ValueError, "limit must be positive"),
        (lambda: SwiGLU(alpha=math.nan), ValueError, "alpha must be a finite number"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_dequant_swiglu_takes_scales_as_the_weights_hold_them():
    acc, scales = torch.randint(-999, 999, (6, 40), dtype=torch.int32), torch.rand(2, 40, 1) / 100
    gate, up = (acc * scales.double().mT.expand(2, 3, 40).flatten(0, 1)).chunk(2, -1)
    want = (torch.nn.functional.silu(gate) * up).float()
    torch.testing.assert_close(mxtile.dequant_swiglu(acc, None, scales, counts=[3, 3]), want)
    torch.testing.assert_close(mxtile.dequant_swiglu(acc[:3], None, scales[0]), want[:3])
