"""What Python hands the kernels of attention."""

from typing import Generic, NamedTuple

from mxtile.cpu.records import Word
from mxtile.formats.elements import Element

KEY_ALIGN = 16  # caches have room for a multiple of this many tokens


class Heads(NamedTuple):
    """All that the kernels know of an attention layer when they are compiled."""

    element: Element
    width: int  # of a head: a multiple of 32
    kv_heads: int  # of keys and values
    group: int  # heads of queries for each of those
    scale: float


class Attention(NamedTuple, Generic[Word]):
    """Each of several sequences has `tokens` new tokens, after `past` that are in the cache."""

    kernel: Word
    item_count: Word
    tokens: Word
    past: Word
    queries: Word  # [sequences, tokens, heads, width], which become the output
    keys: Word  # the cache: [sequences, heads, room, width]
    values: Word
    room: Word
