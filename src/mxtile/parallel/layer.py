"""A MoE layer whose experts are spread over the ranks of a process group."""

from operator import is_
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist

from mxtile.formats import Format
from mxtile.nn import Experts
from mxtile.ops.moe import check_routing, expert_weights
from mxtile.ops.operands import INDEX_TYPES, row_format
from mxtile.parallel.channel import Channel, channel_of
from mxtile.parallel.exchange import Header, finish_round, load, open_round, wave_count
from mxtile.parallel.placement import SLICES, Placement
from mxtile.parallel.steps import Steps
from mxtile.problems import ExpertWeights, bad_id
from mxtile.tensor.dtypes import FLOATS, check_tensor

_DTYPES = list(FLOATS)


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
        self._options = return_format, waves, buffer_bytes
        self._steps: dict[torch.dtype, Steps] = {}
        self._sources: tuple[Any, ...] = ()  # what `_steps` were made from
        self._computed: list[torch.Tensor] = []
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

    def _checked(self) -> tuple[ExpertWeights, Format | None]:
        return_format, waves, buffer_bytes = self._options
        if not isinstance(self.local_experts, Experts):
            raise TypeError(f"local_experts must be mxtile.nn.Experts, got {type(self.local_experts).__name__}")
        if waves is not None and (type(waves) is not int or not 1 <= waves <= SLICES):
            raise ValueError(f"waves must be None or an integer from 1 to {SLICES}, got {waves!r}")
        if type(buffer_bytes) is not int or buffer_bytes < 1:
            raise ValueError(f"buffer_bytes must be a positive integer, got {buffer_bytes!r}")
        back = None if return_format is None else row_format(return_format, "return_format")
        return expert_weights(*self.local_experts._arguments()), back

    def _agree(self, channel: Channel, dtype: torch.dtype | None, problem: Exception | None = None) -> None:
        """Compile for tokens of this type, if one is given, and compare with the other ranks. All raise, or none."""
        mine = steps = None
        if problem is None:
            try:
                weights, back = self._checked()
                steps = dtype and (self._steps.get(dtype) or Steps(weights, dtype, back))
                mine = len(weights.down), _facts(weights, back, dtype, *self._options[1:], self._number)
            except Exception as error:
                problem = error
        sizes, facts = zip(*channel.gather(mine, problem))
        for rank, theirs in enumerate(facts):
            for name, value in theirs.items():
                if value != facts[0][name]:
                    raise ValueError(
                        f"ranks must agree on {name}: rank 0 has {facts[0][name]}, rank {rank} has {value}"
                    )
        self._placement = Placement(sizes)
        self.local_range = range(*self._placement.starts[channel.rank : channel.rank + 2].tolist())
        if steps:
            self._steps[steps.dtype] = steps
            channel.probe(steps.device)

    def _prepared(self, x: torch.Tensor, device: torch.device) -> Steps | None:
        check_tensor("x", x, FLOATS, device)
        sources = self.local_experts._arguments()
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

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        channel, device = channel_of(self.group), self.local_experts.down.device
        _, waves, buffer_bytes = self._options
        start, senders, chosen, out, self._computed = 0, channel.ranks, None, x, []
        while senders:
            # Whatever goes wrong before the opening is announced in it, so that all ranks raise and stay in step.
            header, steps, mine, problem = Header(0, 0, 0, 0, 0, 0), None, None, None
            try:
                if steps := self._prepared(x, device):
                    chosen = self._checked_ids(steps, x, ids, weights) if chosen is None else chosen
                    limit = buffer_bytes // (steps.tokens.row_bytes + steps.outputs.row_bytes)
                    stop = start + self._placement.fitting(chosen[start:], limit, senders)
                    mine = load(steps, self._placement.manifest(chosen[start:stop]), x[start:stop], weights[start:stop])
                    count = wave_count(len(mine.manifest.slots) * steps.hidden * x.itemsize, channel.bytes_per_second)
                    header = Header(1, self._number, _DTYPES.index(x.dtype), int(stop < len(x)), mine.need, count)
            except Exception as error:
                problem = error
            with channel.in_step():
                opening = open_round(channel, header, mine, device, patient=not self._steps)
                headers = opening.headers
                if steps and mine and all(len(set(word)) == 1 for word in headers[:3]):
                    output, experts = finish_round(channel, steps, mine, opening, waves)
                    if start == 0:
                        out = output if stop == len(x) else output.new_empty(x.shape)
                    if out is not output:
                        out[start:stop] = output
                    self._computed += experts
                    start, senders = stop, sum(headers.more)
                    continue
            self._agree(channel, None if problem else x.dtype, problem)
            chosen = None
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


def _named(format: Format | None) -> str:
    return (
        f"{format} in blocks of {format.block} with {format.scale.name} scales"
        if format and format.scale
        else str(format)
    )


def _facts(
    w: ExpertWeights, back: Format | None, dtype: torch.dtype | None, waves: int | None, buffer_bytes: int, number: int
) -> dict[str, object]:
    return {
        "which layer they call, counted from the first one made": number,
        "the hidden size": w.down.shape[1],
        "the intermediate size": w.down.shape[2],
        "the weights' formats": [_named(w.gate_up.format), _named(w.down.format)],
        "input_format": [_named(format) for format in w.input_formats],
        "which biases there are": [bias is not None for bias in (w.gate_up_bias, w.down_bias)],
        "activation": repr(w.activation),
        "x's dtype": str(dtype),
        "return_format": _named(back),
        "waves": waves,
        "buffer_bytes": buffer_bytes,
    }
