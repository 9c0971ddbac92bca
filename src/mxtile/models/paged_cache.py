"""The decoder's cache, in the shape of transformers' own.

When the decoder meets a DynamicCache, it moves the contents into pages and makes that same object a PagedCache, which
answers what `generate` asks of a cache. Anything that wants the layers' tensors, such as the family's own code, turns
it back into a DynamicCache. So one cache can pass freely between the two paths, and it pickles as transformers' own.
"""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from mxtile.decoder.cache import WINDOWED, CachedSequence, CacheLayout
from mxtile.tensor.dtypes import dtype_of


@dataclass
class Contents:
    """A batch as transformers sees it: a row of columns for each sequence, of which some are padding."""

    layout: CacheLayout
    sequences: list[CachedSequence]  # none until the first step
    is_token: np.ndarray | None  # [sequences, columns]; None if there is no padding
    columns: int
    slides: bool  # whether window layers may drop what they cannot see
    records_past: bool  # whether they must wait for `crop` before they do

    def take_rows(self, rows: list[int]) -> None:
        taken: set[int] = set()
        sequences = []
        for row in rows:
            sequences.append(self.sequences[row].fork() if row in taken else self.sequences[row])
            taken.add(row)
        self.sequences = sequences
        self.is_token = None if self.is_token is None else self.is_token[rows]

    def has_tokens(self, is_token: np.ndarray | None) -> bool:
        """Return whether a mask starts with the tokens and the padding that are here. None has no padding."""
        if is_token is None:
            return self.is_token is None or bool(self.is_token.all())
        past = is_token[:, : self.columns]
        return bool(past.all()) if self.is_token is None else np.array_equal(self.is_token, past)

    def tokens_before(self, column: int) -> list[int]:
        return [column] * len(self.sequences) if self.is_token is None else self.is_token[:, :column].sum(1).tolist()

    def dense_layer(self, number: int) -> Any:
        """Return a layer as transformers keeps it, with zeros for padding."""
        layout = self.layout
        slides = self.slides and layout.kinds[number] == WINDOWED
        layer = DynamicSlidingWindowLayer(layout.window) if slides else DynamicLayer()
        first = 0
        if slides:
            layer.record_past = self.records_past
            layer.cumulative_length = self.columns
            first = self._first_held_column() if self.records_past else max(self.columns - layout.window + 1, 0)
        if not self.columns:
            return layer
        heads = layout.heads
        keys, values = (
            torch.zeros(len(self.sequences), heads.kv_heads, self.columns - first, width, dtype=dtype_of(heads.element))
            for width in (heads.key_width, heads.value_width)
        )
        for row, (sequence, start) in enumerate(zip(self.sequences, self.tokens_before(first))):
            if start < sequence.length:
                columns = slice(None) if self.is_token is None else torch.from_numpy(self.is_token[row, first:].copy())
                keys[row, :, columns], values[row, :, columns] = sequence.read(number, start)
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        return layer

    def _first_held_column(self) -> int:
        starts = [sequence.window_start for sequence in self.sequences]
        if self.is_token is None:
            return max(starts, default=0)
        return max(
            int(row.cumsum().searchsorted(start)) + 1 if start else 0 for row, start in zip(self.is_token, starts)
        )


