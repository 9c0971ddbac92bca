"""One round of a call: an opening message, then the waves of tokens out and of outputs back.

The opening has a size that all ranks know. It tells each rank what will follow, and carries a small batch whole.
"""

from collections.abc import Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from mxtile.parallel.channel import PATIENCE, Channel
from mxtile.parallel.placement import SLICES, Manifest
from mxtile.parallel.steps import Steps
from mxtile.parallel.wire import ROUTE_BYTES

Word = TypeVar("Word")
WAVE_SECONDS = 1e-3  # what a further wave costs a rank


class Header(NamedTuple, Generic[Word]):
    """What a rank tells all the others alike, so that all take the same decisions."""

    ready: Word  # 0 if it has a problem to report or kernels to compile, and sends nothing more
    layer: Word
    dtype: Word
    more: Word  # whether it has tokens left after this round
    need: Word  # bytes that would hold its message to any rank, however its tokens were routed
    waves: Word  # that suit its load and its link


_WORDS = len(Header._fields)
HEADER_BYTES = 8 * _WORDS + 4 * 2 * SLICES


class Load(NamedTuple):
    """This rank's part in a round. Its routes and rows are bytes, in the manifest's order."""

    manifest: Manifest
    routes: torch.Tensor
    rows: torch.Tensor
    weights: torch.Tensor
    sizes: np.ndarray  # the manifest's counts, in bytes
    need: int


class Opening(NamedTuple):
    headers: Header[list[int]]  # by rank
    counts: np.ndarray  # [ranks, 2, SLICES]: of the routes and rows that come here
    inline: torch.Tensor | None  # [ranks, room]: those routes and rows, if every rank's fitted


def _units(steps: Steps) -> np.ndarray:
    return np.array([[ROUTE_BYTES], [steps.tokens.row_bytes]])


def load(steps: Steps, manifest: Manifest, x: torch.Tensor, weights: torch.Tensor) -> Load:
    routes = torch.from_numpy(manifest.routes.ravel().view(np.uint8)).to(x.device)
    rows = routes
    if len(routes):
        rows = steps.tokens.encode(x).index_select(0, torch.from_numpy(manifest.tokens).to(x.device)).view(-1)
    need = len(x) * steps.tokens.row_bytes + weights.numel() * ROUTE_BYTES
    return Load(manifest, routes, rows, weights, manifest.counts * _units(steps), need)


def _cut(data: torch.Tensor, sizes: np.ndarray) -> Sequence[torch.Tensor]:
    return data.split_with_sizes(sizes.ravel().tolist())


