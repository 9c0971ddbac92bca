"""How many bytes of a model's weights one token reads."""

from contextlib import ExitStack
from typing import Any

import torch

from mxtile.nn import Experts, Linear


def _experts_chosen(model: Any) -> dict[torch.nn.Module, int]:
    """Run one token, and return how many experts each layer gave it. Configs have no common name for that."""
    chosen = {}

    def note(experts: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        (ids,) = (tensor for tensor in (*args, *kwargs.values()) if not tensor.is_floating_point())
        chosen[experts] = ids.numel()

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Experts):
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        model(torch.ones(1, 1, dtype=torch.long), use_cache=False)
    return chosen


def _bytes_of(*weights: Any) -> int:
    return sum(weight.nbytes for weight in weights if weight is not None)


def bytes_per_token(model: Any) -> int:
    """Count the chosen experts, a row of each embedding, and the whole of the text model's other weights and head."""
    chosen = _experts_chosen(model)
    total = 0
    for module in {*model.get_decoder().modules(), model.get_output_embeddings()}:
        if isinstance(module, Experts):
            all_experts = _bytes_of(module.gate_up, module.down, module.gate_up_bias, module.down_bias)
            total += all_experts * chosen.get(module, 0) // module.num_experts
        elif isinstance(module, Linear):
            total += _bytes_of(module.weight, module.bias)
        elif isinstance(module, torch.nn.Embedding):
            total += module.weight[0].nbytes
        else:
            total += _bytes_of(*module.parameters(recurse=False))
    return total
