"""mxtile's attention inside a family's own code, through transformers' attention and mask interfaces.

For a causal mask, the mask interface returns a tensor that has not been made yet, and knows only its window and its
padding. If that reaches the attention unread, the kernel runs, and nothing ever takes memory for each pair of tokens.
A family that reads or changes its mask, and every call that the kernel cannot serve, gets what it would have had.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cached_property, partial
from types import CodeType
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from mxtile.models import hf_internals
from mxtile.ops.attention import WIDEST_HEAD, attention
from mxtile.tensor.dtypes import FLOATS

_NAMES = {"sdpa": "mxtile", "eager": "mxtile_eager"}  # by the implementation that each stands in for
_FACTS = {"shape", "dtype", "device", "ndim", "size", "dim", "is_cuda", "requires_grad"}
_HARMLESS = {"position_ids", "s_aux"}  # tensors among the options of a call that hold nothing for each query
_SCORES = 1 << 26  # the most that a family's eager attention is left to hold at once
_agreements: dict[Any, bool] = {}


class CausalMask(torch.Tensor):
    """A mask [sequences, 1, queries, keys] that is made when anything but its shape or type is asked for."""

    make: Callable[[], torch.Tensor]
    window: int | None
    starts: list[int] | None
    stops: list[int] | None

    @cached_property
    def dense(self) -> torch.Tensor:
        return self.make()

    @property
    def is_unread(self) -> bool:
        return "dense" not in vars(self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (
            getattr(getattr(function, "__self__", None), "__name__", None)
            if function.__name__ == "__get__"
            else function.__name__
        )
        if name not in _FACTS:
            args, kwargs = tree_map_only(CausalMask, lambda mask: mask.dense, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


def _is_inference_on_cpu(device: torch.device | str) -> bool:
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return not (is_traced or torch.is_grad_enabled()) and torch.device(device).type == "cpu"


def _window(mask_function: Any, size: int | None, config: Any) -> int | None:
    """Return the window of a causal mask that has one, 0 for a plain causal mask, and None for any other."""
    if mask_function is causal_mask_function:
        return 0
    if not size or size != getattr(config, "sliding_window", None):
        return None
    queries = torch.arange(size, 2 * size, device="cpu")
    zero = queries.new_zeros(())
    oldest, older = (mask_function(zero, zero, queries, queries - size + step) for step in (1, 0))
    return size if oldest.all() and not older.any() else None


def _mask(own: str, **options: Any) -> torch.Tensor | None:
    make = partial(AttentionMaskInterface()[own], **options)
    queries, keys = options["q_length"], options["kv_length"]
    first_query, first_key = options.get("q_offset", 0), options.get("kv_offset", 0)
    padding = options.get("attention_mask")
    # transformers allows a causal mask to be skipped only if nothing has been laid over it.
    if not _is_inference_on_cpu(options.get("device", "cpu")) or not options.get("allow_is_causal_skip"):
        return make()
    window = _window(options.get("mask_function"), options.get("local_size"), options.get("config"))
    if window is None or type(first_query) is not int or first_query + queries != first_key + keys:
        return make()
    starts = stops = None
    if padding is not None:
        if padding.shape != (options["batch_size"], first_key + keys):
            return make()
        is_token = padding[:, first_key:].bool()
        begins = is_token.byte().argmax(1)
        ends = keys - is_token.flip(1).byte().argmax(1)
        if not torch.equal(ends - begins, is_token.sum(1)):  # there is padding between tokens, or nothing else
            return make()
        starts, stops = begins.tolist(), ends.tolist()
    one = torch.zeros((), dtype=options["dtype"] if own == "eager" else torch.bool, device="cpu")
    mask = one.expand(options["batch_size"], 1, queries, keys).as_subclass(CausalMask)
    mask.make = partial(make, allow_is_causal_skip=False)
    mask.window = window or None
    mask.starts = starts
    mask.stops = stops
    return mask


def _eager(module: Any) -> Any:
    return getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)


def _on_kernel(q: Any, k: Any, v: Any, options: dict[str, Any], **batch: Any) -> torch.Tensor:
    scoring = {"scale": options.get("scaling"), "soft_cap": options.get("softcap"), "sinks": options.get("s_aux")}
    return attention(q, k, v, **scoring, **batch).transpose(1, 2)


def _agrees(module: Any, q: Any, k: Any, v: Any, options: dict[str, Any]) -> bool:
    """Compare the kernel with a family's eager attention, once, on a few tokens. That may be any function at all."""
    key = (
        _eager(module),
        q.shape[1],
        q.shape[3],
        k.shape[1],
        *(options.get(name) is None for name in ("softcap", "s_aux")),
    )
    if key not in _agreements:
        generator = torch.Generator().manual_seed(0)
        q, k, v = (torch.randn(1, x.shape[1], 5, x.shape[3], generator=generator, device="cpu") for x in (q, k, v))
        later = torch.full((1, 1, 5, 5), -torch.inf, device="cpu").triu(1)
        theirs = _eager(module)(module, q, k, v, later, **options)[0]
        with torch.enable_grad():  # which takes the reference, and so compiles nothing
            ours = _on_kernel(q.requires_grad_(), k, v, options)
        _agreements[key] = ours.shape == theirs.shape and torch.allclose(ours, theirs.float(), atol=1e-3)
    return _agreements[key]


