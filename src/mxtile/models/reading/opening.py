"""Reconciling a checkpoint's config, index and headers, before any weight is read or any memory is taken for one."""

import warnings
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM

from mxtile.models import hf_internals
from mxtile.models.families import family_of
from mxtile.models.layers import expert_layers
from mxtile.models.reading import sizes
from mxtile.models.reading.configs import blaming, own_family, read_config, stored_layer_count, take_scheme
from mxtile.models.reading.files import Checkpoint
from mxtile.models.reading.weights import Contents, no_experts
from mxtile.models.recipe import Recipe
from mxtile.models.tensor_names import Names
from mxtile.tensor.dtypes import FLOATS

_REFUSED_OPTIONS = "quantization_config", "gguf_file", "state_dict", "distributed_config", "ignore_mismatched_sizes"


class Opened(NamedTuple):
    """A checkpoint that has been checked against its model. Describing, loading and converting all start from it."""

    config: Any  # as for float weights
    factory: Any
    options: dict[str, Any]  # those for transformers that are not settings of the config
    skeleton: Any  # the model, on the meta device
    names: Names
    contents: Contents


def read_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    checkpoint = Checkpoint(name, {})
    is_foreign = own_family(checkpoint.json("config.json") or {}) is None
    config, _ = read_config(checkpoint, {"trust_remote_code": trust_remote_code and is_foreign})
    try:
        return transformers.AutoTokenizer.from_pretrained(name, config=config, trust_remote_code=trust_remote_code)
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise ValueError(f"{name} has no tokenizer that can be read: {error}") from error


def _factory(config: Any) -> Any:
    """Return the causal language model; for a family that has none, the class that the checkpoint was saved from."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    saved = getattr(transformers, str((config.architectures or [""])[0]), None)
    if isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel):
        return saved
    # Kimi K2.5 was saved from a class of its own code, which transformers has under another name.
    return MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), AutoModelForCausalLM)


def _dtype(asked: Any, checkpoint: Checkpoint, config: Any) -> torch.dtype:
    """Return the dtype asked for; by default the config's, or else that of the largest float tensor."""
    if asked == "auto":
        floats = [entry for entry in checkpoint.entries.values() if entry.is_float]
        largest = max(floats, key=lambda entry: entry.nbytes).dtype if floats else torch.float32
        asked = config.dtype or config.get_text_config().dtype or largest
    dtype = getattr(torch, asked, None) if isinstance(asked, str) else asked
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
        raise ValueError(f"dtype must be float32, bfloat16 or float16, got {asked}")
    return dtype


def _skeleton(factory: Any, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    try:
        with torch.device("meta"):
            if factory is AutoModelForCausalLM:
                return factory.from_config(deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code)
            return hf_internals.model_from_config(factory, deepcopy(config), dtype)
    except (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        if isinstance(error, KeyError):  # such as an activation that is misspelt
            settings = config.get_text_config().to_dict()
            reason = next(
                (f"{name} is {value!r}" for name, value in settings.items() if (value,) == error.args), reason
            )
        raise ValueError(
            f"config.json of {config.name_or_path} describes no model that transformers can build ({reason})"
        ) from error


def _skipped_layers(checkpoint: Checkpoint, config: Any, options: Mapping[str, Any]) -> range:
    """Return the layers that the caller's own settings leave out, as `num_hidden_layers=2` does."""
    is_overridden = "config" in options or any(hasattr(config, name) for name in options if name != "dtype")
    if not is_overridden or ("config" in options and own_family(checkpoint.json("config.json") or {}) is None):
        return range(0)
    return range(getattr(config.get_text_config(), "num_hidden_layers", 0), stored_layer_count(checkpoint, options))


def _reconcile(checkpoint: Checkpoint, recipe: Recipe, options: Mapping[str, Any]) -> Opened:
    config, rest = read_config(checkpoint, options)
    scheme = take_scheme(checkpoint, config)
    if getattr(config, "transformers_weights", None):
        raise ValueError(f"config.json of {checkpoint.name} names its own weights file; rename it to model.safetensors")
    keys = checkpoint.entries
    with blaming(checkpoint):
        sizes.check_layer_count(config, keys)
        factory = _factory(config)

    rest["trust_remote_code"] = bool(rest.get("trust_remote_code"))
    old_spelling = rest.pop("torch_dtype", None)
    rest["dtype"] = _dtype(rest.get("dtype") or old_spelling or "auto", checkpoint, config)
    config.name_or_path = checkpoint.name
    skeleton = _skeleton(factory, config, rest["dtype"], rest["trust_remote_code"])
    experts = expert_layers(skeleton)
    if not experts and (recipe.experts or not (scheme or recipe.dense or family_of(skeleton))):
        raise no_experts(skeleton)

    names = Names(skeleton, rest.get("key_mapping"))
    contents = Contents(checkpoint, scheme, skeleton, names, recipe, _skipped_layers(checkpoint, config, options))
    if not (experts or contents.layers or family_of(skeleton)):
        raise no_experts(skeleton)
    with blaming(checkpoint):
        sizes.check_tables(skeleton)
        sizes.check_routing(skeleton, experts)
    return Opened(config, factory, rest, skeleton, names, contents)


def open_checkpoint(name: str, recipe: Recipe, options: Mapping[str, Any], download: bool = True) -> Opened:
    """Return the plan for a checkpoint, or raise what is wrong with it. `options` are transformers'."""
    for option in _REFUSED_OPTIONS:
        if options.get(option):
            raise ValueError(f"{option} cannot be used with mxtile, which reads and places the weights itself")
    if options.get("use_safetensors") is False:
        raise ValueError("use_safetensors cannot be False: only safetensors are read")
    checkpoint = Checkpoint(name, options, download)
    if checkpoint.path("adapter_config.json"):
        raise ValueError(f"{name} holds an adapter; load its base model, then add the adapter with PEFT")

    content = checkpoint.json("config.json") or {}
    if options.get("trust_remote_code") and "auto_map" in content and own_family(content):
        # Makers' code predates the experts interface, and often no longer imports, yet their tokenizers need trust.
        try:
            return _reconcile(checkpoint, recipe, options)
        except (ImportError, OSError, ValueError) as error:
            opened = _reconcile(checkpoint, recipe, {**options, "trust_remote_code": False})
            reason = str(error).strip().partition("\n")[0]
            family = type(opened.skeleton).__name__
            warnings.warn(f"{name} runs on transformers' {family}, not on its own code: {reason}", stacklevel=2)
            return opened
    return _reconcile(checkpoint, recipe, options)
