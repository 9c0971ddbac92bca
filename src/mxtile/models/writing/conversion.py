"""From a checkpoint to a quantized one, with only a layer and a shard in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import sqrt
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxtile.formats import Format
from mxtile.formats.elements import E8M0
from mxtile.models import hf_internals
from mxtile.models.layers import Layer
from mxtile.models.reading.opening import open_checkpoint
from mxtile.models.recipe import Recipe
from mxtile.models.tensor_names import on_disk
from mxtile.models.writing import card, companions, destination, folders, staging
from mxtile.models.writing.copied import Copied
from mxtile.models.writing.settings import with_settings
from mxtile.models.writing.source import read_calibration
from mxtile.models.writing.tensors import Output, Saver
from mxtile.ops.operands import Operand
from mxtile.tensor import QuantizedTensor


class Loss(NamedTuple):
    layer: str
    format: Format
    error: float  # the norm of what quantizing changed, over the norm of the weights


Report = Callable[[Loss | None], None]


@dataclass
class _Squares:
    """The sums of squares behind a layer's relative error."""

    errors: float = 0.0
    weights: float = 0.0

    def add(self, weights: torch.Tensor, quantized: QuantizedTensor) -> None:
        self.errors += float(torch.linalg.vector_norm(quantized.dequantize().sub_(weights))) ** 2
        self.weights += float(torch.linalg.vector_norm(weights.float())) ** 2

    def relative_error(self) -> float:
        return sqrt(self.errors / self.weights) if self.weights else 0.0


class Conversion:
    """A conversion that is ready to run. Whatever can be refused without reading the weights is refused here."""

    def __init__(self, name: str, out: Path, recipe: Recipe, overwrite: bool = False, **options: Any) -> None:
        for format in (recipe.experts, recipe.dense):
            if format and not format.scale:
                raise ValueError(f"{format} is a float type, not a quantized format")
        self._out = out
        self._overwrite = overwrite
        self._recipe = recipe
        # The destination is checked before a source on the Hub is downloaded, and again once its files are known.
        self._originals = list(Path(name).iterdir()) if Path(name).is_dir() else []
        destination.check_folder(out)
        staging.recover(out)
        self._check_destination()

        self._opened = open_checkpoint(name, recipe, options)
        contents = self._opened.contents
        contents.require_experts()
        outputs = (Output(layer, contents.formats(layer), contents.asymmetric(layer)) for layer in contents.layers)
        self.outputs = [output for output in outputs if output.formats or self._is_stored_quantized(output.layer)]
        formats = [self._new_format(layer, key) for layer in contents.layers for key in layer.matrices]
        if not any(formats):
            raise ValueError(f"{name} has nothing left to quantize in this way")
        if recipe.rule != "floor" and not any(format and format.scale == E8M0 for format in formats):
            raise ValueError(f"--rule picks MX scales, and {name} has nothing left to quantize to an MX format")
        self._saver = self._make_saver()

        companions.fetch(contents.checkpoint)
        self._source = contents.checkpoint.folder
        self._companions = list(companions.find(self._source))
        self._originals += self._companions
        self._originals += {self._source / entry.file for entry in contents.checkpoint.entries.values()}
        self._check_destination()

    def _check_destination(self) -> None:
        destination.check_folder(self._out)
        destination.check_apart(self._out, self._originals)
        destination.check_vacant(self._out, self._overwrite)

    def _is_stored_quantized(self, layer: Layer) -> bool:
        return any(self._opened.contents.catalog.is_quantized(f"{layer.name}.{name}") for name in layer.matrices)

    def _make_saver(self) -> Saver:
        opened = self._opened
        contents = opened.contents
        catalog = contents.catalog
        # The rest is copied: the float weights, and whatever the model does not read, such as prediction layers.
        rewritten = [f"{output.layer.name}.{name}" for output in self.outputs for name in output.layer.shapes]
        taken = {*catalog.keys(rewritten + contents.expanded), *catalog.unused} - {*catalog.keys(contents.shared)}
        rest = [key for key in contents.checkpoint.entries if key not in taken]
        expanded = {name: opened.skeleton.get_parameter(name) for name in contents.expanded}
        return Saver(
            opened.skeleton,
            opened.names.used(),
            self.outputs,
            floats=on_disk(opened.skeleton, opened.names.used(), expanded),
            copied=Copied(contents, rest, opened.options["dtype"]),
            calibration=read_calibration(opened),
            method=contents.method,
        )

    def _new_format(self, layer: Layer, name: str) -> Format | None:
        """Return the format that this conversion quantizes a tensor to, if it does."""
        is_packed = any(stored.is_packed for stored in self._opened.contents.catalog.pieces(f"{layer.name}.{name}"))
        return None if is_packed else self._recipe.format_for(layer, name)

    def _quantize(self, recipe: Recipe, layer: Layer, name: str, squares: _Squares, tensor: Operand) -> Operand:
        result = recipe.apply(layer, name, tensor)
        if isinstance(tensor, torch.Tensor) and isinstance(result, QuantizedTensor):
            # Stacked experts are measured one at a time, to hold only one of them as float32.
            pairs = [(tensor, result)] if tensor.ndim == 2 else ((each, result[e]) for e, each in enumerate(tensor))
            for weights, quantized in pairs:
                if not weights.isfinite().all():
                    raise ValueError(f"{layer.name}.{name} has values that are not finite")
                squares.add(weights, quantized)
        return result

    def _tensors(self, report: Report) -> folders.NamedTensors:
        opened = self._opened
        contents = opened.contents
        yield from self._saver.from_source()
        for name in contents.expanded:
            yield from on_disk(opened.skeleton, opened.names.used(), {name: contents.read_expanded(name)}).items()
        recipe = self._recipe.sharing_scales(contents.layers, lambda layer: contents.read(layer, "weight", lambda t: t))
        for output in self.outputs:
            layer = output.layer
            squares = _Squares()
            for name in layer.shapes:
                tensor = contents.read(layer, name, partial(self._quantize, recipe, layer, name, squares))
                yield from self._saver.parameter(output, name, tensor)
            format = self._new_format(layer, layer.matrices[0])
            report(Loss(layer.name, format, squares.relative_error()) if format else None)

    def _config(self) -> dict[str, Any]:
        contents = self._opened.contents
        tied = hf_internals.tied_weights(self._opened.skeleton)
        unties_head = bool(tied) and tied.keys() <= set(contents.taken)
        return with_settings(contents.checkpoint.json("config.json") or {}, self._saver.settings, unties_head)

    def _find_stale(self, out: Path) -> set[Path]:
        self._check_destination()  # Hours may have passed.
        return destination.stale_model(out)

    def run(self, report: Report, shard_bytes: int = folders.SHARD_BYTES) -> int:
        """Write the checkpoint, and return the bytes of its weights.

        `report` hears of each of the `outputs`, with its loss if it was quantized here.
        """
        with staging.staged(self._out, self._find_stale) as folder:
            companions.copy(self._companions, self._source, folder)
            size = folders.write_shards(folder, self._tensors(report), shard_bytes)
            folders.write_json(folder / "config.json", self._config())
            card.write(folder, self._saver.card(), source=self._source, replaced=self._out)
        return size
