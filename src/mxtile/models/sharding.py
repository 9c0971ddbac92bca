"""A model whose experts are spread over ranks. Each pass through it needs them all, whoever has tokens."""

from collections import deque
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from mxtile.models.packed_modules import ModelExperts, routed_on
from mxtile.parallel import ExpertParallel

# If Gloo's thread were the last to hold a finished transfer, freeing its tensor could abort a process that is exiting.
_last_work: deque[Any] = deque(maxlen=1)


class ShardedExperts(ExpertParallel):
    def __init__(self, local_experts: ModelExperts, group: "dist.ProcessGroup | None") -> None:
        super().__init__(local_experts, group)
        self.layer, self.is_first = local_experts.layer, False

    def busy_ranks(self, is_busy: bool) -> int:
        """Collective: how many ranks are starting a pass with tokens of their own."""
        count = torch.tensor([int(is_busy)], device=self.local_experts.down.device)
        work = dist.all_reduce(count, group=self.group, async_op=True)
        work.wait()
        _last_work.append(work)
        return int(count)

    def forward(self, *args: torch.Tensor, **kwargs: torch.Tensor) -> torch.Tensor:
        if self.is_first:
            self.busy_ranks(True)
        return routed_on(self.local_experts.down.device, super().forward, self.layer, args, kwargs)


def _sharded(model: Any) -> list[ShardedExperts]:
    if not (layers := [module for module in model.modules() if isinstance(module, ShardedExperts)]):
        raise ValueError("the model must have been loaded with expert_parallel")
    return layers


@torch.no_grad()
def serve(model: Any) -> None:
    layers = _sharded(model)
    while layers[0].busy_ranks(False):
        for layer in layers:
            local = layer.local_experts
            x = torch.empty(0, local.hidden_size, dtype=model.dtype, device=local.down.device)
            ExpertParallel.forward(layer, x, x[:, :1].long(), x[:, :1])


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    result = type(model).generate(model, *args, **kwargs | {"synced_gpus": False})
    serve(model)
    return result


def keep_in_step(model: Any) -> None:
    """A rank that has finished generating serves the others until they have too."""
    _sharded(model)[0].is_first = True
    if model.can_generate():
        model.generate = partial(_generate, model)
