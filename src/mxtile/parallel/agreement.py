"""A layer's options, and all else that must be the same on every rank."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mxtile.formats import Format
from mxtile.ops.operands import row_format
from mxtile.parallel.placement import SLICES
from mxtile.problems import ExpertWeights

Facts = dict[str, object]  # by the name that an error gives them


class Options(NamedTuple):
    """As they were given. A rank checks them only where the others will hear of its error."""

    return_format: str | Format | None
    waves: int | None
    buffer_bytes: int

    def check(self) -> Format | None:
        """Returns the format in which outputs travel."""
        if self.waves is not None and (type(self.waves) is not int or not 1 <= self.waves <= SLICES):
            raise ValueError(f"waves must be None or an integer from 1 to {SLICES}, got {self.waves!r}")
        if type(self.buffer_bytes) is not int or self.buffer_bytes < 1:
            raise ValueError(f"buffer_bytes must be a positive integer, got {self.buffer_bytes!r}")
        return None if self.return_format is None else row_format(self.return_format, "return_format")


def _named(format: Format | None) -> str:
    if format and format.scale:
        return f"{format} in blocks of {format.block} with {format.scale.name} scales"
    return str(format)


def facts_of(layer: int, w: ExpertWeights, dtype: torch.dtype | None, options: Options) -> Facts:
    return {
        "which layer they call, counted from the first one made": layer,
        "the hidden size": w.down.shape[1],
        "the intermediate size": w.down.shape[2],
        "the weights' formats": [_named(w.gate_up.format), _named(w.down.format)],
        "input_format": [_named(format) for format in w.input_formats],
        "which biases there are": [bias is not None for bias in (w.gate_up_bias, w.down_bias)],
        "activation": repr(w.activation),
        "x's dtype": str(dtype),
        "return_format": _named(options.check()),
        "waves": options.waves,
        "buffer_bytes": options.buffer_bytes,
    }


def check_agreed(by_rank: Sequence[Facts]) -> None:
    for rank, theirs in enumerate(by_rank):
        for name, first in by_rank[0].items():
            if theirs[name] != first:
                raise ValueError(f"ranks must agree on {name}: rank 0 has {first}, rank {rank} has {theirs[name]}")
