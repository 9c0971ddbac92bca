"""Tensors pass to and from torchao and GGUF with the values that those libraries decode."""

import gguf
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import MXTensor

import mxtile
from mxtile import exchange

MXFP4 = gguf.GGMLQuantizationType.MXFP4
ELEMENTS = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}


def values(*shape):
    return torch.randn(shape) * torch.randn(*shape[:-1], 1).mul(3).exp()


@pytest.mark.parametrize("format", ELEMENTS)
@pytest.mark.parametrize("shape", [(5, 96), (2, 3, 64)])
def test_torchao(format, shape):
    x = values(*shape)
    for swizzled in {False, len(shape) == 2}:
        theirs = MXTensor.to_mx(x, ELEMENTS[format], is_swizzled_scales=swizzled)
        q = exchange.from_torchao(theirs)
        assert q.format == format and torch.equal(q.dequantize(), theirs.dequantize(torch.float32))
    ours = mxtile.quantize(x, format, rule="ceil")
    assert torch.equal(exchange.to_torchao(ours.pack()).dequantize(torch.float32), ours.dequantize())


@pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])
def test_torchao_transposed(format):
    theirs = MXTensor.to_mx(values(6, 64), ELEMENTS[format]).t()
    q = exchange.from_torchao(theirs)
    assert q.shape == (64, 6) and torch.equal(q.dequantize(), theirs.dequantize(torch.float32))
    assert torch.equal(exchange.to_torchao(q).dequantize(torch.float32), q.dequantize())


def test_gguf_through_a_file(tmp_path):
    theirs, ours = gguf.quantize(values(3, 4, 96).numpy(), MXFP4), mxtile.quantize(values(2, 5, 64), "mxfp4")
    writer = gguf.GGUFWriter(tmp_path / "experts.gguf", "llama")
    writer.add_tensor("theirs", theirs, raw_dtype=MXFP4)
    writer.add_tensor("ours", exchange.to_gguf(ours.pack()), raw_dtype=MXFP4)
    writer.add_tensor("floats", np.ones(17, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    first, second, floats = gguf.GGUFReader(tmp_path / "experts.gguf").tensors
    q = exchange.from_gguf(first)
    assert np.array_equal(q.dequantize(), gguf.dequantize(theirs, MXFP4))
    assert np.array_equal(exchange.to_gguf(q), theirs)
    assert np.array_equal(gguf.dequantize(second.data, MXFP4), ours.dequantize())
    with pytest.raises(ValueError, match="floats must be MXFP4, got F32"):
        exchange.from_gguf(floats)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: exchange.to_gguf(mxtile.quantize(values(2, 32), "nvfp4")), "must be mxfp4"),
        (lambda: exchange.to_gguf(mxtile.quantize(values(2, 40), "mxfp4")), "whole blocks"),
        (lambda: exchange.to_gguf(mxtile.quantize(values(2, 64), "mxfp4", (1, 64))), "blocks of 32"),
        (lambda: exchange.to_gguf(mxtile.quantize(values(2, 32), "mxfp4").mT), "transposed"),
        (lambda: exchange.to_gguf(mxtile.quantize(torch.full((1, 32), torch.nan), "mxfp4")), "NaN"),
        (lambda: exchange.from_gguf(np.zeros((2, 16), np.uint8)), "17-byte blocks"),
        (lambda: exchange.from_gguf(np.zeros((2, 17))), "uint8"),
        (lambda: exchange.to_torchao(mxtile.quantize(values(2, 32), "int8")), "must be mxfp4 or"),
        (lambda: exchange.from_torchao(torch.ones(2, 32)), "MXTensor"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
