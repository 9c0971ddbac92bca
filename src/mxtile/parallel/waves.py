"""The rest of a round of larger batches: waves of tokens out, and of outputs back.

Counts are [ranks, 2, waves]: of routes, and of rows. A wave's message to a rank is those routes, then those rows.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from mxtile.parallel.channel import Channel
from mxtile.parallel.opening import Offer, Opening
from mxtile.parallel.placement import ROUTES, ROWS, SLICES, Manifest, Placement
from mxtile.parallel.steps import Returned, Steps
from mxtile.parallel.transfer import Transfer
from mxtile.parallel.wire import ROUTE_BYTES

WAVE_SECONDS = 1e-3  # what a further wave costs a rank


def wave_count(output_bytes: int, bytes_per_second: float) -> int:
    """More waves leave less of the travel unhidden, but each has its cost. Powers of two divide the slices evenly."""
    best = int((output_bytes / bytes_per_second / WAVE_SECONDS) ** 0.5)
    return 1 << (min(max(best, 1), SLICES).bit_length() - 1)


def in_waves(counts: np.ndarray, waves: int) -> np.ndarray:
    """Counts by slice, summed by wave."""
    return np.add.reduceat(counts, np.arange(waves) * SLICES // waves, -1)


def _in_bytes(counts: np.ndarray, row_bytes: int) -> np.ndarray:
    return counts * np.array([[ROUTE_BYTES], [row_bytes]])


def _cut(data: torch.Tensor, sizes: np.ndarray) -> Sequence[torch.Tensor]:
    return data.split_with_sizes(sizes.ravel().tolist())


def _send_tokens(
    steps: Steps, tokens: torch.Tensor, manifest: Manifest, going: np.ndarray, transfers: list[Transfer]
) -> None:
    """Every wave is queued at once, so that no rank waits for another's arithmetic until the end."""
    sizes, waves = _in_bytes(going, steps.tokens.row_bytes), len(transfers)
    routes = _cut(steps.on_device(manifest.routes.ravel().view(np.uint8)), sizes[:, ROUTES])
    rows = _cut(tokens.index_select(0, steps.on_device(manifest.tokens)).view(-1), sizes[:, ROWS])
    for wave, transfer in enumerate(transfers):
        parts = [part for to_rank in zip(routes[wave::waves], rows[wave::waves]) for part in to_rank]
        transfer.send(torch.cat(parts), sizes[..., wave].sum(1).tolist())


class _Inbox:
    """Keeps each sender's rows together and in order, since a route may name one that came with an earlier wave."""

    def __init__(self, steps: Steps, coming: np.ndarray) -> None:
        self._steps, self._coming, self.sizes = steps, coming, _in_bytes(coming, steps.tokens.row_bytes)
        by_sender = coming[:, ROWS].sum(1)
        self._firsts = by_sender.cumsum() - by_sender
        self._rows = torch.empty(by_sender.sum(), steps.tokens.row_bytes, dtype=torch.uint8, device=steps.device)
        self._places = _cut(self._rows.view(-1), self.sizes[:, ROWS])

    def take(self, wave: int, message: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The row and the local expert of each of the wave's routes."""
        parts, waves = _cut(message, self.sizes[..., wave]), self.sizes.shape[2]
        torch._foreach_copy_(list(self._places[wave::waves]), list(parts[ROWS::2]))
        rows, experts = torch.cat(list(parts[ROUTES::2])).view(torch.int32).view(-1, 2).unbind(1)
        firsts = self._steps.on_device(self._firsts.repeat(self._coming[:, ROUTES, wave]))
        return self._rows.index_select(0, firsts + rows), experts.long()


def _positions(manifest: Manifest, routes: np.ndarray, slots: int) -> np.ndarray:
    """Routes [ranks, waves] are listed by rank and then by wave, and come back by wave and then by rank."""
    ranks = (np.arange(routes.size) % len(routes)).repeat(routes.T.ravel())
    positions = np.full(slots, -1)
    positions[manifest.slots] = ranks.argsort(kind="stable")
    return positions


def finish(
    channel: Channel, placement: Placement, steps: Steps, offer: Offer, opening: Opening, waves: int | None
) -> Returned:
    manifest, counts = offer.manifest or placement.manifest(offer.ids), opening.counts()
    if counts is None:
        counts = channel.swap(steps.on_device(manifest.counts)).numpy(force=True)
    suitable = max(opening.headers.waves)
    waves = waves or suitable
    going, coming = in_waves(manifest.counts, waves), in_waves(counts, waves)

    receive, inbox = partial(channel.receive, bulk=max(waves, suitable) > 1), _Inbox(steps, coming)
    returned = offer.rows.new_empty(len(manifest.slots), steps.outputs.row_bytes)
    arrivals = [receive(returned.new_empty(sum(sizes)), sizes) for sizes in inbox.sizes.sum(1).T.tolist()]
    returns = list(map(receive, _cut(returned, going[:, ROUTES].sum(0)), going[:, ROUTES].T.tolist()))

    _send_tokens(steps, offer.rows, manifest, going, arrivals)
    computed = []
    for wave in range(waves):
        rows, experts = inbox.take(wave, arrivals[wave].wait())
        returns[wave].send(steps.compute(rows, experts), coming[:, ROUTES, wave].tolist())
        computed.append(experts)
    positions = _positions(manifest, going[:, ROUTES], offer.ids.size)
    for transfer in returns:
        transfer.wait()
    return Returned(returned, positions, computed)
