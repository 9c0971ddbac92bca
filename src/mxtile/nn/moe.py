"""A whole MoE block."""

from typing import Any

import torch

from mxtile.nn.experts import Experts
from mxtile.nn.linear import Linear
from mxtile.nn.module import check_state_dict
from mxtile.ops.operands import Operand
from mxtile.ops.route import route
from mxtile.tensor.dtypes import FLOATS, check_tensor


class MoE(torch.nn.Module):
    """A router, routed experts and shared experts: [..., H] to [..., H].

    `router` is a weight [E, H], whose logits are computed in float32, or any module that gives logits. `shared` is any
    module, or `Experts` that all take every token; `shared_gate` is a weight [1, H] or a module whose sigmoid scales
    them. Other keywords are `mxtile.route`'s.
    """

    correction_bias: torch.Tensor | None

    def __init__(
        self,
        router: Operand | torch.nn.Module,
        experts: Experts,
        top_k: int,
        shared: torch.nn.Module | None = None,
        *,
        router_bias: torch.Tensor | None = None,
        shared_gate: Operand | torch.nn.Module | None = None,
        correction_bias: torch.Tensor | None = None,
        **routing: Any,
    ) -> None:
        super().__init__()
        if not isinstance(experts, Experts):
            raise TypeError(f"experts must be mxtile.nn.Experts, got {type(experts).__name__}")
        if shared is not None and not isinstance(shared, torch.nn.Module):
            raise TypeError(f"shared must be a module, got {type(shared).__name__}")
        if shared is None and shared_gate is not None:
            raise ValueError("shared_gate needs shared experts")
        if isinstance(router, torch.nn.Module) and router_bias is not None:
            raise ValueError("router_bias goes with a router that is a weight; a module has its own")
        route(
            torch.zeros(0, experts.num_experts, device=experts.down.device),
            top_k,
            correction_bias=correction_bias,
            **routing,
        )
        self.router = _projection("router", router, router_bias, (experts.num_experts, experts.hidden_size))
        self.experts = experts
        self.shared = shared
        self.top_k = top_k
        self.routing = routing
        self.shared_gate = (
            None if shared_gate is None else _projection("shared_gate", shared_gate, None, (1, experts.hidden_size))
        )
        self.register_buffer("correction_bias", None if correction_bias is None else correction_bias.detach().clone())

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        check_state_dict(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        check_tensor("x", x, FLOATS)
        if not x.ndim or x.shape[-1] != self.experts.hidden_size:
            raise ValueError(f"x must have shape [..., {self.experts.hidden_size}], got {list(x.shape)}")
        tokens = x.reshape(-1, x.shape[-1])
        logits = _logits(self.router, tokens)
        out = self.experts(tokens, *route(logits, self.top_k, correction_bias=self.correction_bias, **self.routing))
        if isinstance(self.shared, Experts):
            ids = torch.arange(self.shared.num_experts, device=x.device).expand(len(tokens), -1)
            shared = self.shared(tokens, ids, torch.ones_like(ids, dtype=torch.float32))
        elif self.shared is not None:
            shared = self.shared(tokens)
        else:
            return out.view(x.shape)
        if self.shared_gate is not None:
            shared = shared * _logits(self.shared_gate, tokens).sigmoid()
        return (out + shared).to(x.dtype).view(x.shape)


def _projection(
    name: str, given: Operand | torch.nn.Module, bias: torch.Tensor | None, shape: tuple[int, int]
) -> torch.nn.Module:
    if isinstance(given, torch.nn.Module):
        return given
    if getattr(given, "shape", None) != shape:
        raise ValueError(
            f"{name} must be a module or a weight of shape {list(shape)}, got {getattr(given, 'shape', given)!r}"
        )
    return Linear(given, bias, input_format=None)


def _logits(projection: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    return projection(tokens.float() if isinstance(projection, Linear) else tokens)
