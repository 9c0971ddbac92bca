"""Each instruction set against the reference in float64. This needs only PyTorch, so it also runs under an emulator.

Every format is tried on the best instruction set, or on the one that MXTILE_ISA names.
"""

import os
import re
from contextlib import contextmanager

import pytest
import torch
from conftest import guarded

import mxtile
from mxtile.cpu import isa, machine
from mxtile.cpu.jit import compiler
from mxtile.cpu.kernels import dequantize, mainloop, pairing, quantize
from mxtile.formats.elements import BF16, E2M1, E8M0, FP32, INT8
from mxtile.formats.strips import Encoding
from mxtile.tensor.dtypes import FLOAT_FORMATS


@pytest.fixture(params=[isa.current().name] if "MXTILE_ISA" in os.environ else isa.supported())
def each_isa(request, monkeypatch):
    monkeypatch.setenv("MXTILE_ISA", request.param)


@contextmanager
def reference():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MXTILE_BACKEND", "reference")
        yield


def wide(q):
    with reference():
        return q.double() if isinstance(q, torch.Tensor) else q.dequantize(torch.float64)


def assert_product(a, w):
    got, a, w = mxtile.matmul(a, w.mT, out_dtype=torch.float32), wide(a), wide(w)
    assert ((got - a @ w.T).abs() <= 3e-6 * (a.abs() @ w.abs().T)).all()


def extremes(rows, values, k=384):
    """Rows of each value alone, then rows that mix them."""
    values = torch.tensor(values)
    return torch.cat([values[:, None].expand(-1, k), values[torch.randint(len(values), (rows, k))]])


@pytest.mark.parametrize("weights", ["int8", "mxfp4", "int4"])
def test_the_largest_products_neither_saturate_nor_wrap(each_isa, weights):
    make = mxtile.QuantizedTensor.from_parts
    if weights == "int8":
        w = make(extremes(68, [-128, 127]).to(torch.int8), torch.ones(70, 1), "int8")
    elif weights == "mxfp4":
        w = make(extremes(68, [0x77, 0xFF], 192).byte(), torch.randint(124, 128, (70, 12)).byte(), "mxfp4")
    else:
        zeros = extremes(68, [7, -8], 3)
        w = make(extremes(68, [0x88, 0x77], 192).byte(), torch.ones(70, 3), "int4", zero_points=zeros)
    for rows in (0, 9):
        a = make(extremes(rows, [-128, 127]).to(torch.int8), torch.ones(rows + 2, 6), "int8", (1, 64))
        assert torch.equal(mxtile.matmul(a, w.pack().mT).double(), wide(a) @ wide(w).T)


@pytest.mark.parametrize("format", mxtile.FORMATS)
def test_every_format(format):
    values = torch.randn(70, 333) * torch.exp2(torch.randint(-3, 3, (70, 1)).float())
    w = mxtile.quantize(guarded(values), format)
    with reference():
        assert torch.equal(wide(w), wide(mxtile.quantize(values, format)))
    assert torch.equal(w.dequantize(), wide(w).float())
    for rows in (1, 2, 3, 4, 5, 12):
        x = torch.randn(rows, 333).bfloat16()
        assert_product(guarded(mxtile.quantize(x, "int8", (1, 64)) if w.format.element.unit else x), guarded(w))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp6_e3m2", "mxfp6", "hif8"])
