"""Rows of codes and scales to floats."""

from functools import partial

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Variable, loop, sweep, when
from mxtile.cpu.jit.vector import BOOL, F32, U32, Value, interleave, where
from mxtile.cpu.kernels import numerics
from mxtile.cpu.kernels.rows import LANES, Row, store
from mxtile.cpu.records import Rows
from mxtile.formats.elements import BF16, E8M0, Element
from mxtile.formats.strips import Encoding

_PIECE = 2 * LANES
_AHEAD = 2048  # bytes


def dequantize(
    isa: Isa,
    encoding: Encoding,
    element: Element,
    rows: Value,
    columns: Value,
    source: Rows[Value],
    target: Rows[Value],
) -> None:
    for r in loop(0, rows):
        row, out = Row(isa, encoding, source, r), Row(isa, Encoding(element), target, r)
        sweep(0, columns, _PIECE, partial(_piece, row, out, _plain_nan(row.global_scale())))


def _piece(row: Row, out: Row, global_scale: Value, k: Value, count: Value | None) -> None:
    isa, encoding, lanes = row.isa, row.encoding, _PIECE
    row.prefetch(k, lanes, _AHEAD)
    out.prefetch(k, lanes, _AHEAD)
    pair = numerics.decode_pair(isa, encoding.element, row.stored(k, count, lanes))
    if encoding.zero_points:
        pair = [x - zero for x, zero in zip(pair, numerics.split(row.zero_points(k, count, lanes)))]
    if encoding.scale:
        scales = row.scales(k, count, lanes)
        scales = scales if encoding.scale.bits == 8 else _plain_nan(scales)
        pair = [x * scale * global_scale for x, scale in zip(pair, numerics.split(scales))]
    if out.encoding.element == BF16 and encoding.scale:
        result = _bfloats(row, pair, k, count)
    else:
        result = numerics.narrow(isa, out.encoding.element, interleave(*pair))
    store(isa, out.address(k), result, count)


def _bfloats(row: Row, pair: numerics.Pair, k: Value, count: Value | None) -> Value:
    """No NaN among the values has low bits, so none needs looking for."""
    encoding, halves, rounds = row.encoding, Variable(numerics.high_halves(pair)), BOOL(1)
    if encoding.scale == E8M0 and encoding.block % _PIECE == 0 and not encoding.global_scale:
        rounds = row.scale_codes(k, count) < 32  # otherwise no product is subnormal, and so all are exact
    with when(rounds, likely=False):
        halves.value = numerics.high_halves([numerics.to_bfloat(x) for x in pair])
    return halves.value


def _plain_nan(x: Value) -> Value:
    return where(x.equals(x), x, U32(numerics.NAN).view(F32))
