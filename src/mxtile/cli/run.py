import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer

import mxtile
from mxtile.cli import options
from mxtile.cli.console import err, stream
from mxtile.models import serve


def _streamer(tokenizer: Any, times: list[float]) -> Any:
    from transformers import TextStreamer

    class Streamer(TextStreamer):
        def put(self, value: torch.Tensor) -> None:
            times.append(time.perf_counter())
            super().put(value)

        def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
            stream(text + "\n" * stream_end)

    return Streamer(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@contextmanager
def _ranks(placement: dict[str, Any]) -> Iterator[int | None]:
    """This process's rank, if torchrun started several."""
    if not dist.is_torchelastic_launched() or os.environ.get("WORLD_SIZE") == "1":
        yield None
        return
    if any(device and device.type != "cpu" for device in placement.values()):
        raise ValueError("under torchrun, mxtile run uses only CPUs; for other devices, see expert_parallel in Python")
    dist.init_process_group("gloo")
    try:
        yield dist.get_rank()
    finally:
        dist.destroy_process_group()


def _encode(tokenizer: Any, prompt: str, chat: bool) -> torch.Tensor:
    if not (chat and tokenizer.chat_template):
        return tokenizer(prompt, return_tensors="pt")["input_ids"]
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def _speeds(prompt: int, times: list[float]) -> str:
    """`times` are when the prompt went in, and when each token came out."""
    answer = len(times) - 1
    report = f"prompt: {prompt} tokens, {prompt / (times[1] - times[0]):.1f} tokens/s; answer: {answer} tokens"
    return report + (f", {(answer - 1) / (times[-1] - times[1]):.1f} tokens/s" if answer > 1 else "")


def run(
    model: options.Model,
    prompt: str,
    quantize: options.Quantize = None,
    dense: options.Dense = None,
    rule: options.Rule = "floor",
    input_format: options.Inputs = "auto",
    dtype: options.Dtype = "auto",
    device: options.Device = "cpu",
    experts_device: options.ExpertsDevice = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    chat: Annotated[bool, typer.Option(help="Wrap the prompt in the model's chat template, if it has one.")] = True,
    trust_remote_code: options.Trust = False,
) -> None:
    """Stream a MoE model's answer to a prompt. Under torchrun, the ranks share the experts."""
    if not prompt:
        raise ValueError("the prompt is empty")
    if not math.isfinite(temperature):
        raise ValueError(f"--temperature must be finite, got {temperature}")
    quantize, dense, inputs = map(options.unless_none, (quantize, dense, input_format))
    placement = options.placement(device, experts_device)
    settings: dict[str, Any] = {"dense": dense, "rule": rule, "dtype": dtype, "trust_remote_code": trust_remote_code}
    with options.quietly(), _ranks(placement) as rank, torch.inference_mode():
        from mxtile.models.reading.opening import read_tokenizer

        loaded = mxtile.from_pretrained(
            model, quantize, inputs, expert_parallel=rank is not None, **settings, **placement
        )
        tokenizer = read_tokenizer(model, trust_remote_code)
        ids = _encode(tokenizer, prompt, chat).to(device)
        length, context = ids.shape[1], getattr(loaded.config.get_text_config(), "max_position_embeddings", None)
        if not length:
            raise ValueError(f"{model} has no tokenizer that can read the prompt")
        if context and length >= context:
            raise ValueError(f"the prompt has {length} tokens, and the model's context holds {context}")
        if rank:
            serve(loaded)  # the warm-up
            serve(loaded)
            return

        def generate(ids: torch.Tensor, **how: Any) -> None:
            sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
            loaded.generate(ids, attention_mask=torch.ones_like(ids), **sampling, **how)

        with err.status("Preparing kernels"):
            generate(ids[:, :24], max_new_tokens=2, eos_token_id=None)
        times: list[float] = []
        room = min(max_tokens, context - length) if context else max_tokens
        generate(ids, max_new_tokens=room, streamer=_streamer(tokenizer, times))
    cut = "; stopped at --max-tokens" if len(times) - 1 == max_tokens else ""
    err.print(_speeds(length, times) + cut, style="dim", soft_wrap=True)
