"""How many tokens a model can attend to, by its config."""

from collections.abc import Mapping
from typing import Any


def _stretched(declared: int, rope: Mapping[str, Any]) -> int:
    """Return the length that one set of rotary parameters was scaled to reach."""
    kind = rope.get("rope_type")
    original = rope.get("original_max_position_embeddings") or declared
    factor = rope.get("factor") or 1
    if kind in ("yarn", "longrope", "linear"):
        return int(original * factor)
    if kind == "dynamic":  # Its scaling starts where the declared length ends.
        return int(declared * factor)
    if kind == "llama3" and declared <= original:  # A config that declares a longer context knows better.
        return int(original * factor)
    return declared


def context_length(config: Any) -> int | None:
    """Return the most tokens that a prompt and its answer may have, or None if the config sets no limit.

    Model cards tell users to add a rope scaling and leave `max_position_embeddings` alone, while other configs count
    the scaling in it already. The longer of the two readings holds.
    """
    text_config = config.get_text_config(decoder=True)
    declared = getattr(text_config, "max_position_embeddings", None)
    if not declared:
        return None
    rope = getattr(text_config, "rope_parameters", None) or {}
    # Where each type of layer has its own parameters, those with a sliding window need no scaling to keep up.
    by_layer_type = [each for each in rope.values() if isinstance(each, Mapping)]
    return max(declared, *(_stretched(declared, each) for each in by_layer_type or [rope]))
