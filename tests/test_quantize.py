import math

import pytest
import torch
from conftest import at_page_end, guarded, sized
from oracle import QUANTIZED, dense, raw
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

import mxtile

TORCHAO = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}


def block_of(*values, size=32):
    return torch.tensor([[*values, *[0.0] * (size - len(values))]])


def varied(*shape):
    return torch.randn(shape) * torch.exp2(torch.randint(-20, 20, (*shape[:-1], 1)).float())


@pytest.mark.parametrize("format", TORCHAO)
@pytest.mark.parametrize(
    ("rule", "mode"), [("floor", ScaleCalculationMode.FLOOR), ("ceil", ScaleCalculationMode.RCEIL)]
)
def test_mx_bytes_equal_torchaos(format, rule, mode, backend):
    x = varied(200, 128).bfloat16()
    scales, codes = to_mx(x, TORCHAO[format], 32, mode)
    q = mxtile.quantize(x, format, rule=rule)
    assert torch.equal(raw(q.scales), raw(scales))
    assert torch.equal(raw(q.codes), raw(codes))
    assert torch.equal(mxtile.QuantizedTensor.from_parts(codes, scales, format).dequantize(), q.dequantize())


CASES = [
    *((format, {}) for format in QUANTIZED),
    *(
        ("mxfp4", {"rule": rule, "rounding": rounding})
        for rule, rounding in [("mse", "nearest"), ("ceil", "away"), ("floor", "floor")]
    ),
    *(("int8", {"block": block}) for block in [(1, 128), (1, 17), (1, 1), (None, None), (None, 1), (2, 48)]),
    ("mxfp8", {"rule": "mse"}),
    ("mxint8", {"rule": "ceil", "block": (1, 256)}),
    ("mxfp4", {"block": (1, 7)}),
    ("mxfp4", {"block": (32, 32), "rule": "mse"}),
    ("nvfp4", {"block": (16, 16)}),
    ("int4", {"zero_points": True}),
    ("int8", {"zero_points": True, "block": (1, 16), "scale_dtype": torch.float16}),
    ("int8", {"zero_points": True, "block": (8, 40)}),
    ("int4", {"scale_dtype": torch.bfloat16}),
    ("fp8_block", {"scale_dtype": torch.float8_e8m0fnu, "rule": "ceil"}),
]


def assert_same_as_reference(x, format, options, monkeypatch):
    q = mxtile.quantize(at_page_end(x), format, **options)
    values = guarded(q).dequantize(x.dtype)
    if x.dtype == torch.float32:
        torch.testing.assert_close(values, dense(q).float(), rtol=2e-7, atol=1e-44, equal_nan=True)
    monkeypatch.setenv("MXTILE_BACKEND", "reference")
    want = mxtile.quantize(x, format, **options)
    for ours, theirs in zip(q.tensors(), want.tensors(), strict=True):
        assert torch.equal(raw(ours.reshape(-1)), raw(theirs.reshape(-1)))
    torch.testing.assert_close(values, want.dequantize(x.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("format", "options"), CASES, ids=str)
def test_back_ends_give_the_same_bytes(format, options, monkeypatch, kernels):
    x = varied(2, 133, 301)
    x[0, 1], x[0, 2, 5], x[1, 130, 300], x[1, 3], x[1, 4] = (
        0,
        math.nan,
        -math.inf,
        x[1, 3].sign() * 1e-39,
        x[1, 4].sign() * 3e38,
    )
    assert_same_as_reference(x, format, options, monkeypatch)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("format", "options"), CASES, ids=str)
def test_every_16_bit_value(format, options, dtype, monkeypatch):
    """In order, then among values of nearly their own size, then among those of any size."""
    every = torch.arange(1 << 16)
    orders = [(every + spread * torch.rand(1 << 16)).argsort() for spread in (0, 1 << 9, 1 << 12, 1 << 16)]
    x = torch.cat(orders).to(torch.int16).view(dtype)
    assert_same_as_reference(x[: 60 * 4369].view(60, -1), format, options, monkeypatch)


