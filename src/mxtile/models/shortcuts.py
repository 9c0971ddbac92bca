"""Faster `forward`s for the float modules around the products, where a small model spends half its time.

Each takes only calls that it is sure of: inference on the CPU, in the plain case. The rest go to the family's own code.
"""

from typing import Any

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling

from mxtile.cpu import blocks
from mxtile.tensor.dtypes import FLOATS

_FEW = 16  # tokens; PyTorch's product and threads route more of them faster
FAMILIES = "GraniteMoe", "GraniteMoeShared", "GraniteMoeHybrid", "Mixtral", "Olmoe", "Qwen2Moe", "Qwen3Moe"


def family(module: Any, role: str) -> str | None:
    """Of one of transformers' own modules, whose class is named for its family and this role."""
    kind = type(module)
    return kind.__name__.removesuffix(role) if kind.__module__.startswith("transformers.") else None


def is_plain(x: Any, dtype: torch.dtype) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.dtype is dtype and x.is_cpu and x.is_contiguous()


class Shortcut:
    """Stands in for one module's `forward`."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.kernels: dict[Any, Any] = {}

    def own(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "kernels": {}}


class Norm(Shortcut):
    @staticmethod
    def suits(module: Any) -> bool:
        """Some families add one to the weight, or work in groups, so the module's own result decides."""
        tensors = dict(module.state_dict()) if type(module).__name__.endswith("RMSNorm") else {}
        if tensors.keys() != {"weight"} or type(getattr(module, "variance_epsilon", None)) is not float:
            return False
        if (shape := tensors["weight"].shape) != (size := tensors["weight"].numel(),):
            return False
        ramp = torch.linspace(0.5, 3, size, dtype=torch.float32, device="cpu")
        x = torch.stack([ramp, ramp.cos() * module.variance_epsilon**0.5])[None]
        expected = torch.nn.functional.rms_norm(x, shape, ramp, module.variance_epsilon)
        found = torch.func.functional_call(module, {"weight": ramp}, x)
        return found.shape == x.shape and found.dtype == x.dtype and torch.allclose(found, expected, 1e-4, 1e-6)

    def __call__(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        x, module = hidden_states, self.module
        if not (is_compiling() or is_grad_enabled() or args or kwargs):
            weight, dtype = module._parameters.get("weight"), x.dtype
            if is_plain(x, dtype) and is_plain(weight, dtype) and x.shape[-1:] == weight.shape and dtype in FLOATS:
                if (run := self.kernels.get(key := (dtype, module.variance_epsilon))) is None:
                    run = self.kernels[key] = blocks.rms_norm(*key)
                return run(x, weight)
        return self.own(x, *args, **kwargs)


class Router(Shortcut):
    """Its logits are not rounded to the model's type before the best are chosen."""

    @staticmethod
    def suits(module: Any) -> bool:
        return family(module, "TopKRouter") in (*FAMILIES, "Qwen3Next")

    def __call__(self, hidden_states: torch.Tensor) -> Any:
        x, module = hidden_states, self.module
        if not (is_compiling() or is_grad_enabled()):
            weight, dtype, shape = module._parameters.get("weight"), x.dtype, x.shape
            if is_plain(x, dtype) and is_plain(weight, dtype) and len(shape) == 2 and shape[0] <= _FEW:
                experts, columns = weight.shape
                if columns == shape[1] and 0 < module.top_k <= experts and dtype in FLOATS:
                    key = dtype, experts, module.top_k, bool(vars(module).get("norm_topk_prob", True))
                    if (run := self.kernels.get(key)) is None:
                        run = self.kernels[key] = blocks.softmax_router(*key)
                    return run(x, weight)
        return self.own(x)


class Residuals(Shortcut):
    """Granite scales each branch before adding it back. At one token, that takes PyTorch as long as the router."""

    @staticmethod
    def suits(module: Any) -> bool:
        children = {"input_layernorm", "self_attn", "post_attention_layernorm", "block_sparse_moe"}
        return family(module, "DecoderLayer") == "GraniteMoe" and module._modules.keys() == children

    def _add(self, x: torch.Tensor, branch: torch.Tensor) -> torch.Tensor:
        dtype, factor = x.dtype, self.module.residual_multiplier
        if not (is_plain(x, dtype) and is_plain(branch, dtype) and x.shape == branch.shape and dtype in FLOATS):
            return x + branch * factor
        if (run := self.kernels.get((dtype, factor))) is None:
            run = self.kernels[dtype, factor] = blocks.add_scaled(dtype, float(factor))
        return run(x, branch)

    def __call__(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        x, parts = hidden_states, self.module._modules
        if is_compiling() or is_grad_enabled() or args or "cache" not in kwargs or "attention_mask" not in kwargs:
            return self.own(x, *args, **kwargs)
        x = self._add(x, parts["self_attn"](hidden_states=parts["input_layernorm"](x), **kwargs)[0])
        return self._add(x, parts["block_sparse_moe"](parts["post_attention_layernorm"](x)))
