import math

import oracle
import pytest
import torch
from conftest import at_page_end, python

import mxtile
from mxtile.cpu import isa

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def expected(q, k, v, scale=None, window=None, soft_cap=None, sinks=None):
    """In float64, one head and query at a time."""
    q, k, v = q.double(), k.double(), v.double()
    out = torch.zeros(*q.shape[:-1], v.shape[-1], dtype=torch.float64)
    heads = torch.arange(q.shape[1]) // (q.shape[1] // k.shape[1])
    k, v = k[:, heads], v[:, heads]
    for token in range(q.shape[2]):
        stop = k.shape[2] - q.shape[2] + token + 1
        seen = slice(max(0, stop - (window or stop)), stop)
        scores = torch.einsum("bhd,bhsd->bhs", q[:, :, token], k[:, :, seen]) * (scale or q.shape[-1] ** -0.5)
        weights = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).exp()
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None])
        out[:, :, token] = torch.einsum("bhs,bhsd->bhd", weights / total, v[:, :, seen])
    return out


def inputs(queries, keys, heads=4, kv_heads=2, width=32, value_width=None, dtype=torch.float32, batch=1):
    shapes = (heads, queries, width), (kv_heads, keys, width), (kv_heads, keys, value_width or width)
    return [at_page_end(torch.randn(batch, *shape).to(dtype)) for shape in shapes]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "value_width", "dtype"),
    [
        (8, 1, 64, 64, torch.bfloat16),
        (3, 3, 192, 128, torch.bfloat16),
        (14, 2, 80, 80, torch.float16),
        (4, 2, 32, 32, torch.float32),
        (2, 1, 256, 256, torch.float32),
        (200, 1, 7, 37, torch.bfloat16),
    ],
)
def test_heads_of_any_shape(heads, kv_heads, width, value_width, dtype):
    for queries, keys in ((1, 1), (1, 777), (3, 258), (70, 70), (45, 301)):
        q, k, v = inputs(queries, keys, heads, kv_heads, width, value_width, dtype)
        oracle.assert_rows_close(mxtile.attention(q, k, v), expected(q, k, v), TOLERANCES[dtype])


@pytest.mark.parametrize(
    "options",
    [{"window": 1}, {"window": 37}, {"window": 300}, {"soft_cap": 2.0, "scale": 0.5}, {"sinks": True, "window": 128}],
)
def test_windows_caps_and_sinks(backend, options):
    options = options | ({"sinks": torch.randn(4) * 3} if "sinks" in options else {})
    for queries, keys in ((1, 600), (520, 520), (9, 1030)):
        q, k, v = inputs(queries, keys, batch=2)
        oracle.assert_rows_close(mxtile.attention(q, k, v, **options), expected(q, k, v, **options), 1e-5)


def test_padding_is_never_seen(backend):
    q, k, v = inputs(20, 300, batch=5)
    runs = [range(300), range(77, 300), range(290, 295), range(10, 200), range(0)]
    want = torch.zeros_like(q)
    for row, run in enumerate(runs):
        columns = torch.arange(300)
        is_padding = (columns < run.start) | (columns >= run.stop)
        k[row, :, is_padding] = v[row, :, is_padding] = q[row, :, is_padding[280:]] = math.nan
        mine = slice(max(run.start - 280, 0), max(run.stop - 280, 0))
        seen = slice(run.start, run.stop)
        want[row, :, mine] = expected(q[None, row, :, mine], k[None, row, :, seen], v[None, row, :, seen])[0]
    got = mxtile.attention(q, k, v, starts=[run.start for run in runs], stops=[run.stop for run in runs])
    oracle.assert_rows_close(got, want, 1e-5)


@pytest.mark.parametrize("name", isa.supported())
@pytest.mark.parametrize("window", [None, 301])
def test_a_token_has_the_same_bits_in_any_company(monkeypatch, name, window):
    monkeypatch.setenv("MXTILE_ISA", name)
    q, k, v = inputs(700, 1100, heads=6, kv_heads=2, width=64, dtype=torch.bfloat16)
    options = {"window": window, "sinks": torch.randn(6)}
    whole = mxtile.attention(q, k, v, **options)
    oracle.assert_rows_close(whole[:, :, -9:], expected(q[:, :, -9:], k, v, **options), 8e-3)
    for threads, start, stop in ((1, 699, 700), (7, 699, 700), (3, 110, 115), (2, 368, 369), (5, 1, 400)):
        torch.set_num_threads(threads)
        part = mxtile.attention(q[:, :, start:stop], k[:, :, : 400 + stop], v[:, :, : 400 + stop], **options)
        assert torch.equal(part, whole[:, :, start:stop])


def test_strided_inputs_and_large_scores():
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2)[..., ::2] for x in inputs(40, 600, width=64))
    got = mxtile.attention(q * 500, k, v)
    assert got.isfinite().all()
    want = torch.nn.functional.scaled_dot_product_attention(
        q.double() * 500, k.double(), v.double(), torch.ones(40, 600).tril(560).bool(), enable_gqa=True
    )
    oracle.assert_rows_close(got, want, 2e-3)


def test_a_nan_key_reaches_those_that_see_it():
    q, k, v = inputs(300, 300)
    k[0, 1, 270, 3] = math.nan
    is_nan = mxtile.attention(q, k, v).isnan().all(-1)[0]
    assert is_nan[2:, 270:].all() and is_nan.sum() == 2 * 30


def test_gradients_and_compiling():
    q, k, v = (x.clone().requires_grad_() for x in inputs(5, 9))
    compiled = torch.compile(mxtile.attention, fullgraph=True, backend="aot_eager")
    got = torch.autograd.grad(compiled(q, k, v, window=4).square().sum(), (q, k, v))
    want = torch.autograd.grad(expected(q, k, v, window=4).square().sum(), (q, k, v))
    torch.testing.assert_close(got, want)


def test_memory_grows_only_with_the_context():
    code = """
import resource, torch, mxtile
q = torch.randn(1, 2, 12000, 32)
mxtile.attention(q[:, :, :8], q[:, :, :8], q[:, :, :8])
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
mxtile.attention(q, q, q)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""
    assert int(python(code)) < 60_000  # kB; the scores would take 1,150,000


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"q": torch.ones(4, 3, 32)}, "q must"),
        ({"k": torch.ones(1, 3, 5, 32)}, "k must"),
        ({"k": torch.ones(1, 2, 2, 32)}, "k must"),
        ({"k": torch.ones(1, 2, 5, 32).half()}, "k's dtype"),
        ({"v": torch.ones(1, 2, 6, 32)}, "v must"),
        ({"window": 0}, "window"),
        ({"scale": math.nan}, "scale"),
        ({"soft_cap": -1}, "soft_cap"),
        ({"sinks": torch.ones(2)}, "sinks"),
        ({"starts": [6]}, "starts"),
        ({"starts": [3], "stops": [2]}, "stops"),
    ],
)
def test_bad_arguments_are_named(change, named):
    with pytest.raises((TypeError, ValueError), match=named):
        mxtile.attention(**dict(zip("qkv", inputs(3, 5))) | change)
