import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer

import mxtile
from mxtile.cli import failures, options, preflight
from mxtile.cli.console import err
from mxtile.models import serve
from mxtile.models.context import context_length
from mxtile.models.recipe import Recipe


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


def _why_cut(length: int, max_tokens: int, room: int | None, context: int | None) -> str:
    """Return the end of the report on an answer that the model did not end itself."""
    if length == room:
        return f"; stopped at the model's context of {context} tokens"
    return "; stopped at --max-tokens" if length == max_tokens else ""


def run(
    model: options.Model,
    prompt: Annotated[str, typer.Argument(help="The text, or - to read it from standard input.", show_default=False)],
    quantize: options.Quantize = None,
    dense: options.Dense = None,
    rule: options.Rule = "floor",
    input_format: options.Inputs = "auto",
    dtype: options.Dtype = "auto",
    device: options.Device = "cpu",
    experts_device: options.ExpertsDevice = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    chat: Annotated[
        bool | None,
        typer.Option(help="Wrap the prompt in the model's chat template; by default, if it has one."),
    ] = None,
    trust_remote_code: options.Trust = False,
) -> None:
    """Stream a MoE model's answer to a prompt. Under torchrun, the ranks share the experts."""
    if not prompt:
        raise ValueError("the prompt is empty")
    if not math.isfinite(temperature):
        raise ValueError(f"--temperature must be finite, got {temperature}")
    recipe = Recipe.checked(
        options.unless_none(quantize), options.unless_none(dense), rule, options.unless_none(input_format)
    )
    placement = options.placement(device, experts_device)
    reading: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    with options.quietly(), _ranks(placement) as rank, torch.inference_mode():
        from mxtile.cli.answer import generate
        from mxtile.cli.prompt import encode
        from mxtile.models.reading.opening import read_tokenizer
        from mxtile.models.summary import summarize

        summary = summarize(model, recipe, reading, download=True)
        preflight.refuse_idle_options(model, summary, recipe, experts_device is not None)
        preflight.refuse_too_large(model, summary, placement, ranks=1 if rank is None else dist.get_world_size())
        load = partial(
            mxtile.from_pretrained,
            model,
            expert_parallel=rank is not None,
            **options.arguments_for(recipe),
            **reading,
            **placement,
        )
        if rank:  # All ranks share one standard input, so only the first may look at the prompt.
            loaded = load()
            serve(loaded)  # the warm-up
            serve(loaded)
            return

        context = context_length(summary.config)
        with failures.tokenizer_panics(model):
            tokenizer = read_tokenizer(model, trust_remote_code)
            ids = encode(prompt, model, tokenizer, chat=chat, vocabulary=summary.vocabulary, context=context)
        room = context - len(ids) if context else None
        loaded = load()
        answer = generate(loaded, tokenizer, ids, min(max_tokens, room or max_tokens), temperature)
    ending = "" if answer.is_complete(loaded) else _why_cut(len(answer.tokens), max_tokens, room, context)
    err.print(answer.speeds() + ending, style="dim", soft_wrap=True)
