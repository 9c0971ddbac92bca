"""What drivers need beyond Python: raw words, atomics, and calls through addresses."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, get_origin

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, register_jitable

from mxtile.cpu import jobs, machine
from mxtile.formats import strips
from mxtile.schedule import tiles

F = TypeVar("F", bound=Callable[..., Any])
_WORD = ir.IntType(64)
_OPTIONS = {"error_model": "numpy", "_nrt": False}


def native(function: F) -> F:
    """Make a function callable from drivers."""
    return register_jitable(**_OPTIONS)(function)


def to_ir(work: Callable[..., None], entry: str) -> str:
    """Return a module whose `entry` calls `work`. Numba's own wrapper reports errors, which no driver raises."""
    names = list(inspect.signature(work).parameters)
    compiled = numba.cfunc(types.void(*[types.int64] * len(names)), **_OPTIONS)(work)
    inner = compiled.native_name.removeprefix("cfunc.")
    words = ", ".join(f"i64 %{name}" for name in names)
    return f"""{compiled.inspect_llvm()}
        define i64 @{entry}({words}) {{
            %.result = alloca ptr
            %.error = alloca ptr
            call i32 @"{inner}"(ptr %.result, ptr %.error, {words})
            ret i64 0
        }}"""


for _shared in (strips.ceil_div, strips.round_up, jobs.moe_scratch, jobs.batch_rows):
    native(_shared)
for _, _shared in inspect.getmembers(tiles, inspect.isfunction):
    if _shared.__module__ == tiles.__name__:
        native(_shared)


def _pointer(builder: Any, address: Any, type: Any = _WORD) -> Any:
    return builder.inttoptr(address, type.as_pointer())


def _record_type(record: Any) -> Any:
    kinds = (get_origin(kind) or kind for kind in inspect.get_annotations(record).values())
    return types.BaseTuple.from_types(
        [_record_type(k) if hasattr(k, "_fields") else types.int64 for k in kinds], record
    )


def _words(context: Any, builder: Any, value: Any, type: Any) -> Iterator[Any]:
    if isinstance(type, types.BaseTuple):
        for item, kind in zip(cgutils.unpack_tuple(builder, value), type):
            yield from _words(context, builder, item, kind)
    else:
        yield context.cast(builder, value, type, types.int64)


@intrinsic
def read(_: Any, record: Any, address: Any) -> Any:
    """The NamedTuple of words at an address."""
    result = _record_type(record.instance_class)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_pointer(builder, args[1], context.get_value_type(result)))

    return result(record, types.int64), emit


@intrinsic
def write(_: Any, address: Any, value: Any) -> Any:
    """Store a word, or a tuple of them."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> None:
        for i, item in enumerate(_words(context, builder, args[1], value)):
            builder.store(item, _pointer(builder, builder.add(args[0], _WORD(8 * i))))

    return types.void(types.int64, value), emit


@intrinsic
def call(_: Any, kernel: Any, *arguments: Any) -> Any:
    """Call a kernel; tuples pass as their words."""
    pack = types.StarArgTuple.from_types(arguments)

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        words = list(_words(context, builder, args[1], pack))
        return builder.call(_pointer(builder, args[0], ir.FunctionType(_WORD, [_WORD] * len(words))), words)

    return types.int64(types.int64, pack), emit


def _primitive(result: Any, count: int, emit: Callable[..., Any]) -> Any:
    """An operation on one or two words."""
    typed = result(*[types.int64] * count), lambda context, builder, _, args: emit(builder, *args)
    return intrinsic((lambda _, a: typed) if count == 1 else (lambda _, a, b: typed))


def _copy_float(builder: Any, target: Any, source: Any) -> None:
    builder.store(builder.load(_pointer(builder, source, ir.IntType(32))), _pointer(builder, target, ir.IntType(32)))


def _clear(builder: Any, address: Any, size: Any) -> None:
    cgutils.memset(builder, _pointer(builder, address, ir.IntType(8)), size, 0)


def _pause(builder: Any, _: Any) -> None:
    if machine.IS_X86:
        builder.call(
            cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), []), "llvm.x86.sse2.pause"),
            [],
        )


word = _primitive(types.int64, 1, lambda b, address: b.load(_pointer(b, address)))
byte = _primitive(types.int64, 1, lambda b, address: b.zext(b.load(_pointer(b, address, ir.IntType(8))), _WORD))
add = _primitive(types.int64, 2, lambda b, counter, n: b.atomic_rmw("add", _pointer(b, counter), n, "acq_rel"))
peek = _primitive(types.int64, 1, lambda b, counter: b.load_atomic(_pointer(b, counter), "acquire", 8))
copy_float = _primitive(types.void, 2, _copy_float)
clear = _primitive(types.void, 2, _clear)
pause = _primitive(types.void, 1, _pause)


@native
def back_off(spins: int, relax: int) -> int:
    """Pause once, and count it. After many, `relax` yields the core, in case the awaited thread needs it."""
    pause(spins)
    if spins > 4096 and relax:
        call(relax, spins)
    return spins + 1


@native
def wait(counter: int, target: int, relax: int) -> None:
    """Spin until a counter reaches its target."""
    spins = counter * 0  # a literal would be another type to Numba
    while peek(counter) < target:
        spins = back_off(spins, relax)
