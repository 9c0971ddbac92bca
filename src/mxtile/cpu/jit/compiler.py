"""Turns emitters and drivers into machine code for one instruction set, and returns its address.

Both arrive as LLVM IR: emitters write it with the vector builder, and Numba writes it for drivers. From there they
share one target, so an instruction-set cap binds all of the code, and one cache, so a warm start never imports Numba.
"""

import ctypes
import inspect
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from importlib import import_module
from typing import Any, get_origin

import llvmlite.binding as llvm
from llvmlite import ir

from mxtile.cpu.jit import cache
from mxtile.cpu.jit.flow import Pointer, at
from mxtile.cpu.jit.vector import BUILDER, I64, Value

Emitter = Callable[..., Value | None]
_ENTRY = "entry"
_lock = threading.RLock()
_loaded: dict[Hashable, tuple[int, llvm.ExecutionEngine]] = {}  # an engine owns its code, so it is kept for good
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
for _name in ("memcpy", "memmove", "memset"):  # all that generated code calls by name
    llvm.add_symbol(_name, ctypes.cast(getattr(ctypes.CDLL(None), _name), ctypes.c_void_p).value)


def _argument(kind: Any, words: Iterator[Value]) -> Any:
    """Every argument is a 64-bit word, or a NamedTuple of them."""
    if kind is Value:
        return next(words)
    if kind is Pointer:
        return at(next(words))
    return kind(*(next(words) for _ in kind._fields))


def emit(emitter: Emitter, *constants: Hashable) -> str:
    """The IR of `emitter(*constants, *arguments)`; annotations give the types of the run-time arguments."""
    parameters = list(inspect.signature(emitter).parameters.values())[len(constants) :]
    kinds = [get_origin(p.annotation) or p.annotation for p in parameters]
    module = ir.Module(emitter.__name__)
    width = sum(len(getattr(kind, "_fields", "1")) for kind in kinds)
    function = ir.Function(module, ir.FunctionType(I64.ir(), [I64.ir()] * width), _ENTRY)
    function.attributes.add("nounwind")
    variables, body = function.append_basic_block(), function.append_basic_block()
    builder = ir.IRBuilder(variables)
    builder.branch(body)
    builder.position_at_end(body)
    token = BUILDER.set(builder)
    try:
        words = (Value(word, I64) for word in function.args)
        result = emitter(*constants, *(_argument(kind, words) for kind in kinds))
        builder.ret((I64(0) if result is None else result.to(I64)).ir)
    finally:
        BUILDER.reset(token)
    return str(module)


def target(features: tuple[str, ...], triple: str | None = None) -> llvm.TargetMachine:
    """An architecture's baseline processor with exactly these features; by default, of this architecture."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    flags = ",".join("+" + feature for feature in features)
    machine = llvm.Target.from_triple(triple or llvm.get_process_triple())
    return machine.create_target_machine("generic", flags, opt=3, codemodel="jitdefault", jit=True)


def optimize(source: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for function in module.functions:
        if function.name != _ENTRY and not function.is_declaration:
            function.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False  # emitters decide those
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _load(identity: Hashable, features: tuple[str, ...], build: Callable[[], str]) -> int:
    with _lock:
        if identity not in _loaded:
            key = cache.key(f"{llvm.get_process_triple()} {identity}")
            machine = target(features)
            code = cache.load(key)
            if code is None:
                code = machine.emit_object(optimize(build(), machine))
                cache.store(key, code)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _loaded[identity] = engine.get_function_address(_ENTRY), engine
        return _loaded[identity][0]


def kernel(emitter: Emitter, isa: Any, *constants: Hashable) -> int:
    """The address of an emitter's code. It takes the instruction set, then its constants, whose reprs name it."""
    identity = emitter.__module__, emitter.__name__, isa, constants
    return _load(identity, isa.features, lambda: emit(emitter, isa, *constants))


def driver(name: str, isa: Any) -> int:
    """Return the address of the function `work` in the module `drivers.<name>`."""

    def build() -> str:
        native, module = (import_module(f"mxtile.cpu.drivers.{module}") for module in ("native", name))
        return native.to_ir(module.work, _ENTRY)

    return _load((name, isa), isa.features, build)
