"""The message that opens a round. It has a size that all ranks know, and tells each of them what will follow.

It is made of 64-bit words: a header, the counts of what the receiver will get, and the channel's room. A batch that
fits in the room goes to every rank whole, with its rows at the start and its ids at the end.
"""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from mxtile.parallel.channel import PATIENCE, Channel
from mxtile.parallel.placement import SLICES, Manifest

Word = TypeVar("Word")


class Header(NamedTuple, Generic[Word]):
    """What a rank tells all the others alike, so that all take the same decisions."""

    ready: Word  # 0 if it has a problem to report or kernels to compile, and sends nothing more
    layer: Word
    dtype: Word
    tokens: Word
    top_k: Word
    more: Word  # whether it has tokens left after this round
    need: Word  # room for its whole batch
    waves: Word  # that suit its load and its link


_COUNTS = len(Header._fields)  # the word at which they start
_ROOM = _COUNTS + 2 * SLICES


class Offer(NamedTuple):
    """This rank's part in a round."""

    header: Header[int]
    rows: torch.Tensor  # its tokens, as they travel
    ids: np.ndarray
    manifest: Manifest | None  # None if the batch fits in the room


class Opening(NamedTuple):
    """What every rank sent to this one."""

    headers: Header[list[int]]  # by rank
    message: torch.Tensor  # uint8 [ranks, bytes]
    words: np.ndarray  # the same, on the host

    @property
    def room(self) -> int:
        return 8 * (self.words.shape[1] - _ROOM)

    @property
    def agreed(self) -> bool:
        """Whether all ranks are ready, in the same layer and with the same type of token."""
        ready, layer, dtype, *_ = self.headers
        return all(ready) and len(set(zip(layer, dtype))) == 1

    @property
    def is_small(self) -> bool:
        """Whether it holds every rank's batch."""
        return max(self.headers.need) <= self.room

    def counts(self) -> np.ndarray | None:
        """Every manifest's counts for this rank; or None if a rank sent a batch in their place."""
        if any(0 < need <= self.room for need in self.headers.need):
            return None
        return self.words[:, _COUNTS:_ROOM].reshape(-1, 2, SLICES)

    def ids(self, rank: int) -> np.ndarray:
        """Of a small batch."""
        words, tokens, top_k = self.words[rank], self.headers.tokens[rank], self.headers.top_k[rank]
        return words[len(words) - tokens * top_k :].reshape(tokens, top_k)

    def rows(self, each: int, row_bytes: int) -> torch.Tensor:
        """Of small batches: `each` from every rank in turn. Those past a rank's last token mean nothing."""
        return self.message[:, 8 * _ROOM : 8 * _ROOM + each * row_bytes].reshape(-1, row_bytes)


def open_round(channel: Channel, offer: Offer | None, device: torch.device, patient: bool) -> Opening:
    """A rank that is not ready has no offer."""
    words = np.zeros((channel.ranks, _ROOM + channel.room // 8), np.int64)
    if offer:
        words[:, :_COUNTS] = offer.header
        if offer.manifest:
            words[:, _COUNTS:_ROOM] = offer.manifest.counts.reshape(channel.ranks, -1)
        else:
            words[:, words.shape[1] - offer.ids.size :] = offer.ids.ravel()
    sent = torch.from_numpy(words.view(np.uint8)).to(device)
    if offer and not offer.manifest:
        sent.narrow(1, 8 * _ROOM, offer.rows.numel()).copy_(offer.rows.view(-1))

    message = channel.swap(sent, PATIENCE if patient else None)
    words = message.numpy(force=True).view(np.int64)
    headers = Header(*words[:, :_COUNTS].T.tolist())
    channel.expect(max(headers.need))
    return Opening(headers, message, words)