@pytest.mark.parametrize(("format", "options"), CASES, ids=str)
def test_values_come_back_near(format, options):
    x = torch.randn(64, 256)
    limit = 0.3 if "4" in format or format == "hif8" else 0.08 if format.endswith(("m2", "6")) else 0.05
    assert ((mxtile.quantize(x, format, **options).dequantize() - x).norm(dim=1) < limit * x.norm(dim=1)).all()


@pytest.mark.parametrize(("format", "largest"), [("int8", 127), ("int4", 7), ("fp8", 448), ("hif8", 32768)])
def test_float_scales(format, largest, backend):
    x = torch.randn(5, 100)
    assert torch.equal(mxtile.quantize(x, format).scales, x.abs().amax(1, keepdim=True) / largest)


def test_nvfp4_has_a_global_scale_for_each_matrix(backend):
    x = varied(3, 8, 64)
    q = mxtile.quantize(x, "nvfp4")
    assert torch.equal(q.global_scale, x.abs().amax((1, 2)) / 2688)
    assert torch.equal(q.scales.float().amax((1, 2)), torch.full((3,), 448.0))


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "mxint8"])
def test_mse_is_the_best_neighbour(format, backend):
    x = torch.randn(500, 32)
    floor = raw(mxtile.quantize(x, format).scales)

    def error(**options):
        return (dense(mxtile.quantize(x, format, **options)) - x).square().sum(1)

    best = torch.stack([error(scales=floor - 1 + i) for i in range(3)]).amin(0)
    torch.testing.assert_close(error(rule="mse"), best, rtol=1e-6, atol=0)
    assert (best < error()).any()


def test_zero_blocks_stay_zero(backend):
    x = torch.stack([torch.zeros(32), torch.ones(32)])
    for format in QUANTIZED:
        torch.testing.assert_close(mxtile.quantize(x, format).dequantize(), x, atol=0, rtol=1e-6)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "nvfp4", "int8"])
def test_a_bad_value_spoils_its_block_only(format, bad, backend):
    x = torch.ones(32, 96)
    x[range(32), range(32, 64)] = bad
    q = mxtile.quantize(x, format, (1, 32))
    assert q.dequantize()[:, 32:64].isnan().all()
    torch.testing.assert_close(q.dequantize()[:, [*range(32), *range(64, 96)]], torch.ones(32, 64))
    assert format[:2] != "mx" or (raw(q.scales)[:, 1] == 255).all()


def test_fp4_roundings(backend):
    x = block_of(6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.25, -1.2, -5)
    for rounding, want in {
        "nearest": [6, 0, 1, 1, 2, 2, 4, 4, 0, -1, -4],
        "away": [6, 0.5, 1, 1.5, 2, 3, 4, 6, -0.5, -1, -6],
        "floor": [6, 0, 0.5, 1, 1.5, 2, 3, 4, -0.5, -1.5, -6],
    }.items():
        assert mxtile.quantize(x, "mxfp4", rounding=rounding).dequantize()[0, :11].tolist() == want


def test_fp8_rounds_once(backend):
    q = mxtile.quantize(block_of(1.0625, 1.0625 + 2**-23), "fp8", scales=1.0)
    assert q.dequantize()[0, :2].tolist() == [1, 1.125]


def test_overflow_saturates(backend):
    assert [mxtile.quantize(block_of(500), "mxfp8", rule=rule).dequantize()[0, 0] for rule in ("floor", "ceil")] == [
        448,
        512,
    ]


def test_a_tiny_scale_stays_finite(backend):
    values = mxtile.quantize(torch.tensor([[1e-38, 0]]), "int8").dequantize()
    assert abs(values[0, 0] - 1e-38) <= 1e-40 and values[0, 1] == 0


