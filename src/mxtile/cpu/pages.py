"""The layout of cached keys and values, which suits the dot instructions.

A page holds 64 tokens: for each head, its keys and then its values. Both are matrices cut into bands of 32 columns,
and a band is a run of steps. A step has a 32-bit word for each column, with one float32 or two 16-bit values that are
neighbours along the axis that attention sums over. So the keys' columns are tokens, and the values' are channels.
"""

from typing import NamedTuple

import torch

from mxtile.formats.elements import Element
from mxtile.formats.strips import round_up

PAGE = 64  # tokens
BAND = 32  # columns
STEP_BYTES = 4 * BAND
RANGE = 4 * PAGE  # keys whose softmax is taken together. Ranges start at fixed positions, and are merged in order


class Heads(NamedTuple):
    """What the kernels know of an attention layer when they are compiled."""

    element: Element
    key_width: int  # an even number
    value_width: int
    kv_heads: int
    group: int  # heads of queries for each head of keys

    @property
    def depth(self) -> int:
        """The number of values in a word."""
        return 32 // self.element.bits

    @property
    def padded_value_width(self) -> int:
        return round_up(self.value_width, BAND)

    @property
    def key_bytes(self) -> int:
        """The size of one head's keys in a page."""
        return self.element.size(PAGE * self.key_width)

    @property
    def head_bytes(self) -> int:
        """The size of one head's keys and values in a page."""
        return self.key_bytes + self.element.size(PAGE * self.padded_value_width)

    @property
    def partial_bytes(self) -> int:
        """The size of one query's result for some of its keys: float32 sums of values, its top score, its total."""
        return 4 * self.padded_value_width + 64


def _views(heads: Heads, page: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a page's keys and values with two axes for the token, followed by two for the channel."""
    keys, values = page.tensor_split([PAGE * heads.key_width], -1)
    keys = keys.unflatten(-1, (PAGE // BAND, -1, BAND, heads.depth)).transpose(-3, -2)
    values = values.unflatten(-1, (-1, PAGE // heads.depth, BAND, heads.depth))
    return keys, values.movedim((-3, -1), (-4, -3))


def read_page(heads: Heads, page: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return copies of the keys and values of a page [..., heads, items], as [..., heads, 64, width]."""
    keys, values = (view.reshape(*page.shape[:-1], PAGE, -1) for view in _views(heads, page))
    return keys, values[..., : heads.value_width]


def write_page(heads: Heads, page: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
    """Do the reverse of `read_page`."""
    values = torch.nn.functional.pad(values, (0, heads.padded_value_width - heads.value_width))
    for view, source in zip(_views(heads, page), (keys, values)):
        view.copy_(source.reshape(view.shape))
