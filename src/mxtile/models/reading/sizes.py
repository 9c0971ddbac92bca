"""Sizes in a config that no checkpoint could bear out, and that would take minutes or all memory to act on."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from mxtile.models.layers import Layer
from mxtile.models.reading.extras import layer_number

# By the name of a setting. Config classes make lists of these lengths, and models loop over them, before any tensor
# is looked at. Sizes within the limits are checked against the headers.
_LIMITS = (
    (re.compile(r".*_labels"), 1 << 16),
    (re.compile(r"(.*_)?((hidden|encoder|decoder|num|n)_layers?|depth|num_blocks)"), 1 << 10),
    (re.compile(r".*(layers|_modules|_blocks|dense_replace|_interval|_freq|_step)|(num|n)_.*"), 1 << 20),
    (re.compile(r".*(_dim|_rank|_heads|_mult|hidden_size|intermediate_size)"), 1 << 20),
)
_CONTEXTS = re.compile(r".*(position|token|ctx|bucket|vocab|embedding|param).*")  # These may well be larger.
_TABLE_BYTES = 1 << 30
_TOP_K = "num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k"


def _numbers(settings: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, str, int | float]]:
    """Yield the path, name and value of each number in a config and in the configs within it."""
    for name, value in settings.items():
        if isinstance(value, Mapping) and name not in ("quantization_config", "compression_config"):
            yield from _numbers(value, f"{path}{name}.")
        elif type(value) in (int, float):
            yield f"{path}{name}", str(name), value


def check_limits(settings: Mapping[str, Any]) -> None:
    for path, name, value in _numbers(settings):
        limit = next((limit for pattern, limit in _LIMITS if pattern.fullmatch(name)), None)
        if limit is not None and value > limit and not _CONTEXTS.fullmatch(name):
            raise ValueError(f"{path} is {value}, and the most that mxtile accepts is {limit}")


def check_layer_count(config: Any, keys: Iterable[str]) -> None:
    """Refuse far more layers than are stored, before they are built. Some families count a stored layer twice."""
    wanted = getattr(config.get_text_config(), "num_hidden_layers", None)
    stored = {number for key in keys if (number := layer_number(key)) is not None}
    if stored and isinstance(wanted, int) and not 0 < wanted <= 2 * len(stored) + 16:
        raise ValueError(f"num_hidden_layers is {wanted}, but the tensors are those of {len(stored)} layers")


def check_tables(model: Any) -> None:
    """Refuse huge tables that a model would compute as it is built. No header says how large those should be."""
    stored = model.state_dict().keys()
    for name, table in model.named_buffers():
        if name not in stored and table.nbytes > _TABLE_BYTES:
            raise ValueError(f"its sizes give {name} the shape {list(table.shape)}, which takes over 1 GiB")


def check_routing(model: Any, layers: Iterable[Layer]) -> None:
    """Refuse routers that would choose no expert, or more than there are."""
    for layer in layers:
        config = model.get_submodule(layer.name).config
        experts = layer.experts + (getattr(config, "zero_expert_num", None) or 0)  # LongCat's have no weights
        for name in (name for name in _TOP_K if hasattr(config, name)):
            setting = getattr(config, name)
            for top_k in setting if isinstance(setting, list | tuple) else [setting]:
                if type(top_k) is not int or not 1 <= top_k <= experts:
                    raise ValueError(f"{name} must be from 1 to the {experts} experts of {layer.name}, got {top_k}")
        block = model.get_submodule(layer.name.rpartition(".")[0])
        for router in block.modules():
            _check_groups(router, experts)


def _check_groups(router: Any, experts: int) -> None:
    groups = getattr(router, "n_group", None) or getattr(router, "num_group", None)
    kept = getattr(router, "topk_group", None)
    is_grouped = getattr(router, "topk_method", None) != "greedy"
    if is_grouped and isinstance(groups, int) and isinstance(kept, int):
        if groups < 1 or experts % groups:
            raise ValueError(f"n_group must divide the {experts} experts, got {groups}")
        if not 1 <= kept <= groups:
            raise ValueError(f"topk_group must be from 1 to the {groups} groups, got {kept}")
