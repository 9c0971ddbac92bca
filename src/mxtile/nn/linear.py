"""A dense layer."""

import torch
from torch.compiler import is_compiling

from mxtile.nn.module import QuantizedModule
from mxtile.ops.linear import PreparedLinear, linear
from mxtile.ops.operands import InputFormat, Operand, as_quantized
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, check_tensor


class Linear(QuantizedModule):
    """`mxtile.linear` with a weight [N, K] that is packed here. The original is not kept."""

    weight_names = ("weight",)
    weight: QuantizedTensor
    bias: torch.Tensor | None

    def __init__(self, weight: Operand, bias: torch.Tensor | None = None, input_format: InputFormat = "auto") -> None:
        super().__init__()
        weight = PreparedLinear(as_quantized("weight", weight), input_format).w
        self.input_format = input_format
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            check_tensor("bias", bias, FLOATS, weight.device)
            if bias.shape != (self.out_features,):
                raise ValueError(f"bias must have shape [{self.out_features}], got {list(bias.shape)}")
        self._set_weight("weight", weight)
        self.register_buffer("bias", None if bias is None else bias.detach().to(torch.float32, copy=True))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if is_compiling():
            return linear(x, self.weight, self.bias, self.input_format)
        if self._prepared is None:
            self._prepared = PreparedLinear(self.weight, self.input_format)
        return self._prepared(x, self.bias)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, format={self.weight.format}, input_format={self.input_format}"