def test_every_code_in_a_product(format):
    """Each row has one code among zeros, so that its NaN or infinity shows alone."""
    codes = torch.zeros(256, 32, dtype=torch.uint8).scatter(
        1, torch.randint(32, (256, 1)), torch.arange(256).byte()[:, None]
    )
    scales = torch.ones(256, 1) if format == "hif8" else torch.randint(100, 150, (256, 1)).byte()
    w = mxtile.QuantizedTensor.from_parts(codes, scales, format)
    for rows in (1, 12):
        got = mxtile.linear(torch.ones(rows, 32).bfloat16(), w.pack(), input_format=None)
        torch.testing.assert_close(got.double(), wide(w).sum(1).expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("input_format", ["auto", None])
def test_a_moe_layer(input_format):
    weights = [mxtile.quantize(torch.randn(5, n, k) / 10, "mxfp4") for n, k in ((144, 200), (200, 72))]
    arguments = *weights, torch.randn(5, 144), None, mxtile.SwiGLU(1.702, 7.0, 1.0, True), input_format
    batch = torch.randn(37, 200).bfloat16(), *mxtile.route(torch.randn(37, 5), 2)
    with reference():
        want = mxtile.moe(*batch, *arguments).double()
    layer = mxtile.nn.Experts(*arguments)
    got = layer(*batch)
    assert ((got - want).norm(dim=1) < 5e-3 * want.norm(dim=1)).all()
    assert torch.equal(layer(*(t[5:6] for t in batch)), got[5:6])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_attention(dtype):
    q, k, v = (guarded(torch.randn(1, heads, tokens, 48).to(dtype)) for heads, tokens in ((6, 11), (2, 300), (2, 300)))
    with reference():
        want = mxtile.attention(q.float(), k.float(), v.float(), window=270)
    got = mxtile.attention(q, k, v, window=270)
    assert ((got - want).norm(dim=-1) < 8e-3 * want.norm(dim=-1)).all()
    assert torch.equal(mxtile.attention(q[:, :, -1:], k, v, window=270), got[:, :, -1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_float_weights_that_are_read_by_rows(dtype):
    x, w = guarded(torch.randn(11, 2500).to(dtype)), mxtile.quantize(torch.randn(70, 2500), FLOAT_FORMATS[dtype])
    assert_product(x, guarded(w))
    assert torch.equal(mxtile.linear(x[4:5], w), mxtile.linear(x, w)[4:5])


def test_massive_inputs(each_isa):
    x, w = torch.randn(7, 200), mxtile.quantize(torch.randn(40, 200), "mxfp4")
    x[::2, [3, 4, 199]] = 1e4
    with reference():
        want = mxtile.linear(x, w)
    torch.testing.assert_close(mxtile.linear(x, w.pack()), want, rtol=1e-5, atol=0.02)


def named(name):
    return next(each for each in (*isa.X86, *isa.ARM) if each.name == name)


def assembly(emitter, chosen, *constants):
    if chosen in isa.X86 and not machine.IS_X86:
        pytest.skip("LLVM for Arm is built without x86")
    target = compiler.target(chosen.features, f"{'x86_64' if chosen in isa.X86 else 'aarch64'}-unknown-linux-gnu")
    return target.emit_assembly(compiler.optimize(compiler.emit(emitter, chosen, *constants), target))


@pytest.mark.parametrize(
    ("name", "inputs", "wanted", "banned"),
    [
        ("avx2", "int8", "vpmaddubsw", "zmm|vpdpbusd"),
        ("avx_vnni", "int8", "vpdpbusd", "zmm"),
        ("avx512bw", "int8", "vpmaddubsw.*zmm", "vpdpbusd|vpermb"),
        ("avx512_bf16", "bf16", "vdpbf16ps", "vpdpbusd"),
        ("neon", "int8", r"sdot.*\.4b\[", "smmla"),
        ("neon_i8mm", "int8", "smmla", "sdot"),
        ("neon_bf16", "bf16", "bfdot", "sdot"),
    ],
)
def test_code_for_any_processor_has_its_dot_and_nothing_newer(name, inputs, wanted, banned):
    a = Encoding(INT8, FP32, 64) if inputs == "int8" else Encoding(BF16)
    pair = pairing.pair(named(name), a, Encoding(E2M1, E8M0, 32), 4096)
    code = assembly(mainloop.multiply, named(name), pair, False, 16)
    assert re.search(wanted, code) and not re.search(banned, code)


@pytest.mark.parametrize("name", ["avx512bw", "avx512_bf16", "neon"])
@pytest.mark.parametrize("format", ["mxfp4", "mxfp8", "nvfp4", "int4", "hif8"])
def test_conversions_for_any_processor_call_no_library(name, format):
    """The loader links memcpy and its like, and nothing else."""
    encoding = mxtile.QuantizedTensor.empty(mxtile.get_format(format), (2, 256), "meta").encoding
    code = assembly(quantize.quantize, named(name), BF16, encoding, quantize.Recipe())
    code += assembly(dequantize.dequantize, named(name), encoding, BF16)
    assert not re.search(r"\b(__\w+|round\w*f|rintf|fmaf)\b", code)


def test_the_choice_follows_what_is_allowed(monkeypatch):
    every = {feature for each in isa.INSTRUCTION_SETS.values() for feature in each.features}
    *_, second, best = isa.INSTRUCTION_SETS.values()
    monkeypatch.delenv("MXTILE_ISA", raising=False)
    try:
        for features, chosen in ((every | {"amx-int8", "amx-tile"}, best), (every - {best.features[-1]}, second)):
            monkeypatch.setattr(machine, "features", lambda features=features: frozenset(features))
            isa.supported.cache_clear(), isa._best.cache_clear()
            assert isa.current() is chosen
    finally:
        isa.supported.cache_clear(), isa._best.cache_clear()
    monkeypatch.setenv("MXTILE_ISA", "amx")
    with pytest.raises(ValueError, match="MXTILE_ISA must be one of portable"):
        isa.current()


@pytest.mark.parametrize("lowest", [0, 3, 5, 8, 120, 128, 129, 200])
def test_folding_holds_at_any_scale(lowest):
    """Scales four apart fold or not by their size. The inputs bring the products back into float32's range."""
    codes, scales = torch.randint(256, (64, 128)).byte(), torch.randint(lowest, lowest + 4, (64, 8)).byte()
    codes[:, :16], codes[5] = 0, 0
    w = mxtile.QuantizedTensor.from_parts(codes, scales, "mxfp4")
    a = mxtile.quantize(torch.randn(9, 256) * 2.0 ** (100 - lowest), "int8", (1, 64))
    assert_product(a, w.pack())
