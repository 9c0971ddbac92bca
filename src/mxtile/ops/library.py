"""The public functions as `torch.ops.mxtile` operators, which `torch.compile` and `torch.export` keep whole.

Eager calls go straight to the function: the dispatcher would cost as much as a small product.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from mxtile.ops.flatten import flatten, parts, unflatten
from mxtile.tensor import QuantizedTensor

F = TypeVar("F", bound=Callable[..., Any])
Tensors = list[torch.Tensor]

_library = torch.library.Library("mxtile", "FRAGMENT")
_functions: dict[str, Callable[..., Any]] = {}


def _call(function: Callable[..., Any], tensors: Tensors, call: str) -> Tensors:
    """Results are contiguous and share no memory with the arguments, as the compiler expects."""
    args, kwargs = unflatten(call, tensors)
    if kwargs.get("accumulate_into") is not None:
        kwargs["accumulate_into"] = kwargs["accumulate_into"].clone()
    result = function(*args, **kwargs)
    if isinstance(result, torch.Tensor):
        return [result.contiguous()]
    codes, *rest = parts(result)
    return [codes.contiguous(), *(t.clone(memory_format=torch.contiguous_format) for t in rest)]


@torch.library.custom_op("mxtile::backward", mutates_args=())
def _backward(name: str, tensors: Tensors, call: str, wanted: list[bool], upstream: torch.Tensor) -> Tensors:
    """Run the function again, this time with its eager gradient."""
    autograd = torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False)
    with autograd, torch.enable_grad():
        inputs = [t.detach().requires_grad_(w) if t.is_floating_point() else t for t, w in zip(tensors, wanted)]
        leaves, out = [t for t in inputs if t.requires_grad], _call(_functions[name], inputs, call)[0]
        if not out.requires_grad:
            return [t.new_zeros(t.shape) for t in leaves]
        found = torch.autograd.grad(out, leaves, upstream, materialize_grads=True)
    return [t.clone(memory_format=torch.contiguous_format) for t in found]


_backward.register_fake(
    lambda _, tensors, __, wanted, ___: [t.new_empty(t.shape) for t, w in zip(tensors, wanted) if w]
)


def _define(function: Callable[..., Any], blank: Callable[..., Any]) -> Any:
    """Its `inference` overload has no gradient, and so none of the Python that a gradient adds to each call."""
    name = function.__name__
    _functions[name] = function

    def save(ctx: Any, inputs: Any, output: Tensors) -> None:
        ctx.call, ctx.wanted = inputs[1], [t.requires_grad for t in inputs[0]]
        ctx.save_for_backward(*inputs[0])
        ctx.mark_non_differentiable(*output[1:])

    def backward(ctx: Any, upstream: Tensors) -> Any:
        found = iter(_backward(name, list(ctx.saved_tensors), ctx.call, ctx.wanted, upstream[0]))
        return [next(found) if w else None for w in ctx.wanted], None

    for overload in (name, f"{name}.inference"):
        _library.define(f"{overload}(Tensor[] tensors, str call) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(overload, partial(_call, function), "CompositeExplicitAutograd")
        torch.library.register_fake(f"mxtile::{overload}", partial(_call, blank), lib=_library)
    torch.library.register_autograd(f"mxtile::{name}", backward, setup_context=save, lib=_library)
    return getattr(torch.ops.mxtile, name)


def operator(blank: Callable[..., Any]) -> Callable[[F], F]:
    """`blank` takes the function's arguments and returns an uninitialised result, in code that can be traced."""

    def decorate(function: F) -> F:
        op = _define(function, blank)

        def public(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                return function(*args, **kwargs)
            tensors: Tensors = []
            call = repr(flatten((args, kwargs), tensors))
            trains = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
            outputs, result = (op.default if trains else op.inference)(tensors, call), blank(*args, **kwargs)
            if isinstance(result, QuantizedTensor):
                return result.holding([new.view(old.dtype) for new, old in zip(outputs, result.tensors())])
            target = kwargs.get("accumulate_into")
            return outputs[0] if target is None else target.copy_(outputs[0])

        # Compiled code is cached by code object, and each has room for only a few variants.
        public.__code__ = public.__code__.replace(co_name=function.__name__)
        return cast(F, wraps(function)(public))

    return decorate
