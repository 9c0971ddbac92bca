"""A whole model through `generate`, with MXFP4 experts and int8 dense layers, beside its peers."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

import mxtile
from mxtile.models import require_transformers

_PROMPTS, _ANSWER = (16, 512), 32
_TEXT = "A mixture of experts sends each token to a few of its many small networks, and adds up what they return. "
Times = Callable[[list[int]], list[float]]  # from a prompt to when it started, and when each new token came


class _Clock:
    """A streamer: it hears of the prompt, and then of each token."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[1]


def _generate(model: Any, prompt: list[int]) -> list[float]:
    clock = _Clock()
    model.generate(torch.tensor([prompt]), max_new_tokens=_ANSWER, eos_token_id=None, do_sample=False, streamer=clock)
    return clock.times


def _llama_cpp(original: Any, ids: list[int], cleanup: ExitStack) -> tuple[dict[str, Times], str]:
    """Its contenders, and what to say of it."""
    if original.config.model_type != "granitemoe" or not (find_spec("llama_cpp") and find_spec("gguf")):
        return {}, "not timed: it needs a Granite MoE model, llama-cpp-python and gguf"
    from mxtile.bench import model_llama

    path = Path(cleanup.enter_context(TemporaryDirectory()), "model.gguf")
    model_llama.write_gguf(original, path)
    contenders: dict[str, Times] = {}
    for name, flash in (("llama.cpp", False), ("llama.cpp with flash attention", True)):
        engine = model_llama.Llama(path, flash, 2 * max(_PROMPTS))
        cleanup.callback(engine.close)
        contenders[name] = partial(engine.times, answer=ids[: _ANSWER - 1])
    engine.times(ids[:32], [])
    logits = torch.stack([engine.logits(original.config.vocab_size), original(torch.tensor([ids[:32]])).logits[0, -1]])
    return contenders, f"{model_llama.VERSION}; its logits correlate with bf16's at {logits.corrcoef()[0, 1]:.3f}"


def measure(rounds: int, model: str) -> dict[str, dict[str, object]]:
    """Tokens a second, as the median round's; ratios are the median of each round's."""
    require_transformers()
    from transformers import AutoModelForCausalLM

    from mxtile.models.reading.opening import read_tokenizer

    ours = mxtile.from_pretrained(model, "mxfp4", dense="int8", dtype=torch.bfloat16)
    original = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.bfloat16, use_safetensors=True, trust_remote_code=False
    )
    ids = read_tokenizer(model)(_TEXT * max(_PROMPTS))["input_ids"]
    rates: dict[str, dict[str, list[float]]] = {}
    with ExitStack() as cleanup, torch.inference_mode():
        peers, remark = _llama_cpp(original, ids, cleanup)
        contenders: dict[str, Times] = {"mxtile": partial(_generate, ours), **peers}
        contenders["transformers, bf16"] = partial(_generate, original)
        for run in contenders.values():
            run(ids[:32])
        for _ in range(rounds):
            for length in _PROMPTS:
                for name, run in contenders.items():
                    start, *times = run(ids[:length])
                    found = {f"generating after {length} tokens": 1 / median(b - a for a, b in pairwise(times))}
                    found |= {f"a prompt of {length} tokens": length / (times[0] - start)} if length > 16 else {}
                    for work, rate in found.items():
                        rates.setdefault(work, {}).setdefault(name, []).append(rate)

    sections: dict[str, dict[str, object]] = {"model": {"name": model, "llama.cpp": remark}}
    for work, by_name in rates.items():
        facts = sections[work] = {f"{name} (tokens/s)": median(each) for name, each in by_name.items()}
        mine = by_name.pop("mxtile")
        facts |= {f"mxtile over {name}": median(a / b for a, b in zip(mine, each)) for name, each in by_name.items()}
    return sections
