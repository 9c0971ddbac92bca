"""Calls that are nearly right: each gives the reference's answer, or the same clear error from both back ends.

MXTILE_TEST_CASES sets how many are tried for each function.
"""

import math
import os

import pytest
import torch
from hypothesis import given, note, settings
from hypothesis import strategies as st

import mxtile
from mxtile.schedule import Schedule

CASES = int(os.environ.get("MXTILE_TEST_CASES", 150))
SIZES = [1, 2, 3, 0, 5, 17, 33, 64, 70, 130]
# Each pairing compiles its own kernels, so a short run keeps to a few.
FORMATS = ["mxfp4", "int8", "fp8_block", "nvfp4", "int4"][: 5 if CASES > 1000 else 1]
DTYPES = [torch.float32, torch.bfloat16][: 2 if CASES > 1000 else 1]
ACTIVATIONS = [mxtile.SwiGLU(), mxtile.ReLU2()]
JUNK = [
    None,
    True,
    -1,
    0,
    3,
    2**70,
    1.5,
    math.nan,
    "",
    "int8",
    "auto",
    b"x",
    (),
    (1,),
    (0, 0),
    (2, 2),
    [1, 2],
    {},
    {"a": 1},
]
JUNK += [torch.float64, torch.int32, object(), Schedule(edge_n=(9, 5)), Schedule(order="resident_a"), mxtile.SwiGLU]
SPOILERS = [
    lambda t: t[None],
    lambda t: t[..., 1:],
    lambda t: t[:0],
    lambda t: t.flatten(),
    lambda t: t.sum(),
    lambda t: t.mT,
    lambda t: t.double(),
    lambda t: t.long(),
    lambda t: t.bool(),
    lambda t: t.to(torch.complex64),
    lambda t: t.to("meta"),
    lambda t: t.to_sparse(),
    lambda t: t.numpy(),
    lambda t: t.tolist(),
    lambda t: t + 200,
    lambda t: -t,
    lambda t: torch._neg_view(-t),
    lambda t: torch.stack([t, t], -1)[..., 0],
    lambda t: t[:1].expand(t.shape),
    lambda t: t.clone().requires_grad_(),
    lambda t: t.pack(),
]


class Maker:
    def __init__(self, data):
        self.data = data

    def pick(self, options):
        return options[self.data.draw(st.integers(0, len(options) - 1))]

    def sizes(self, count):
        return [self.pick(SIZES) for _ in range(count)]

    def floats(self, *shape):
        return torch.randn(shape).to(self.pick(DTYPES))

    def weights(self, *shape):
        q = mxtile.quantize(torch.randn(shape), self.pick(FORMATS))
        return self.pick([q.pack, q.unpack])()

    def operand(self, *shape):
        return self.pick([self.floats, self.weights])(*shape)

    def maybe(self, value):
        return self.pick([None, value])

    def spoil(self, arguments):
        for _ in range(self.pick([0, 1, 1, 2])):
            name, spoiler = self.pick(list(arguments)), self.pick(SPOILERS + JUNK)
            try:
                arguments[name] = spoiler(arguments[name]) if spoiler in SPOILERS else spoiler
            except Exception:
                continue
        return arguments


def quantize(m):
    x, format = m.floats(*m.sizes(m.pick([2, 1, 3]))), m.pick(FORMATS)
    block, flags = m.pick([None, (1, None), (2, 3)]), {"rule": "floor", "rounding": "nearest", "axis": m.pick([-1, -2])}
    unset = dict.fromkeys(["scales", "scale_dtype", "zero_points", "global_scale"])
    return {"x": x, "format": format, "block": block, "smooth": m.maybe(torch.rand(x.shape[-1])), **flags, **unset}


def from_parts(m):
    q = m.weights(*m.sizes(m.pick([2, 1, 3])))
    parts = {name: getattr(q, name) for name in ("codes", "scales", "format", "zero_points", "global_scale", "shape")}
    return parts | {"block": None}


