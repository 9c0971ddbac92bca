"""Which rank holds each expert, and in which order a rank's routes leave."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch.distributed as dist

from mxtile.parallel.channel import channel_of

SLICES = 8  # of each rank's experts; a wave is one or more of them
ROUTES, ROWS = 0, 1  # along the middle axis of counts


def share(num_experts: int, group: "dist.ProcessGroup | None" = None) -> range:
    """This rank's run of experts. Where they do not divide evenly, the first ranks hold one more."""
    channel = channel_of(group)
    if type(num_experts) is not int or num_experts < channel.ranks:
        raise ValueError(
            f"num_experts must be an integer of at least {channel.ranks}, one for each rank; got {num_experts!r}"
        )
    each, extra = divmod(num_experts, channel.ranks)
    return range(*(rank * each + min(rank, extra) for rank in (channel.rank, channel.rank + 1)))


class Manifest(NamedTuple):
    """What one rank sends, ordered by destination and then by slice. A token goes with the first slice to need it."""

    tokens: np.ndarray  # of each row that is sent
    slots: np.ndarray  # of each route, in the flattened ids
    routes: np.ndarray  # int32 [routes, 2]: which of the rows sent to that rank, and which of its experts
    counts: np.ndarray  # [ranks, 2, SLICES]: of routes, and of rows


class Placement:
    """Waves divide the experts, not the tokens, so that each expert's weights are still read once.

    Only a rank with fewer experts than slices divides each expert's tokens as well.
    """

    def __init__(self, sizes: Sequence[int]) -> None:
        self.ranks, self.experts, self._starts = len(sizes), sum(sizes), [0, *accumulate(sizes)]
        owners = np.repeat(np.arange(self.ranks), sizes)
        self._owners = np.append(owners, self.ranks)  # ids of -1 and of E both name the last entry
        self._local = np.arange(self.experts) - np.array(self._starts)[owners]
        held = np.array(sizes)[owners, None]
        slices = (self._local[:, None] * SLICES + np.arange(SLICES) * (held < SLICES)) // held
        self._cells = owners[:, None] * SLICES + slices  # by expert, and token modulo SLICES

    def run(self, rank: int) -> range:
        """Its experts."""
        return range(self._starts[rank], self._starts[rank + 1])

    def owners(self, ids: np.ndarray) -> np.ndarray:
        """The rank of each id, or the number of ranks where it names no expert."""
        return self._owners[ids]

    def _routes(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The slot, token and expert of each."""
        flat = ids.ravel()
        slots = (self.owners(flat) < self.ranks).nonzero()[0]
        return slots, slots // max(ids.shape[1], 1), flat[slots]

    def fitting(self, ids: np.ndarray, limit: int, senders: int) -> int:
        """How many of the first tokens can go, so that no rank sends or receives more than `limit` routes.

        One token always can.
        """
        quota = limit // senders
        if ids.size <= quota:
            return len(ids)
        ids = ids[: limit // ids.shape[1]]
        _, tokens, experts = self._routes(ids)
        owners = self.owners(experts)
        counts = np.bincount(owners)
        first_too_many = (counts.cumsum() - counts + quota)[counts > quota]
        return max(1, int(tokens[owners.argsort(kind="stable")[first_too_many]].min(initial=len(ids))))

    def manifest(self, ids: np.ndarray) -> Manifest:
        slots, tokens, experts = self._routes(ids)
        cells = self._cells[experts, tokens % SLICES]
        order = cells.argsort(kind="stable")
        slots, tokens, experts, cells = slots[order], tokens[order], experts[order], cells[order]
        owners = cells // SLICES
        _, first, pair = np.unique(owners * len(ids) + tokens, return_index=True, return_inverse=True)
        leads = np.sort(first)  # the routes that bring their token with them
        routes = np.empty((len(slots), 2), np.int32)
        routes[:, 0] = leads.searchsorted(first[pair]) - owners[leads].searchsorted(owners)
        routes[:, 1] = self._local[experts]
        counts = np.empty((self.ranks, 2, SLICES), np.int64)
        for kind, counted in ((ROUTES, cells), (ROWS, cells[leads])):
            counts[:, kind] = np.bincount(counted, minlength=self.ranks * SLICES).reshape(-1, SLICES)
        return Manifest(tokens[leads], slots, routes, counts)
