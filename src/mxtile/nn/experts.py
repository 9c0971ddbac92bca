"""The routed experts of a MoE layer."""

from typing import Any

import torch
from torch.compiler import is_compiling

from mxtile.epilogue import Activation
from mxtile.nn.module import QuantizedModule
from mxtile.ops.moe import SILU, InputFormats, PreparedExperts, expert_weights, moe
from mxtile.ops.operands import Operand
from mxtile.schedule import Schedule
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, check_tensor


class Experts(QuantizedModule):
    """y[t] = Σ weights[t, j] · expert ids[t, j] applied to x[t], as one fused operator.

    `gate_up` is [E, 2I, H] with the gate's rows first, and `down` is [E, H, I]. Both are packed, and the originals
    are not kept. `input_format` is what each product's inputs are quantized to: a format, None, "auto", or a pair
    of these for the two products.
    """

    weight_names = ("gate_up", "down")
    gate_up: QuantizedTensor
    down: QuantizedTensor
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None

    def __init__(
        self,
        gate_up: Operand,
        down: Operand,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        activation: Activation = SILU,
        input_format: InputFormats = "auto",
        schedule: Schedule | str = "auto",
    ) -> None:
        super().__init__()
        checked = expert_weights(gate_up, down, gate_up_bias, down_bias, activation, input_format, schedule)
        self.activation = activation
        self.input_format = input_format
        self.schedule = schedule
        self.num_experts, self.hidden_size, self.intermediate_size = checked.down.shape
        self._set_weight("gate_up", checked.gate_up)
        self._set_weight("down", checked.down)
        for name, bias in (("gate_up_bias", checked.gate_up_bias), ("down_bias", checked.down_bias)):
            self.register_buffer(name, None if bias is None else bias.clone())

    def _sections(self, name: str) -> int:
        return self.activation.halves if name == "gate_up" else 1

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("gate_up_bias", "down_bias") and value is not None:
            check_tensor(f"{self._label()}.{name}", value, FLOATS)
            if value.requires_grad:
                raise ValueError(f"{self._label()}.{name} is frozen like the weights, so it cannot require a gradient")
            value = value.detach().float().contiguous()  # the kernels read this very memory, and so see later edits
        super().__setattr__(name, value)

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """[T, H], [T, k], [T, k] to [T, H] in x's dtype. Ids of -1 and E contribute nothing."""
        if is_compiling():
            return moe(x, ids, weights, *self._arguments())
        if self._prepared is None:
            self._prepared = PreparedExperts(expert_weights(*self._arguments()))
        return self._prepared(x, ids, weights)

    def _arguments(self) -> tuple[Any, ...]:
        biases = self.gate_up_bias, self.down_bias
        return self.gate_up, self.down, *biases, self.activation, self.input_format, self.schedule

    def extra_repr(self) -> str:
        sizes = f"experts={self.num_experts}, hidden={self.hidden_size}, intermediate={self.intermediate_size}"
        return f"{sizes}, format={self.gate_up.format}, input_format={self.input_format}"
