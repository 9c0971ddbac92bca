"""From a checkpoint to a quantized one, with only a layer and a shard in memory."""

from collections.abc import Callable, Iterator
from functools import partial
from math import sqrt
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxtile.formats import Format
from mxtile.models.layers import Layer
from mxtile.models.reading.opening import open_checkpoint
from mxtile.models.recipe import Recipe
from mxtile.models.tensor_names import on_disk
from mxtile.models.writing import folders
from mxtile.models.writing.tensors import Output, Saver
from mxtile.ops.operands import Operand
from mxtile.tensor import QuantizedTensor


class Loss(NamedTuple):
    layer: str
    format: Format
    error: float  # the norm of what quantizing changed, over the norm of the weights


class Conversion:
    """Everything that can be refused is refused when this is made."""

    def __init__(self, name: str, out: Path, recipe: Recipe, overwrite: bool = False, **options: Any) -> None:
        for format in (recipe.experts, recipe.dense):
            if format and not format.scale:
                raise ValueError(f"{format} is a float type, not a quantized format")
        folders.check_target(out, name, overwrite)
        self._out, self._overwrite, self._recipe = out, overwrite, recipe
        self._opened = opened = open_checkpoint(name, recipe, options)
        contents, catalog, model = opened.contents, opened.contents.catalog, opened.skeleton
        contents.require_experts()
        self.outputs = [Output(layer, contents.formats(layer), contents.asymmetric(layer)) for layer in contents.layers]
        if not any(self._changes(output.layer, key) for output in self.outputs for key in output.layer.matrices):
            raise ValueError(f"{name} has nothing left to quantize in this way")
        # Whatever the model does not read, such as extra prediction layers, is copied with the float weights.
        taken = {*catalog.keys(contents.parameters), *catalog.unused} - {*catalog.keys(contents.shared)}
        self._copied = [key for key in contents.checkpoint.entries if key not in taken]
        self._unties = any(name in model.all_tied_weights_keys for name in contents.parameters)
        floats = [key for key in self._copied if len(contents.checkpoint.entries[key].shape) > 1]
        floats += on_disk(model, opened.names.used(), dict.fromkeys(contents.expanded, torch.empty(0)))
        self._saver = Saver(model, opened.names.used(), self.outputs, floats, contents.method)
        old, new = contents.method, (self._saver.settings or {}).get("quant_method")
        codes = [key for key in self._copied if contents.checkpoint.entries[key].dtype.itemsize == 1]
        if codes and old and new and old != new:
            raise ValueError(f"{codes[0]} is not part of the model, so it cannot be moved from {old} to another scheme")

    def _changes(self, layer: Layer, name: str) -> Format | None:
        is_quantized = self._opened.contents.catalog.is_quantized(f"{layer.name}.{name}")
        return None if is_quantized else self._recipe.format_for(layer, name)

    def _quantize(self, layer: Layer, name: str, squares: list[float], tensor: Operand) -> Operand:
        q = self._recipe.apply(layer, name, tensor)
        if isinstance(tensor, torch.Tensor) and isinstance(q, QuantizedTensor):
            for index in range(len(tensor)) if tensor.ndim == 3 else [None]:
                before, after = (tensor, q) if index is None else (tensor[index], q[index])
                if not before.isfinite().all():
                    raise ValueError(f"{layer.name}.{name} has values that are not finite")
                squares[0] += float(torch.linalg.vector_norm(after.dequantize().sub_(before))) ** 2
                squares[1] += float(torch.linalg.vector_norm(before, dtype=torch.float32)) ** 2
        return q

    def _tensors(self, report: Callable[[Loss | None], None]) -> Iterator[tuple[str, torch.Tensor]]:
        opened, contents = self._opened, self._opened.contents
        yield from ((key, contents.checkpoint.read(key)) for key in self._copied)
        for name in contents.expanded:
            yield from on_disk(opened.skeleton, opened.names.used(), {name: contents.read_expanded(name)}).items()
        for output in self.outputs:
            layer, squares = output.layer, [0.0, 0.0]
            for name in layer.shapes:
                tensor = contents.read(layer, name, partial(self._quantize, layer, name, squares))
                yield from self._saver.tensors(output, {name: tensor}, None)
            format = self._changes(layer, layer.matrices[0])
            report(Loss(layer.name, format, sqrt(squares[0] / (squares[1] or 1))) if format else None)

    def run(self, report: Callable[[Loss | None], None], shard_bytes: int = 2 * 10**9) -> int:
        """Returns the bytes of weights written. `report` hears of each output, with its loss if it was quantized."""
        contents = self._opened.contents
        config = contents.checkpoint.json("config.json") or {}
        for part in (config, *(each for each in config.values() if isinstance(each, dict))):
            part.pop("quantization_config", None)
            if self._unties and (part is config or "tie_word_embeddings" in part):
                part["tie_word_embeddings"] = False
        with folders.staged(self._out, contents.checkpoint.name, self._overwrite) as folder:
            folders.copy_companions(contents.checkpoint, folder)
            size = folders.write_shards(folder, self._tensors(report), shard_bytes)
            folders.write_json(folder / "config.json", config | {"quantization_config": self._saver.settings})
        return size
