"""Floats to codes and scales, and back."""

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Index, Variable, loop, sweep
from mxtile.cpu.jit.vector import F32, I32, I64, U8, U32, Value, maximum, minimum, where
from mxtile.cpu.kernels import numerics
from mxtile.cpu.kernels.numerics import INFINITY, NAN
from mxtile.cpu.kernels.rows import LANES, Row, store
from mxtile.cpu.records import Rows
from mxtile.formats.elements import E8M0, Element, Minifloat
from mxtile.formats.strips import Encoding

_UNROLLED = 128  # the longest block whose loops are unrolled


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

        def piece(k: Value, count: Value | None, row: Row = row, out: Row = out) -> None:
            store(isa, out.address(k), numerics.narrow(isa, element, row.values(k, count)), count)

        sweep(0, columns, LANES, piece)


def quantize(
    isa: Isa,
    element: Element,
    encoding: Encoding,
    rule: str,
    rounding: str,
    row_global: bool,
    rows: Value,
    columns: Value,
    source: Rows[Value],
    target: Rows[Value],
) -> None:
    """The rule "given" reads the target's scales and zero points; any other writes scales for blocks of one row.

    A global scale is read from the target too, unless `row_global` asks for one per row.
    """
    for r in loop(0, rows):
        row = _Quantizer(Row(isa, Encoding(element), source, r), Row(isa, encoding, target, r), rule, rounding)
        if row_global:
            row.choose_global_scale(columns)
        if rule == "given":
            sweep(0, columns, LANES, row.with_given_scales)
        elif encoding.block:
            sweep(0, columns, encoding.block, row.block)
        else:
            row.block(I64(0), columns)


class _Quantizer:
    def __init__(self, source: Row, target: Row, rule: str, rounding: str) -> None:
        self.source, self.target, self.rule, self.rounding = source, target, rule, rounding
        self.isa, self.element, self.scale = source.isa, target.encoding.element, target.encoding.scale

    def with_given_scales(self, k: Value, count: Value | None) -> None:
        zero = self.target.zero_points(k, count) if self.target.encoding.zero_points else None
        x = self.source.values(k, count) / _divisor(self.target.scales(k, count) * self.target.global_scale())
        self.target.store_codes(k, numerics.encode(self.element, x, self.rounding, zero), count)

    def choose_global_scale(self, columns: Value) -> None:
        assert self.scale
        scale = self._amax(I64(0), columns, finite=True).view(F32) / (self.element.max * self.scale.max)
        self.target.factor.store(where(scale > 0.0, scale, 1.0))

    def block(self, start: Value, count: Value | None) -> None:
        size = self.target.encoding.block
        length = count if count is not None else size if size <= _UNROLLED else I64(size)
        amax = self._amax(start, length)
        finite = amax < INFINITY
        if self.scale == E8M0:
            byte = self._exponent(amax, start, length)
            code, factor = where(finite, byte, 255).to(U8), where(finite, self._inverse(byte), U32(NAN).view(F32))
        else:
            scale = amax.view(F32) / self.element.max
            if isinstance(self.scale, Minifloat):
                code = where(finite, numerics.encode(self.scale, scale / self.target.global_scale()), 0x7F).to(U8)
                scale = numerics.decode(self.isa, self.scale, code.to(U32)) * self.target.global_scale()
            else:
                code = scale = where(finite, scale, U32(NAN).view(F32))
            factor = _divisor(scale)
        self.target.scale_address(start).store(code)

        def piece(k: Value, count: Value | None) -> None:
            x = self.source.values(k, count)
            x = x * factor if self.scale == E8M0 else x / factor
            self.target.store_codes(k, numerics.encode(self.element, x, self.rounding), count)

        sweep(start, length, LANES, piece)

    def _amax(self, start: Value, length: Index, finite: bool = False) -> Value:
        """As bits, which order as magnitudes do, with infinity and NaN above all."""
        top = Variable(I32(0, LANES))

        def piece(k: Value, count: Value | None) -> None:
            bits = abs(self.source.values(k, count)).view(I32)
            top.value = maximum(top.value, where(bits < INFINITY, bits, 0) if finite else bits)

        sweep(start, length, LANES, piece)
        return top.value.reduce("smax")

    def _inverse(self, byte: Value) -> Value:
        return numerics.decode(self.isa, E8M0, (254 - byte).view(U32))

    def _exponent(self, amax: Value, start: Value, length: Index) -> Value:
        floor = minimum(maximum((amax >> 23) - self.element.max_exponent, 0), 254)
        above = minimum(floor + 1, 254)
        if self.rule == "floor":
            return floor
        if self.rule == "ceil":
            return where(amax.view(F32) * self._inverse(floor) > self.element.max, above, floor)
        best, least = floor, self._squared_error(floor, floor, start, length)
        for byte in (above, maximum(floor - 1, 0)):
            error = self._squared_error(byte, floor, start, length)
            best, least = where(error < least, byte, best), minimum(error, least)
        return best

    def _squared_error(self, byte: Value, floor: Value, start: Value, length: Index) -> Value:
        """In fixed point, so that the order of the sum cannot make back ends disagree."""
        total = Variable(I64(0, LANES))
        weight = ((byte - floor + (127 + 20 - self.element.max_exponent)) << 23).view(F32)

        def piece(k: Value, count: Value | None) -> None:
            x = self.source.values(k, count) * self._inverse(byte)
            error = (
                x - numerics.decode(self.isa, self.element, numerics.encode(self.element, x, self.rounding))
            ) * weight
            total.value += (error * error).to(I64)

        sweep(start, length, LANES, piece)
        return total.value.reduce("add")


def _divisor(scale: Value) -> Value:
    """Dividing, unlike multiplying by a reciprocal, is right for tiny scales. A zero scale gives zero codes."""
    return where(scale.equals(0.0), U32(INFINITY).view(F32), scale)
