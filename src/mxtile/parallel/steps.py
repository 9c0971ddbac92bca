"""The arithmetic between the transfers, for one type of token."""

from typing import NamedTuple

import numpy as np
import torch

from mxtile.formats import Format
from mxtile.ops.backends import backend
from mxtile.parallel.wire import Wire, travelling_format
from mxtile.problems import ExpertWeights, route_dtype
from mxtile.tensor import QuantizedTensor


class Returned(NamedTuple):
    """What a round leaves on a rank."""

    rows: torch.Tensor  # the outputs of its routes, as they travelled
    positions: np.ndarray  # of each slot among those, or -1
    computed: list[torch.Tensor]  # the local expert of each route that it computed, for any rank


class Steps:
    """Making one compiles every kernel that it will run."""

    def __init__(self, weights: ExpertWeights, dtype: torch.dtype, return_format: Format | None) -> None:
        self.dtype, self.device, self.hidden = dtype, weights.down.device, weights.down.shape[1]
        self._route_dtype = route_dtype(dtype)
        self.tokens = Wire(travelling_format(weights.input_formats[0]), dtype, self.hidden)
        self.outputs = Wire(return_format, self._route_dtype, self.hidden)
        self._backend = backend(self.device)
        self._layer = self._backend.experts(weights, self._route_dtype, torch.float32)
        x = torch.zeros(1, self.hidden, dtype=dtype, device=self.device)
        first = x.new_zeros(1, 1, dtype=torch.int64)
        self.combine(self.compute(self.tokens.encode(x), first[0]), first, x[:, :1])

    def on_device(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def compute(self, rows: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        """The output of one local expert for each row, ready to travel back."""
        if not len(rows):
            return rows.new_empty(0, self.outputs.row_bytes)
        ones = rows.new_ones(len(rows), 1, dtype=torch.float32)
        tokens = self.tokens.decode(rows)
        if isinstance(tokens, torch.Tensor):
            tokens = tokens.to(self._route_dtype)
        return self.outputs.encode(self._layer(tokens, experts.unsqueeze(1), ones))

    def combine(self, rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        if not len(rows):
            return rows.new_zeros(len(positions), self.hidden, dtype=self.dtype)
        routes = self.outputs.decode(rows)
        routes = routes.dequantize(self._route_dtype) if isinstance(routes, QuantizedTensor) else routes.contiguous()
        return self._backend.combine(routes, positions, weights.float().resolve_neg().contiguous()).to(self.dtype)
