"""Causal attention, a block of queries at a time so that memory grows only with the context."""

import math

import torch

from mxtile.problems import Attention

_SCORES = 1 << 24  # that are held at once


def attention(problem: Attention) -> torch.Tensor:
    q = problem.q
    sequences, heads, queries, _ = q.shape
    _, kv_heads, keys, value_width = problem.v.shape
    k, v = (x.float()[:, :, None] for x in (problem.k, problem.v))
    columns = torch.arange(keys, device=q.device)
    bounds = torch.tensor([(run.start, run.stop) for run in problem.runs], device=q.device)
    is_token = (columns >= bounds[:, :1]) & (columns < bounds[:, 1:])
    k, v = (x.where(is_token[:, None, None, :, None], 0) for x in (k, v))
    outputs = []
    for block in torch.arange(queries, device=q.device).split(max(1, _SCORES // (sequences * heads * keys))):
        own = block + keys - queries
        distance = own[:, None] - columns
        is_seen = (distance >= 0) & (distance < min(problem.window or keys, keys))
        # Padding sees itself, which spares its softmax a NaN, and its value is zero.
        is_seen = is_seen & is_token[:, None] & is_token[:, own, None] | (distance == 0)
        scores = q[:, :, block].float().unflatten(1, (kv_heads, -1)) @ k.mT * problem.scale
        if problem.soft_cap:
            scores = (scores / problem.soft_cap).tanh() * problem.soft_cap
        scores = scores.where(is_token[:, None, None, own, None], 0).masked_fill(~is_seen[:, None, None], -math.inf)
        if problem.sinks is not None:
            sinks = problem.sinks.float().view(kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
            scores = torch.cat([scores, sinks], -1)
        outputs.append((scores.softmax(-1)[..., :keys] @ v).flatten(1, 2).transpose(1, 2).to(q.dtype))
    return torch.cat(outputs, 1).contiguous().view(sequences, queries, heads, value_width).transpose(1, 2)
