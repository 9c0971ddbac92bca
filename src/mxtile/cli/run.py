import logging
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import torch
import typer
from rich.progress import track

import mxtile
from mxtile.cli.console import err
from mxtile.models import require_transformers


@contextmanager
def _quiet_loading() -> Iterator[None]:
    """Progress goes to Rich, and other libraries' warnings nowhere."""
    logging.disable(logging.WARNING)
    try:
        require_transformers()
        from transformers.utils.logging import set_tqdm_hook

        def bar(factory: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not args or not isinstance(args[0], Iterable):
                return factory(*args, **kwargs)
            return track(args[0], kwargs.get("desc", ""), console=err, transient=True, disable=not err.is_terminal)

        set_tqdm_hook(bar)
        yield
    finally:
        logging.disable(logging.NOTSET)


def _streamer(tokenizer: Any, times: list[float]) -> Any:
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def put(self, value: torch.Tensor) -> None:
            times.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            sys.stdout.write(text + "\n" * stream_end)
            sys.stdout.flush()

    return Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


def run(
    model: Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face Hub.")],
    prompt: str,
    quantize: Annotated[str | None, typer.Option(help="Quantize the experts to this format as they load.")] = None,
    input_format: Annotated[
        str, typer.Option(help="What experts quantize their inputs to: a format, auto or none.")
    ] = "auto",
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    chat: Annotated[bool, typer.Option(help="Wrap the prompt in the model's chat template, if it has one.")] = True,
) -> None:
    """Stream a MoE model's answer to a prompt."""
    if not prompt:
        raise ValueError("the prompt is empty")
    with _quiet_loading():
        loaded = mxtile.from_pretrained(model, quantize, None if input_format == "none" else input_format)
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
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
