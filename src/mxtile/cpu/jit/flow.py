"""Memory, variables and control flow for the vector builder."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from mxtile.cpu.jit.vector import (
    BOOL,
    BUILDER,
    I32,
    I64,
    U8,
    Type,
    Value,
    declare,
    gather_lanes,
    iota,
    maximum,
    minimum,
)

POINTER = ir.PointerType()
Index = Value | int


def index(value: Index) -> Value:
    return value if isinstance(value, Value) else I64(value)


class Pointer:
    """An address; offsets are in bytes."""

    def __init__(self, handle: ir.Value) -> None:
        self.ir = handle

    def __add__(self, offset: Index) -> Pointer:
        return Pointer(BUILDER.get().gep(self.ir, [index(offset).ir], source_etype=U8.ir()))

    def load(self, type: Type, lanes: int = 0) -> Value:
        return Value(BUILDER.get().load(self.ir, align=1, typ=type.ir(lanes)), type, lanes)

    def store(self, value: Value) -> None:
        BUILDER.get().store(value.ir, self.ir, align=1)

    def address(self) -> Value:
        return Value(BUILDER.get().ptrtoint(self.ir, I64.ir()), I64)

    def opaque(self) -> Pointer:
        """The same address, so hidden that what is stored there really goes to memory."""
        return at(self.address().opaque("r"))

    def follow(self) -> Pointer:
        """The address stored at this address."""
        return Pointer(BUILDER.get().load(self.ir, align=8, typ=POINTER))

    def read(self, record: Any) -> Any:
        """Return the NamedTuple of 64-bit words that is stored at this address."""
        return record(*((self + 8 * field).load(I64) for field in range(len(record._fields))))

    def gather(self, type: Type, indices: Value) -> Value:
        """Items of an array, by lane. Hardware gathers are no faster than this on most processors."""
        offsets = indices.to(I64) * (type.bits // 8)
        return gather_lanes([(self + offsets[lane]).load(type) for lane in range(indices.lanes)])

    def prefetch(self) -> None:
        """Start loading this line into the cache. Any address is safe."""
        read, first_level, data = I32(0), I32(3), I32(1)
        declare("llvm.prefetch.p0", ir.VoidType(), [self.ir, read.ir, first_level.ir, data.ir])

    def load_masked(self, type: Type, lanes: int, count: Value) -> Value:
        zeros = type(0, lanes)
        arguments = [self.ir, I32(1).ir, first_lanes(count, lanes).ir, zeros.ir]
        return Value(declare(f"llvm.masked.load.{zeros.suffix}.p0", type.ir(lanes), arguments), type, lanes)

    def store_masked(self, value: Value, count: Value) -> None:
        # Knowing that one lane is stored, LLVM 22 drops a narrowing before it and writes too much. So hide the count.
        arguments = [value.ir, self.ir, I32(1).ir, first_lanes(count.opaque("r"), value.lanes).ir]
        declare(f"llvm.masked.store.{value.suffix}.p0", ir.VoidType(), arguments)

    def copy_from(self, source: Pointer, size: Value) -> None:
        declare("llvm.memcpy.p0.p0.i64", ir.VoidType(), [self.ir, source.ir, size.ir, ir.IntType(1)(0)])


def at(address: Value) -> Pointer:
    return Pointer(BUILDER.get().inttoptr(address.ir, POINTER))


def first_lanes(count: Value, lanes: int) -> Value:
    return iota(lanes, U8) < maximum(minimum(count, lanes), 0).to(U8)


def stack(size: int) -> Pointer:
    """Uninitialised bytes that last as long as the call."""
    builder = BUILDER.get()
    with builder.goto_entry_block():
        slot = builder.alloca(U8.ir(), size)
        slot.align, slot.type = 64, POINTER
    return Pointer(slot)


def constant_array(values: Value) -> Pointer:
    module = BUILDER.get().module
    array = ir.GlobalVariable(module, values.ir.type, module.get_unique_name("table"))
    array.initializer, array.global_constant, array.linkage, array.type = values.ir, True, "private", POINTER
    return Pointer(array)


class Variable:
    """A value that loops and branches can change. It ends up in a register."""

    def __init__(self, initial: Value) -> None:
        builder = BUILDER.get()
        with builder.goto_entry_block():
            self._slot = builder.alloca(initial.ir.type)
        self._type, self._lanes = initial.type, initial.lanes
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(BUILDER.get().load(self._slot), self._type, self._lanes)

    @value.setter
    def value(self, value: Value) -> None:
        BUILDER.get().store(value.ir, self._slot)


def loop(start: Index, stop: Index, step: Index = 1, never_empty: bool = False) -> Iterator[Value]:
    """`for i in loop(...)` emits its body once, as a loop in the kernel; `range` would unroll it."""
    builder = BUILDER.get()
    counter = Variable(index(start))
    body, end = builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch((BOOL(1) if never_empty else counter.value < stop).ir, body, end)
    builder.position_at_end(body)
    i = counter.value
    yield i
    counter.value = i + step
    builder.cbranch((counter.value < stop).ir, body, end)
    builder.position_at_end(end)


def repeat() -> Iterator[Callable[[Value], object]]:
    """`for again in repeat()` emits a loop that runs at least once. Its body ends with `again(condition)`."""
    builder = BUILDER.get()
    body = builder.append_basic_block()
    end = builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    yield lambda condition: builder.cbranch(condition.ir, body, end)
    builder.position_at_end(end)


class Short(NamedTuple):
    """A length that is known to be more than nothing and less than a piece."""

    lanes: Value


def sweep(start: Index, length: Index | Short, width: int, body: Callable[[Value, Value | None], object]) -> None:
    """Cover a range with `body(position, None)` for each whole piece, and `body(position, count)` for the rest.

    A length known now is unrolled.
    """
    if isinstance(length, Short):
        body(index(start), length.lanes)
        return
    start, whole = index(start), length // width * width
    for offset in range(0, whole, width) if isinstance(whole, int) else loop(0, whole, width):
        body(start + offset, None)
    if not isinstance(length, int) or length % width:
        rest = index(length % width)
        with when(rest > 0):
            body(start + whole, rest)


def forget_memory() -> None:
    """Stop LLVM from carrying stored values past this point in registers. It costs no instruction."""
    BUILDER.get().fence("seq_cst", "singlethread")


@contextmanager
def when(condition: Value, likely: bool | None = None) -> Iterator[None]:
    with BUILDER.get().if_then(condition.ir, likely):
        yield


def branch(
    condition: Value, then: Callable[[], object], otherwise: Callable[[], object], likely: bool | None = None
) -> None:
    with BUILDER.get().if_else(condition.ir, likely) as (first, second):
        with first:
            then()
        with second:
            otherwise()
