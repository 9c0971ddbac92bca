"""The MoE layer."""

from typing import Any

import torch

from mxtile.epilogue import Activation, SwiGLU
from mxtile.ops import blanks
from mxtile.ops.backends import backend
from mxtile.ops.library import operator
from mxtile.ops.linear import linear
from mxtile.ops.operands import INDEX_TYPES, InputFormat, Operand, as_quantized, check_activation, resolve_input_format
from mxtile.problems import ExpertWeights, Layer
from mxtile.reference.products import activate
from mxtile.schedule.options import Schedule, checked
from mxtile.tensor import PackedTensor, QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, check_tensor

InputFormats = InputFormat | tuple[InputFormat, InputFormat]
SILU = SwiGLU()


def expert_weights(
    gate_up: Operand,
    down: Operand,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    activation: Activation,
    input_format: InputFormats,
    schedule: Schedule | str = "auto",
) -> ExpertWeights:
    gate_up = as_quantized("gate_up", gate_up)
    down = as_quantized("down", down, gate_up.device)
    if gate_up.ndim != 3 or not gate_up.numel():
        raise ValueError(f"gate_up must have shape [E, 2I, H] with no empty axis, got {list(gate_up.shape)}")
    experts, n, hidden = gate_up.shape
    check_activation(activation, n, "gate_up")
    expected = [experts, hidden, n // 2 if activation.gated else n]
    if list(down.shape) != expected:
        raise ValueError(
            f"down must have shape {expected} to match gate_up's {list(gate_up.shape)}, got {list(down.shape)}"
        )
    biases = []
    for name, bias, size in (("gate_up_bias", gate_up_bias, n), ("down_bias", down_bias, hidden)):
        if bias is not None:
            check_tensor(name, bias, FLOATS, down.device)
            if bias.shape != (experts, size):
                raise ValueError(f"{name} must have shape {[experts, size]}, got {list(bias.shape)}")
        biases.append(None if bias is None else bias.detach().float().resolve_neg().contiguous())
    order = checked(schedule)
    if order and (order != Schedule(order.tile, order.order, order.band) or order.order == "resident_a"):
        raise ValueError(
            "a MoE layer deals whole tiles as threads come free: its schedule must set only tile, order and band; "
            f"got {schedule!r}"
        )
    first, second = input_format if isinstance(input_format, tuple) and len(input_format) == 2 else (input_format,) * 2
    formats = resolve_input_format(first, gate_up), resolve_input_format(second, down)
    return ExpertWeights(gate_up, down, biases[0], biases[1], activation, formats, order)


def check_routing(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, hidden: int) -> torch.Size:
    """Returns the shape of the ids."""
    shape, routing = x.shape, ids.shape
    if len(shape) != 2 or shape[1] != hidden:
        raise ValueError(f"x must have shape [tokens, {hidden}], got {list(shape)}")
    if len(routing) != 2 or routing[0] != shape[0]:
        raise ValueError(f"ids must have shape [{shape[0]}, k], a row for each token of x; got {list(routing)}")
    if weights.shape != routing:
        raise ValueError(f"weights must have the shape of ids, {list(routing)}; got {list(weights.shape)}")
    return routing


class PreparedExperts:
    """Checked weights, and the back end's layer for each combination of types that has been seen."""

    def __init__(self, weights: ExpertWeights) -> None:
        self.weights, self._device, self._hidden = weights, weights.down.device, weights.down.shape[1]
        self._layers: dict[Any, Layer] = {}

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        try:
            kinds = (
                x.dtype,
                ids.dtype,
                weights.dtype,
                x.device,
                ids.device,
                weights.device,
                x.layout,
                ids.layout,
                weights.layout,
            )
            layer = self._layers[kinds]
        except (AttributeError, KeyError):
            layer = None
        if layer is None:
            check_tensor("x", x, FLOATS, self._device)
            check_tensor("ids", ids, INDEX_TYPES, self._device)
            check_tensor("weights", weights, FLOATS, self._device)
        routing = check_routing(x, ids, weights, self._hidden)
        if 0 in routing:
            layer = _no_routes
        elif layer is None:
            layer = self._layers[kinds] = backend(self._device).experts(self.weights, x.dtype, weights.dtype)
        if kinds[1] is not torch.int64 or x.is_neg() or ids.is_neg() or weights.is_neg():
            x, ids, weights = x.resolve_neg(), ids.resolve_neg().long(), weights.resolve_neg()
        if torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad):
            return _Differentiable.apply(layer, self.weights, x, ids, weights)
        return layer(x, ids, weights)


