"""Inputs times weights, with the inputs quantized on the way in."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from mxtile.ops import blanks
from mxtile.ops.backends import backend
from mxtile.ops.library import operator
from mxtile.ops.matmul import matmul
from mxtile.ops.operands import InputFormat, Operand, as_quantized, resolve_input_format
from mxtile.ops.plain import torch_wins
from mxtile.problems import Linear
from mxtile.tensor import PackedTensor, QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, check_tensor


class PreparedLinear:
    """Checked weights, and the back end's product for each kind of input that has been seen."""

    def __init__(self, w: QuantizedTensor, input_format: InputFormat) -> None:
        if w.ndim != 2:
            raise ValueError(f"w must have shape [N, K], got {list(w.shape)}")
        self.w, self.input_format = w, resolve_input_format(input_format, w)
        (self._n, self._k), self._device = w.shape, w.device
        self._products: dict[Any, Linear] = {}

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        try:
            product = self._products[x.dtype, x.device, x.layout, bias is None]
        except (AttributeError, KeyError):
            check_tensor("x", x, FLOATS, self._device)
            product = None
        shape = x.shape
        if not shape or shape[-1] != self._k:
            raise ValueError(f"x must have shape [..., {self._k}] to match w's {list(self.w.shape)}, got {list(shape)}")
        if bias is not None:
            check_tensor("bias", bias, FLOATS, self._device)
            if bias.shape != (self._n,):
                raise ValueError(f"bias must have shape [{self._n}], got {list(bias.shape)}")
            bias = bias.float().resolve_neg().contiguous()
        if 0 in shape or not self._n:
            return matmul(x, self.w.mT, bias, x.dtype)
        if product is None:
            product = backend(self._device).linear(self.w, x.dtype, bias is not None, self.input_format)
            self._products[x.dtype, x.device, x.layout, bias is None] = product
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            return _Differentiable.apply(product, self.w, x, bias)
        return product(x, bias)


class _LinearFor(NamedTuple):
    input_format: InputFormat

    def prepare(self, w: QuantizedTensor) -> PreparedLinear:
        return PreparedLinear(w, self.input_format)


class _Differentiable(torch.autograd.Function):
    """Gradients pass through the quantizing of inputs as if it were exact. The weights stay quantized."""

    @staticmethod
    def forward(
        ctx: Any, product: Callable[..., Any], w: QuantizedTensor, x: torch.Tensor, bias: torch.Tensor | None
    ) -> Any:
        ctx.w = w
        return product(x, bias)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        to_x = matmul(upstream, ctx.w, out_dtype=upstream.dtype) if ctx.needs_input_grad[2] else None
        to_bias = upstream.reshape(-1, upstream.shape[-1]).float().sum(0) if ctx.needs_input_grad[3] else None
        return None, None, to_x, to_bias


@operator(blanks.linear)
def linear(
    x: Operand, w: Operand, bias: torch.Tensor | None = None, input_format: InputFormat = "auto"
) -> torch.Tensor:
    """As `F.linear`, in x's dtype; `w` is [N, K].

    `input_format` is what each row of x is quantized to first: a format, None, or "auto" for the faster of None and
    block int8. An x that is already quantized is used as it is, and gives float32.
    """
    if (
        isinstance(w, PackedTensor)
        and isinstance(x, torch.Tensor)
        and (input_format is None or isinstance(input_format, str))
    ):
        return w.prepared(_LinearFor(input_format))(x, bias)
    weights = as_quantized("w", w)
    prepared = PreparedLinear(weights, input_format)
    trains = isinstance(w, torch.Tensor) and w.requires_grad and torch.is_grad_enabled()
    if isinstance(x, QuantizedTensor) or trains:
        if input_format not in (None, "auto"):
            raise ValueError(f"input_format={input_format!r} needs a plain x and weights without a gradient")
        dtype = x.dtype if isinstance(x, torch.Tensor) else torch.float32
        # On a CPU, a row's sums must not depend on its company, so K stays whole.
        return matmul(x, w.mT, bias, dtype, schedule="data_parallel" if w.device.type == "cpu" else "auto")
    plain = isinstance(w, torch.Tensor) and isinstance(x, torch.Tensor) and prepared.input_format is None
    if plain and torch_wins(x, w.mT, None) and (bias is None or _fits(bias, w)):  # type: ignore[arg-type]
        return torch.nn.functional.linear(x, w, bias)  # type: ignore[arg-type]
    return prepared(x, bias)


def _fits(bias: Any, w: torch.Tensor) -> bool:
    return isinstance(bias, torch.Tensor) and (bias.dtype, bias.device, bias.shape) == (w.dtype, w.device, w.shape[:1])