def matmul(m):
    (rows, n, k), lead = m.sizes(3), m.pick([(), (), (2,), (1,)])
    return {
        "a": m.operand(*m.pick([(), (2,)]), rows, k),
        "b": m.weights(*lead, n, k).mT,
        "bias": m.maybe(torch.randn(n)),
        "schedule": m.pick(["auto", "split_k", "stream_k"]),
        **dict.fromkeys(["out_dtype", "out_format", "precision", "accumulate_into", "partial_k", "out_options"]),
    }


def linear(m):
    rows, n, k = m.sizes(3)
    return {"x": m.floats(rows, k), "w": m.weights(n, k), "bias": m.maybe(m.floats(n)), "input_format": "auto"}


def grouped_matmul(m):
    (n, k), counts = m.sizes(2), m.sizes(m.pick([1, 3]))
    a, w = m.floats(sum(counts) + m.pick([0, 2]), k), m.weights(len(counts), 2 * n, k)
    unset = dict.fromkeys(["offsets", "bias", "out_dtype"])
    return {"a": a, "w": w, "counts": torch.tensor(counts), "activation": m.maybe(ACTIVATIONS[0]), **unset}


def dequant_swiglu(m):
    rows, n = m.sizes(2)
    scales = {"row_scales": m.maybe(torch.rand(rows)), "column_scales": torch.rand(2 * n)}
    return {"acc": m.floats(rows, 2 * n), **scales, "bias": None, "activation": ACTIVATIONS[0], "counts": None}


def moe(m):
    (tokens, hidden, inter), experts, top_k = m.sizes(3), m.pick([1, 3]), m.pick([1, 2, 0])
    activation = m.pick(ACTIVATIONS)
    return {
        "x": m.floats(tokens, hidden),
        "ids": torch.randint(-1, experts + 1, (tokens, top_k)),
        "weights": torch.rand(tokens, top_k),
        "gate_up": m.weights(experts, inter * (1 + activation.gated), hidden),
        "down": m.weights(experts, hidden, inter),
        "gate_up_bias": None,
        "down_bias": m.maybe(torch.randn(experts, hidden)),
        "activation": activation,
        "input_format": "auto",
        "schedule": "auto",
    }


def route(m):
    options = {"scoring": "sigmoid", "groups": 2, "top_groups": 1, "group_top_k": 1, "scale": 2.0, "renormalize": True}
    return {"logits": m.floats(m.pick(SIZES), 8), "top_k": 2, "correction_bias": m.maybe(torch.rand(8)), **options}


def outcome(function, arguments, backend):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MXTILE_BACKEND", backend)
        try:
            result = function(**arguments)
        except (TypeError, ValueError) as error:
            assert any(word in str(error) for word in ("must", "need", "meaning", "cannot", "give", "FP4", "could"))
            return None
        result = result[1] if isinstance(result, tuple) else result
        return result.dequantize() if isinstance(result, mxtile.QuantizedTensor) else result


@pytest.mark.parametrize("make", [quantize, from_parts, matmul, linear, grouped_matmul, dequant_swiglu, moe, route])
@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=CASES)
@given(data=st.data())
def test_the_right_answer_or_a_clear_error(make, data):
    torch.manual_seed(0)
    maker = Maker(data)
    arguments = maker.spoil(make(maker))
    note({name: repr(getattr(value, "shape", value))[:80] for name, value in arguments.items()})
    function = getattr(mxtile.QuantizedTensor if make is from_parts else mxtile, make.__name__)
    got, want = (outcome(function, arguments, backend) for backend in ("cpu", "reference"))
    if want is None:
        assert got is None
    elif not want.is_meta and not (got is None and isinstance(arguments.get("schedule"), Schedule)):
        # Only the reference takes meta tensors, and it ignores schedules.
        size = want.detach().double().nan_to_num(0, 0, 0).abs().max() if want.numel() else 0
        torch.testing.assert_close(got, want, rtol=0, atol=0.02 * float(size) + 1e-5, equal_nan=True)
