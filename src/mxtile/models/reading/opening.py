"""From a checkpoint's config.json to its scheme, and to a model without weights."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from mxtile.models import hf_internals
from mxtile.models.reading.files import HUB_OPTIONS, Checkpoint
from mxtile.models.reading.weights import Contents
from mxtile.models.recipe import Recipe
from mxtile.models.schemes import Scheme
from mxtile.models.tensor_names import Names
from mxtile.tensor.dtypes import FLOATS


class Opened(NamedTuple):
    """A checkpoint that has been checked against its model, before any weight is read."""

    config: Any  # as for float weights
    factory: Any
    options: dict[str, Any]  # those for transformers that are not settings of the config
    skeleton: Any  # the model, on the meta device
    names: Names
    contents: Contents


def read_config(checkpoint: Checkpoint, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config with the options that are its settings applied, and the other options."""
    rest = dict(options)
    if (given := rest.pop("config", None)) is not None:
        if not isinstance(given, transformers.PreTrainedConfig):
            raise TypeError(f"config must be a transformers config, got {type(given).__name__}")
        return deepcopy(given), rest
    kept = {key: rest.pop(key) for key in (*HUB_OPTIONS, "trust_remote_code", "dtype", "torch_dtype") if key in rest}
    content = checkpoint.json("config.json") or {}
    family = content.get("model_type")
    try:
        if kept.get("trust_remote_code"):
            hub = checkpoint.hub_options | {"trust_remote_code": True}
            config, rest = AutoConfig.from_pretrained(checkpoint.name, return_unused_kwargs=True, **hub, **rest)
        elif isinstance(family, str) and family in CONFIG_MAPPING:
            kind = CONFIG_MAPPING[family]
            config, rest = hf_internals.config_from_json(kind, content, **rest)
        else:
            remote = "; it brings code of its own, which runs only with trust_remote_code" * ("auto_map" in content)
            raise ValueError(f"transformers has no model_type {family!r}{remote}")
    except (AttributeError, KeyError, StrictDataclassError, TypeError, ValueError) as error:
        raise ValueError(f"config.json of {checkpoint.name}: {error}") from error
    rest.pop("name_or_path", None)
    return config, rest | kept


def read_generation_config(checkpoint: Checkpoint, config: Any) -> Any:
    if (content := checkpoint.json("generation_config.json")) is None:
        return transformers.GenerationConfig.from_model_config(config)
    try:
        return transformers.GenerationConfig.from_dict(content)
    except (TypeError, ValueError) as error:
        raise ValueError(f"generation_config.json of {checkpoint.name}: {error}") from error


def read_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    options = {"trust_remote_code": trust_remote_code}
    config, _ = read_config(Checkpoint(name, options), options)
    try:
        return transformers.AutoTokenizer.from_pretrained(name, config=config, **options)
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise ValueError(f"{name} has no tokenizer that can be read: {error}") from error


def _take_scheme(checkpoint: Checkpoint, config: Any) -> Scheme | None:
    """Transformers must not see it, or it would expand the weights."""
    holders = config, config.get_text_config()
    found = [vars(holder).pop("quantization_config", None) for holder in holders]
    settings = found[0] or found[1]
    settings = settings.to_dict() if hasattr(settings, "to_dict") else settings
    # ModelOpt may keep some or all of its settings in a file of their own.
    if not settings or (isinstance(settings, dict) and settings.get("quant_method", "modelopt") == "modelopt"):
        is_needed = settings or not all(entry.is_float for entry in checkpoint.entries.values())
        if is_needed and (extra := checkpoint.json("hf_quant_config.json")):
            settings = {"quant_method": "modelopt", **extra.get("quantization", extra), **(settings or {})}
    if not settings:
        return None
    if isinstance(settings, dict) and (dtype := getattr(holders[1], "expert_dtype", None)):
        settings = {"expert_dtype": dtype, **settings}
    return Scheme.checked(settings, f"config.json of {checkpoint.name}")


def _factory(config: Any) -> Any:
    """The causal language model; for a family that has none, the class that the checkpoint was saved from."""
    saved = getattr(transformers, str((config.architectures or [""])[0]), None)
    is_model = isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel)
    return saved if is_model and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForCausalLM


def _dtype(asked: Any, checkpoint: Checkpoint, config: Any) -> torch.dtype:
    """By default the config's, or else that of the largest float tensor."""
    if asked == "auto":
        floats = [entry for entry in checkpoint.entries.values() if entry.is_float]
        asked = config.dtype or (max(floats, key=lambda entry: entry.nbytes).dtype if floats else torch.float32)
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
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise ValueError(
            f"config.json of {config.name_or_path} describes no model that transformers can build ({reason})"
        ) from error


def open_checkpoint(name: str, recipe: Recipe, options: Mapping[str, Any], download: bool = True) -> Opened:
    for option in ("quantization_config", "gguf_file", "state_dict", "distributed_config", "ignore_mismatched_sizes"):
        if options.get(option):
            raise ValueError(f"{option} cannot be used with mxtile, which reads and places the weights itself")
    if options.get("use_safetensors") is False:
        raise ValueError("use_safetensors cannot be False: only safetensors are read")
    checkpoint = Checkpoint(name, options, download)
    if checkpoint.path("adapter_config.json"):
        raise ValueError(f"{name} holds an adapter; load its base model, then add the adapter with PEFT")
    config, rest = read_config(checkpoint, options)
    scheme, factory = _take_scheme(checkpoint, config), _factory(config)
    rest |= {"trust_remote_code": bool(rest.get("trust_remote_code")), "use_safetensors": True}
    if getattr(config, "transformers_weights", None):
        raise ValueError(f"config.json of {name} names its own weights file; rename that to model.safetensors")

    old_spelling = rest.pop("torch_dtype", None)
    rest["dtype"] = _dtype(rest.get("dtype") or old_spelling or "auto", checkpoint, config)
    config.name_or_path = name
    skeleton = _skeleton(factory, config, rest["dtype"], rest["trust_remote_code"])
    names = Names(skeleton, rest.get("key_mapping"))
    return Opened(config, factory, rest, skeleton, names, Contents(checkpoint, scheme, skeleton, names, recipe))
