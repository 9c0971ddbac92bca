"""The Triton back end's conversions and products, against the reference in float64."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from on_gpu import ALL, BF16, ON_GPU, assert_near, by_reference, dense, needs_gpu, quantized
from on_gpu import on_triton as on_triton

import mxtile
from mxtile import QuantizedTensor, SwiGLU
from mxtile.gpu import blocks, planning
from mxtile.reference.products import activate
from mxtile.schedule import Schedule
from mxtile.tensor.dtypes import bits

QUANTIZED = [name for name, format in mxtile.FORMATS.items() if format.scale]


def tolerance_of(a, w):
    """Tensor cores keep about 14 bits within a step of FP8, and truncate a float32 sum as they go."""
    return (2e-3 if "fp8" in str(a) and "fp8" in str(w) else 1e-4) if ON_GPU else 2e-6


@contextmanager
def only_block(index):
    """Each block is the cost model's choice for some product, but most of those are too large to interpret."""
    candidates = blocks.candidates
    planning.choose.cache_clear()
    with patch.object(blocks, "candidates", lambda kind: [candidates(kind)[index]]):
        yield
    planning.choose.cache_clear()


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantizing_gives_the_references_bytes(name):
    """Every bfloat16 in order, then ordinary rows."""
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16).float().view(-1, 512)
    x = torch.cat([every, torch.randn(8, 512)])[:, :509]
    got, want = mxtile.quantize(x, name), quantized(x.cpu(), name)
    assert torch.equal(bits(got.scales).cpu(), bits(want.scales)) and torch.equal(
        bits(got.codes).cpu(), bits(want.codes)
    )
    back = got.dequantize(BF16).cpu()
    torch.testing.assert_close(back, by_reference(want.dequantize, BF16), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("block", [(1, 32), (1, 64), (1, 48), (1, 512), (1, None), (4, 32)], ids=str)
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "mxint8"])
def test_mse_scales_of_a_short_last_block(name, block):
    """What follows each row in memory is large, and would decide any scale that it reached."""
    padded = torch.full((33, 640), 1e4)
    x = padded[:, :531].copy_(torch.randn(33, 531) * torch.randn(33, 1).exp())
    got = mxtile.quantize(x, name, block, "mse")
    want = quantized(x.cpu(), name, block=block, rule="mse")
    assert torch.equal(bits(got.scales).cpu(), bits(want.scales))
    assert torch.equal(bits(got.codes).cpu(), bits(want.codes))


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_code_reaches_the_tensor_cores_exactly(name):
    """Row i holds byte i at every place in a word, between finite codes, and the inputs pick out one column each."""
    format, like = mxtile.FORMATS[name], quantized(torch.randn(256, 128), name)
    codes = bits(like.codes).clone()
    codes[:, 4:8] = (torch.arange(256) % (64 if "fp6" in name else 256)).to(torch.uint8)[:, None]
    scales = like.scales if format.scale.bits == 8 else like.scales.log2().round().exp2()
    w = QuantizedTensor.from_parts(codes, scales, format)
    x = torch.eye(128, dtype=BF16)[[*range(4, 16), 33, 66, 99, 127]]
    want = (x.double()[:, None] * dense(w)).sum(-1)
    got = mxtile.matmul(x, w.mT, out_dtype=torch.float32, schedule="data_parallel")
    torch.testing.assert_close(got.double(), want, rtol=0, atol=0, equal_nan=True)


def test_every_scale_byte_reaches_the_tensor_cores():
    w = QuantizedTensor.from_parts(
        torch.full((256, 64), 0x22, dtype=torch.uint8), torch.arange(1024).div(4).to(torch.uint8).view(256, 4), "mxfp4"
    )
    x = torch.eye(128, dtype=BF16)[::8]
    got = mxtile.matmul(x, w.mT, out_dtype=torch.float32, schedule="data_parallel")
    assert torch.equal(got[:, 1:255].double(), dense(w)[1:255, ::8].T)
    assert got[:, 255].isnan().all() and (got[:, 0] <= 2.0**-127).all()


