"""The dense layers that checkpoints store apart, and that vLLM or SGLang runs as one product."""

from collections import defaultdict
from collections.abc import Collection, Iterable

# By the engines' name for the fused layer. The parts are children of one module.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_qkv_a_g_proj": ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    "fused_qkvbfg_a_proj": ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"),
    "fused_qkvg_proj": ("q_proj", "k_proj", "v_proj", "g_proj"),
    "fused_fg_b_proj": ("f_b_proj", "g_b_proj"),
    "fused_wqa_wkv": ("q_a_proj", "kv_proj"),
    "fused_wkv_wgate": ("kv_proj", "gate_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "index_qkv_proj": ("index_q_proj", "index_k_proj"),
    "wk_weights_proj": ("wk", "weights_proj"),
}


def fused_layers(names: Iterable[str]) -> dict[str, list[str]]:
    """Return the fused layers that these layers make up, each with its parts. A layer may be part of several."""
    children: dict[str, set[str]] = defaultdict(set)
    for name in names:
        parent, dot, child = name.rpartition(".")
        children[parent + dot].add(child)
    return {
        parent + fused: [parent + part for part in parts]
        for parent, present in children.items()
        for fused, parts in _FUSED.items()
        if present.issuperset(parts)
    }


def fused_together(names: Collection[str]) -> list[set[str]]:
    """Return disjoint sets of these layers, such that all the parts of any fused layer are in one."""
    groups: dict[str, set[str]] = {}
    for parts in fused_layers(names).values():
        merged = set(parts).union(*(groups.get(part, ()) for part in parts))
        groups |= dict.fromkeys(merged, merged)
    return [group for name, group in groups.items() if name == min(group)]
