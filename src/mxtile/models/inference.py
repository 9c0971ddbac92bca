"""The one seam between transformers and the decoder: a model's `forward`.

A call takes the decoder if that gives all that it asks for. Every other call takes the general path, which is the
family's own `forward` with mxtile's attention.
"""

import inspect
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple, get_args

import torch
from transformers.utils import ModelOutput

from mxtile.decoder.step import Decoder
from mxtile.models import general_attention, hf_internals
from mxtile.models.batches import Call, Unsuited, run
from mxtile.models.families import Family, describe, family_of
from mxtile.models.packed_modules import ModelExperts, ModelLinear
from mxtile.models.proof import prove
from mxtile.models.sharding import ShardedExperts
from mxtile.models.watch import Watch, hooks
from mxtile.ops import backends

_OUR_MODULES = {ModelExperts, ModelLinear, ShardedExperts}
_EXTRA_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_ARGUMENTS = {*Call._fields, "labels", "return_dict"}


class _Verdict(NamedTuple):
    """The decoder for a model as it was when `watch` began, or the reason that it has none."""

    watch: Watch
    decoder: Decoder | None
    reason: str | None


def _wrappers(model: Any, family: Family) -> Iterator[torch.nn.Module]:
    """Yield the modules between a model and its stack of layers."""
    names = family.base.split(".")
    return (model.get_submodule(".".join(names[:depth])) for depth in range(1, len(names)))


