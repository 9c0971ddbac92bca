"""Every code and every bfloat16 input of every element type, against ml_dtypes and en_dtypes."""

import numpy as np
import pytest
import torch
from conftest import sized, use_backend
from oracle import QUANTIZED, TYPES, decode, dense, nibbles, raw

import mxtile
from mxtile.cpu import isa

ONE_PER_ELEMENT = list({mxtile.FORMATS[name].element: name for name in QUANTIZED}.values())
EVERY_BF16 = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)


@pytest.fixture(params=["reference", "triton", *dict.fromkeys([*isa.supported()[:2], isa.supported()[-1]])])
def everywhere(request, monkeypatch):
    if request.param in ("reference", "triton"):
        use_backend(request.param, monkeypatch)
    else:
        monkeypatch.setenv("MXTILE_ISA", request.param)


def unit_scales(format, shape):
    return torch.ones(shape).to(getattr(torch, format.scale.dtype))


def every_code(name):
    format = mxtile.get_format(name, (1, None))
    codes = torch.arange(256) % (64 if "fp6" in name else 256)
    return format, codes.to(torch.uint8)


@pytest.mark.parametrize("name", ONE_PER_ELEMENT)
def test_every_code_dequantizes(name, everywhere):
    format, codes = every_code(name)
    q = mxtile.QuantizedTensor.from_parts(codes, unit_scales(format, 1), format)
    torch.testing.assert_close(q.dequantize().double(), dense(q), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ONE_PER_ELEMENT)
@pytest.mark.parametrize("inputs", [torch.float32, torch.bfloat16])
def test_every_code_multiplies(name, inputs, kernels):
    """Each row of weights holds one code, at each place in a word in turn."""
    format, codes = every_code(name)
    rows = torch.zeros(4, 256, 4, dtype=torch.uint8)
    for place in range(4):
        rows[place, :, place] = codes
    w = mxtile.QuantizedTensor.from_parts(rows.view(1024, 4), unit_scales(format, (1024, 1)), format)
    x = 16.0 ** -torch.arange(w.shape[1]).remainder(2).expand(5, -1)
    got = mxtile.matmul(x.to(inputs), w.mT, out_dtype=torch.float32)
    torch.testing.assert_close(got.double(), x.double() @ dense(w).T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ONE_PER_ELEMENT)
def test_every_bfloat16_rounds_once_and_saturates(name, everywhere):
    format, x = mxtile.get_format(name, (1, None)), EVERY_BF16[EVERY_BF16.isfinite()]
    element = format.element.name
    q = mxtile.quantize(x, format, scales=unit_scales(format, 1))
    got = nibbles(q.codes, len(x)) if format.element.bits == 4 else raw(q.codes)
    if "int" in element:
        low, high = {"int4": (-8, 7), "int8": (-128, 127), "mxint8": (-127, 127)}[element]
        steps = 64 if element == "mxint8" else 1
        assert torch.equal(decode(element, got), (x.double() * steps).round().clamp(low, high) / steps)
    else:
        largest = decode(element, torch.arange(1 << format.element.bits).to(torch.uint8)).nan_to_num(0, 0, 0).max()
        want = x.float().clamp(-largest, largest).numpy().astype(TYPES[element]).view(np.uint8)
        assert torch.equal(got, torch.from_numpy(want))


def test_every_scale_byte(everywhere):
    ones = torch.full((256, 32), 0x38, dtype=torch.uint8)
    q = mxtile.QuantizedTensor.from_parts(ones, torch.arange(256, dtype=torch.uint8).view(256, 1), "mxfp8")
    torch.testing.assert_close(q.dequantize().double(), dense(q), rtol=0, atol=0, equal_nan=True)
    assert q.dequantize()[0, 0] == 2.0**-127


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_outputs_round_as_pytorch_casts(dtype, everywhere):
    scales = torch.cat([EVERY_BF16.float() * 1.0039, EVERY_BF16.view(torch.float16).float() * (1 + 2.0**-11)]).view(
        -1, 1
    )
    scales = sized(scales, scales[::17])
    q = mxtile.QuantizedTensor.from_parts(torch.ones_like(scales, dtype=torch.int8), scales, "int8")
    torch.testing.assert_close(q.dequantize(dtype), scales.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_every_float16_is_read_exactly(everywhere):
    halves = EVERY_BF16.view(torch.float16).view(-1, 1)[:: sized(1, 17)]
    q = mxtile.QuantizedTensor.from_parts(torch.ones_like(halves, dtype=torch.int8), halves, "int8")
    torch.testing.assert_close(q.dequantize(), halves.float(), rtol=0, atol=0, equal_nan=True)
