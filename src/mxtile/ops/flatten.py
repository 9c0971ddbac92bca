"""A call as a list of tensors and a line of text, which is all that a `torch.library` operator can take.

`torch.compile` traces `flatten`, so that it guards on everything the text depends on.
"""

import ast
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from mxtile.epilogue import GeGLU, ReLU2, SwiGLU
from mxtile.formats import Format, elements
from mxtile.schedule import Schedule
from mxtile.tensor import PackedTensor, QuantizedTensor
from mxtile.tensor.dtypes import bits

_RECORDS = {kind.__name__: kind for kind in (Format, Schedule, SwiGLU, GeGLU, ReLU2)}
_packed = WeakTensorKeyDictionary()  # by their strips, so that what was prepared for them lasts from call to call


def parts(value: torch.Tensor | QuantizedTensor) -> list[torch.Tensor]:
    """Narrow floats go as integers, which every stage of the compiler knows."""
    if isinstance(value, torch.Tensor):
        return [value]
    return [bits(t) if t.element_size() == 1 and t.is_floating_point() else t for t in value.tensors()]


def flatten(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Nested tuples of literals. Tensors are appended to the list instead."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ("tensor",)
    if isinstance(value, QuantizedTensor):
        tensors += parts(value)
        shape, dtypes = value.stored.shape, [t if t is None else t.dtype for t in value.slots()]
        if isinstance(value, PackedTensor):
            layout: Any = shape[-2], shape[-1], value.sections, value.asymmetric
        else:
            layout = shape[-1] % 2 if value.format.element.bits == 4 else 0
        return ("quantized", *[flatten(each, tensors) for each in (value.format, dtypes, value.transposed, layout)])
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        number = guard_scalar(value)
        return ("float", str(number)) if isinstance(number, float) else number
    if isinstance(value, torch.dtype):
        return "dtype", str(value)
    if isinstance(value, elements.Element):
        return "element", value.name
    if isinstance(value, (tuple, list)):
        return ("tuple", *[flatten(item, tensors) for item in value])
    if isinstance(value, dict):
        return ("dict", *[(key, flatten(item, tensors)) for key, item in value.items()])
    name = type(value).__name__
    if _RECORDS.get(name) is not type(value):
        raise TypeError(f"mxtile's operators cannot take a {name} under torch.compile")
    return (name, *[flatten(getattr(value, field), tensors) for field in type(value).__match_args__])


@lru_cache(1024)
def _parse(text: str) -> Any:
    return _settle(ast.literal_eval(text))


def _settle(tree: Any) -> Any:
    """Build once whatever holds no tensor. What does becomes a list, starting with its kind."""
    if not isinstance(tree, tuple):
        return tree
    kind, *items = tree
    if kind == "float":
        return float(items[0])
    if kind == "dtype":
        return getattr(torch, items[0].removeprefix("torch."))
    if kind == "element":
        return getattr(elements, items[0].upper())
    if kind == "dict":
        return [kind, *((key, _settle(item)) for key, item in items)]
    items = [_settle(item) for item in items]
    if kind in _RECORDS:
        return _RECORDS[kind](*items)
    return tuple(items) if kind == "tuple" and not any(type(item) is list for item in items) else [kind, *items]


def unflatten(text: str, tensors: list[torch.Tensor]) -> Any:
    """The inverse of `repr(flatten(value, tensors))`."""
    return _fill(_parse(text), iter(tensors))


def _fill(node: Any, tensors: Iterator[torch.Tensor]) -> Any:
    if type(node) is not list:
        return node
    if node[0] == "tensor":
        return next(tensors)
    if node[0] == "tuple":
        return tuple(_fill(item, tensors) for item in node[1:])
    if node[0] == "dict":
        return {key: _fill(item, tensors) for key, item in node[1:]}
    _, format, dtypes, transposed, layout = node
    slots: list[Any] = [dtype and next(tensors) for dtype in dtypes]
    if isinstance(layout, tuple):
        q = _repacked(format, slots, *layout)
    else:
        columns = slots[0].shape[-1] * (2 if format.element.bits == 4 else 1) - layout
        q = QuantizedTensor(format, (*slots[0].shape[:-1], columns), *(d and t.view(d) for t, d in zip(slots, dtypes)))
    return q.mT if transposed else q


def _repacked(format: Format, slots: list[Any], rows: int, columns: int, sections: int, asymmetric: bool) -> Any:
    strips, folds, _, scale = slots
    if (known := _packed.get(strips)) is None:
        shape = (*strips.shape[:-2], rows, columns)
        known = _packed[strips] = PackedTensor(format, shape, strips, folds, scale, sections, asymmetric).detached()
    return known
