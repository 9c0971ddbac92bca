import sys
import time
from typing import Annotated, Any

import torch
import typer

import mxtile
from mxtile.cli import options
from mxtile.cli.console import err


def _streamer(tokenizer: Any, times: list[float]) -> Any:
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def put(self, value: torch.Tensor) -> None:
            times.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            sys.stdout.write(text + "\n" * stream_end)
            sys.stdout.flush()

    return Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def run(
    model: options.Model,
    prompt: str,
    quantize: options.Quantize = None,
    dense: options.Dense = None,
    rule: options.Rule = "floor",
    input_format: options.Inputs = "auto",
    dtype: options.Dtype = "auto",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    chat: Annotated[bool, typer.Option(help="Wrap the prompt in the model's chat template, if it has one.")] = True,
    trust_remote_code: options.Trust = False,
) -> None:
    """Stream a MoE model's answer to a prompt."""
    if not prompt:
        raise ValueError("the prompt is empty")
    quantize, dense, inputs_as = map(options.unless_none, (quantize, dense, input_format))
    with options.quietly():
        from mxtile.models.configs import read_tokenizer

        settings: dict[str, Any] = {
            "dense": dense,
            "rule": rule,
            "dtype": dtype,
            "trust_remote_code": trust_remote_code,
        }
        loaded = mxtile.from_pretrained(model, quantize, inputs_as, **settings)
        tokenizer = read_tokenizer(model, trust_remote_code)
    if chat and tokenizer.chat_template:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    length, context = (
        inputs["input_ids"].shape[1],
        getattr(loaded.config.get_text_config(), "max_position_embeddings", None),
    )
    if not length:
        raise ValueError(f"{model} has no tokenizer that can read the prompt")
    if context and length >= context:
        raise ValueError(f"the prompt has {length} tokens, and the model's context holds {context}")

    times: list[float] = []
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    with torch.inference_mode():
        with err.status("Preparing kernels"):
            loaded(inputs["input_ids"][:, :1])
        room = min(max_tokens, context - length) if context else max_tokens
        ids, mask = inputs["input_ids"], inputs.get("attention_mask")
        loaded.generate(ids, attention_mask=mask, max_new_tokens=room, streamer=_streamer(tokenizer, times), **sampling)
    report = f"prompt: {length} tokens, {length / (times[1] - times[0]):.1f} tokens/s; answer: {len(times) - 1} tokens"
    err.print(
        report + (f", {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else ""),
        style="dim",
        soft_wrap=True,
    )
