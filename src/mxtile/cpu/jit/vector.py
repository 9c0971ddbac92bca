"""Typed scalars and vectors whose operators emit LLVM IR into the function being built.

Python numbers and scalars broadcast to the other operand's type and lanes. Nothing else converts implicitly.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

from llvmlite import ir

BUILDER: ContextVar[ir.IRBuilder] = ContextVar("builder")
Number: TypeAlias = "Value | int | float"


class _BFloat(ir.Type):
    """llvmlite has no bfloat type."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


@dataclass(frozen=True)
class Type:
    """A lane's type. Calling it makes a constant."""

    kind: str  # "i" signed, "u" unsigned, "f" IEEE float, "bf" bfloat
    bits: int

    def ir(self, lanes: int = 0) -> ir.Type:
        if self.kind == "f":
            lane = {16: ir.HalfType, 32: ir.FloatType, 64: ir.DoubleType}[self.bits]()
        else:
            lane = _BFloat() if self.kind == "bf" else ir.IntType(self.bits)
        return ir.VectorType(lane, lanes) if lanes else lane

    def __call__(self, value: float | Iterable[float], lanes: int = 0) -> Value:
        cast = float if self.kind == "f" else int
        if isinstance(value, Iterable):
            values = [cast(v) for v in value]
            return Value(self.ir(len(values))(values), self, len(values))
        return self([value] * lanes) if lanes else Value(self.ir()(cast(value)), self)


