"""What a model would be once loaded, from its checkpoint's headers alone."""

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import torch

from mxtile.cpu import isa
from mxtile.cpu.kernels.pairing import pair
from mxtile.cpu.operands import row_encoding
from mxtile.formats.strips import STRIP, Encoding, ceil_div
from mxtile.models import hf_internals
from mxtile.models.layers import Layer
from mxtile.models.reading.opening import Opened, open_checkpoint
from mxtile.models.recipe import Recipe
from mxtile.ops import backends
from mxtile.ops.operands import InputFormat, resolve_input_format
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOAT_FORMATS, FLOATS


class Row(NamedTuple):
    name: str
    shape: tuple[int, ...]
    format: str
    nbytes: int  # in memory
    kernel: str
    is_experts: bool = False
    quantized_on_load: bool = False  # it is float in the checkpoint, and the recipe gives it its format


class Summary(NamedTuple):
    family: str
    scheme: str | None
    disk_bytes: int
    rows: list[Row]
    config: Any  # transformers'
    vocabulary: int  # the rows of the input embedding
    skeleton: Any  # the model, on the meta device


def _kernel(w: QuantizedTensor, input_format: InputFormat, dtype: torch.dtype) -> str:
    if (backend := backends.name_for(w.device, backends.forced())) != "cpu":
        return backend
    inputs = resolve_input_format(input_format, w)
    staged = row_encoding(inputs) if inputs else Encoding(FLOATS[dtype])
    return pair(isa.current(), staged, w.encoding, w.shape[-1]).core.name


def _packed(opened: Opened, recipe: Recipe, layer: Layer, name: str) -> Row:
    dtype, shape = opened.options["dtype"], layer.shapes[name]
    format = opened.contents.formats(layer).get(name) or recipe.format_for(layer, name) or FLOAT_FORMATS[dtype]
    nothing = torch.empty(0)
    zero_points = nothing if name in opened.contents.asymmetric(layer) else None
    w = QuantizedTensor(format, shape, nothing, None, zero_points, nothing if format.two_level else None)
    size = prod(shape[:-2]) * ceil_div(shape[-2], STRIP) * sum(w.encoding.planes(shape[-1]))
    given, is_second = recipe.input_format if layer.activation else recipe.dense_input_format, name == "down_proj"
    kernel = _kernel(w, given[is_second] if isinstance(given, tuple) else given, torch.float32 if is_second else dtype)
    full_name = f"{layer.name}.{name}"
    is_float = not opened.contents.catalog.pieces(full_name)[0].is_packed
    return Row(
        name=full_name,
        shape=shape,
        format=format.name,
        nbytes=size,
        kernel=kernel,
        is_experts=layer.activation is not None,
        quantized_on_load=is_float and recipe.format_for(layer, name) is not None,
    )


def summarize(name: str, recipe: Recipe, options: Mapping[str, Any], download: bool = False) -> Summary:
    """Without `download`, only the headers of a model on the Hub are fetched."""
    opened = open_checkpoint(name, recipe, options, download)
    model, contents = opened.skeleton, opened.contents
    layers = {layer.name: layer for layer in contents.layers}
    rows = []
    for key, tensor in model.state_dict().items():
        path, _, part = key.rpartition(".")
        if (layer := layers.get(path)) and part in layer.matrices:
            rows.append(_packed(opened, recipe, layer, part))
        elif layer:
            rows.append(Row(key, tuple(tensor.shape), "fp32", 4 * tensor.numel(), ""))
        elif key not in hf_internals.tied_weights(model):
            format = FLOAT_FORMATS.get(tensor.dtype) or str(tensor.dtype).removeprefix("torch.")
            rows.append(Row(key, tuple(tensor.shape), str(format), tensor.nbytes, "PyTorch"))
    disk = sum(entry.nbytes for entry in contents.checkpoint.entries.values())
    return Summary(
        family=type(model).__name__,
        scheme=contents.method,
        disk_bytes=disk,
        rows=rows,
        config=opened.config,
        vocabulary=len(model.get_input_embeddings().weight),
        skeleton=model,
    )
