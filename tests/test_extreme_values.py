"""Values that are far larger than their neighbours, or than their type can hold on the way."""

import oracle
import pytest
import torch

import mxtile
from mxtile.formats.presets import AUTO_INT8
from mxtile.nn import Experts

CHANNELS = {
    "apart": [7, 900, 1500],
    "adjacent": [64, 65, 66, 67, 68, 69, 70, 71],
    "in the short last block": [2047, 2060, 2079],
}


@pytest.fixture(params=["cpu", "reference"])
def cpu_backend(request, monkeypatch):
    monkeypatch.setenv("MXTILE_BACKEND", request.param)


def with_massive(rows, k, channels):
    """Each row has its own size of massive value, from barely so to enormous, and they differ within a row too."""
    x = torch.randn(rows, k)
    sizes = torch.logspace(0.7, 7, rows)[:, None] * torch.logspace(0, 1, len(channels))
    x[:, channels] = sizes * torch.randn(rows, len(channels)).sign()
    return x


@pytest.mark.parametrize("channels", CHANNELS.values(), ids=CHANNELS)
@pytest.mark.parametrize("format", ["mxfp4", "int8", "int4"])
def test_massive_inputs_keep_their_neighbours(cpu_backend, format, channels):
    w = torch.randn(320, 2080) / 45
    w[:, channels] = 0
    q = mxtile.quantize(w, format)
    x = with_massive(70, 2080, channels)
    for weights in (q, q.pack()):
        oracle.assert_rows_close(mxtile.linear(x, weights), x.double() @ oracle.dense(q).T, 0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("format", "options"),
    [("mxfp4", {}), ("nvfp4", {}), ("mxfp6", {}), ("mxint8", {}), ("int8", {}), ("int4", {"zero_points": True})],
)
def test_massive_inputs_are_multiplied_as_they_are(format, options, dtype):
    q = mxtile.quantize(torch.randn(90, 4500), format, **options)
    x = with_massive(20, 4500, [0, 63, 2200, 2201, 4499]).to(dtype)
    x[3] *= torch.rand(4500) < 0.05  # blocks in which every value that is not zero counts as massive
    for weights in (q, q.pack()):
        got = mxtile.linear(x, weights)
        oracle.assert_product(got, oracle.as_input(x, AUTO_INT8), oracle.dense(q).T)
        assert all(torch.equal(mxtile.linear(x[row : row + 1], weights)[0], got[row]) for row in (0, 3, 19))


def test_a_massive_intermediate_keeps_its_neighbours(cpu_backend):
    gate_up, down = torch.randn(3, 1024, 256) / 16, torch.randn(3, 256, 512) / 22
    bias = torch.zeros(3, 1024)
    bias[:, [300, 512 + 300]] = 200.0
    down[..., 300] = 0
    matrices = [mxtile.quantize(w, "mxfp4") for w in (gate_up, down)]
    x = torch.randn(40, 256)
    ids, weights = mxtile.route(torch.randn(40, 3), 2)
    got = Experts(*matrices, gate_up_bias=bias, input_format=(None, "auto"))(x, ids, weights)
    oracle.assert_rows_close(got, oracle.moe(x, ids, weights, *matrices, biases=(bias, None)), 0.02)


def test_a_float16_route_may_overflow_before_its_weight_applies(cpu_backend):
    gate_up = mxtile.quantize(torch.randn(2, 128, 64) / 8, "mxfp8")
    down = mxtile.quantize(torch.randn(2, 64, 64) * 3e4, "mxfp8")
    x = torch.randn(9, 64).half()
    ids = torch.tensor([[0, 1]]).expand(9, 2)
    weights = torch.full((9, 2), 0.01)
    assert oracle.moe(x, ids[:, :1], weights[:, :1] * 100, gate_up, down).abs().max() > 65504
    oracle.assert_rows_close(Experts(gate_up, down)(x, ids, weights), oracle.moe(x, ids, weights, gate_up, down), 1e-3)


@pytest.mark.parametrize("block", [16, 32, 48, 64, 128, 256])
def test_mse_scales_of_a_short_last_block(monkeypatch, block):
    inputs = [torch.randn(64, 2 * block + rest) for rest in (2, block // 2 + 6, block - 2)]
    got = [mxtile.quantize(x, "mxfp4", block=(1, block), rule="mse") for x in inputs]
    monkeypatch.setenv("MXTILE_BACKEND", "reference")
    for x, q in zip(inputs, got):
        assert torch.equal(q.dequantize(), mxtile.quantize(x, "mxfp4", block=(1, block), rule="mse").dequantize())
