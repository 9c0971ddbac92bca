"""A MoE layer whose experts are spread over the ranks of a process group."""

from operator import is_
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from mxtile.formats import Format
from mxtile.nn import Experts
from mxtile.ops.moe import check_routing, expert_weights
from mxtile.ops.operands import INDEX_TYPES
from mxtile.parallel import small, waves
from mxtile.parallel.agreement import Options, check_agreed, facts_of
from mxtile.parallel.channel import Channel, channel_of
from mxtile.parallel.opening import Header, Offer, Opening, open_round
from mxtile.parallel.placement import Placement
from mxtile.parallel.steps import Steps
from mxtile.problems import bad_id
from mxtile.tensor.dtypes import FLOATS, check_tensor

_DTYPES = list(FLOATS)
_Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # tokens, ids and weights


class ExpertParallel(torch.nn.Module):
    """`Experts` over all the ranks' experts, with the same bits. Rank r holds the r-th run of them, of any length.

    Making one and calling it are collective: every rank of the group does so in the same order, with or without
    tokens. `return_format`, such as "mxfp8", quantizes the outputs of routes for the way back, which changes the
    result. `waves`, from 1 to 8, fixes a number that otherwise follows the batch and the link's speed. A rank works
    on at most `buffer_bytes` of tokens and outputs at once; larger batches go in rounds.
    """

    def __init__(
        self,
        local_experts: Experts,
        group: "dist.ProcessGroup | None" = None,
        *,
        return_format: str | Format | None = None,
        waves: int | None = None,
        buffer_bytes: int = 128 << 20,
    ) -> None:
        super().__init__()
        self.local_experts, self.group = local_experts, group
        self._options = Options(return_format, waves, buffer_bytes)
        self._steps: dict[torch.dtype, Steps] = {}
        self._sources: tuple[Any, ...] = ()  # what `_steps` were made from
        self._computed: list[torch.Tensor] = []  # the local expert of each route in the last call
        channel = channel_of(group)
        self._number, channel.layers = channel.layers, channel.layers + 1
        self._agree(channel, None)

    @property
    def num_experts(self) -> int:
        """On all ranks together."""
        return self._placement.experts

    @property
    def expert_counts(self) -> torch.Tensor:
        """How many tokens, from all ranks, each of this rank's experts took in the last call."""
        none = torch.empty(0, dtype=torch.int64, device=self.local_experts.down.device)
        return torch.cat(self._computed or [none]).bincount(minlength=len(self.local_range))

    def _agree(self, channel: Channel, dtype: torch.dtype | None, problem: Exception | None = None) -> None:
        """Compile for tokens of this type, if one is given, and compare with the other ranks. All raise, or none."""
        mine = steps = None
        if problem is None:
            try:
                if not isinstance(self.local_experts, Experts):
                    raise TypeError(f"local_experts must be mxtile.nn.Experts, got {type(self.local_experts).__name__}")
                weights = expert_weights(*self.local_experts._arguments())
                mine = len(weights.down), facts_of(self._number, weights, dtype, self._options)
                steps = dtype and (self._steps.get(dtype) or Steps(weights, dtype, self._options.check()))
            except Exception as error:
                problem = error
        sizes, facts = zip(*channel.gather(mine, problem))
        check_agreed(facts)
        self._placement = Placement(sizes)
        self.local_range = self._placement.run(channel.rank)
        if steps:
            self._steps[steps.dtype] = steps
            channel.probe(steps.device)

    def _prepared(self, channel: Channel, x: torch.Tensor, device: torch.device) -> Steps | None:
        """None until the ranks have agreed on this type of token, with the weights and the group as they are now."""
        check_tensor("x", x, FLOATS, device)
        sources = channel, *self.local_experts._arguments()
        if not (self._sources and all(map(is_, sources, self._sources))):
            self._sources, self._steps = sources, {}
        return self._steps.get(x.dtype)

    def _checked_ids(self, steps: Steps, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> np.ndarray:
        check_tensor("ids", ids, INDEX_TYPES, steps.device)
        check_tensor("weights", weights, FLOATS, steps.device)
        check_routing(x, ids, weights, steps.hidden)
        found = ids.numpy(force=True).astype(np.int64, order="C", copy=False)
        if (wrong := (found < -1) | (found > self.num_experts)).any():
            raise bad_id(ids, int(wrong.argmax()), self.num_experts)
        return found

    def _offer(self, channel: Channel, steps: Steps, x: torch.Tensor, ids: np.ndarray, senders: int) -> Offer:
        """As many of the first tokens as the buffers take, while `senders` ranks share them."""
        placement, row_bytes = self._placement, steps.tokens.row_bytes
        tokens = placement.fitting(ids, self._options.buffer_bytes // (row_bytes + steps.outputs.row_bytes), senders)
        more = tokens < len(ids)
        if more:
            x, ids = x[:tokens], ids[:tokens]
        need, routes = tokens * row_bytes + ids.nbytes, int(np.count_nonzero(placement.owners(ids) < channel.ranks))
        suitable = waves.wave_count(routes * steps.hidden * x.itemsize, channel.bytes_per_second)
        header = Header(1, self._number, _DTYPES.index(x.dtype), tokens, ids.shape[1], int(more), need, suitable)
        return Offer(header, steps.tokens.encode(x), ids, placement.manifest(ids) if need > channel.room else None)

    def _open(
        self, channel: Channel, batch: _Batch, checked: np.ndarray | None, start: int, senders: int
    ) -> tuple[Steps, np.ndarray | None, Offer, Opening]:
        """A round for the tokens from `start` on. A rank's problem is announced in it, so that all stay in step.

        The first round checks the batch's ids, and gives them back for the later ones.
        """
        x, device = batch[0], self.local_experts.down.device
        while True:
            steps = offer = problem = None
            try:
                if steps := self._prepared(channel, x, device):
                    checked = self._checked_ids(steps, *batch) if checked is None else checked
                    offer = self._offer(channel, steps, x[start:], checked[start:], senders)
            except Exception as error:
                problem = error
            with channel.in_step():
                opening = open_round(channel, offer, device, patient=not self._steps)
            if steps and offer and opening.agreed:
                return steps, checked, offer, opening
            self._agree(channel, None if problem else x.dtype, problem)
            checked = None  # the number of experts may have changed

    def _finish(
        self, channel: Channel, steps: Steps, offer: Offer, opening: Opening, weights: torch.Tensor
    ) -> torch.Tensor:
        """The output for the tokens of the offer."""
        if opening.is_small:
            returned = small.finish(channel, self._placement, steps, offer, opening)
        else:
            returned = waves.finish(channel, self._placement, steps, offer, opening, self._options.waves)
        self._computed.extend(returned.computed)
        return steps.combine(returned.rows, steps.on_device(returned.positions.reshape(offer.ids.shape)), weights)

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Rounds go on until no rank has tokens left."""
        channel = channel_of(self.group)
        start, senders, checked, out = 0, channel.ranks, None, x
        self._computed.clear()
        while senders:
            steps, checked, offer, opening = self._open(channel, (x, ids, weights), checked, start, senders)
            stop = start + offer.header.tokens
            with channel.in_step():
                output = self._finish(channel, steps, offer, opening, weights[start:stop])
                if start == 0:
                    out = output.new_empty(x.shape) if offer.header.more else output
                if out is not output:
                    out[start:stop] = output
            start, senders = stop, sum(opening.headers.more)
        return out

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """This rank's [T, H], [T, k], [T, k] to [T, H] in x's dtype. Ids are global; -1 and E contribute nothing."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(ExpertParallel.forward)(self, x, ids, weights)
        if torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in (x, weights)):
            return _ForwardOnly.apply(self, x, ids, weights)
        return self._run(x, ids, weights)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_steps": {}, "_sources": ()}

    def extra_repr(self) -> str:
        return f"experts {self.local_range.start} to {self.local_range.stop - 1} of {self.num_experts}"


class _ForwardOnly(torch.autograd.Function):
    """Keeps the output in the graph, so that gradients are refused and not left out."""

    @staticmethod
    def forward(
        ctx: Any, layer: ExpertParallel, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        return layer._run(x, ids, weights)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> NoReturn:
        raise NotImplementedError("ExpertParallel has no gradients; use mxtile.nn.Experts in one process to train")
