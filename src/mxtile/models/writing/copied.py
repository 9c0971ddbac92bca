"""Tensors that pass from one checkpoint to another without going through a layer of mxtile's."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from mxtile.models.reading.catalog import WHOLE
from mxtile.models.reading.stored import Stored
from mxtile.models.reading.weights import Contents
from mxtile.models.schemes.layouts import SHAPE
from mxtile.models.writing.activations import INPUT_TENSORS, Inputs, InputsReader
from mxtile.models.writing.folders import NamedTensors
from mxtile.models.writing.projections import Projection, is_one_expert
from mxtile.tensor import QuantizedTensor


class CopiedMatrix(NamedTuple):
    """A quantized matrix that the model does not read, such as one in a prediction layer."""

    projection: Projection
    stored: Stored
    inputs: Inputs | None


class Copied:
    """These tensors of a checkpoint, on their way to another whose scheme may differ.

    Quantized `matrices` keep their values, and are written in the new scheme like any other quantized layer. Quantized
    tensors that are no linear layer are expanded to `dtype`. The rest stay as they are.
    """

    def __init__(self, contents: Contents, keys: Collection[str], dtype: torch.dtype) -> None:
        self.checkpoint = contents.checkpoint
        self.matrices: list[CopiedMatrix] = []
        self._contents = contents
        self._dtype = dtype
        self._inputs = InputsReader(contents.checkpoint, contents.scheme) if contents.scheme else None
        self._expanded: list[Stored] = []

        catalog = contents.catalog
        wanted = set(keys)
        extras = [catalog.unplaced(each) for each in catalog.extras if len(wanted & {*each.parts.values()}) > 1]
        rearranged = [each for each in catalog.rearranged if each.layout and wanted.issuperset(each.parts.values())]
        for stored in extras:
            if stored.is_packed and len(stored.shape) == 2 and stored.key.endswith(".weight"):
                self.matrices.append(self._matrix(stored))
            else:
                self._expanded.append(stored)
        self._expanded += rearranged
        for stored in extras + rearranged:
            wanted.difference_update(stored.parts.values())
            wanted.difference_update(f"{stored.key.removesuffix('.weight')}.{name}" for name in INPUT_TENSORS)
        self._plain = [key for key in keys if key in wanted]

    def _matrix(self, stored: Stored) -> CopiedMatrix:
        assert self._inputs
        if SHAPE in stored.parts:  # Packed rows may end in padding.
            stored = stored._replace(shape=tuple(self.checkpoint.read(stored.parts[SHAPE]).tolist()))
        sample = stored.decode(self.checkpoint.peek)
        assert isinstance(sample, QuantizedTensor)
        module = stored.key.removesuffix(".weight")
        inputs = self._inputs.read({WHOLE: stored}, [module])
        projection = Projection(
            name=module,
            name_in_model=module,
            parameter=None,
            shape=stored.shape,
            format=sample.format,
            is_expert=is_one_expert(module),
            asymmetric=sample.zero_points is not None,
            input_activations=inputs["settings"] if inputs else None,
        )
        return CopiedMatrix(projection, stored, inputs)

    def float_shapes(self) -> dict[str, tuple[int, ...]]:
        entries = self.checkpoint.entries
        shapes = {key: entries[key].shape for key in self._plain if entries[key].is_float}
        return shapes | {stored.key: stored.shape for stored in self._expanded}

    def others(self) -> NamedTensors:
        """Yield the tensors of all but the `matrices`."""
        for key in self._plain:
            yield key, self.checkpoint.read(key)
        for stored in self._expanded:
            yield stored.key, self._contents.read_floats(stored, self._dtype)
