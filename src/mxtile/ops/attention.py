"""Causal attention."""

import math
from collections.abc import Sequence

import torch

from mxtile import reference
from mxtile.ops.backends import backend
from mxtile.problems import Attention
from mxtile.tensor.dtypes import FLOATS, check_tensor

WIDEST_HEAD = 1024


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: torch.Tensor | None = None,
    starts: Sequence[int] | None = None,
    stops: Sequence[int] | None = None,
) -> torch.Tensor:
    """Causal attention of queries [B, H, T, D] over keys [B, G, S, D] and values [B, G, S, V], giving [B, H, T, V].

    The queries belong to the last T of the S tokens, and each run of H / G heads shares a head of keys. Scores are
    multiplied by `scale`, which is 1 / √D by default, and then become `soft_cap` · tanh(score / `soft_cap`). A token
    sees only the last `window` tokens, itself included. `sinks` [H] are further scores, which have no value.

    Sequence b is the tokens from `starts[b]` up to `stops[b]`. The others are padding, whose outputs are zeros.
    """
    _check_shapes(q, k, v)
    if sinks is not None:
        check_tensor("sinks", sinks, FLOATS, q.device)
        if sinks.shape != q.shape[1:2]:
            raise ValueError(f"sinks must have shape [{q.shape[1]}], one for each head; got {list(sinks.shape)}")
    if window is not None and (type(window) is not int or window < 1):
        raise ValueError(f"window must be a positive integer or None, got {window!r}")
    for name, value in (("scale", scale), ("soft_cap", soft_cap)):
        if value is not None and not (isinstance(value, int | float) and 2.0**-60 < value < 2.0**60):
            raise ValueError(f"{name} must be a positive number or None, got {value!r}")
    problem = Attention(
        q=q,
        k=k,
        v=v,
        runs=_runs(starts, stops, sequences=len(k), keys=k.shape[2]),
        scale=1 / math.sqrt(q.shape[-1]) if scale is None else float(scale),
        window=window,
        soft_cap=None if soft_cap is None else float(soft_cap),
        sinks=sinks,
    )
    if not q.numel():
        return q.new_empty(*q.shape[:-1], v.shape[-1])
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks))
    if trains or torch.compiler.is_compiling():
        return reference.attention(problem)
    return backend(q.device).attention(problem)


def _check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    check_tensor("q", q, FLOATS)
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x, (q.dtype,), q.device)
        if x.ndim != 4 or not 1 <= x.shape[-1] <= WIDEST_HEAD:
            raise ValueError(
                f"{name} must have shape [batch, heads, tokens, width] with a width from 1 to {WIDEST_HEAD}, "
                f"got {list(x.shape)}"
            )
    sequences, heads, queries, width = q.shape
    if (len(k), k.shape[-1]) != (sequences, width) or not k.shape[1] or heads % k.shape[1] or k.shape[2] < queries:
        raise ValueError(
            f"k must have shape [{sequences}, a divisor of {heads}, at least {queries}, {width}] to match q's "
            f"{list(q.shape)}, got {list(k.shape)}"
        )
    if v.shape[:-1] != k.shape[:-1]:
        raise ValueError(f"v must have k's shape {list(k.shape)} but for the last axis, got {list(v.shape)}")


def _runs(starts: Sequence[int] | None, stops: Sequence[int] | None, sequences: int, keys: int) -> list[range]:
    starts = [0] * sequences if starts is None else starts
    stops = [keys] * sequences if stops is None else stops
    for name, bounds in (("starts", starts), ("stops", stops)):
        is_sequence = isinstance(bounds, Sequence) and len(bounds) == sequences
        if not is_sequence or not all(type(bound) is int and 0 <= bound <= keys for bound in bounds):
            raise ValueError(f"{name} must be {sequences} integers from 0 to {keys}, got {bounds!r:.100}")
    if any(start > stop for start, stop in zip(starts, stops)):
        raise ValueError(f"stops must not come before starts, got {stops!r:.100} and {starts!r:.100}")
    return [range(start, stop) for start, stop in zip(starts, stops)]
