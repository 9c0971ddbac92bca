"""Products of every kind of operand against float64. MXTILE_TEST_PAIRINGS sets how many random pairings are tried."""

import os
import random

import pytest
import torch
from conftest import guarded, sized
from oracle import QUANTIZED, as_input, assert_product, dense

import mxtile
from mxtile.cpu import isa

PLAIN = [torch.float32, torch.bfloat16, torch.float16]
BLOCKS = [None] * 6 + [
    (1, 16),
    (1, 48),
    (1, 64),
    (1, 256),
    (1, None),
    (None, None),
    (32, 32),
    (3, 7),
    (None, 1),
    (1, 1),
]


def operand(rng, kind, block, flipped, asymmetric, shape):
    """Of this shape, with sizes that vary by row and along K, and stored transposed if `flipped`."""
    x = torch.randn(shape) * torch.exp2(torch.randint(-2, 3, (*shape[:-1], 1)).float())
    if rng.random() < 0.3:
        x *= torch.exp2(torch.randint(-6, 3, (-(-shape[-1] // 32),)).float()).repeat_interleave(32)[: shape[-1]]
    x = x.mT.contiguous() if flipped else x
    if kind in PLAIN:
        wider = torch.zeros(*x.shape[:-1], x.shape[-1] + 3, dtype=kind)
        stored = guarded(x.to(kind)) if rng.random() < 0.6 else wider[..., 1:-2].copy_(x)
    else:
        stored = guarded(mxtile.quantize(x, kind, block, zero_points=asymmetric and kind in ("int4", "int8")))
    return stored.mT if flipped else stored


@pytest.mark.parametrize("seed", range(int(os.environ.get("MXTILE_TEST_PAIRINGS", 36))))
def test_random_pairing(seed, kernels, monkeypatch):
    rng = random.Random(seed)
    if "MXTILE_ISA" not in os.environ and seed % 2:
        monkeypatch.setenv("MXTILE_ISA", rng.choice(isa.supported()))
    kinds = [
        (rng.choice(QUANTIZED + PLAIN * weight), rng.choice(BLOCKS), rng.random() < 0.25, rng.random() < 0.5)
        for weight in (2, 1)
    ]
    out_dtype, biased = rng.choice([torch.float32, *PLAIN]), rng.random() < 0.5
    full = [(1, 300), (rng.randint(2, 9), 4500), *((rng.randint(1, 140), rng.randint(257, 700)) for _ in range(3))]
    for m, k in sized(full, [(1 + seed, 320), (9, 150 + seed)]):
        n = rng.randint(33, sized(300, 80))
        a, w = operand(rng, *kinds[0], (m, k)), operand(rng, *kinds[1], (n, k))
        bias = torch.randn(n) if biased else None
        schedule = rng.choice(["data_parallel", "data_parallel", "split_k", "stream_k"])
        got = mxtile.matmul(a, w.mT, bias, out_dtype, schedule=schedule)
        assert_product(got, dense(a), dense(w).mT, bias)
        if isinstance(w, mxtile.QuantizedTensor):
            assert_product(
                mxtile.matmul(a, w.pack().mT, bias, out_dtype, schedule=schedule), dense(a), dense(w).mT, bias
            )


@pytest.mark.parametrize("format", mxtile.FORMATS)
def test_every_format_as_weights(format, backend):
    w, bias = mxtile.quantize(torch.randn(70, 333), format), torch.randn(70)
    layer = mxtile.nn.Linear(w, bias, input_format=None)
    for rows in sized((1, 3, 4, 11, 50), (11,)):
        x = torch.randn(rows, 333).bfloat16()
        assert_product(layer(x), x.double(), dense(w).T, bias)


@pytest.mark.parametrize("name", isa.supported())
@pytest.mark.parametrize(("inputs", "weights"), [("int8", "int8"), ("mxfp8", "mxfp4"), ("auto", "mxfp4")])
def test_each_instruction_set(name, inputs, weights, monkeypatch):
    monkeypatch.setenv("MXTILE_ISA", name)
    w = mxtile.quantize(torch.randn(100, 400), weights)
    x = torch.randn(23, 400)
    format = mxtile.get_format("int8", (1, 64)) if inputs == "auto" else inputs
    assert_product(mxtile.linear(x, w.pack(), input_format=inputs), as_input(x, format), dense(w).T)
