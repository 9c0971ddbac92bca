"""From transformers' padded batches to the decoder's ragged ones, and back."""

from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.cache_utils import DynamicCache

from mxtile.decoder.cache import CachedSequence
from mxtile.decoder.step import Decoder, NewTokens
from mxtile.models.paged_cache import Contents, PagedCache, page

_INTEGERS = (torch.int64, torch.int32)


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
        return (
            type(self.cache) is PagedCache and type(self.input_ids) is torch.Tensor and self.input_ids.shape[1:] == (1,)
        )


def _array(tensor: Any, dtypes: tuple[torch.dtype, ...]) -> np.ndarray | None:
    """Return a view of a plain tensor on the CPU that has one of these types."""
    if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype in dtypes:
        return tensor.numpy(force=True)
    return None


def _ids(decoder: Decoder, call: Call) -> tuple[np.ndarray | None, torch.Tensor | None]:
    """Return ids [sequences, tokens], and the table that they index if that is not the model's."""
    table = decoder.model.embeddings
    if call.inputs_embeds is None:
        ids = _array(call.input_ids, _INTEGERS)
        if ids is None or ids.ndim != 2 or not ids.size:
            return None, None
        # As unsigned integers, negative ids are out of range too.
        return (ids if ids.astype(np.uint64).max() < len(table) else None), None
    x = call.inputs_embeds
    is_plain = call.input_ids is None and type(x) is torch.Tensor and x.is_cpu and x.dtype == table.dtype
    if not is_plain or x.ndim != 3 or x.shape[2] != table.shape[1] or not x.numel():
        return None, None
    return np.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2]), x.resolve_neg().contiguous()


def _positions(call: Call, shape: tuple[int, ...], past: int, has_sections: bool) -> np.ndarray | None:
    """Return [sequences or 1, tokens]."""
    if call.position_ids is None:
        return np.arange(past, past + shape[1])[None]
    positions = _array(call.position_ids, _INTEGERS)
    if positions is not None and has_sections and positions.ndim == 3 and len(positions) in (1, 3, 4):
        positions = positions[-1] if (positions[-3:] == positions[-1]).all() else None  # only images' sections differ
    return positions if positions is not None and positions.shape in (shape, (1, shape[1])) else None


def _is_token(call: Call, shape: tuple[int, int]) -> np.ndarray | None:
    """Return which of the past and new columns are not padding. Without a mask, the cache remembers."""
    if call.attention_mask is not None:
        mask = _array(call.attention_mask, (*_INTEGERS, torch.bool, torch.uint8, torch.float32))
        return mask.astype(bool) if mask is not None and mask.shape == shape else None
    is_token = np.ones(shape, bool)
    before = call.cache.contents.is_token if type(call.cache) is PagedCache else None
    if before is not None and len(before) == shape[0]:
        is_token[:, : before.shape[1]] = before
    return is_token


def _contents(decoder: Decoder, cache: Any, is_token: np.ndarray, is_padded: bool) -> Contents | None:
    """Return the paged contents of a cache, if its past has these tokens."""
    if type(cache) is PagedCache:
        contents = cache.contents
        before = contents.is_token
        is_same = (not is_padded or is_token.all()) if before is None else np.array_equal(before, is_token)
        if contents.layout == decoder.layout and is_same and len(contents.sequences) == len(is_token):
            return contents
        cache.unpage()
    return cache.contents if page(cache, decoder.layout, is_token) else None


def run(decoder: Decoder, call: Call, config: Any, has_sections: bool) -> tuple[torch.Tensor, Any] | None:
    """Return the logits and the cache. Return None for arguments that only the family's code can take, or refuse."""
    ids, embeddings = _ids(decoder, call)
    keep = call.logits_to_keep if call.logits_to_keep is not None else 0
    cache = call.cache
    if ids is None or type(keep) is not int or keep < 0 or not (cache is None or isinstance(cache, DynamicCache)):
        return None
    rows, tokens = ids.shape
    keep = min(keep or tokens, tokens)
    past = 0 if cache is None else cache.get_seq_length()
    positions = _positions(call, ids.shape, past, has_sections)
    is_token = _is_token(call, (rows, past + tokens))
    if positions is None or is_token is None:
        return None
    is_padded = not is_token.all()

    if cache is None:
        text_config = config.get_text_config()
        if text_config.use_cache if call.use_cache is None else call.use_cache:
            cache = DynamicCache(config=text_config)
        elif call.attention_mask is None and (np.diff(positions) != 1).any():
            return None  # several sequences are packed into each row
    contents = None if cache is None else _contents(decoder, cache, is_token[:, :past], is_padded)
    if cache is not None and contents is None:
        return None
    sequences = contents.sequences if contents and past else [CachedSequence(decoder.layout) for _ in range(rows)]
    if ids.size > decoder.chunk_tokens:  # if such a step is interrupted between its chunks, the cache is as it was
        sequences = [sequence.fork() for sequence in sequences]

    batch = []
    for row, sequence in enumerate(sequences):
        new = NewTokens(sequence, ids[row], positions[row % len(positions)], keep)
        if is_padded and not (is_new := is_token[row, past:]).all():
            new = NewTokens(sequence, new.ids[is_new], new.positions[is_new], int(is_new[-keep:].sum()))
        if len(new.ids):
            batch.append(new)
    keep_all = contents is not None and (contents.records_past or not contents.slides)
    logits = decoder.step(batch, embeddings, keep_all)
    if contents:
        contents.sequences = sequences
        contents.columns = past + tokens
        contents.is_token = is_token if is_padded else None
    if len(logits) == rows * keep:
        return logits.view(rows, keep, -1), cache
    padded = logits.new_zeros(rows, keep, logits.shape[1])
    padded[torch.from_numpy(is_token[:, -keep:].copy())] = logits
    return padded, cache
