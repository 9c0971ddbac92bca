"""A tiny random model of every family on transformers' experts interface, by shrinking its default config."""

from pathlib import Path

import tiny
import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as TEXT_MODELS
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as VISION_MODELS

_FILES = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
_FOLDERS = {file.parent.name for file in _FILES if "@use_experts_implementation" in file.read_text("utf-8")}
# The text of these multimodal models is a family of its own.
_WRAPPERS = {"dots3_note", "inkling2", "inkling2_loop", "inkling_mm_model", "qwen4_exp"}
_REFUSED = {"ergo", "muse_spark"}  # their experts normalise their outputs
NAMES = sorted({*TEXT_MODELS, *VISION_MODELS} - _WRAPPERS - _REFUSED)
NAMES = [name for name in NAMES if model_type_to_module_name(name) in _FOLDERS]

_LAYERS = 4
_BY_VALUE = {
    128: "vocab_size hidden_size intermediate_size moe_intermediate_size shared_expert_intermediate_size "
    "moe_shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank expert_ffn_hidden_size "
    "ffn_hidden_size dense_intermediate_size vocab_size_per_layer_input unpadded_vocab_size",
    64: "qk_head_dim index_head_dim",
    32: "head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head "
    "global_head_dim linear_head_dim",
    16: "mamba_d_state mamba_chunk_size",
    8: "mamba_n_heads",
    4: "num_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads",
    2: "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts linear_num_key_heads index_n_heads "
    "index_num_heads",
    1: "n_group topk_group num_expert_group num_group first_k_dense_replace num_dense_layers moe_layer_start_index",
    0: "pad_token_id bos_token_id eos_token_id",
}
_TEXT = {name: value for value, names in _BY_VALUE.items() for name in names.split()}
_TEXT |= {"initializer_range": 0.1, "enable_moe_block": True}
_VISION = {"depth": 1, "num_hidden_layers": 1, "deepstack_visual_indexes": [0], "head_dim": 32}
_VISION |= dict.fromkeys(["hidden_size", "intermediate_size", "out_hidden_size", "d_model", "output_dim"], 128)
_VISION |= {"encoder_layers": 1, "encoder_ffn_dim": 128, "encoder_attention_heads": 4}
_VISION |= dict.fromkeys(["num_heads", "num_attention_heads", "num_key_value_heads"], 4)


def _sections(sizes, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sizes, **more}}


_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8}
_INDEXER |= {"indexer_compress_ratio": 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_PARTICULAR = {
    "bailing_hybrid": {"n_group": 1, "num_expert_group": 1, "num_group": 1} | _HYBRID,
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"] * 2},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe": _sections([6, 6, 4]) | {"moe_intermediate_size": [128, 128]},
    "glm4v_moe": _sections([2, 3, 3], partial_rotary_factor=0.5),
    "glm5_next": {"qk_rope_head_dim": 0, "qk_head_dim": 32, "head_dim": 0},
    "granitemoehybrid": _HYBRID,
    "hy_v4_vl": _sections([6, 5, 5]),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {"num_key_value_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2, "partial_rotary_factor": 0.5},
    "mistral4": {"head_dim": 64},
    "qwen4_exp_text": _HYBRID | _INDEXER,
    "qwen3_omni_moe_thinker": _sections([6, 5, 5]),
    "step3p7": {"sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(config_class, sizes, layers):
    default = config_class()
    found = default.to_dict()
    settings = {
        name: value
        for name, value in sizes.items()
        if name in found and (isinstance(value, list) or not isinstance(found[name], list))
    }
    if layers:
        settings["num_hidden_layers"] = layers
        if found.get("sliding_window"):
            settings["sliding_window"] = 8
        for name, value in found.items():
            if isinstance(value, list) and len(value) == found.get("num_hidden_layers") > layers:
                settings[name] = [sizes[name]] * layers if name in sizes else value[:layers]
    for name in config_class.sub_configs:
        if (inner := getattr(default, name, None)) is not None:
            how = (_TEXT, _LAYERS) if "text" in name else (_VISION, 0)
            settings[name] = _shrunk(type(inner), *how) | {"model_type": inner.model_type}
    return settings


def model(name):
    if name in tiny.FAMILIES:
        return tiny.model(name)
    config_class = transformers.CONFIG_MAPPING[name]
    is_multimodal = "text_config" in config_class.sub_configs
    settings = _shrunk(config_class, {}, 0) if is_multimodal else _shrunk(config_class, _TEXT, _LAYERS)
    settings.get("text_config", settings).update(_PARTICULAR.get(name, {}))
    if name == "qwen3_omni_moe_thinker":
        settings |= {"vision_start_token_id": 127, "position_id_per_seconds": 25}
    classes = TEXT_MODELS | VISION_MODELS if is_multimodal else VISION_MODELS | TEXT_MODELS
    model_class, config = getattr(transformers, classes[name]), config_class(**settings)
    with torch.device("meta"):
        assert model_class(config).num_parameters() < 1e8, "some size has not been shrunk"
    torch.manual_seed(0)
    return model_class(config).eval()