def _no_routes(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(x)


def _expert(w: ExpertWeights, index: int, x: torch.Tensor) -> torch.Tensor:
    first, second = (None if bias is None else bias[index] for bias in (w.gate_up_bias, w.down_bias))
    hidden = activate(linear(x, w.gate_up[index], first, w.input_formats[0]), w.activation)
    return linear(hidden, w.down[index], second, w.input_formats[1])


class _Differentiable(torch.autograd.Function):
    """Gradients for the tokens and routing weights, recomputed one expert at a time."""

    @staticmethod
    def forward(
        ctx: Any, layer: Layer, experts: ExpertWeights, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        ctx.weights = experts
        ctx.save_for_backward(x, ids, weights)
        return layer(x, ids, weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[None, None, torch.Tensor, None, torch.Tensor]:
        x, ids, weights = ctx.saved_tensors
        to_x, to_weights = torch.zeros_like(x, dtype=torch.float32), torch.zeros_like(weights)
        for index in ids[(ids >= 0) & (ids < len(ctx.weights.down))].unique().tolist():
            tokens, slots = torch.where(ids == index)
            with torch.enable_grad():
                inputs = x[tokens].detach().float().requires_grad_()
                outputs = _expert(ctx.weights, index, inputs)
            gradient = upstream[tokens].float()
            to_weights[tokens, slots] = (gradient * outputs).sum(-1).to(weights.dtype)
            to_x.index_add_(0, tokens, torch.autograd.grad(outputs, inputs, gradient * weights[tokens, slots, None])[0])
        return None, None, to_x.to(x.dtype), None, to_weights


class _LastLayer:
    """The last layer that a packed `gate_up` was part of, and its key. It holds whatever the key has the address of."""

    last: tuple[object, PreparedExperts] | None = None

    @classmethod
    def prepare(cls, gate_up: QuantizedTensor) -> "_LastLayer":
        return cls()


@operator(blanks.moe)
def moe(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: Operand,
    down: Operand,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    activation: Activation = SILU,
    input_format: InputFormats = "auto",
    schedule: Schedule | str = "auto",
) -> torch.Tensor:
    """`mxtile.nn.Experts` as a function. It reads weights where they are, packed or not.

    Only a packed `gate_up` whose halves are not multiples of 16 rows is copied, once.
    """
    rest = gate_up_bias, down_bias, activation, input_format, schedule
    if not (
        isinstance(gate_up, PackedTensor) and isinstance(down, PackedTensor) and all(map(_used_as_it_is, rest[:2]))
    ):
        return PreparedExperts(expert_weights(gate_up, down, *rest))(x, ids, weights)
    biases = [bias if bias is None else (bias.data_ptr(), bias.shape) for bias in rest[:2]]
    key = down.identity(), biases, rest[2:]
    kept = gate_up.prepared(_LastLayer)
    last = kept.last
    if last is None or last[0] != key:
        last = kept.last = key, PreparedExperts(expert_weights(gate_up.detached(), down.detached(), *rest))
    return last[1](x, ids, weights)


def _used_as_it_is(bias: Any) -> bool:
    if not isinstance(bias, torch.Tensor):
        return bias is None
    return bias.dtype == torch.float32 and bias.layout == torch.strided and bias.is_contiguous() and not bias.is_neg()