class Forward:
    """Stands in for the `forward` of one model. Each of its arguments means what it does to the family."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.__wrapped__ = type(model).forward.__get__(model)  # `generate` reads its signature
        self._lock = threading.Lock()
        self._verdict: _Verdict | None = None
        self._proof: tuple[Any, set[type] | str] | None = None
        self._family = family_of(model)
        if self._family:
            self._proved_classes()

    def _modules(self) -> list[tuple[str, torch.nn.Module]]:
        assert self._family
        base = self.model.get_submodule(self._family.base)
        return [*base.named_modules(prefix=self._family.base), *self.model.lm_head.named_modules(prefix="lm_head")]

    def _proved_classes(self) -> set[type] | str:
        """Return what the proof covers, or why it failed. It is done again if the config or the code has changed."""
        assert self._family
        classes = {type(module) for _, module in self._modules() if type(module).__module__.startswith("transformers.")}
        key = repr(vars(self.model.config.get_text_config())), {kind.forward for kind in classes}
        if self._proof is None or self._proof[0] != key:
            try:
                self._proof = key, prove(self.model, self._family)
            except ValueError as error:
                self._proof = key, str(error)
        return self._proof[1]

    def _new_decoder(self) -> Decoder:
        """Raise ValueError with the reason, if the model as it is now must take the general path."""
        assert self._family
        model = self.model
        proved = self._proved_classes()
        if isinstance(proved, str):
            raise ValueError(proved)
        if hooks(None) or any(map(hooks, _wrappers(model, self._family))):
            raise ValueError("it has hooks")
        for name, module in self._modules():
            if type(module) not in proved and type(module) not in _OUR_MODULES:
                raise ValueError(f"{name} is a {type(module).__name__}, which its description does not cover")
            if "forward" in vars(module) or not all(map(hf_internals.only_records_outputs, hooks(module))):
                raise ValueError(f"{name} has a hook, or a forward of its own")
            if module.training:
                raise ValueError("it is in training mode")
        base = model.get_submodule(self._family.base)
        if any(getattr(base.config, name, None) for name in _EXTRA_OUTPUTS) or not getattr(
            base.config, "is_causal", True
        ):
            raise ValueError("its config asks for more than causal logits")
        try:
            return Decoder(describe(self._family, base, model.lm_head))
        except (AttributeError, TypeError) as error:
            raise ValueError(f"its modules do not fit its description ({error})") from error

    def verdict(self, thorough: bool = True) -> _Verdict:
        assert self._family
        verdict = self._verdict
        if verdict and verdict.watch.is_current(thorough or verdict.decoder is None):
            return verdict
        with self._lock:
            wrappers = self.model, *_wrappers(self.model, self._family)
            config = self.model.config.get_text_config()
            try:
                decoder, reason = self._new_decoder(), None
            except ValueError as error:
                decoder, reason = None, str(error)
            watch = Watch((module for _, module in self._modules()), wrappers, config)
            verdict = self._verdict = _Verdict(watch, decoder, reason)
            return verdict

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @cached_property
    def _output_class(self) -> Any:
        annotation = self._signature.return_annotation
        return next(kind for kind in (*get_args(annotation), annotation) if issubclass(kind, ModelOutput))

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments by name, if it has none that the decoder would ignore."""
        assert self._family
        given = dict(zip(self._signature.parameters, args), **kwargs) if args else dict(kwargs)
        if len(given) < len(args) + len(kwargs):
            raise Unsuited
        if "cache" not in given:
            given["cache"] = given.pop("past_key_values", None)
        if offsets := self._family.sectioned_positions:
            given.pop("mm_token_type_ids", None)  # which only places images
            if given.get("position_ids") is None and attrgetter(offsets)(self.model) is not None:
                raise Unsuited
        for name in given.keys() - _ARGUMENTS:
            value = given[name]
            if not (
                value is None or (value is False and name in _EXTRA_OUTPUTS) or (type(value) is dict and not value)
            ):
                raise Unsuited
        return given

    def _on_decoder(self, given: dict[str, Any]) -> Any:
        assert self._family
        model = self.model
        call = Call(*map(given.get, Call._fields))
        if not getattr(call.inputs_embeds if call.input_ids is None else call.input_ids, "is_cpu", False):
            raise Unsuited
        decoder = self.verdict(thorough=not call.continues_by_one_token()).decoder
        labels = given.get("labels")
        # The decoder has no logits for padding, which labels that are not masked would count.
        if decoder is None or not (labels is None or call.attention_mask is None or call.attention_mask.all()):
            raise Unsuited
        logits, cache = run(decoder, call, model.config, has_sections=bool(self._family.sectioned_positions))
        if labels is None and cache is not None:
            output = hf_internals.model_output(self._output_class, {"logits": logits, "cache": cache})
        else:
            loss = None if labels is None else model.loss_function(logits, labels, vocab_size=logits.shape[-1])
            output = self._output_class(loss=loss, logits=logits, cache=cache)
        as_dict = given.get("return_dict")
        return output if (model.config.return_dict if as_dict is None else as_dict) else output.to_tuple()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_inference = not (torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing())
        if self._family and is_inference and not torch.is_autocast_enabled("cpu"):
            with suppress(Unsuited):
                return self._on_decoder(self._arguments(args, kwargs))
        return type(self.model).forward(self.model, *args, **kwargs)


def _has_kernels() -> bool:
    return backends.name_for(torch.device("cpu"), backends.forced()) == "cpu"


def take_over(model: Any) -> None:
    """Put a model on the two paths. One that someone else has given a `forward` keeps it."""
    general_attention.register()  # the config of an unpickled model may name it already
    if _has_kernels():
        general_attention.install(model)
        if "forward" not in vars(model) or isinstance(model.forward, Forward):
            model.forward = Forward(model)


def path_of(model: Any) -> str:
    """Say which path plain inference takes, and why. On the meta device, say which it would take on the CPU."""
    forward = vars(model).get("forward")
    if not _has_kernels() or not (isinstance(forward, Forward) or model.device.type == "meta"):
        return "the family's own code"
    if (family := family_of(model)) is None:
        return f"general, because {type(model).__name__} has no description"
    try:
        if not isinstance(forward, Forward):
            prove(model, family)
        elif reason := forward.verdict().reason:
            raise ValueError(reason)
    except ValueError as error:
        return f"general, because {error}"
    return "decoder"
