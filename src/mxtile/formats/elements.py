"""Element types: what each code of a stored value means."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal


@dataclass(frozen=True, eq=False)
class Element:
    """A number type; there is one object for each. Subclasses are the families that back ends know how to decode."""

    name: str
    bits: int  # in storage: 6-bit codes take a byte each
    dtype: str  # the torch dtype that holds the codes

    def value(self, code: int) -> float:
        raise NotImplementedError

    def __reduce__(self) -> str:
        return self.name.upper()

    @cached_property
    def values(self) -> tuple[float, ...]:
        """The value of every code, for types of up to 8 bits."""
        return tuple(self.value(code) for code in range(1 << self.bits))

    @cached_property
    def max(self) -> float:
        return max(v for v in self.values if math.isfinite(v))

    @cached_property
    def max_exponent(self) -> int:
        return math.floor(math.log2(self.max))

    @cached_property
    def unit(self) -> float | None:
        """The step of which every value is a multiple that fits int8, if there is one."""
        if self.bits > 8:
            return None
        step = min(v for v in self.values if v > 0)
        return step if all(-128 <= v / step <= 127 for v in self.values) else None

    @cached_property
    def most_units(self) -> int:
        return round(max(map(abs, self.values)) / (self.unit or 1))

    def size(self, count: int) -> int:
        """Bytes that `count` codes take."""
        return -(-count * self.bits // 8)

    def items(self, count: int) -> int:
        """The length of a tensor of `dtype` that holds `count` codes."""
        return self.size(count) if self.bits < 8 else count


@dataclass(frozen=True, eq=False)
class Plain(Element):
    """One of PyTorch's own 16- and 32-bit types."""


@dataclass(frozen=True, eq=False)
class Integer(Element):
    """Two's complement, times `step`. Quantizing saturates at `lowest` steps."""

    lowest: int
    step: float = 1.0

    def value(self, code: int) -> float:
        return (code - (code >> (self.bits - 1) << self.bits)) * self.step


@dataclass(frozen=True, eq=False)
class Minifloat(Element):
    """Sign, exponent and mantissa, with subnormals."""

    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Literal["none", "nan", "ieee"] = "none"  # "nan": only the last magnitude is not finite

    @property
    def sign_bit(self) -> int:
        return self.exponent_bits + self.mantissa_bits

    def value(self, code: int) -> float:
        sign = -1.0 if code >> self.sign_bit & 1 else 1.0
        magnitude = code % (1 << self.sign_bit)
        exponent, mantissa = divmod(magnitude, 1 << self.mantissa_bits)
        if self.specials == "nan" and magnitude == (1 << self.sign_bit) - 1:
            return math.nan
        if self.specials == "ieee" and exponent == (1 << self.exponent_bits) - 1:
            return math.nan if mantissa else sign * math.inf
        fraction = mantissa / (1 << self.mantissa_bits) + (exponent > 0)
        return sign * math.ldexp(fraction, max(exponent, 1) - self.bias)


@dataclass(frozen=True, eq=False)
class Tapered(Element):
    """HiFloat8: a prefix gives the exponent's width, so values near 1 have the most mantissa bits."""

    def value(self, code: int) -> float:
        sign, body = -1.0 if code & 0x80 else 1.0, code & 0x7F
        if body == 0:
            return math.nan if code else 0.0
        if body == 0x6F:
            return sign * math.inf
        if body < 0x08:
            return sign * 2.0 ** (body - 23)
        width = sum(body >= first for first in (0x10, 0x20, 0x40, 0x60))  # of the exponent, with its sign
        steps = 1 << min(3, 5 - width)
        exponent = 0
        if width:
            negative, offset = divmod(body // steps % (1 << width), 1 << (width - 1))
            exponent = (-1 if negative else 1) * ((1 << (width - 1)) + offset)
        return sign * math.ldexp(1 + body % steps / steps, exponent)


@dataclass(frozen=True, eq=False)
class PowerOfTwo(Element):
    """E8M0, the scale of the MX formats. It has no zero."""

    def value(self, code: int) -> float:
        return math.nan if code == 255 else 2.0 ** (code - 127)


E2M1 = Minifloat("e2m1", 4, "uint8", 2, 1, bias=1)
E1M2 = Minifloat("e1m2", 4, "uint8", 1, 2, bias=1)
E2M3 = Minifloat("e2m3", 8, "uint8", 2, 3, bias=1)
E3M2 = Minifloat("e3m2", 8, "uint8", 3, 2, bias=3)
E4M3 = Minifloat("e4m3", 8, "float8_e4m3fn", 4, 3, bias=7, specials="nan")
E5M2 = Minifloat("e5m2", 8, "float8_e5m2", 5, 2, bias=15, specials="ieee")
HIF8 = Tapered("hif8", 8, "uint8")
INT4 = Integer("int4", 4, "uint8", lowest=-8)
INT8 = Integer("int8", 8, "int8", lowest=-128)
MXINT8 = Integer("mxint8", 8, "int8", lowest=-127, step=2.0**-6)
E8M0 = PowerOfTwo("e8m0", 8, "float8_e8m0fnu")
BF16 = Plain("bf16", 16, "bfloat16")
FP16 = Plain("fp16", 16, "float16")
FP32 = Plain("fp32", 32, "float32")
INT32 = Plain("int32", 32, "int32")
