"""Each sequence's keys and values, in pages.

A page holds 64 tokens for all the layers of one kind: those that see the whole past, or those with a window. So a
sequence grows without copying, at a cost in Python that does not depend on the layers. Copies of a sequence share
their pages until one of them writes there, and a window's pages are dropped once they are out of sight.
"""

from copy import copy
from typing import NamedTuple

import numpy as np
import torch

from mxtile.cpu.memory import allocate
from mxtile.cpu.pages import PAGE, Heads, read_page, write_page
from mxtile.formats.strips import ceil_div
from mxtile.tensor.dtypes import dtype_of

WHOLE, WINDOWED = KINDS = range(2)
_SLAB = 8 << 20  # bytes of pages that are allocated together


class CacheLayout(NamedTuple):
    heads: Heads
    kinds: tuple[int, ...]  # of each layer
    window: int  # 0 if no layer has one

    @property
    def layer_bytes(self) -> int:
        """The size of a layer's part of a page."""
        return self.heads.kv_heads * self.heads.head_bytes

    def place(self, layer: int) -> int:
        """Return which part of its kind's pages a layer has."""
        return self.kinds[:layer].count(self.kinds[layer])


class CachedSequence:
    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.length = 0
        self.window_start = 0  # the first token whose keys the window layers still hold
        self._pages: list[list[torch.Tensor | None]] = [[] for _ in KINDS]
        self._spare: list[torch.Tensor] = []
        self._reserved = 0  # the pages from the last token's up to this one exist
        self._shared = 0  # this many pages, from the first, may belong to other sequences too
        self._set_table(np.zeros((4, len(KINDS)), np.int64))

    def _set_table(self, table: np.ndarray) -> None:
        self._table = table
        self.table_at = table.ctypes.data  # the address of each page's address, by number and then by kind

    def _extend(self, count: int) -> None:
        """Make places for this many pages."""
        if count > len(self._table):
            self._set_table(np.concatenate([self._table, np.zeros((count, len(KINDS)), np.int64)]))
        for pages in self._pages:
            pages += [None] * (count - len(pages))

    def _new_page(self, kind: int, number: int, stop: int) -> torch.Tensor:
        """The pages up to `stop` are about to follow. Small ones are cut from one allocation, to get huge pages."""
        size = self.layout.kinds.count(kind) * self.layout.layer_bytes
        if kind == WINDOWED:  # these are dropped one by one
            page = allocate(size)
        else:
            self._spare = self._spare or list(allocate(size * min(stop - number, ceil_div(_SLAB, size))).split(size))
            page = self._spare.pop(0)
        self._pages[kind][number] = page
        self._table[number, kind] = page.data_ptr()
        return page

    def reserve(self, tokens: int) -> None:
        """Make the pages for this many more tokens exist, and be this sequence's alone."""
        first = self.length // PAGE
        stop = ceil_div(self.length + tokens, PAGE)
        if first >= self._shared and stop <= self._reserved:
            return
        self._extend(stop)
        for kind in set(self.layout.kinds):
            for number in range(first, stop):
                old = self._pages[kind][number]
                if old is None:
                    self._new_page(kind, number, stop)
                elif number < self._shared:
                    self._new_page(kind, number, stop).copy_(old)
        self._shared = min(self._shared, first)
        self._reserved = stop

    def advance(self, tokens: int, keep_all: bool) -> None:
        """Count tokens that have been stored. Unless `keep_all`, a window keeps a page more than it needs."""
        self.length += tokens
        if self.layout.window and not keep_all:
            needed = (self.length - self.layout.window + 1) // PAGE - 1
            for number in range(self.window_start // PAGE, needed):
                self._pages[WINDOWED][number] = None
                self.window_start = (number + 1) * PAGE

    def can_crop_to(self, length: int) -> bool:
        return length == 0 or max(length - self.layout.window + 1, 0) >= self.window_start

    def crop_to(self, length: int) -> None:
        assert length <= self.length and self.can_crop_to(length)
        self.length = length
        self.window_start = min(self.window_start, length)
        self._reserved = 0
        for pages in self._pages:
            del pages[ceil_div(length, PAGE) :]

    def fork(self) -> "CachedSequence":
        """Return a copy, which shares the pages that are filled so far."""
        self.crop_to(self.length)  # drops what an interrupted step reserved
        self._shared = len(self._pages[WHOLE])
        twin = copy(self)
        twin._spare = []
        twin._pages = [list(pages) for pages in self._pages]
        twin._set_table(self._table.copy())
        return twin

    def _layer_view(self, page: torch.Tensor | None, layer: int) -> torch.Tensor:
        assert page is not None
        heads = self.layout.heads
        by_layer = page.view(-1, heads.kv_heads, heads.head_bytes)
        return by_layer[self.layout.place(layer)].view(dtype_of(heads.element))

    def read(self, layer: int, start: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return a layer's keys and values [heads, tokens, width] from this token on. There is at least one."""
        pages = self._pages[self.layout.kinds[layer]][start // PAGE : ceil_div(self.length, PAGE)]
        stacked = torch.stack([self._layer_view(page, layer) for page in pages], 1)
        run = slice(start % PAGE, start % PAGE + self.length - start)
        keys, values = read_page(self.layout.heads, stacked)
        return keys.flatten(1, 2)[:, run], values.flatten(1, 2)[:, run]

    def write(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Fill a layer of a new sequence, whose length is set, with its last tokens' [heads, tokens, width]."""
        kind = self.layout.kinds[layer]
        start = self.length - keys.shape[1]
        stop = ceil_div(self.length, PAGE)
        self._extend(stop)
        if kind == WINDOWED:
            self.window_start = max(self.window_start, start)
        padding = 0, 0, start % PAGE, -self.length % PAGE
        keys, values = (torch.nn.functional.pad(x, padding) for x in (keys, values))
        for number in range(start // PAGE, stop):
            page = self._pages[kind][number]
            view = self._layer_view(self._new_page(kind, number, stop) if page is None else page, layer)
            offset = (number - start // PAGE) * PAGE
            write_page(self.layout.heads, view, keys[:, offset : offset + PAGE], values[:, offset : offset + PAGE])