class PagedCache(DynamicCache):
    contents: Contents
    is_compileable = False
    is_croppable = True

    @property
    def layers(self) -> list[Any]:
        self.unpage()
        return self.layers

    @layers.setter
    def layers(self, layers: list[Any]) -> None:
        self._become_dense(layers)

    def unpage(self) -> None:
        with torch.inference_mode(False), torch.device("cpu"):
            self._become_dense([self.contents.dense_layer(number) for number in range(len(self))])

    def _become_dense(self, layers: list[Any]) -> None:
        del self.contents
        self.__class__ = DynamicCache
        self.layers = layers

    def __repr__(self) -> str:
        return f"PagedCache(sequences={len(self.contents.sequences)}, length={self.contents.columns})"

    def __len__(self) -> int:
        return len(self.contents.layout.kinds)

    def __copy__(self) -> "PagedCache":
        twin = object.__new__(PagedCache)
        forks = [sequence.fork() for sequence in self.contents.sequences]
        twin.__dict__ = self.__dict__ | {"contents": replace(self.contents, sequences=forks)}
        return twin

    def __deepcopy__(self, memo: Any) -> "PagedCache":
        return copy(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        dense = copy(self)
        dense.unpage()
        return DynamicCache, (), vars(dense)

    @property
    def is_sliding(self) -> list[bool]:
        return [self.contents.slides and kind == WINDOWED for kind in self.contents.layout.kinds]

    @property
    def is_linear(self) -> list[bool]:
        return [False] * len(self)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.contents.columns if layer_idx < len(self) else 0

    def activate_past_recording(self, **options: Any) -> None:
        self.contents.records_past = True

    def crop(self, tokens_to_remove: int) -> None:
        contents = self.contents
        columns = max(contents.columns + int(tokens_to_remove), 0)
        lengths = contents.tokens_before(columns)
        if tokens_to_remove > 0 or not all(map(CachedSequence.can_crop_to, contents.sequences, lengths)):
            return DynamicCache.crop(self, tokens_to_remove)  # which says why it cannot be done
        for sequence, length in zip(contents.sequences, lengths):
            sequence.crop_to(length)
            sequence.advance(0, keep_all=not contents.slides)
        contents.columns = columns
        contents.is_token = None if contents.is_token is None else contents.is_token[:, :columns]

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.contents.columns:
            self.contents.take_rows(torch.arange(len(self.contents.sequences), device="cpu")[indices].tolist())

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.contents.take_rows([row for row in range(len(self.contents.sequences)) for _ in range(repeats)])


def _has_our_layers(cache: Any, layout: CacheLayout) -> bool:
    """Window layers may also be kept whole, as they are in a cache that was made without a config."""
    if not cache.layers or all(type(layer) is DynamicLayer for layer in cache.layers):
        return len(cache.layers) in (0, len(layout.kinds))
    windows = [getattr(layer, "sliding_window", 0) for layer in cache.layers]
    is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)
    return is_plain and windows == [layout.window * (kind == WINDOWED) for kind in layout.kinds]


def _paged_row(cache: Any, layout: CacheLayout, row: int, is_token: np.ndarray) -> CachedSequence | None:
    """Return None if paging would lose anything: a masked token may be unmasked later, unless it was our padding."""
    sequence = CachedSequence(layout)
    sequence.length = int(is_token.sum())
    for number, layer in enumerate(cache.layers):
        held = torch.from_numpy(is_token[len(is_token) - layer.keys.shape[2] :].copy())
        needed = min(sequence.length, layout.window - 1) if layout.kinds[number] == WINDOWED else sequence.length
        if layer.keys[row][:, ~held].any() or held.sum() < needed:
            return None
        sequence.write(number, layer.keys[row][:, held], layer.values[row][:, held])
    return sequence


def page(cache: Any, layout: CacheLayout, is_token: np.ndarray) -> bool:
    """Make a cache a PagedCache if that can be done. `is_token` marks its columns that are not padding."""
    if type(cache) is not DynamicCache or cache.offloading or not _has_our_layers(cache, layout):
        return False
    rows, columns = is_token.shape
    heads = layout.heads
    sequences = []
    for layer in cache.layers:
        if layer.get_seq_length() != columns:
            return False
        for tensor, width in ((layer.keys, heads.key_width), (layer.values, heads.value_width)) if columns else ():
            kind = tensor.shape[:2], tensor.shape[3:], tensor.dtype, tensor.device.type
            if kind != ((rows, heads.kv_heads), (width,), dtype_of(heads.element), "cpu"):
                return False
    for row in range(rows if columns else 0):
        if (sequence := _paged_row(cache, layout, row, is_token[row])) is None:
            return False
        sequences.append(sequence)
    layers = vars(cache).pop("layers")
    cache.__class__ = PagedCache
    cache.contents = Contents(
        layout=layout,
        sequences=sequences,
        is_token=None if is_token.all() else is_token,
        columns=columns,
        slides=any(layer.is_sliding for layer in layers),
        records_past=any(getattr(layer, "record_past", False) for layer in layers),
    )
    return True
