"""How far a quantized model's predictions are from the original's, on a text."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from math import exp
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mxtile.models.text import leading_tokens

WINDOW = 512  # tokens that are predicted from one another
_ROWS_AT_ONCE = 32  # of logits in float32; a whole window of a large vocabulary takes 400 MB for each temporary


class Quality(NamedTuple):
    perplexity: float
    divergence: float  # KL from the original, in nats per token
    agreement: float  # the share of tokens where both find the same one likeliest


def read_windows(path: Path, tokenizer: Any, most: int) -> list[torch.Tensor]:
    """Return up to `most` tokens from the start of a UTF-8 file, in windows. The rest of the file is not read."""
    try:
        with path.open(encoding="utf-8-sig") as stream:
            ids = torch.tensor(leading_tokens(stream, tokenizer, most), dtype=torch.int64)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    if not (windows := [window for window in ids.split(WINDOW) if len(window) > 1]):
        raise ValueError(f"{path} has {len(ids)} tokens, and a comparison needs at least 2")
    return windows


@torch.inference_mode()
def predict(model: Any, windows: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Yield, for each window, the logits that predict all its tokens but the first."""
    for window in windows:
        yield model(window[None].to(model.device), use_cache=False).logits[0, :-1].cpu()


class StoredLogits(AbstractContextManager["StoredLogits"]):
    """Logits in a temporary file, so that memory holds one window's however long the text is.

    The file has no name, so not even a killed process leaves it behind.
    """

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._windows: list[tuple[torch.Size, torch.dtype]] = []

    def extend(self, predicted: Iterable[torch.Tensor]) -> None:
        for logits in predicted:
            try:
                self._file.write(logits.contiguous().view(torch.uint8).numpy().data)
                self._file.flush()
            except OSError as error:
                raise OSError(
                    f"cannot keep the original's logits in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to another folder, or compare fewer tokens"
                ) from error
            self._windows.append((logits.shape, logits.dtype))
            del logits  # It would otherwise be held while the next window's are computed.

    def __iter__(self) -> Iterator[torch.Tensor]:
        position = 0
        for shape, dtype in self._windows:
            logits = torch.empty(shape, dtype=dtype)
            self._file.seek(position)
            position += self._file.readinto(logits.view(torch.uint8).numpy().data)
            yield logits

    def __exit__(self, *error: object) -> None:
        with suppress(OSError):  # Closing tries once more to write what a full disk refused.
            self._file.close()


def _sums(tokens: torch.Tensor, our_logits: torch.Tensor, their_logits: torch.Tensor) -> torch.Tensor:
    """Return the surprise, the divergence and the agreement, each summed over these tokens."""
    ours = our_logits.float().log_softmax(-1)
    theirs = their_logits.float().log_softmax(-1)
    surprise = -ours.gather(1, tokens[:, None]).sum()
    divergence = (theirs.exp() * (theirs - ours)).masked_fill(theirs.isneginf(), 0).sum()
    agreement = (ours.argmax(1) == theirs.argmax(1)).sum()
    return torch.stack([surprise, divergence, agreement])


def compare(
    windows: Sequence[torch.Tensor], predicted: Iterable[torch.Tensor], original: Iterable[torch.Tensor]
) -> Quality:
    """Return a model's quality, from what `predict` gives for it and for the original."""
    totals = torch.zeros(3, dtype=torch.float64)
    for window, ours, theirs in zip(windows, predicted, original, strict=True):
        if ours.shape != theirs.shape:
            raise ValueError(f"the models have vocabularies of {theirs.shape[1]} and {ours.shape[1]} tokens")
        for start in range(0, len(ours), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            totals += _sums(window[1:][rows], ours[rows], theirs[rows])
    surprise, divergence, agreement = (totals / sum(len(window) - 1 for window in windows)).tolist()
    return Quality(exp(min(surprise, 700)), divergence, agreement)
