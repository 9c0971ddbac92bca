"""Tensors that a sound checkpoint may hold although the model has no place for them."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from mxtile.models import hf_internals

# Static scales for activations and the KV cache. mxtile measures the first as it runs, and keeps the second in floats.
_STATISTIC = re.compile(
    r"[._](input|output|activation|q|k|v|kv|prob)_(scale|global_scale|zero_point|scale_ub)$|[kv]_proj\.[kv]_bias$"
)
# Tables that earlier code saved, and that the model now computes.
_COMPUTED = r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$", r"(^|\.)position_ids$", r"(^|\.)_extra_state$"
_PREDICTION = r"(^|\.)mtp(_\w+)?\."
_TOWERS = (
    "visual",
    "vision_tower",
    "vision_model",
    "audio_tower",
    "embed_vision",
    "embed_audio",
    "mm_projector",
    "multi_modal_projector",
)
_LAYER = re.compile(r"(.*?\blayers\.)(\d+)\.")
# Only a prediction layer has these. Without them, a layer past the last means that the config has lost count.
_PREDICTION_PART = re.compile(r"(.*?\blayers\.\d+\.)(eh_proj|enorm|hnorm)\.")


def is_statistic(key: str) -> bool:
    return _STATISTIC.search(key) is not None


def layer_number(key: str) -> int | None:
    match = _LAYER.match(key)
    return int(match[2]) if match else None


def _prediction_layers(keys: Iterable[str]) -> tuple[str, ...]:
    """Return the prefixes of the multi-token prediction layers that are numbered after the model's own layers."""
    return tuple({match[1] for key in keys if (match := _PREDICTION_PART.match(key))})


def prediction_keys(keys: Collection[str]) -> list[str]:
    """Return the keys of the multi-token prediction layers, however the family names them."""
    numbered = _prediction_layers(keys)
    return [key for key in keys if key.startswith(numbered) or re.search(_PREDICTION, key)]


class Extras:
    """`skipped_layers` are those that the caller chose to leave out."""

    def __init__(self, model: Any, keys: Iterable[str], skipped_layers: range) -> None:
        modules = {name.rpartition(".")[2] for name, _ in model.named_modules()}
        towers = [rf"^(model\.)?{tower}\." for tower in _TOWERS if tower not in modules]
        patterns = [*hf_internals.ignored_on_load(model), *_COMPUTED, _PREDICTION, *towers]
        self._pattern = re.compile("|".join(f"(?:{each})" for each in patterns))
        self._prediction_layers = _prediction_layers(keys)
        self._buffers = {name for name, _ in model.named_buffers()}  # A stray one is a buffer that is never loaded.
        self._own_layers = range(getattr(model.config.get_text_config(), "num_hidden_layers", 0))
        self._skipped_layers = skipped_layers

    def is_skipped(self, key: str) -> bool:
        return layer_number(key) in self._skipped_layers

    def explains(self, key: str, names: Iterable[str]) -> bool:
        """Return whether the model can do without this tensor, which would have one of these names in it."""
        if _PREDICTION_PART.match(key) and layer_number(key) in self._own_layers and not re.search(_PREDICTION, key):
            return False  # The config has counted a prediction layer among the model's own.
        is_known = any(self._pattern.search(name) or name in self._buffers for name in (key, *names))
        return is_known or key.startswith(self._prediction_layers) or self.is_skipped(key)
