"""From transformers' padded batches to the decoder's ragged ones, and back.

A step's weights leave nothing of the interpreter in any cache, so each library that it calls then costs tens of
microseconds. That is why a batch without padding is handled in plain lists.
"""

import ctypes
import sys
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from mxtile.decoder.cache import CachedSequence
from mxtile.decoder.step import Decoder, NewTokens
from mxtile.models.paged_cache import Contents, PagedCache, page

_INDEX_TYPES = (torch.int64, torch.int32)
_MASK_TYPES = (*_INDEX_TYPES, torch.bool, torch.uint8, torch.float32)
Rows = list[list[int]]


class Unsuited(Exception):
    """Only the family's own code can take this call, or say what is wrong with it. Nothing has been changed."""


class Call(NamedTuple):
    """The arguments of a model's `forward`, unchecked. Those that were not given are None."""

    input_ids: Any
    inputs_embeds: Any
    attention_mask: Any
    position_ids: Any
    cache: Any
    use_cache: Any
    logits_to_keep: Any

    def continues_by_one_token(self) -> bool:
        ids = self.input_ids
        return type(self.cache) is PagedCache and type(ids) is torch.Tensor and ids.shape[1:] == (1,)


def _require(condition: object) -> None:
    if not condition:
        raise Unsuited


def _shape(tensor: Any, dtypes: tuple[torch.dtype, ...]) -> torch.Size:
    """Return the shape of what must be a plain tensor on the CPU, of one of these types, that is not empty."""
    _require(type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype in dtypes)
    shape = tensor.shape
    _require(0 not in shape)
    return shape


def _ids(decoder: Decoder, call: Call) -> tuple[Rows, torch.Tensor | None]:
    """Return each sequence's ids, and the table that they index if that is not the model's."""
    if call.inputs_embeds is None:
        _require(len(_shape(call.input_ids, _INDEX_TYPES)) == 2)
        ids = call.input_ids.tolist()
        _require(min(map(min, ids)) >= 0 and max(map(max, ids)) < decoder.embedding_count)
        return ids, None
    table = decoder.model.embeddings
    shape = _shape(call.inputs_embeds, (table.dtype,))
    _require(call.input_ids is None and shape[2:] == table.shape[1:])
    ids = [list(range(row * shape[1], (row + 1) * shape[1])) for row in range(shape[0])]
    return ids, call.inputs_embeds.resolve_neg().contiguous()


def _positions(call: Call, rows: int, tokens: int, past: int, has_sections: bool) -> Rows:
    if call.position_ids is None:
        return [list(range(past, past + tokens))] * rows
    shape = tuple(_shape(call.position_ids, _INDEX_TYPES))
    positions = call.position_ids.tolist()
    if has_sections and len(shape) == 3:
        _require(shape[0] in (1, 3, 4) and all(each == positions[-1] for each in positions[-3:]))  # images' differ
        positions = positions[-1]
        shape = shape[1:]
    _require(shape in ((rows, tokens), (1, tokens)))
    return positions * (rows // shape[0])


def _is_token(call: Call, rows: int, columns: int) -> np.ndarray | None:
    """Return which of the past and new columns are not padding, or None if all. Without a mask, the cache remembers."""
    mask = call.attention_mask
    if mask is None:
        before = call.cache.contents.is_token if type(call.cache) is PagedCache else None
        _require(before is None or len(before) == rows)
        return (
            None if before is None else np.pad(before, ((0, 0), (0, columns - before.shape[1])), constant_values=True)
        )
    _require(_shape(mask, _MASK_TYPES) == (rows, columns))
    ones = (1).to_bytes(mask.itemsize, sys.byteorder) * (rows * columns)
    if mask.is_contiguous() and ctypes.string_at(mask.data_ptr(), len(ones)) == ones:
        return None
    return mask.numpy(force=True).astype(bool)


def _contents(decoder: Decoder, cache: Any, is_token: np.ndarray | None, rows: int, past: int) -> Contents:
    """Return the paged contents of a cache, whose past must have these tokens."""
    if type(cache) is PagedCache:
        contents = cache.contents
        if contents.layout == decoder.layout and len(contents.sequences) == rows and contents.has_tokens(is_token):
            return contents
        cache.unpage()
    _require(page(cache, decoder.layout, np.ones((rows, past), bool) if is_token is None else is_token[:, :past]))
    return cache.contents


def _new_cache(call: Call, config: Any, positions: Rows) -> DynamicCache | None:
    text_config = config.get_text_config()
    if text_config.use_cache if call.use_cache is None else call.use_cache:
        return DynamicCache(config=text_config)
    # Without a cache or a mask, positions that jump mean that several sequences are packed into a row.
    _require(call.attention_mask is not None or all(b == a + 1 for row in positions for a, b in pairwise(row)))
    return None


def _without_padding(new: NewTokens, is_token: list[bool]) -> NewTokens:
    ids, positions = (list(compress(each, is_token)) for each in (new.ids, new.positions))
    return NewTokens(new.sequence, ids, positions, kept=sum(is_token[-new.kept :]))


def run(decoder: Decoder, call: Call, config: Any, has_sections: bool) -> tuple[torch.Tensor, Any]:
    """Return the logits, which are zeros for padding, and the cache."""
    ids, embeddings = _ids(decoder, call)
    rows = len(ids)
    tokens = len(ids[0])
    keep = 0 if call.logits_to_keep is None else call.logits_to_keep
    cache = call.cache
    _require(type(keep) is int and keep >= 0 and (cache is None or type(cache) in (PagedCache, DynamicCache)))
    keep = min(keep or tokens, tokens)
    past = 0 if cache is None else cache.get_seq_length()
    positions = _positions(call, rows, tokens, past, has_sections)
    is_token = _is_token(call, rows, past + tokens)
    if cache is None:
        cache = _new_cache(call, config, positions)
    contents = None if cache is None else _contents(decoder, cache, is_token, rows, past)

    sequences = contents.sequences if contents and past else [CachedSequence(decoder.layout) for _ in ids]
    if rows * tokens > decoder.chunk_tokens:  # if such a step is interrupted between its chunks, the cache is as it was
        sequences = [sequence.fork() for sequence in sequences]
    batch = [NewTokens(*each, kept=keep) for each in zip(sequences, ids, positions)]
    if is_token is not None:
        batch = [new for new in map(_without_padding, batch, is_token[:, past:].tolist()) if new.ids]
    keep_all = contents is not None and (contents.records_past or not contents.slides)
    logits = decoder.step(batch, embeddings, keep_all)
    if contents:
        contents.sequences = sequences
        contents.columns = past + tokens
        contents.is_token = is_token

    if is_token is None or len(logits) == rows * keep:
        return logits.view(rows, keep, -1), cache
    padded = logits.new_zeros(rows, keep, logits.shape[1])
    padded[torch.from_numpy(is_token[:, -keep:].copy())] = logits
    return padded, cache
