"""Writing a tile of float32 values: rounded, quantized, or staged for a product to read."""

import triton.language as tl

from mxtile.gpu.kernels.elements import decode, encode, rounded_to, split
from mxtile.gpu.kernels.loads import code_pointers, scale_offsets, scale_values
from mxtile.gpu.kernels.numerics import inline, narrow
from mxtile.gpu.kernels.records import Operand, Place
from mxtile.gpu.kernels.scales import choose, inverse, magnitudes
from mxtile.gpu.kernels.words import position, reordered


@inline
def _put(x: tl.tensor, out: Operand, at: Place, shift: tl.tensor, ORDER: tl.constexpr) -> None:
    columns = at.column + tl.arange(0, x.shape[1])
    mask = at.present[:, None] & (columns < at.end)[None, :]
    if ORDER is not None:
        if x.shape[1] >= ORDER.group:
            x = reordered(x, ORDER)
        else:
            columns = position(columns, ORDER)
    tl.store(code_pointers(out, at.matrix, at.rows[:, None], columns[None, :] + shift), x, mask)


@inline
def _put_values(x: tl.tensor, out: Operand, at: Place, OUT: tl.constexpr) -> None:
    ORDER: tl.constexpr = OUT.order
    if OUT.terms == 1:
        _put(narrow(x, out.codes.dtype.element_ty), out, at, 0, ORDER)
    else:
        terms = split(x, OUT.terms)
        for term in tl.static_range(len(terms)):
            _put(terms[term], out, at, term * at.length, ORDER)


@inline
def _put_codes(codes: tl.tensor, out: Operand, at: Place, E: tl.constexpr) -> None:
    if E.bits == 4:
        even, odd = tl.split(tl.reshape(codes, codes.shape[0], codes.shape[1] // 2, 2))
        in_bytes = Place(at.matrix, at.rows, at.present, at.column // 2, (at.end + 1) // 2, at.length)
        _put((even | odd << 4).to(tl.uint8), out, in_bytes, 0, None)
    else:
        _put(codes.to(tl.uint8).to(out.codes.dtype.element_ty, bitcast=True), out, at, 0, None)


@inline
def _quantize(
    x: tl.tensor, greatest: tl.tensor, factors: tl.tensor, out: Operand, at: Place, n: tl.tensor, OUT: tl.constexpr
) -> None:
    """`x` is [rows, runs, values], where each run lies in one block, and `greatest` is that block's."""
    L: tl.constexpr = OUT.layout
    E: tl.constexpr = L.element
    SCALE: tl.constexpr = L.scale
    ROUNDING: tl.constexpr = OUT.rounding
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1] * x.shape[2]
    starts = (at.column + tl.arange(0, x.shape[1]) * x.shape[2])[None, :, None]
    offsets = scale_offsets(out, L, at.matrix, at.rows[:, None, None], starts)
    inside = at.present[:, None, None] & (starts < tl.minimum(at.end, n))
    if OUT.rule == "given":
        stored = tl.load(out.scales + offsets, inside, 0)
    else:
        stored = choose(x, greatest, factors, OUT, out.table)
        tl.store(out.scales + offsets, stored, inside & (starts % L.block == 0 if L.block else starts == 0))

    scales = decode(stored, SCALE, None)
    if SCALE.family == "power" and factors is None:
        x *= inverse(stored.to(tl.int32))
    else:
        divisors = scales if factors is None else scales * factors
        x = tl.div_rn(x, tl.broadcast_to(tl.where(divisors == 0, float("inf"), divisors), x.shape))
    codes = encode(x, E, ROUNDING, out.table, None if out.zeros is None else tl.load(out.zeros + offsets, inside, 0))

    real = (at.column + tl.arange(0, COLUMNS) < n)[None, :]
    if OUT.staged == "" or OUT.staged == "fp8":
        _put_codes(tl.where(real, tl.reshape(codes, ROWS, COLUMNS), 0), out, at, E)
    else:
        values = decode(codes, E, out.table)
        if OUT.folded:
            values *= scale_values(stored, L)
        _put_values(tl.where(real, tl.reshape(values, ROWS, COLUMNS), 0.0), out, at, OUT)


@inline
def store(
    x: tl.tensor, greatest: tl.tensor, factors: tl.tensor, out: Operand, at: Place, n: tl.tensor, OUT: tl.constexpr
) -> None:
    """`x` is zero from column `n` on.

    If the tile does not hold whole blocks, `greatest` has their greatest magnitudes: [rows, 1], or one for each value.
    """
    L: tl.constexpr = OUT.layout
    E: tl.constexpr = L.element
    if L.scale is None:
        _put_values(rounded_to(x, E) if OUT.staged != "" else x, out, at, OUT)
    else:
        if factors is not None:
            factors = factors[:, None, None]
        if OUT.rule == "given":
            _quantize(x[:, :, None], None, factors, out, at, n, OUT)
        elif greatest is None:
            blocks = tl.reshape(x, x.shape[0], x.shape[1] // L.block, L.block)
            _quantize(blocks, tl.max(magnitudes(blocks), 2, keep_dims=True), factors, out, at, n, OUT)
        else:
            runs = tl.reshape(x, x.shape[0], greatest.shape[1], x.shape[1] // greatest.shape[1])
            _quantize(runs, greatest[:, :, None], factors, out, at, n, OUT)
