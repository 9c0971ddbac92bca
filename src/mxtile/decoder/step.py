"""A step: some new tokens for each of several sequences, each with its own past."""

import struct
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from mxtile.cpu import isa as isas
from mxtile.cpu.attention_jobs import Span
from mxtile.cpu.memory import empty
from mxtile.cpu.pages import Heads
from mxtile.decoder.cache import WHOLE, WINDOWED, CachedSequence, CacheLayout
from mxtile.decoder.description import Mlp, Moe, Transformer, check, tensors
from mxtile.decoder.stages import Counts, Stages
from mxtile.formats.strips import ceil_div
from mxtile.problems import ExpertWeights
from mxtile.tensor.dtypes import FLOATS

_LONGEST_CHUNK = 2048  # tokens that go through the stages at once. More would leave each expert little better off
_BUDGET = 256 << 20  # bytes of buffers and scratch for them
_SPAN = struct.Struct(f"{len(Span._fields)}q")
_COUNTS = struct.Struct(f"{len(Counts._fields)}q")


class NewTokens(NamedTuple):
    """One sequence's part of a step."""

    sequence: CachedSequence
    ids: Sequence[int]  # not empty, and all within the table of embeddings
    positions: Sequence[int]  # for the rotary embedding
    kept: int  # logits are wanted for this many of the last


def _bytes_per_token(model: Transformer) -> int:
    """Estimate the buffers and scratch that a token takes. Staged inputs are no larger than float32 ones."""
    hidden = model.embeddings.shape[1]
    size = model.embeddings.itemsize
    attention = model.blocks[0].attention
    widths = [0]
    routes = [0]
    for block in model.blocks:
        mlp = block.mlp.shared if isinstance(block.mlp, Moe) else block.mlp
        if isinstance(mlp, Mlp):
            widths.append(len(mlp.gate.weight))
        if isinstance(block.mlp, Moe) and isinstance(block.mlp.experts, ExpertWeights):
            routes.append(block.mlp.routing.top_k * (hidden + block.mlp.experts.down.shape[-1]))
    projected = 3 * len(attention.query.weight) + 2 * len(attention.key.weight)
    return 12 * hidden + size * (4 * hidden + projected + 3 * max(widths) + max(routes))


def _chunks(batch: Sequence[NewTokens], size: int) -> Iterator[list[NewTokens]]:
    """Cut a batch into chunks of this many tokens, in order."""
    chunk: list[NewTokens] = []
    room = size
    for sequence, ids, positions, kept in batch:
        start = 0
        while start < len(ids):
            stop = min(start + room, len(ids))
            kept_here = max(0, stop - max(start, len(ids) - kept))
            chunk.append(NewTokens(sequence, ids[start:stop], positions[start:stop], kept_here))
            room -= stop - start
            start = stop
            if not room:
                yield chunk
                chunk = []
                room = size
    if chunk:
        yield chunk


class Decoder:
    """Several threads may take steps at once, on different sequences."""

    def __init__(self, model: Transformer) -> None:
        check(model)
        self.model = model
        attention = model.blocks[0].attention
        windows = [block.attention.window for block in model.blocks]
        self.layout = CacheLayout(
            heads=Heads(
                element=FLOATS[model.embeddings.dtype],
                key_width=attention.head_width,
                value_width=attention.head_width,
                kv_heads=attention.kv_heads,
                group=attention.heads // attention.kv_heads,
            ),
            kinds=tuple(WINDOWED if window else WHOLE for window in windows),
            window=max(window or 0 for window in windows),
        )
        self.chunk_tokens = min(_LONGEST_CHUNK, max(64, _BUDGET // _bytes_per_token(model)))
        self.embedding_count = len(model.embeddings)
        self._isa = isas.current()
        self._vocabulary = len(model.head.weight)
        # Experts on other ranks count on one call for each step, so such a step is never cut into chunks.
        self._is_collective = any(isinstance(b.mlp, Moe) and callable(b.mlp.experts) for b in model.blocks)
        self._storages = [tensor.untyped_storage() for tensor in tensors(model)]  # in case `.data` is assigned
        self._idle: list[Stages] = []

    def _take_stages(self, tokens: int) -> Stages:
        threads = torch.get_num_threads()
        capacity = max(self.chunk_tokens, tokens) if self._is_collective else self.chunk_tokens
        try:
            stages = self._idle.pop()
            if (stages.threads, stages.capacity) == (threads, capacity):
                return stages
        except IndexError:
            pass
        with torch.inference_mode(False), torch.device("cpu"):
            return Stages(self._isa, self.model, self.layout, capacity, threads)

    def step(
        self, batch: Sequence[NewTokens], embeddings: torch.Tensor | None = None, keep_all: bool = False
    ) -> torch.Tensor:
        """Add the tokens to their sequences, and return the logits of those that are kept, sequence by sequence.

        `embeddings` is a contiguous table for the ids to index in place of the model's. With `keep_all`, windows
        drop nothing, so that the sequences can be cropped to any length.
        """
        tokens = 0
        kept = 0
        for each in batch:
            tokens += len(each.ids)
            kept += each.kept
        table = self.model.embeddings if embeddings is None else embeddings
        logits = empty((kept, self._vocabulary), table.dtype)
        logits_at = logits.data_ptr()
        stages = self._take_stages(tokens)
        fits = tokens <= stages.capacity
        for chunk in [batch] if fits else _chunks(batch, ceil_div(tokens, ceil_div(tokens, stages.capacity))):
            kept_in_chunk = self._describe(stages, chunk, table.data_ptr())
            stages.run(logits_at)
            logits_at += kept_in_chunk * self._vocabulary * table.itemsize
            for each in chunk:
                each.sequence.advance(len(each.ids), keep_all)
        self._idle.append(stages)
        return logits

    def _describe(self, stages: Stages, chunk: Sequence[NewTokens], table_at: int) -> int:
        """Tell the stages of a chunk's tokens, and return how many are kept."""
        kept_runs = []
        other_runs = []
        for each in chunk:
            count = len(each.ids)
            each.sequence.reserve(count)
            if each.kept:
                kept_runs.append((each, count - each.kept, count))
            if each.kept < count:
                other_runs.append((each, 0, count - each.kept))
        row = 0
        kept = 0
        for number, (each, start, stop) in enumerate(kept_runs + other_runs):
            stages.ids[row : row + stop - start] = array("q", each.ids[start:stop])
            stages.positions[row : row + stop - start] = array("q", each.positions[start:stop])
            projected = row * stages.queries.stride
            span = Span(
                position=each.sequence.length + start,
                tokens=stop - start,
                queries=stop - start,
                length=each.sequence.length + len(each.ids),
                table=each.sequence.table_at,
                query_at=stages.queries.address + projected,
                key_at=stages.keys.address + projected,
                value_at=stages.values.address + projected,
                out_at=stages.attended.address + row * stages.attended.stride,
                angles_at=stages.angles.address + row * stages.angles.stride,
            )
            _SPAN.pack_into(stages.spans, number * _SPAN.size, *span)
            row += stop - start
            if number < len(kept_runs):
                kept = row
        counts = Counts(row, kept, len(kept_runs) + len(other_runs), len(kept_runs), table_at)
        _COUNTS.pack_into(stages.counts, 0, *counts)
        return kept
