"""What a description computes, in plain PyTorch, for float weights and one sequence with no past."""

import torch
import torch.nn.functional as F

from mxtile import reference
from mxtile.decoder.description import Dense, GroupedAttention, Mlp, Moe, Norm, Transformer
from mxtile.ops.route import route
from mxtile.problems import Attention, ExpertWeights
from mxtile.reference.products import activate


def _dense(layer: Dense, x: torch.Tensor) -> torch.Tensor:
    assert isinstance(layer.weight, torch.Tensor)
    return F.linear(x, layer.weight, layer.bias)


def _norm(norm: Norm | None, x: torch.Tensor) -> torch.Tensor:
    if norm is None:
        return x
    runs = x.unflatten(-1, (-1, len(norm.weight)))
    return F.rms_norm(runs, norm.weight.shape, norm.weight, norm.epsilon).flatten(-2)


def _rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)


def _attention(layer: GroupedAttention, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    q = _norm(layer.query_norm, _dense(layer.query, x))
    k = _norm(layer.key_norm, _dense(layer.key, x))
    v = _dense(layer.value, x)
    if layer.clip is not None:
        q, k, v = (each.clamp(-layer.clip, layer.clip) for each in (q, k, v))
    q, k, v = (each.unflatten(-1, (-1, layer.head_width)).transpose(0, 1)[None] for each in (q, k, v))
    problem = Attention(
        q=_rotated(q, cos, sin),
        k=_rotated(k, cos, sin),
        v=v,
        runs=[range(len(x))],
        scale=layer.scale,
        window=layer.window,
        soft_cap=None,
        sinks=layer.sinks,
    )
    return _dense(layer.output, reference.attention(problem)[0].transpose(0, 1).flatten(1))


def _mlp(layer: Mlp, x: torch.Tensor) -> torch.Tensor:
    return _dense(layer.down, activate(torch.cat([_dense(layer.gate, x), _dense(layer.up, x)], -1), layer.activation))


def _moe(layer: Moe, x: torch.Tensor) -> torch.Tensor:
    assert not isinstance(layer.experts, ExpertWeights)
    ids, weights = route(_dense(layer.router, x), correction_bias=layer.correction_bias, **layer.routing._asdict())
    routed = layer.experts(x, ids, weights)
    if layer.shared is None:
        return routed
    return routed + _mlp(layer.shared, x) * (_dense(layer.shared_gate, x).sigmoid() if layer.shared_gate else 1)


def logits(model: Transformer, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Return [T, vocabulary] for ids and positions [T]."""
    angles = positions[:, None] * model.frequencies
    cos = angles.cos() * model.rotation_scale
    sin = angles.sin() * model.rotation_scale
    x = model.embeddings[ids] * model.embedding_scale
    for block in model.blocks:
        x = x + _attention(block.attention, _norm(block.attention_norm, x), cos, sin) * model.residual_scale
        normed = _norm(block.mlp_norm, x)
        branch = _moe(block.mlp, normed) if isinstance(block.mlp, Moe) else _mlp(block.mlp, normed)
        x = x + branch * model.residual_scale
    return _dense(model.head, _norm(model.norm, x)) / model.logit_divisor