def _attend(own: str, module: Any, q: Any, k: Any, v: Any, attention_mask: Any = None, **options: Any) -> Any:
    mask = attention_mask
    wants_weights = options.get("output_attentions") or getattr(getattr(module, "config", None), "output_attentions", 0)
    is_plain = _is_inference_on_cpu(q.device) and not wants_weights and not options.get("dropout")
    is_plain = is_plain and not any(torch.is_tensor(each) for name, each in options.items() if name not in _HARMLESS)
    if type(mask) is CausalMask:
        fits = q.dtype in FLOATS and q.dtype == k.dtype == v.dtype and max(q.shape[3], v.shape[3]) <= WIDEST_HEAD
        fits = fits and mask.is_unread and mask.shape == (len(q), 1, q.shape[2], k.shape[2])
        if is_plain and fits and (own == "sdpa" or _agrees(module, q, k, v, options)):
            return _on_kernel(q, k, v, options, window=mask.window, starts=mask.starts, stops=mask.stops), None
        mask = mask.dense
    if own == "sdpa" and not (wants_weights and mask is not None and _eager(module)):
        return AttentionInterface()["sdpa"](module, q, k, v, mask, **options)
    if mask is not None and mask.dtype == torch.bool and own == "sdpa":
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, torch.finfo(q.dtype).min)
    block = max(1, _SCORES // (len(q) * q.shape[1] * k.shape[2]))
    if not is_plain or mask is None or block >= q.shape[2] or mask.shape[-2] != q.shape[2]:
        return _eager(module)(module, q, k, v, mask, **options)
    blocks = zip(q.split(block, 2), mask.split(block, -2))
    return torch.cat([_eager(module)(module, rows, k, v, part, **options)[0] for rows, part in blocks], 1), None


def _compares_names(code: CodeType) -> bool:
    """Return whether some code does one thing for "sdpa" or "eager", and another for other implementations."""
    constants = [each for constant in code.co_consts for each in (constant if type(constant) is tuple else [constant])]
    return hf_internals.ATTENTION_SETTING in code.co_names and any(each in ("sdpa", "eager") for each in constants)


def register() -> None:
    for own, name in _NAMES.items():
        AttentionInterface.register(name, partial(_attend, own))
        AttentionMaskInterface.register(name, partial(_mask, own))


def install(model: Any) -> None:
    """Stand in for the attention that a model's text has by default. Any other was the user's choice, and stays."""
    config = model.config.get_text_config()
    own = hf_internals.attention_name(config)
    if own != hf_internals.default_attention_name(model) or config.output_attentions:
        return
    for kind in {type(module) for module in model.modules() if getattr(module, "config", None) is config}:
        for function in map(inspect.unwrap, filter(inspect.isfunction, vars(kind).values())):
            if _compares_names(function.__code__):
                return
    hf_internals.set_attention_name(config, _NAMES[own])