def _by_rank(*columns: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([part for parts in zip(*columns) for part in parts])


def open_round(
    channel: Channel, header: Header[int], mine: Load | None, device: torch.device, patient: bool
) -> Opening:
    ranks, room = channel.ranks, channel.room
    heads = np.zeros((ranks, HEADER_BYTES), np.uint8)
    heads[:, : 8 * _WORDS].view(np.int64)[:] = header
    if mine:
        heads[:, 8 * _WORDS :].view(np.int32)[:] = mine.manifest.counts.reshape(ranks, -1)
    columns: list[Sequence[torch.Tensor]] = [torch.from_numpy(heads).to(device).unbind()]
    used = np.zeros((ranks, 2), np.int64)
    if mine and mine.need <= room:
        used = mine.sizes.sum(-1)
        columns += _cut(mine.routes, used[:, 0]), _cut(mine.rows, used[:, 1])
    padding = room - used.sum(-1)
    sent = _by_rank(*columns, _cut(columns[0][0].new_zeros(padding.sum()), padding)).view(ranks, -1)
    ones, timeout = [1] * ranks, PATIENCE if patient else None
    received = channel.receive(torch.empty_like(sent), ones).send(sent, ones, timeout).wait()

    heads = received[:, :HEADER_BYTES].cpu().numpy()
    headers = Header(*heads[:, : 8 * _WORDS].view(np.int64).T.tolist())
    counts = heads[:, 8 * _WORDS :].view(np.int32).reshape(ranks, 2, SLICES).astype(np.int64)
    channel.expect(max(headers.need))
    return Opening(headers, counts, received[:, HEADER_BYTES:] if max(headers.need) <= room else None)


def wave_count(output_bytes: int, bytes_per_second: float) -> int:
    """More waves leave less of the travel unhidden, but each has its cost. Powers of two divide the slices evenly."""
    best = int((output_bytes / bytes_per_second / WAVE_SECONDS) ** 0.5)
    return 1 << (min(max(best, 1), SLICES).bit_length() - 1)


def in_waves(counts: np.ndarray, waves: int) -> np.ndarray:
    """Counts by slice, summed by wave."""
    return np.add.reduceat(counts, np.arange(waves) * SLICES // waves, -1)


def _ranks_of(counts: np.ndarray) -> np.ndarray:
    """The rank of each item, given counts [ranks, waves] of items that are ordered by wave and then by rank."""
    return (np.arange(counts.size) % len(counts)).repeat(counts.T.ravel())


def finish_round(
    channel: Channel, steps: Steps, mine: Load, opening: Opening, waves: int | None
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The outputs of this rank's tokens, and the local expert of each route that it computed."""
    suitable = max(opening.headers.waves)
    waves = (waves or suitable) if opening.inline is None else 1
    receive = partial(channel.receive, bulk=max(waves, suitable) > 1)
    going, coming = in_waves(mine.manifest.counts, waves), in_waves(opening.counts, waves)
    out_sizes, in_sizes, device = going * _units(steps), coming * _units(steps), steps.device

    returned = mine.rows.new_empty(len(mine.manifest.slots), steps.outputs.row_bytes)
    expected = in_sizes.sum(1).T.tolist() if opening.inline is None else []
    arrivals = [receive(returned.new_empty(sum(sizes)), sizes) for sizes in expected]
    returns = list(map(receive, _cut(returned, going[:, 0].sum(0)), going[:, 0].T.tolist()))

    # Every wave of tokens is queued at once, so that no rank waits for another's arithmetic until the end.
    routes, rows = _cut(mine.routes, out_sizes[:, 0]), _cut(mine.rows, out_sizes[:, 1])
    for wave, transfer in enumerate(arrivals):
        transfer.send(_by_rank(routes[wave::waves], rows[wave::waves]), out_sizes[..., wave].sum(1).tolist())

    # Rows are held in their order of arrival. A route names its row among those from its own rank.
    senders = _ranks_of(coming[:, 1])
    by_sender = senders.argsort(kind="stable")
    firsts = senders[by_sender].searchsorted(_ranks_of(coming[:, 0]))
    places, offsets = (
        torch.from_numpy(by_sender).to(device),
        _cut(torch.from_numpy(firsts).to(device), coming[:, 0].sum(0)),
    )
    held = mine.rows.new_empty(len(senders), steps.tokens.row_bytes)
    new_rows, experts = _cut(held.view(-1), in_sizes[:, 1].sum(0)), []
    for wave in range(waves):
        sizes = in_sizes[..., wave]
        if opening.inline is None:
            parts = _cut(arrivals[wave].wait(), sizes)
        else:
            parts = [part for row, size in zip(opening.inline, sizes) for part in _cut(row[: size.sum()], size)]
        torch.cat(list(parts[1::2]), out=new_rows[wave])
        row, expert = torch.cat(list(parts[::2])).view(torch.int32).view(-1, 2).unbind(1)
        experts.append(expert.long())
        outputs = steps.compute(held.index_select(0, places[offsets[wave] + row]), experts[-1])
        returns[wave].send(outputs, coming[:, 0, wave].tolist())

    # Routes left ordered by rank and then by wave, and come back ordered by wave and then by rank.
    positions = np.full(mine.weights.numel(), -1)
    positions[mine.manifest.slots] = _ranks_of(going[:, 0]).argsort(kind="stable")
    for transfer in returns:
        transfer.wait()
    return steps.combine(
        returned, torch.from_numpy(positions).view(mine.weights.shape).to(device), mine.weights
    ), experts
