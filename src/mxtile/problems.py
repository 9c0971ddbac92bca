"""Checked descriptions of work, which `ops` builds and any back end runs."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from mxtile.epilogue import Activation
from mxtile.formats import Format
from mxtile.schedule import Schedule
from mxtile.tensor import QuantizedTensor


class Quantization(NamedTuple):
    """What is given is used as it is. A two-level format that is given no scale gets a global one for each matrix."""

    format: Format
    rule: str = "floor"
    rounding: str = "nearest"
    scales: torch.Tensor | None = None
    zero_points: torch.Tensor | None = None
    global_scale: torch.Tensor | None = None
    asymmetric: bool = False  # whether to choose zero points too

    @property
    def lacks_global_scale(self) -> bool:
        return self.format.two_level and self.scales is None and self.global_scale is None


class Finish(NamedTuple):
    """What happens to a product's sums. int32 output takes them unscaled; a format quantizes each row on its own."""

    out: torch.dtype | Format
    bias: torch.Tensor | None = None  # contiguous [N] or [B, N], int32 or float32
    activation: Activation | None = None
    onto: torch.Tensor | None = None  # an existing output to add to, in place

    def columns(self, n: int) -> int:
        return n // 2 if self.activation and self.activation.gated else n


class Matmul(NamedTuple):
    """The rows of `a` [..., M, K] times `w` [..., N, K] transposed, giving a matrix of `rows` rows.

    Alone, every row meets the one matrix of `w`. With `ends`, run i of the rows meets matrix i and bias i, and
    rows after the last run give zeros. With `batch`, each of its rows names the matrix of `a`, the matrix of `w` and
    the bias that give the next M rows of output.
    """

    a: QuantizedTensor
    w: QuantizedTensor
    rows: int
    finish: Finish
    input_format: Format | None = None
    ends: list[int] | None = None
    batch: torch.Tensor | None = None
    schedule: Schedule | None = None  # None: the cost model chooses


class ExpertWeights(NamedTuple):
    gate_up: QuantizedTensor
    down: QuantizedTensor
    gate_up_bias: torch.Tensor | None  # contiguous float32
    down_bias: torch.Tensor | None
    activation: Activation
    input_formats: tuple[Format | None, Format | None]
    schedule: Schedule | None = None


class Routing(NamedTuple):
    """The options of `mxtile.route`."""

    top_k: int
    scoring: str = "softmax"
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
    group_top_k: int = 2
    scale: float = 1.0


class Attention(NamedTuple):
    """Queries [B, H, T, D] at the last T of the S columns of keys [B, G, S, D] and values [B, G, S, V].

    No axis is empty. Each sequence has its tokens in one of the `runs` of columns, and the rest is padding.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    runs: list[range]
    scale: float
    window: int | None
    soft_cap: float | None
    sinks: torch.Tensor | None


Linear = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]
Layer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
FusedLayer = Callable[[torch.Tensor | QuantizedTensor, torch.Tensor, torch.Tensor], torch.Tensor]


class Backend(Protocol):
    def quantize(self, x: torch.Tensor, how: Quantization) -> QuantizedTensor: ...
    def dequantize(self, q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor: ...
    def pack(self, q: QuantizedTensor, sections: int) -> QuantizedTensor: ...
    def matmul(self, problem: Matmul) -> torch.Tensor | QuantizedTensor: ...

    def attention(self, problem: Attention) -> torch.Tensor:
        """Return [B, H, T, V], as a transposed view of a contiguous [B, T, H, V]."""

    def finish(
        self, sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
    ) -> torch.Tensor: ...

    def finish_quantized(
        self, sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
    ) -> QuantizedTensor:
        """What `quantize` makes of the float32 outputs of sums [..., M, N]. `how.out` is a format with scales."""

    def linear(self, w: QuantizedTensor, dtype: torch.dtype, biased: bool, input_format: Format | None) -> Linear:
        """A function of inputs [..., K] that are not empty, and a contiguous float32 bias or None."""

    def experts(self, weights: ExpertWeights, dtype: torch.dtype, routing_dtype: torch.dtype) -> FusedLayer:
        """A function of tokens [T, H], int64 ids [T, k] and routing weights [T, k], giving [T, H] in `dtype`.

        Neither T nor k is 0. The tokens are a tensor of `dtype`; or, if the caller named a format for them, they
        may be what `quantize_rows` makes of that tensor: a QuantizedTensor that is neither packed nor transposed, whose
        rows may be strided. The result has the same bits either way. So in the `route_dtype`, with one slot and a
        weight of 1, the function gives the output of each route, which is how expert parallelism calls it.
        """

    def combine(self, routes: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The last step of `experts` alone, with the same bits: [T, H] in the dtype of `routes` [R, H].

        Row t is the float32 sum, in slot order, of weights[t, j] · routes[positions[t, j]]. `positions` is int64
        [T, k], and -1 where a slot adds nothing, whatever its weight. All three are contiguous, and none is empty.
        """


def route_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the type of a route's output for tokens of this type. Float16 could overflow before the weight applies."""
    return torch.float32 if dtype == torch.float16 else dtype


def bad_id(ids: torch.Tensor, slot: int, experts: int) -> ValueError:
    token, position = divmod(slot, ids.shape[1])
    return ValueError(
        f"ids must be experts from 0 to {experts - 1}, or -1 or {experts} for none; "
        f"got ids[{token}, {position}] = {int(ids[token, position])}"
    )
