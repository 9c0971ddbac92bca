"""How far a quantized model's predictions are from the original's, on a text."""

from collections.abc import Iterable, Iterator, Sequence
from math import exp
from pathlib import Path
from typing import Any, NamedTuple

import torch

WINDOW = 512  # tokens that are predicted from one another


class Quality(NamedTuple):
    perplexity: float
    divergence: float  # KL from the original, in nats per token
    agreement: float  # the share of tokens where both find the same one likeliest


def read_windows(path: Path, tokenizer: Any, most: int) -> list[torch.Tensor]:
    """Up to `most` tokens from the start of a UTF-8 file."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"][:most], dtype=torch.int64)
    if not (windows := [window for window in ids.split(WINDOW) if len(window) > 1]):
        raise ValueError(f"{path} has {len(ids)} tokens, and a comparison needs at least 2")
    return windows


@torch.inference_mode()
def predict(model: Any, windows: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """For each window, log-probabilities for all its tokens but the first."""
    for window in windows:
        yield model(window[None].to(model.device), use_cache=False).logits[0, :-1].float().log_softmax(-1).cpu()


def compare(
    windows: Sequence[torch.Tensor], predicted: Iterable[torch.Tensor], original: Iterable[torch.Tensor]
) -> Quality:
    """From what `predict` gives for the two models."""
    totals = torch.zeros(3, dtype=torch.float64)
    for window, ours, theirs in zip(windows, predicted, original, strict=True):
        if ours.shape != theirs.shape:
            raise ValueError(f"the models have vocabularies of {theirs.shape[1]} and {ours.shape[1]} tokens")
        surprise = -ours.gather(1, window[1:, None]).sum()
        divergence = (theirs.exp() * (theirs - ours)).masked_fill(theirs.isneginf(), 0).sum()
        totals += torch.stack([surprise, divergence, (ours.argmax(1) == theirs.argmax(1)).sum()])
    surprise, divergence, agreement = (totals / sum(len(window) - 1 for window in windows)).tolist()
    return Quality(exp(min(surprise, 700)), divergence, agreement)