@pytest.mark.parametrize(
    ("a_format", "w_format", "index"),
    [
        *((BF16, "mxfp4", index) for index in range(7)),
        *(("fp8_block", "fp8_block", index) for index in range(4)),
        (BF16, BF16, -1),
        ("int8", "int8", -1),
        ("int8", "int4", -1),
    ],
    ids=str,
)
def test_every_block(a_format, w_format, index):
    """With a full tile, a short one and an empty group, and a K that ends inside a step."""
    n, k, tall = (1024, 2880, 1280) if ON_GPU else (128, 288, 0)
    counts = [tall + 259, 0, 5]
    a = quantized(torch.randn(sum(counts), k), a_format, **{"block": (1, 128)} if a_format == "fp8_block" else {})
    w, bias = quantized(torch.randn(3, 2 * n, k) * k**-0.5, w_format), torch.randn(3, 2 * n)
    with only_block(index):
        got = mxtile.grouped_matmul(a, w, counts, bias=bias, activation=SwiGLU(), out_dtype=torch.float32)
    sums = torch.cat([x @ matrix.T + b for x, matrix, b in zip(dense(a).split(counts), dense(w), bias)])
    assert_near(got, activate(sums, SwiGLU()), tolerance_of(a_format, w_format))


@pytest.mark.parametrize(
    ("a_format", "w_format", "options", "m"),
    [
        ("fp8_block", "fp8_block", {}, 1024),
        ("fp8", "fp8_e5m2", {}, 9),
        ("mxfp8", "mxfp4", {}, 300),
        (torch.float16, "int4", {"zero_points": True, "block": (1, 32), "scale_dtype": BF16}, 9),
        (torch.float32, "int8", {"zero_points": True, "block": (3, 7)}, 9),
        (torch.float32, "nvfp4", {"axis": -2}, 9),
    ],
    ids=str,
)
def test_pairings(a_format, w_format, options, m):
    n, k = (4112, 4096) if ON_GPU else (272 if m > 9 else 48, 256)
    a, w = quantized(torch.randn(m, k), a_format), quantized(torch.randn(n, k), w_format, **options)
    got = mxtile.matmul(a, w.mT, out_dtype=torch.float32)
    assert_near(got, dense(a) @ dense(w).T, tolerance_of(a_format, w_format))
    if ON_GPU:
        assert all(torch.equal(mxtile.matmul(a, w.mT, out_dtype=torch.float32), got) for _ in range(20))


@pytest.mark.parametrize(
    ("format", "activation", "schedule"),
    [
        ("fp8_block", None, Schedule((128, 128), split_k="all")),
        ("fp8_block", None, Schedule((128, 256), tail_split=(1, 3), workers=3)),
        ("fp8", SwiGLU(interleaved=True), Schedule((128, 128))),
    ],
    ids=["parts of K", "panels across blocks of scales", "panels of alternate rows"],
)
def test_inputs_on_the_left(format, activation, schedule):
    a, w = quantized(torch.randn(130, 256), format, block=(1, 128)), quantized(torch.randn(1, 400, 256) / 16, format)
    got = mxtile.grouped_matmul(a, w, [130], activation=activation, schedule=schedule)
    assert_near(got, activate(dense(a) @ dense(w)[0].T, activation), tolerance_of(format, format))


def test_integer_sums_go_past_int32():
    k = 1 << 17
    a = torch.full((2, k + 256), -128, dtype=torch.int8)
    schedule = "data_parallel" if ON_GPU else Schedule(tile=(16, 16))
    assert (mxtile.matmul(a, a.T, out_dtype=torch.float32, schedule=schedule) == 2.0**31 + 2.0**22).all()