BOOL = Type("u", 1)
I8, I16, I32, I64 = (Type("i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type("u", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (Type("f", bits) for bits in (16, 32, 64))
BFLOAT = Type("bf", 16)


class Value:
    """A scalar (`lanes` is 0) or a vector."""

    def __init__(self, handle: ir.Value, type: Type, lanes: int = 0) -> None:
        self.ir, self.type, self.lanes = handle, type, lanes

    def __bool__(self) -> bool:
        raise TypeError("a value is not known until the kernel runs: use when() or where()")

    def _emit(self, other: Number, signed: str, unsigned: str = "", floating: str = "", flip: bool = False) -> Value:
        a, b = _match(other, self) if flip else _match(self, other)
        name = {"i": signed, "u": unsigned or signed, "f": floating}[a.type.kind]
        return Value(getattr(BUILDER.get(), name)(a.ir, b.ir), a.type, a.lanes)

    def __add__(self, other: Number) -> Value:
        return self._emit(other, "add", floating="fadd")

    def __sub__(self, other: Number) -> Value:
        return self._emit(other, "sub", floating="fsub")

    def __rsub__(self, other: Number) -> Value:
        return self._emit(other, "sub", floating="fsub", flip=True)

    def __mul__(self, other: Number) -> Value:
        return self._emit(other, "mul", floating="fmul")

    def __truediv__(self, other: Number) -> Value:
        return self._emit(other, "", floating="fdiv")

    def __rtruediv__(self, other: Number) -> Value:
        return self._emit(other, "", floating="fdiv", flip=True)

    def __floordiv__(self, other: Number) -> Value:
        """Of non-negative integers, like `%`."""
        return self._emit(other, "udiv")

    def __mod__(self, other: Number) -> Value:
        return self._emit(other, "urem")

    def __and__(self, other: Number) -> Value:
        return self._emit(other, "and_")

    def __or__(self, other: Number) -> Value:
        return self._emit(other, "or_")

    def __xor__(self, other: Number) -> Value:
        return self._emit(other, "xor")

    def __lshift__(self, other: Number) -> Value:
        return self._emit(other, "shl")

    def __rshift__(self, other: Number) -> Value:
        return self._emit(other, "ashr", "lshr")

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return Value(BUILDER.get().fneg(self.ir), self.type, self.lanes) if self.type.kind == "f" else 0 - self

    def __abs__(self) -> Value:
        return self.generic("fabs")

    def _compare(self, operator: str, other: Number) -> Value:
        a, b = _match(self, other)
        name = {"i": "icmp_signed", "u": "icmp_unsigned", "f": "fcmp_ordered"}[a.type.kind]
        return Value(getattr(BUILDER.get(), name)(operator, a.ir, b.ir), BOOL, a.lanes)

    def __lt__(self, other: Number) -> Value:
        return self._compare("<", other)

    def __le__(self, other: Number) -> Value:
        return self._compare("<=", other)

    def __gt__(self, other: Number) -> Value:
        return self._compare(">", other)

    def __ge__(self, other: Number) -> Value:
        return self._compare(">=", other)

    def equals(self, other: Number) -> Value:
        """False for NaN, like every comparison."""
        return self._compare("==", other)

    def to(self, type: Type) -> Value:
        """Convert each lane's value. Floats truncate to integers; narrowing integers drops their high bits."""
        if self.type.kind == "f":
            name = "fptosi" if type.kind != "f" else "fpext" if type.bits > self.type.bits else "fptrunc"
        elif type.kind == "f":
            name = "sitofp" if self.type.kind == "i" else "uitofp"
        else:
            name = "trunc" if type.bits < self.type.bits else "sext" if self.type.kind == "i" else "zext"
        return Value(getattr(BUILDER.get(), name)(self.ir, type.ir(self.lanes)), type, self.lanes)

    def view(self, type: Type) -> Value:
        """The same bits as lanes of another type."""
        lanes = self.lanes * self.type.bits // type.bits
        return Value(BUILDER.get().bitcast(self.ir, type.ir(lanes)), type, lanes)

    def bits(self) -> Value:
        """The same lanes as unsigned integers."""
        return self.view(Type("u", self.type.bits))

    def splat(self, lanes: int) -> Value:
        if self.lanes or not lanes:
            return self
        return gather_lanes([self]).shuffle([0] * lanes)

    def shuffle(self, order: Iterable[int], other: Value | None = None) -> Value:
        """Pick lanes; those of `other` are numbered after this vector's."""
        picks = I32(order)
        return Value(
            BUILDER.get().shuffle_vector(self.ir, (self if other is None else other).ir, picks.ir),
            self.type,
            picks.lanes,
        )

    def __getitem__(self, lane: int | slice | Value) -> Value:
        if isinstance(lane, slice):
            return self.shuffle(range(self.lanes)[lane])
        index = I32(lane) if isinstance(lane, int) else lane
        return Value(BUILDER.get().extract_element(self.ir, index.ir), self.type)

    @property
    def suffix(self) -> str:
        """This value's type as overloaded intrinsics spell it."""
        return (f"v{self.lanes}" if self.lanes else "") + ("f" if self.type.kind == "f" else "i") + str(self.type.bits)

    def generic(self, name: str, *others: Number) -> Value:
        """A target-independent intrinsic whose operands and result all have one type."""
        values = _match(self, *others)
        return intrinsic(f"llvm.{name}.{values[0].suffix}", values[0].type, values[0].lanes, *values)

    def opaque(self, register: str, ordered: bool = False) -> Value:
        """The same value in this class of register, which the optimiser cannot see through. It costs no instruction.

        If `ordered`, loads, stores and other such values stay on their side of it.
        """
        signature = ir.FunctionType(self.ir.type, [self.ir.type])
        return Value(BUILDER.get().asm(signature, "", f"={register},0", [self.ir], ordered), self.type, self.lanes)

    def lowest_bit(self) -> Value:
        """Return the position of the lowest bit that is set in an integer that is not zero."""
        return intrinsic(f"llvm.cttz.{self.suffix}", self.type, self.lanes, self, BOOL(1))

    def reduce(self, name: str) -> Value:
        """Combine integer lanes by "add", "umax", "or" and so on."""
        return intrinsic(f"llvm.vector.reduce.{name}.{self.suffix}", self.type, 0, self)


def _match(*operands: Number) -> list[Value]:
    values = [x for x in operands if isinstance(x, Value)]
    type, lanes = values[0].type, max(v.lanes for v in values)
    if any(v.type != type or v.lanes not in (0, lanes) for v in values):
        raise TypeError(f"operands differ: {[(v.type, v.lanes) for v in values]}")
    return [x.splat(lanes) if isinstance(x, Value) else type(x, lanes) for x in operands]


def declare(name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    """Call a function that LLVM provides."""
    builder = BUILDER.get()
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [a.type for a in arguments]), name)
    return builder.call(function, arguments)


def intrinsic(name: str, type: Type, lanes: int, *arguments: Value) -> Value:
    """Call an intrinsic. Use the signature of the oldest LLVM supported: newer ones upgrade it as they parse."""
    return Value(declare(name, type.ir(lanes), [a.ir for a in arguments]), type, lanes)


def where(condition: Value, a: Number, b: Number) -> Value:
    x, y = (v.splat(condition.lanes) for v in _match(a, b))
    return Value(BUILDER.get().select(condition.ir, x.ir, y.ir), x.type, x.lanes)


def minimum(a: Value, b: Number) -> Value:
    """A NaN in `a` stays."""
    return where(a > b, b, a)


def maximum(a: Value, b: Number) -> Value:
    """A NaN in `a` stays."""
    return where(a < b, b, a)


def fma(a: Value, b: Number, c: Number) -> Value:
    """a * b + c, fused where the machine can."""
    return a.generic("fmuladd", b, c)


def iota(lanes: int, type: Type = I32) -> Value:
    return type(range(lanes))


def gather_lanes(scalars: Sequence[Value]) -> Value:
    type = scalars[0].type
    vector = type.ir(len(scalars))(ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = BUILDER.get().insert_element(vector, scalar.ir, I32(lane).ir)
    return Value(vector, type, len(scalars))


def concatenate(vectors: Sequence[Value]) -> Value:
    """Of a power of two of equal vectors."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


def interleave(even: Value, odd: Value) -> Value:
    return even.shuffle((lane // 2 + lane % 2 * even.lanes for lane in range(2 * even.lanes)), odd)
