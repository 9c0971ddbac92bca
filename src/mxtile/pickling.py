"""How mxtile's objects are pickled and copied.

A pickle names one thing of ours, `mxtile.pickling.restore`, and gives it a version, a kind and plain data. Classes can
therefore move or be renamed. The kinds and their fields are the stored format: to change one, raise `VERSION` and teach
`migrations` to read the earlier one. Weights are stored in the checkpoint layout, which opens on any machine.
"""

import copyreg
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from mxtile.epilogue import GeGLU, ReLU2, SwiGLU
from mxtile.formats import Format, elements
from mxtile.models.layers import Layer
from mxtile.models.packed_modules import ModelExperts, ModelLinear
from mxtile.models.sharding import ShardedExperts
from mxtile.nn import Experts, Linear, MoE
from mxtile.ops.conversion import pack
from mxtile.parallel import ExpertParallel
from mxtile.parallel.agreement import Options
from mxtile.parallel.placement import Placement
from mxtile.schedule import Schedule
from mxtile.tensor import PackedTensor, QuantizedTensor
from mxtile.tensor.dtypes import bits

VERSION = 2

# Immutable records. Their data is their fields, by name.
RECORDS: dict[str, type] = {
    "SwiGLU": SwiGLU,
    "GeGLU": GeGLU,
    "ReLU2": ReLU2,
    "Schedule": Schedule,
    "layer description": Layer,
    "parallel options": Options,
}
# These are restored empty, and pickle then sets their attributes, which may refer back to them as hooks do.
OBJECTS: dict[str, type] = {
    "Linear": Linear,
    "Experts": Experts,
    "MoE": MoE,
    "ExpertParallel": ExpertParallel,
    "expert placement": Placement,
    "model linear": ModelLinear,
    "model experts": ModelExperts,
    "sharded experts": ShardedExperts,
}


def restore(version: int, kind: str, data: dict[str, Any]) -> Any:
    """Rebuild a pickled object. Pickles name this function, so it must never move."""
    if version > VERSION:
        raise ValueError(f"this pickle has format {version}, and this mxtile reads up to {VERSION}; upgrade mxtile")
    if kind in RECORDS:
        return RECORDS[kind](**data)
    if kind in OBJECTS:
        return object.__new__(OBJECTS[kind])
    if kind == "Format":
        return _restore_format(**data)
    if kind == "QuantizedTensor":
        return _restore_tensor(**data)
    from mxtile.models import pickling  # it needs transformers

    if kind not in pickling.RESTORERS:
        raise ValueError(f"this pickle holds an object of a kind that mxtile does not know: {kind!r}")
    return pickling.RESTORERS[kind](**data)


def reduced(kind: str, data: dict[str, Any], attributes: Any = None) -> tuple[Any, ...]:
    """Return what `__reduce__` would, for an object that `restore` rebuilds."""
    return restore, (VERSION, kind, data), attributes


def intercept_attributes(empty: Any, receive: Callable[[dict[str, Any]], None]) -> None:
    """Have `receive` called in place of `__setstate__` when pickle fills this object, whose class is not ours."""

    def set_state(attributes: dict[str, Any]) -> None:
        del vars(empty)["__setstate__"]
        receive(attributes)

    vars(empty)["__setstate__"] = set_state


def _reduce_record(kind: str, record: Any) -> tuple[Any, ...]:
    return reduced(kind, dataclasses.asdict(record) if dataclasses.is_dataclass(record) else record._asdict())  # type: ignore[arg-type]


def _reduce_object(kind: str, instance: Any) -> tuple[Any, ...]:
    return reduced(kind, {}, instance.__getstate__())


def _reduce_format(format: Format) -> tuple[Any, ...]:
    scale = format.scale.name if format.scale else None
    return reduced(
        "Format", {"name": format.name, "element": format.element.name, "block": format.block, "scale": scale}
    )


def _restore_format(name: str, element: str, block: tuple[int | None, int | None], scale: str | None) -> Format:
    scale_element = getattr(elements, scale.upper()) if scale else None
    return Format(name, getattr(elements, element.upper()), block, scale_element)


def _reduce_tensor(tensor: QuantizedTensor) -> tuple[Any, ...]:
    """Codes and scales go as integers, since PyTorch cannot unpickle its 8-bit floats."""
    stored = tensor.stored.unpack()
    data = {
        "format": stored.format,
        "shape": tuple(stored.shape),
        "codes": (bits(stored.codes), stored.codes.dtype),
        "scales": None if stored.scales is None else (bits(stored.scales), stored.scales.dtype),
        "zero_points": stored.zero_points,
        "global_scale": stored.global_scale,
        "transposed": tensor.transposed,
        "packed_sections": tensor.sections if isinstance(tensor, PackedTensor) else None,
    }
    return reduced("QuantizedTensor", data)


def _restore_tensor(
    format: Format,
    shape: tuple[int, ...],
    codes: tuple[torch.Tensor, torch.dtype],
    scales: tuple[torch.Tensor, torch.dtype] | None,
    zero_points: torch.Tensor | None,
    global_scale: torch.Tensor | None,
    transposed: bool,
    packed_sections: int | None,
) -> QuantizedTensor:
    tensor = QuantizedTensor.from_parts(
        codes=codes[0].view(codes[1]),
        scales=None if scales is None else scales[0].view(scales[1]),
        format=format,
        zero_points=zero_points,
        global_scale=global_scale,
        shape=shape,
    )
    if packed_sections is not None:
        tensor = pack(tensor, packed_sections)
    return tensor.mT if transposed else tensor


def register() -> None:
    """Tell `pickle` and `copy` about our classes. A user's subclass of one is pickled under its own name, as usual."""
    for kind, record_class in RECORDS.items():
        copyreg.pickle(record_class, partial(_reduce_record, kind))
    for kind, object_class in OBJECTS.items():
        copyreg.pickle(object_class, partial(_reduce_object, kind))
    copyreg.pickle(Format, _reduce_format)
    copyreg.pickle(QuantizedTensor, _reduce_tensor)
    copyreg.pickle(PackedTensor, _reduce_tensor)
