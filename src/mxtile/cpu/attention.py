"""Attention: the job of one layer, and the operator, which pages its keys and values for the length of a call."""

from array import array
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F

from mxtile.cpu import isa as isas
from mxtile.cpu import operands, team
from mxtile.cpu.attention_jobs import NO_WINDOW, PARTIALS_BYTES, AttentionJob, Pages, Span, Strides
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.compiler import kernel
from mxtile.cpu.kernels import attention as kernels
from mxtile.cpu.kernels.attention import Scoring
from mxtile.cpu.kernels.page_store import store_tokens
from mxtile.cpu.launch import Driver
from mxtile.cpu.memory import empty, words
from mxtile.cpu.operands import Owners
from mxtile.cpu.pages import PAGE, Heads
from mxtile.formats.strips import LINE, ceil_div
from mxtile.problems import Attention
from mxtile.tensor.dtypes import FLOATS

_SMALL = 1 << 18  # products for which waking the team does not pay


@lru_cache(256)
def blank_job(isa: Isa, heads: Heads, scoring: Scoring) -> AttentionJob:
    """Return a job with its kernels and sizes, and no addresses of data."""
    return AttentionJob(
        rotate=0,
        rotation=0,
        store=kernel(store_tokens, isa, heads),
        attend=kernel(kernels.attend, isa, heads, scoring),
        merge=kernel(kernels.merge, isa, heads, scoring),
        spans=0,
        attending_at=0,
        kv_heads=heads.kv_heads,
        group=heads.group,
        head_bytes=heads.head_bytes,
        out_head_bytes=heads.element.size(heads.value_width),
        partial_bytes=heads.partial_bytes,
        angle_bytes=0,
        window=NO_WINDOW,
        sinks=0,
        sink_bytes=scoring.sinks.size(1) if scoring.sinks else 0,
        thread_bytes=kernels.thread_bytes(heads),
        relax=team.RELAX,
        strides=Strides(0, 0, 0, 0, 0, 0),
        pages=Pages(table=0, table_stride=8, offset=0),
    )


def scratch_bytes(heads: Heads, spans: int, threads: int) -> int:
    return threads * kernels.thread_bytes(heads) + PARTIALS_BYTES + spans * LINE


def _with_whole_rows(x: torch.Tensor) -> torch.Tensor:
    x = x.resolve_neg()
    return x if x.stride(-1) == 1 else x.contiguous()


def _address(x: torch.Tensor, sequence: int, token: int) -> int:
    return x.data_ptr() + (sequence * x.stride(0) + token * x.stride(2)) * x.itemsize


def attention(problem: Attention) -> torch.Tensor:
    q, k, v = map(_with_whole_rows, (problem.q, problem.k, problem.v))
    if q.shape[-1] % 2:
        q, k = (F.pad(x, (0, 1)) for x in (q, k))
    sequences, query_heads, queries, key_width = q.shape
    _, kv_heads, keys, value_width = v.shape
    heads = Heads(FLOATS[q.dtype], key_width, value_width, kv_heads, group=query_heads // kv_heads)
    is_padded = any(run != range(keys) for run in problem.runs)
    out = (q.new_zeros if is_padded else q.new_empty)(sequences, queries, query_heads, value_width).transpose(1, 2)

    page_bytes = kv_heads * heads.head_bytes
    page_count = sum(ceil_div(len(run), PAGE) for run in problem.runs)
    pages = empty([page_count * page_bytes + LINE], torch.uint8)
    table = pages.data_ptr() + -pages.data_ptr() % LINE + page_bytes * np.arange(page_count)
    table_at = table.ctypes.data
    spans = array("q", [0])  # their number comes first
    for sequence, run in enumerate(problem.runs):
        first_query = max(run.start - (keys - queries), 0)
        attending = run.stop - (keys - queries) - first_query
        if attending > 0:
            span = Span(
                position=0,
                tokens=len(run),
                queries=attending,
                length=len(run),
                table=table_at,
                query_at=_address(q, sequence, first_query),
                key_at=_address(k, sequence, run.start),
                value_at=_address(v, sequence, run.start),
                out_at=_address(out, sequence, first_query),
                angles_at=0,
            )
            spans.extend(span)
            spans[0] += 1
            table_at += 8 * ceil_div(len(run), PAGE)

    isa = isas.current()
    owners: Owners = []
    sinks = None if problem.sinks is None else FLOATS[problem.sinks.dtype]
    job = blank_job(isa, heads, Scoring(problem.scale, problem.soft_cap, sinks))._replace(
        spans=spans.buffer_info()[0] + 8,
        attending_at=spans.buffer_info()[0],
        window=min(problem.window or NO_WINDOW, NO_WINDOW),
        sinks=operands.address(problem.sinks, owners),
        strides=Strides(*(x.stride(axis) * x.itemsize for x in (q, k, v) for axis in (2, 1))),
    )
    threads = 1 if q.numel() * keys < _SMALL else torch.get_num_threads()
    Driver("attention", isa).run(words(job), spans[0], threads, scratch_bytes(heads, spans[0], threads))
    return out
