"""A whole model in mxtile, through the calls that its users make. This needs transformers."""

import time
from statistics import median
from typing import Any, NamedTuple

import torch

import mxtile
from mxtile.bench import limits
from mxtile.bench.in_transformers import no_progress_bars
from mxtile.bench.model.traffic import bytes_per_token
from mxtile.bench.model.work import ANSWER_TOKENS, PROMPT_TOKENS, REPEATS, SEQUENCES, TURN_TOKENS, Rates, Work
from mxtile.models.layers import expert_layers
from mxtile.models.reading.opening import open_checkpoint
from mxtile.models.recipe import Recipe
from mxtile.nn import Experts, Linear

_SHORT_PROMPT = 16


class Round(NamedTuple):
    """What one process finds."""

    rates: Rates
    call_seconds: float  # of the model called directly, on one token
    call_bytes: int
    memory_bytes_per_second: float
    formats: dict[str, str]


class _Answer(NamedTuple):
    output: Any
    prompt_seconds: float  # until the first new token
    token_seconds: float  # the mean over later tokens, which is what llama-bench takes


class _Clock:
    """A streamer, which hears of the prompt and then of each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _load(name: str) -> Any:
    """Load a checkpoint. What it holds as floats becomes MXFP4 experts and int8 dense layers."""
    skeleton = open_checkpoint(name, Recipe.checked(None, dense="int8"), {}).skeleton
    experts = "mxfp4" if expert_layers(skeleton) else None
    with no_progress_bars():
        return mxtile.from_pretrained(name, experts, dense="int8", dtype=torch.bfloat16)


def _formats(model: Any) -> dict[str, str]:
    experts = {module.down.format.name for module in model.modules() if isinstance(module, Experts)}
    dense = {module.weight.format.name for module in model.modules() if isinstance(module, Linear)}
    return {"experts": ", ".join(sorted(experts)) or "none", "dense layers": ", ".join(sorted(dense)) or "floats"}


def _random_ids(model: Any, length: int, sequences: int = 1) -> torch.Tensor:
    """Return random tokens, as llama-bench uses. Special tokens, such as an image's, are mostly in the upper half."""
    return torch.randint(1, model.config.get_text_config().vocab_size // 2, (sequences, length))


def _cache_of(output: Any) -> dict[str, Any]:
    """Return the argument that continues from an output. Its name depends on transformers' version."""
    name = "cache" if "cache" in output else "past_key_values"
    return {name: output[name]}


def _generate(model: Any, ids: torch.Tensor, count: int, mask: torch.Tensor | None = None, **more: Any) -> _Answer:
    clock = _Clock()
    start = time.perf_counter()
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids) if mask is None else mask,
        max_new_tokens=1 + count,  # The first comes with the prompt.
        do_sample=False,
        num_beams=1,
        use_cache=True,
        eos_token_id=None,
        pad_token_id=0,
        streamer=clock,
        return_dict_in_generate=True,
        **more,
    )
    first, last = clock.times[1], clock.times[-1]
    return _Answer(output, prompt_seconds=first - start, token_seconds=(last - first) / count)


def _short_rates(model: Any) -> Rates:
    prompt = _generate(model, _random_ids(model, PROMPT_TOKENS), 1)
    single = _generate(model, _random_ids(model, _SHORT_PROMPT), ANSWER_TOKENS)
    longest = _SHORT_PROMPT + SEQUENCES
    left_padded = torch.arange(longest) >= torch.arange(SEQUENCES)[:, None]
    batch = _generate(model, _random_ids(model, longest, SEQUENCES), ANSWER_TOKENS // 2, left_padded.long())
    return {
        Work.PROMPT: PROMPT_TOKENS / prompt.prompt_seconds,
        Work.TOKEN: 1 / single.token_seconds,
        Work.BATCH: SEQUENCES / batch.token_seconds,
    }


def _rates_at(model: Any, depth: int) -> Rates:
    answer = _generate(model, _random_ids(model, depth), ANSWER_TOKENS)
    # The answer's last token is not in the cache yet, so it is one of the turn's.
    ids = torch.cat([answer.output.sequences, _random_ids(model, TURN_TOKENS - 1)], dim=1)
    turn = _generate(model, ids, 1, **_cache_of(answer.output))
    return {
        Work.LONG_PROMPT: depth / answer.prompt_seconds,
        Work.DEEP_TOKEN: 1 / answer.token_seconds,
        Work.NEXT_TURN: TURN_TOKENS / turn.prompt_seconds,
    }


def _call_seconds(model: Any) -> float:
    """Return the median time of a direct call on one token. The tokens differ, and so do the experts they choose."""
    output = model(_random_ids(model, _SHORT_PROMPT), use_cache=True)
    times = []
    for token in _random_ids(model, ANSWER_TOKENS).split(1, dim=1):
        cache = _cache_of(output)
        start = time.perf_counter()
        output = model(token, use_cache=True, **cache)
        times.append(time.perf_counter() - start)
    return median(times)


def time_round(name: str, depth: int) -> Round:
    """Load a model and time all the work once."""
    torch.manual_seed(0)
    model = _load(name)
    with torch.inference_mode():
        _rates_at(model, min(depth, PROMPT_TOKENS))  # This compiles the kernels.
        repeats = [_short_rates(model) for _ in range(REPEATS)]
        rates = {work: max(each[work] for each in repeats) for work in repeats[0]}
        rates |= _rates_at(model, depth)
        # The memory's speed drifts, so it is measured between the calls that are compared with it.
        calls, speeds = zip(*((_call_seconds(model), limits.bytes_per_second()) for _ in range(REPEATS)))
        return Round(
            rates=rates,
            call_seconds=min(calls),
            call_bytes=bytes_per_token(model),
            memory_bytes_per_second=max(speeds),
            formats=_formats(model),
        )
