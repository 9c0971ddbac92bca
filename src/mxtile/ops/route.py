"""Choosing each token's experts."""

import math
from collections.abc import Callable

import torch

from mxtile.tensor.dtypes import FLOATS, check_tensor

_SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: torch.nn.functional.softplus(logits).sqrt(),
}


def route(
    logits: torch.Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    correction_bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_top_k: int = 2,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Distinct int64 ids and float32 weights [..., top_k] from logits [..., E], best first.

    `correction_bias` is added to the scores for choosing only. With `groups`, experts come from the `top_groups`
    whose `group_top_k` best scores sum highest. Weights are the chosen scores, made to sum to 1 if `renormalize`, times
    `scale`.
    """
    check_tensor("logits", logits, FLOATS)
    experts = logits.shape[-1] if logits.ndim else 0
    if not isinstance(scoring, str) or scoring not in _SCORES:
        raise ValueError(f"scoring must be one of {', '.join(_SCORES)}; got {scoring!r}")
    if type(groups) is not int or groups < 1 or experts % groups:
        raise ValueError(f"groups must divide the {experts} experts, got {groups!r}")
    top_groups = groups if top_groups is None else top_groups
    _check_count("top_groups", top_groups, groups)
    _check_count("top_k", top_k, experts // groups * top_groups)
    if not isinstance(scale, int | float) or not abs(scale) < 2.0**127:
        raise ValueError(f"scale must be a finite number, got {scale!r}")

    logits = logits.float()
    scores = _SCORES[scoring](logits)
    # Scores saturate and underflow, so logits rank better wherever they give the same order.
    ranks = scores if correction_bias is not None or top_groups < groups else logits
    if correction_bias is not None:
        check_tensor("correction_bias", correction_bias, FLOATS, logits.device)
        if correction_bias.shape != (experts,):
            raise ValueError(f"correction_bias must have shape [{experts}], got {list(correction_bias.shape)}")
        ranks = ranks + correction_bias
    if top_groups < groups:
        _check_count("group_top_k", group_top_k, experts // groups)
        grouped = ranks.unflatten(-1, (groups, -1))
        best = grouped.topk(group_top_k).values.sum(-1).topk(top_groups).indices
        dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter(-1, best, False)
        ranks = grouped.masked_fill(dropped.unsqueeze(-1), -math.inf).flatten(-2)
    ids = ranks.topk(top_k).indices
    weights = scores.gather(-1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).tiny)
    return ids, weights if scale == 1 else weights * float(scale)


def _check_count(name: str, count: int, most: int) -> None:
    if type(count) is not int or not 1 <= count <= most:
        raise ValueError(f"{name} must be an integer from 1 to {most}, got {count!r}")
