"""Generating an answer for `mxtile run`, and printing it as it comes."""

import time
from typing import Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList, TextStreamer

from mxtile.cli import console

_WARM_UP_TOKENS = 24  # of the prompt; enough to reach the kernels for many rows
_LEAST_TEMPERATURE = 1e-20  # Below this only the likeliest token has a chance, and dividing by it could overflow.


class Answer(TextStreamer):
    """Prints an answer's text, and keeps its tokens and when each came."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self.tokens: list[int] = []
        self._times: list[float] = []  # when the prompt went in, and when each step ended
        self._prompt_length = 0

    def put(self, value: torch.Tensor) -> None:
        if self._times:
            self.tokens += value.flatten().tolist()
        else:
            self._prompt_length = value.numel()
        self._times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        console.stream(text + "\n" if stream_end else text)

    def speeds(self) -> str:
        start, first = self._times[:2]
        length = len(self.tokens)
        report = f"prompt: {self._prompt_length} tokens, {self._prompt_length / (first - start):.1f} tokens/s"
        report += f"; answer: {length} tokens"
        if len(self._times) > 2:
            report += f", {(length - 1) / (self._times[-1] - first):.1f} tokens/s"
        return report

    def is_complete(self, model: Any) -> bool:
        """Return whether the model itself ended the answer."""
        ends = model.generation_config.eos_token_id
        return self.tokens[-1] in (ends if isinstance(ends, list) else [ends])


class _RefuseNaN(LogitsProcessor):
    """The likeliest of logits that are NaN is token 0, which would pass for an answer."""

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not scores.max().isfinite():
            raise ValueError("the model's logits are not finite: its weights are damaged, or overflow this --dtype")
        return scores


def generate(model: Any, tokenizer: Any, prompt: list[int], most: int, temperature: float) -> Answer:
    """Print one answer of at most `most` tokens. Kernels are compiled first, so that its speeds leave that out."""
    ids = torch.tensor([prompt], device=model.device)
    # The checkpoint's generation config applies, except where it asks for what cannot be streamed.
    settings: dict[str, Any] = {
        "do_sample": temperature >= _LEAST_TEMPERATURE,
        "num_beams": 1,
        "num_return_sequences": 1,
        "tokenizer": tokenizer,  # for stop strings
        "logits_processor": LogitsProcessorList([_RefuseNaN()]),
    }
    if settings["do_sample"]:
        settings["temperature"] = temperature

    with console.err.status("Preparing kernels"):
        start = ids[:, :_WARM_UP_TOKENS]
        model.generate(
            start, attention_mask=torch.ones_like(start), max_new_tokens=min(2, most), eos_token_id=None, **settings
        )
    answer = Answer(tokenizer)
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, streamer=answer, **settings)
    return answer
