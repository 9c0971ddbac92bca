"""The contenders, as each of two ranks of one thread runs them."""

import os
import socket
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from statistics import median

import torch
import torch.distributed as dist

from mxtile.bench import workload
from mxtile.bench.parallel import link
from mxtile.bench.parallel.model import TOKEN_FORMAT
from mxtile.bench.workload import Layer, Run
from mxtile.nn import Experts
from mxtile.ops.backends import backend
from mxtile.parallel import ExpertParallel, share
from mxtile.parallel.transfer import Transfer

RANKS = 2
OURS, ONE_WAVE, NARROW = "ExpertParallel", "waves=1", 'return_format="mxfp8"'
PLAIN, ALONE = "plain all-to-all", "one rank"
_TIMEOUT = timedelta(minutes=2)


def plain(local: Experts, group: "dist.ProcessGroup", slow: bool) -> Run:
    """The usual way, on the same kernels and transfers: counts, then a bfloat16 row out and back for every route."""
    held, receive = local.num_experts, partial(Transfer, group, bulk=slow)

    def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        order, counts = ids.flatten().argsort(), ids.flatten().bincount(minlength=RANKS * held)
        arriving = receive(torch.empty_like(counts), [held] * RANKS).send(counts, [held] * RANKS).wait()
        going, coming = (t.view(RANKS, held).sum(1).tolist() for t in (counts, arriving))
        sent, received = x.index_select(0, order // ids.shape[1]), x.new_empty(sum(coming), x.shape[1])
        there, back = receive(received, coming), receive(torch.empty_like(sent), going)
        there.send(sent, going).wait()
        experts = torch.arange(held).repeat(RANKS).repeat_interleave(arriving).unsqueeze(1)
        outputs = back.send(local(received, experts, torch.ones(experts.shape)), coming).wait()
        return backend(x.device).combine(outputs, order.argsort().view(ids.shape), weights)

    return run


class Rank:
    """Its methods are called on both ranks at once."""

    def __init__(self, rank: int, name: str, store: str) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{store}", _TIMEOUT, RANKS, rank)
        self.rank, self.layer = rank, Layer(name, "mxfp4")
        self.local = Experts(*self.layer.stacks(share(self.layer.experts)), input_format=(TOKEN_FORMAT, "auto"))
        self.whole = workload.in_mxtile(self.layer)
        self.runs = {False: self._contenders(False)}  # by whether they use the slow link

    def _contenders(self, slow: bool) -> dict[str, Run]:
        """On a new group, which times its link as it is now."""
        group = dist.new_group(timeout=_TIMEOUT)
        return {
            OURS: ExpertParallel(self.local, group),
            ONE_WAVE: ExpertParallel(self.local, group, waves=1),
            NARROW: ExpertParallel(self.local, group, return_format="mxfp8"),
            PLAIN: plain(self.local, group, slow),
        }

    def connect(self, namespaces: Sequence[str]) -> None:
        link.enter(namespaces[self.rank])
        os.environ["GLOO_SOCKET_IFNAME"] = link.INTERFACE
        self.runs[True] = self._contenders(True)

    def draw(self, tokens: int) -> None:
        """Batches of this many tokens, on both ranks together."""
        self.batches = self.layer.batches(tokens)
        self.halves = [[part.tensor_split(RANKS)[self.rank] for part in batch] for batch in self.batches]

    def warm(self, slow: bool) -> bool:
        """Run every contender, and say whether those that should give the bits of one rank do."""
        want = self.whole(*self.batches[0]).tensor_split(RANKS)[self.rank]
        outputs = {name: run(*self.halves[0]) for name, run in self.runs[slow].items()}
        return all(torch.equal(got, want) for name, got in outputs.items() if name != NARROW)

    def weight_bytes(self) -> int:
        return self.local.gate_up.nbytes + self.local.down.nbytes

    def seconds(self, contender: str, slow: bool) -> float:
        """The median of a call, on whichever rank took longer."""
        times = torch.zeros(len(self.batches), dtype=torch.float64)
        dist.barrier()
        for i, (batch, half) in enumerate(zip(self.batches, self.halves)):
            start = time.perf_counter()
            if contender != ALONE:
                self.runs[slow][contender](*half)
            elif self.rank == 0:
                self.whole(*batch)
            times[i] = time.perf_counter() - start
        dist.all_reduce(times, dist.ReduceOp.MAX)
        return median(times.tolist())

    def stop(self) -> None:
        dist.destroy_process_group()