def test_static_scales_offsets_and_smoothing(backend):
    x, smooth = torch.randn(4, 40) * 5, torch.rand(40) + 0.5
    q = mxtile.quantize(x, "int8", (None, None), scales=0.05, zero_points=torch.tensor([[3]]), smooth=smooth)
    assert torch.equal(q.codes, ((x * smooth / torch.tensor(0.05)).round() + 3).clamp(-128, 127).to(torch.int8))


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_bad_value_spoils_a_given_scale(bad, backend):
    x = torch.ones(3, 70)
    x[1, 69] = bad
    assert mxtile.quantize(x, "fp8", scales=0.5).scales.isnan().flatten().tolist() == [False, True, False]


def test_one_scale_for_each_tall_matrix(backend):
    x = varied(2, 300, 70)
    q = mxtile.quantize(x, "int8", (None, None))
    assert torch.equal(q.scales, x.abs().amax((1, 2), keepdim=True) / 127)
    assert torch.equal(q.codes, (x / q.scales).round().to(torch.int8))


def test_zero_points_use_the_whole_range(kernels):
    x = torch.rand(8, 256)
    errors = [(mxtile.quantize(x, "int4", zero_points=z).dequantize() - x).abs().max() for z in (False, True)]
    assert errors[1] <= 1 / 30 < errors[0]


def test_another_axis(kernels):
    x = torch.randn(3, 70, 20)
    q = mxtile.quantize(x, "mxfp4", axis=1)
    assert q.shape == x.shape and q.scales.shape == (3, 3, 20)
    assert torch.equal(q.dequantize(), mxtile.quantize(x.mT.contiguous(), "mxfp4").dequantize().mT)


@pytest.mark.parametrize("shape", [(70,), (0, 64), (3, 0), (0, 2, 32), (2, 3, 1, 33), (1, 200_001)])
@pytest.mark.parametrize("format", ["mxfp4", "int8", "nvfp4", "fp8_block"])
def test_any_shape(shape, format, backend):
    shape = sized(shape, tuple(min(size, 3001) for size in shape))
    q = mxtile.quantize(torch.full(shape, 3.0), format)
    assert q.shape == shape
    torch.testing.assert_close(q.pack().dequantize(), torch.full(shape, 3.0))


def test_inputs_are_left_alone(backend):
    x = torch.randn(64, 130)[:, ::2]
    before = x.clone()
    for format in ("nvfp4", "fp8_block", "fp32"):
        assert torch.equal(mxtile.quantize(x, format).dequantize(), mxtile.quantize(before, format).dequantize())
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"format": "mxfp5"}, ValueError, "unknown format 'mxfp5'"),
        ({"format": 4}, TypeError, "format must be"),
        ({"x": torch.ones(4, 32, dtype=torch.int64)}, TypeError, "x's dtype.*int64"),
        ({"x": [1.0]}, TypeError, "x must be a torch.Tensor"),
        ({"x": torch.tensor(1.0)}, ValueError, "at least one axis"),
        ({"block": 32}, ValueError, "block must be"),
        ({"block": (0, 32)}, ValueError, "block must be"),
        ({"rule": "round"}, ValueError, "rule must be"),
        ({"format": "int8", "rule": "ceil"}, ValueError, "power-of-two"),
        ({"format": "mxfp8", "rounding": "away"}, ValueError, "FP4 only"),
        ({"zero_points": True}, ValueError, "only int4 and int8"),
        ({"scales": torch.ones(4, 1)}, TypeError, "scales for mxfp4"),
        ({"format": "int8", "scales": torch.ones(3, 1)}, ValueError, r"must have shape \[4, 1\]"),
        ({"smooth": torch.ones(5)}, ValueError, "smooth must broadcast"),
        ({"axis": 2}, ValueError, "axis must be"),
        ({"global_scale": 2.0}, ValueError, "global_scale needs"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        mxtile.quantize(**{"x": torch.ones(4, 32), "format": "mxfp4", **arguments})
