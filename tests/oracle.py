"""The right answers in float64, worked out with ml_dtypes and en_dtypes and none of mxtile's arithmetic."""

import en_dtypes
import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

import mxtile

TYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e1m2": en_dtypes.float4_e1m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "hif8": en_dtypes.hifloat8,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "int4": ml_dtypes.int4,
    "int8": np.int8,
    "mxint8": np.int8,
}
QUANTIZED = [name for name, format in mxtile.FORMATS.items() if format.scale]


def raw(t):
    return t.contiguous().view(torch.uint8)


def decode(element, codes):
    """Of codes held one to a byte."""
    if element not in TYPES:
        return codes.double()
    with np.errstate(invalid="ignore"):
        values = raw(codes).numpy().view(TYPES[element]).astype(np.float32).astype(np.float64)
    return torch.from_numpy(values) / (64 if element == "mxint8" else 1)


def nibbles(codes, count):
    return torch.stack([codes % 16, codes // 16], -1).flatten(-2)[..., :count]


def dense(q, scaled=True):
    if isinstance(q, torch.Tensor):
        return q.detach().double()
    if q.transposed:
        return dense(q.mT, scaled).mT
    format, shape = q.format, q.shape
    x = decode(format.element.name, nibbles(q.codes, shape[-1]) if format.element.bits == 4 else q.codes)
    if format.scale is None:
        return x
    x = torch.atleast_2d(x)
    row, column = (torch.arange(n) // (size or max(n, 1)) for n, size in zip(x.shape[-2:], format.block))

    def each(grid):
        return torch.atleast_2d(grid)[..., row, :][..., column]

    if q.zero_points is not None:
        x = x - each(q.zero_points)
    if scaled:
        x = x * each(decode(format.scale.name, q.scales))
        if (overall := q.global_scale) is not None:
            sections = overall if overall.ndim == x.ndim - 1 else overall.unsqueeze(-1)
            x = x * sections.repeat_interleave(x.shape[-2] // sections.shape[-1], -1).unsqueeze(-1)
    return x.view(shape)


def _ninth_largest(block):
    return F.pad(block.abs(), (0, 9)).sort(descending=True).values[..., 8:9]


def as_input(x, format):
    """The values that a product multiplies once it has quantized each row of x."""
    if format is None or not len(x):
        return x.double()
    format = mxtile.get_format(format)
    if format.name == "auto":
        massive = torch.cat([block.abs() > 12 * _ninth_largest(block) for block in x.float().split(64, -1)], -1)
        return torch.where(massive, x.double(), as_input(x.masked_fill(massive, 0), mxtile.get_format("int8", (1, 64))))
    block = (1, format.block[1]) if format.scale else None
    return dense(mxtile.quantize(x.unsqueeze(-2), format, block)).squeeze(-2)


def assert_product(got, a, b, bias=None):
    """Value by value: within float32 accumulation error of a @ b, then one rounding."""
    want, size = a @ b, a.abs() @ b.abs()
    if bias is not None:
        want, size = want + bias.double(), size + bias.double().abs()
    assert got.shape == want.shape
    kind = torch.finfo(got.dtype)
    allowed = (
        2e-6 * size
        + kind.eps * 0.501 * want.abs()
        + kind.smallest_normal * (kind.eps if got.dtype == torch.half else 1)
    )
    wrong = ~((got.double() - want).abs() <= allowed)
    assert not wrong.any(), f"{int(wrong.sum())} of {wrong.numel()} wrong, first at {wrong.nonzero()[0].tolist()}"


def assert_rows_close(got, want, tolerance):
    assert got.shape == want.shape
    error, size = (got.double() - want.double()).norm(dim=-1), want.double().norm(dim=-1)
    assert (error <= tolerance * size).all(), f"worst row is off by {(error / size).nan_to_num(0).max():.3g}"


def silu_mul(sums):
    gate, up = sums.chunk(2, -1)
    return F.silu(gate) * up


def gpt_oss(sums):
    gate, up = sums[..., ::2].clamp(max=7), sums[..., 1::2].clamp(-7, 7)
    return gate * torch.sigmoid(1.702 * gate) * (up + 1)


def moe(x, ids, weights, gate_up, down, biases=(None, None), activation=silu_mul, formats=(None, None)):
    first, second = dense(gate_up), dense(down)
    out = torch.zeros(x.shape, dtype=torch.float64)
    route_type = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32
    for e in range(len(first)):
        tokens, slots = torch.where(ids == e)
        sums = as_input(x[tokens], formats[0]) @ first[e].T + (0 if biases[0] is None else biases[0][e].double())
        y = as_input(activation(sums).float(), formats[1]) @ second[e].T + (
            0 if biases[1] is None else biases[1][e].double()
        )
        out = out.index_add(0, tokens, y.to(route_type).double() * weights[tokens, slots, None].double())
    return out
