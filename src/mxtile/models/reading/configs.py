"""A checkpoint's settings: its model's config, its quantization scheme, and how it generates."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import CONFIG_MAPPING, AutoConfig

from mxtile.models import hf_internals
from mxtile.models.reading import sizes
from mxtile.models.reading.files import HUB_OPTIONS, Checkpoint
from mxtile.models.schemes import Scheme, compressed_tensors, modelopt

# Families that transformers has under another name. Kimi K2 is DeepSeek-V3 with other sizes.
_ALIASES = {"kimi_k2": "deepseek_v3"}
_SCHEME_KEYS = "quantization_config", "compression_config"  # The second is llm-compressor's earlier name.
_NOT_SETTINGS = *HUB_OPTIONS, "trust_remote_code", "dtype", "torch_dtype"


@contextmanager
def blaming(checkpoint: Checkpoint, file: str = "config.json") -> Iterator[None]:
    """Turn whatever is raised over a file's settings into one line that names the file."""
    try:
        yield
    except (
        ArithmeticError,
        AssertionError,
        AttributeError,
        LookupError,
        RecursionError,
        StrictDataclassError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{file} of {checkpoint.name}: {' '.join(str(error).split())}") from error


def own_family(content: Mapping[str, Any]) -> str | None:
    """Return transformers' name for the family of a parsed config.json, or None if it has no code for it."""
    family = content.get("model_type")
    if not isinstance(family, str):
        return None
    return family if family in CONFIG_MAPPING else _ALIASES.get(family)


def read_config(checkpoint: Checkpoint, options: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the config with the options that are its settings applied, and the other options."""
    rest = dict(options)
    if (given := rest.pop("config", None)) is not None:
        if not isinstance(given, transformers.PreTrainedConfig):
            raise TypeError(f"config must be a transformers config, got {type(given).__name__}")
        with blaming(checkpoint, "the config given in place of config.json"):
            sizes.check_limits(given.to_dict())
        return deepcopy(given), rest

    kept = {key: rest.pop(key) for key in _NOT_SETTINGS if key in rest}
    content = checkpoint.json("config.json") or {}
    with blaming(checkpoint):
        sizes.check_limits(content | rest)
        if kept.get("trust_remote_code") and "auto_map" in content:
            hub = checkpoint.hub_options | {"trust_remote_code": True}
            config, rest = AutoConfig.from_pretrained(checkpoint.name, return_unused_kwargs=True, **hub, **rest)
        elif family := own_family(content):
            config, rest = hf_internals.config_from_json(
                CONFIG_MAPPING[family], content | {"model_type": family}, **rest
            )
        else:
            remote = "; it brings code of its own, which runs only with trust_remote_code" * ("auto_map" in content)
            raise ValueError(f"transformers has no model_type {content.get('model_type')!r}{remote}")
    rest.pop("name_or_path", None)
    return config, rest | kept


def stored_layer_count(checkpoint: Checkpoint, options: Mapping[str, Any]) -> int:
    """Return how many layers config.json gives the language model, before the caller's settings."""
    config, _ = read_config(checkpoint, {key: options[key] for key in _NOT_SETTINGS if key in options})
    return getattr(config.get_text_config(), "num_hidden_layers", 0)


def read_generation_config(checkpoint: Checkpoint, config: Any, kind: Any = transformers.GenerationConfig) -> Any:
    """`kind` is the class that the model wants. A family's own has its defaults in itself, and not in the config."""
    if (content := checkpoint.json("generation_config.json")) is None:
        return kind.from_model_config(config) if kind is transformers.GenerationConfig else kind()
    with blaming(checkpoint, "generation_config.json"):
        return kind.from_dict(content)


def _with_method(settings: dict[str, Any]) -> dict[str, Any]:
    """Earlier exports of ModelOpt and llm-compressor name no method, or nest their settings."""
    if "config_groups" not in settings and isinstance(nested := settings.get("quantization_config"), dict):
        settings = settings | nested
    method = settings.get("quant_method")
    if method is None and settings.keys() & {"quant_algo", "quantization", "quant_library"}:
        method = modelopt.METHOD
    elif method in (None, "sparseml", "compressed_tensors") and settings.keys() & {"config_groups", "sparsity_config"}:
        method = compressed_tensors.METHOD
    return settings | {"quant_method": method.lower() if isinstance(method, str) else method}


def _with_modelopt_file(checkpoint: Checkpoint, settings: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt keeps some or all of its settings in a file of its own, and may leave the original's in config.json."""
    if settings and settings["quant_method"] not in (*modelopt.METHODS, "fp8"):
        return settings
    if not settings and all(entry.is_float for entry in checkpoint.entries.values()):
        return settings
    if own := checkpoint.json(modelopt.SETTINGS_FILE):
        stated = {key: value for key, value in modelopt.flattened(settings).items() if value is not None}
        return {"quant_method": modelopt.METHOD, **settings, **modelopt.flattened(own), **stated}
    return modelopt.flattened(settings)


def take_scheme(checkpoint: Checkpoint, config: Any) -> Scheme | None:
    """Remove the quantization settings from a config, or transformers would act on them, and return their scheme."""
    text_config = config.get_text_config()
    found = [vars(holder).pop(key, None) for key in _SCHEME_KEYS for holder in (config, text_config)]
    settings: Any = next(filter(None, found), {})
    if hasattr(settings, "to_dict"):
        settings = settings.to_dict()
    if isinstance(settings, dict):
        settings = _with_modelopt_file(checkpoint, _with_method(settings) if settings else {})
        if not settings:
            return None
        if expert_dtype := getattr(text_config, "expert_dtype", None):
            settings = {"expert_dtype": expert_dtype, **settings}
    return Scheme.checked(settings, f"config.json of {checkpoint.name}")