def test_the_epilogue_alone():
    acc, bias = (torch.randint(-5000, 5000, shape, dtype=torch.int32) for shape in ((40, 600), (600,)))
    arguments = acc, torch.rand(40) / 50, torch.rand(600) / 20, bias
    for activation in (SwiGLU(soft_limit=4, limit=7), mxtile.GeGLU()):
        want = by_reference(mxtile.dequant_swiglu, *arguments, activation)
        assert_near(mxtile.dequant_swiglu(*arguments, activation), want, 1e-5)


def test_negated_views_keep_their_sign():
    x, scales, w = torch.randn(3, 64), torch.rand(64), quantized(torch.randn(16, 64), "mxfp4")
    assert torch.equal(mxtile.linear(torch.complex(x, -x).conj().imag, w), mxtile.linear(x, w))
    views = (torch._neg_view(-t) for t in (x, scales[:3], scales, scales))
    assert torch.equal(mxtile.dequant_swiglu(*views), mxtile.dequant_swiglu(x, scales[:3], scales, scales))


@pytest.mark.parametrize("workers", [1, 3, 7, 82, 128, 170] if ALL else [7])
def test_stream_k_over_groups_with_any_number_of_workers(workers):
    counts, k = [1, 0, 17, 130], 2880 if ALL else 704
    a, w = (torch.randint(-3, 4, shape, dtype=torch.int8) for shape in ((148, k), (4, 48, k)))
    want = torch.cat([x @ matrix.T for x, matrix in zip(a.double().split(counts), w.double())])
    got = mxtile.grouped_matmul(a, w, counts, schedule=Schedule((16, 32), split_k="tail", k_parts=5, workers=workers))
    assert torch.equal(got, want.int())


@pytest.mark.parametrize(
    "schedule",
    [
        Schedule((16, 16), split_k="all", k_parts=3, workers=2),
        Schedule((32, 64), "windowed", tail_split=(2, 3), workers=5),
        Schedule((32, 64), "resident_a", edge_m=(2, 24), edge_n=(2, 48), workers=6),
        Schedule((32, 64), "swizzle", 2**31 - 1),
        Schedule((32, 64), "windowed", 2**31 - 1),
    ],
    ids=["several fills of the workspace", "tail split", "edges", "widest band", "tallest window"],
)
def test_schedules(schedule):
    a, w = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((70, 384), (80, 384)))
    assert torch.equal(mxtile.matmul(a, w.T, schedule=schedule), (a.double() @ w.double().T).int())


def test_the_first_split_product_is_right():
    ones = torch.ones(16, 4096, dtype=torch.int8)
    assert (mxtile.matmul(ones, ones.T, schedule="split_k") == 4096).all()


@needs_gpu
def test_concurrent_stream_k_calls_share_nothing():
    ones, results = torch.ones(16, 8192, dtype=torch.int8), []
    streams = [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for call in range(5000):
        with torch.cuda.stream(streams[call % 2]):
            schedule = Schedule(split_k="tail", workers=4096 if call % 3 else None)
            results.append(mxtile.matmul(ones, ones.T, schedule=schedule))
    torch.cuda.synchronize()
    assert (torch.stack(results) == 8192).all()


def test_groups_of_every_small_size():
    w = quantized(torch.ones(2, 48, 128), "mxfp8")
    for m in range(1, 66) if ALL else (1, 15, 16, 17, 63, 64, 65):
        x = (torch.arange(2 * m) % 4).float()[:, None].expand(-1, 128)
        assert torch.equal(mxtile.grouped_matmul(quantized(x, "mxfp8"), w, [m, m]), 128 * x[:, :48])


def test_the_last_step_reads_no_scale_past_its_row():
    like = quantized(torch.ones(2, 16, 2880), "mxfp4")
    followed = torch.full((2, 16, 93), 255, dtype=torch.uint8)
    scales = followed[..., 1:91].copy_(bits(like.scales))
    w = QuantizedTensor.from_parts(like.codes, scales, "mxfp4")
    assert (mxtile.matmul(torch.ones(1, 2880, dtype=BF16), w[1].mT, schedule="data_parallel") == 2880).all()
