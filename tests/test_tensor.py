import copy
import gc
import pickle
import weakref

import pytest
import torch
from conftest import guarded
from oracle import dense, raw

import mxtile
from mxtile import QuantizedTensor


def same_parts(a, b):
    pairs = [(getattr(a, part), getattr(b, part)) for part in ("codes", "scales", "zero_points", "global_scale")]
    return a.shape == b.shape and all(
        x is y is None or (x.dtype == y.dtype and torch.equal(raw(x.reshape(-1)), raw(y.reshape(-1)))) for x, y in pairs
    )


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((name, {}) for name in mxtile.FORMATS),
        ("int4", {"zero_points": True, "block": (5, 48)}),
        ("int8", {"block": (None, None)}),
    ],
    ids=str,
)
def test_packing_changes_nothing(format, options):
    q = mxtile.quantize(torch.randn(3, 150, 301), format, **options)
    packed = guarded(q).pack()
    assert same_parts(packed, q) and same_parts(packed.mT, q.mT) and same_parts(packed[1], q[1])
    assert packed.format == q.format == format
    assert torch.equal(packed.dequantize(), q.dequantize())
    for duplicate in (copy.deepcopy(packed), pickle.loads(pickle.dumps(packed))):
        assert type(duplicate) is type(packed) and same_parts(duplicate, q)


@pytest.mark.parametrize("format", mxtile.FORMATS)
@pytest.mark.parametrize("shape", [(256, 2880), (2880, 512)])
def test_packing_adds_under_five_percent(format, shape):
    q = mxtile.quantize(torch.randn(shape), format)
    assert q.pack().nbytes <= 1.05 * q.nbytes


def test_layers_keep_no_second_copy_and_free_their_own():
    gate_up, down = (mxtile.quantize(torch.randn(2, n, 64), "mxfp4") for n in (128, 64))
    originals = [weakref.ref(t) for q in (gate_up, down) for t in q.tensors()]
    experts, w = mxtile.nn.Experts(gate_up, down), down[0].pack()
    x = torch.randn(1, 64)
    experts(x, torch.zeros(1, 1, dtype=torch.long), torch.ones(1, 1))
    mxtile.linear(x, w), mxtile.matmul(x, w.mT)
    packed = [weakref.ref(q.strips) for q in (experts.down, w)]
    gc.disable()
    try:
        del gate_up, down
        assert not any(ref() is not None for ref in originals)
        del experts, w
        assert not any(ref() is not None for ref in packed)
    finally:
        gc.enable()


def test_nibble_order_and_raw_bytes():
    codes, scales = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8), torch.tensor([[128]], dtype=torch.uint8)
    for view in (torch.uint8, torch.int8, torch.float4_e2m1fn_x2):
        assert QuantizedTensor.from_parts(codes.view(view), scales, "mxfp4").dequantize().tolist() == [[1, 2, 12, -12]]
    assert QuantizedTensor.from_parts(codes, scales, "mxfp4", shape=(1, 3)).dequantize().tolist() == [[1, 2, 12]]
    assert QuantizedTensor.from_parts(codes, torch.ones(1, 1), "int4").dequantize().tolist() == [[1, 2, 7, -1]]


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int8"])
@pytest.mark.parametrize("index", [1, -1, slice(1, 3), (1, 0), torch.tensor([2, 0]), (slice(None), 1)], ids=str)
def test_indexing(format, index):
    q = mxtile.quantize(torch.randn(3, 2, 20, 40), format)
    for tensor in (q, q.pack(), q.mT):
        assert torch.equal(tensor[index].dequantize(), tensor.dequantize()[index])
    assert torch.equal(q[0, 0][2:5].dequantize(), q.dequantize()[0, 0, 2:5])
    assert torch.equal(q[0, 0][2].dequantize(), q.dequantize()[0, 0, 2])


def test_indexing_never_cuts_a_block():
    for q, index in (
        (mxtile.quantize(torch.ones(4, 4), "fp8_block"), 0),
        (mxtile.quantize(torch.ones(2, 4, 4), "int8"), (0, 0)),
    ):
        with pytest.raises(IndexError):
            q[index]


def test_global_scales_for_gate_and_up():
    q = mxtile.quantize(torch.randn(2, 6, 32), "nvfp4")
    unit = QuantizedTensor.from_parts(q.codes, q.scales, "nvfp4")
    halves = QuantizedTensor.from_parts(q.codes, q.scales, "nvfp4", global_scale=torch.tensor([[1.0, 2], [4, 8]]))
    assert torch.equal(
        halves.dequantize().double(), dense(unit) * torch.tensor([[1, 1, 1, 2, 2, 2], [4, 4, 4, 8, 8, 8]])[..., None]
    )


def test_moving_to_another_device():
    q = mxtile.quantize(torch.randn(2, 20, 64), "nvfp4").pack()
    moved = q.to("meta")
    assert q.to("cpu") is q and moved.codes.is_meta and moved.global_scale.is_meta and moved.codes.shape == (2, 20, 32)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"scales": torch.ones(5, 1)}, ValueError, r"scales for shape \[192, 192\].*\[2, 2\], got \[5, 1\]"),
        ({"scales": torch.ones(2, 2, dtype=torch.int64)}, TypeError, "scales for fp8_block"),
        ({"scales": None}, TypeError, "scales must be a torch.Tensor"),
        ({"scales": torch.ones(2, 2, device="meta")}, ValueError, "scales must be on device cpu"),
        ({"codes": torch.zeros(192, 192)}, TypeError, "codes.*float8_e4m3fn"),
        ({"shape": (192, 200)}, ValueError, "codes for shape"),
        ({"global_scale": torch.ones(5)}, ValueError, "global_scale must be"),
        (
            {"format": "int8", "block": (128, 128), "zero_points": torch.full((2, 2), 200)},
            ValueError,
            "from -128 to 127",
        ),
    ],
)
def test_parts_that_do_not_fit(arguments, error, words):
    with pytest.raises(error, match=words):
        QuantizedTensor.from_parts(
            **{
                "codes": torch.zeros(192, 192, dtype=torch.uint8),
                "scales": torch.ones(2, 2),
                "format": "fp8_block",
                **arguments,
            }
        )
