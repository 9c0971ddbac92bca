"""The two ways of writing a checkpoint, and models with a vision tower to write."""

import tiny
import torch
import transformers

import mxtile
from mxtile.models.recipe import Recipe
from mxtile.models.writing.conversion import Conversion


def by_converting(source, out, experts="mxfp4", dense=None, overwrite=False):
    Conversion(str(source), out, Recipe.checked(experts, dense), overwrite).run(lambda loss: None)
    return out


def by_saving(source, out, experts="mxfp4", dense=None):
    mxtile.from_pretrained(source, experts, dense=dense).save_pretrained(out)
    return out


WAYS = by_converting, by_saving

_TEXT = {
    "vocab_size": 96,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "initializer_range": 0.1,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
_VISION = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2, "out_hidden_size": 128}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "shared_expert_intermediate_size": 128,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MULTIMODAL = {
    "qwen3_vl_moe": {"text_config": _TEXT, "vision_config": _VISION | {"deepstack_visual_indexes": []}},
    "qwen3_5_moe": {"text_config": _TEXT | _HYBRID, "vision_config": _VISION},
}
FAMILIES = *tiny.FAMILIES, *_MULTIMODAL


def saved(family, folder, **settings):
    if family not in _MULTIMODAL:
        return tiny.saved(family, folder, **settings)
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(family, **_MULTIMODAL[family])
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return folder


def files(folder):
    """Return everything under a folder, hidden or not, with the content of each file."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
