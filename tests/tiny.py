"""Tiny random models of each family, and their checkpoints."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

IDS = torch.tensor([[5, 17, 3, 90, 41, 41, 8, 66, 2, 30, 11], [9, 1, 77, 52, 6, 23, 85, 4, 19, 60, 7]])

_COMMON = {
    "vocab_size": 96,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 128,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
    "initializer_range": 0.1,
}
_ROUTED = {"intermediate_size": 128, "moe_intermediate_size": 64, "n_routed_experts": 4}
_GROUPED = _ROUTED | {"n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_LOCAL = {"intermediate_size": 96, "num_local_experts": 4}
_QWEN = {"moe_intermediate_size": 128, "num_experts": 4, "head_dim": 32}
FAMILIES = {
    "gpt_oss": _LOCAL | {"head_dim": 32, "sliding_window": 4, "swiglu_limit": 1.5, "max_position_embeddings": 131072},
    "qwen3_moe": _QWEN,
    "qwen3_next": _QWEN
    | {
        "shared_expert_intermediate_size": 64,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    # Its kv_a_proj_with_mqa has 144 rows: a whole FP8 block and a partial one.
    "deepseek_v3": _GROUPED
    | {
        "num_key_value_heads": 4,
        "kv_lora_rank": 128,
        "q_lora_rank": 64,
        "qk_rope_head_dim": 16,
        "qk_nope_head_dim": 16,
        "v_head_dim": 32,
    },
    "deepseek_v4": {
        "moe_intermediate_size": 64,
        "n_routed_experts": 4,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "q_lora_rank": 64,
        "o_groups": 2,
        "o_lora_rank": 32,
        "index_n_heads": 2,
        "index_head_dim": 32,
        "index_topk": 4,
        "swiglu_limit": 1.5,
        "layer_types": ["sliding_attention", "compressed_sparse_attention"],
        "mlp_layer_types": ["hash_moe", "moe"],
    },
    "mixtral": _LOCAL,
    "olmoe": {"intermediate_size": 64, "num_experts": 4},
    "granitemoe": _LOCAL | {"tie_word_embeddings": True, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "glm4_moe": _GROUPED | {"head_dim": 32, "attention_bias": True},
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["full_attention", "moe"], "head_dim": 32, "moe_shared_expert_intermediate_size": 64},
}

# These are not among the families that every test goes through.
_OTHERS = {
    "minimax_m2": _LOCAL | {"intermediate_size": 128, "head_dim": 32},
}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4], "partial_rotary_factor": 1.0}
_MULTIMODAL = {
    "qwen3_vl_moe": (_QWEN | {"rope_parameters": _SECTIONS}, _QWEN_VISION | {"deepstack_visual_indexes": []}),
    "qwen3_5_moe": (FAMILIES["qwen3_next"] | {"rope_parameters": _SECTIONS}, _QWEN_VISION),
    "step3p7": (
        {"intermediate_size": 128, "moe_intermediate_size": 64, "share_expert_dim": 64, "n_routed_experts": 4}
        | {"head_dim": 32, "sliding_window": 8, "mlp_layer_types": ["dense", "sparse"]},
        {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2},
    ),
    "kimi_k25": (
        FAMILIES["deepseek_v3"],
        {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2},
    ),
}


def _config(family, settings):
    if family not in _MULTIMODAL:
        return AutoConfig.for_model(family, **_COMMON | (FAMILIES | _OTHERS).get(family, {}) | settings)
    text, vision = _MULTIMODAL[family]
    text = _COMMON | text | settings
    return AutoConfig.for_model(family, text_config=text, vision_config=dict(vision), tie_word_embeddings=False)


def model(family, dtype=torch.float32, **settings):
    """Biases and norms are random too, so that none can be dropped unnoticed."""
    torch.manual_seed(1)
    factory = AutoModelForImageTextToText if family in _MULTIMODAL else AutoModelForCausalLM
    made = factory.from_config(_config(family, settings))
    for name, tensor in made.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4).argsort(1)[:, : tensor.shape[1]])
        elif tensor.ndim == 1 or name.endswith("bias"):
            tensor.add_(0.2 * torch.randn_like(tensor))
    return made.to(dtype).eval()


def saved(family, folder, **settings):
    model(family, **settings).save_pretrained(folder)
    return folder


def read(folder):
    """The config and all the tensors."""
    tensors = {key: t.clone() for file in folder.glob("*.safetensors") for key, t in load_file(file).items()}
    return json.loads((folder / "config.json").read_text()), tensors


def write(folder, config, tensors, shards=1):
    """Neighbouring tensors go to different shards."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    names = (
        [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    places = {key: names[i % shards] for i, key in enumerate(sorted(tensors))}
    for name in names:
        shard = {
            key: t.clone(memory_format=torch.contiguous_format) for key, t in tensors.items() if places[key] == name
        }
        save_file(shard, folder / name, {"format": "pt"})
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return folder


def plain(folder, **options):
    """As transformers alone loads it, with every weight accounted for."""
    is_causal = type(AutoConfig.from_pretrained(folder)) in MODEL_FOR_CAUSAL_LM_MAPPING
    loaded, report = (AutoModelForCausalLM if is_causal else AutoModelForImageTextToText).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return loaded


@torch.no_grad()
def logits(loaded):
    return loaded(IDS).logits.float()


def distance(ours, theirs):
    return float((ours - theirs).norm() / theirs.norm())


def add_tokenizer(folder):
    """A word is a token: w1 to w95."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(96)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder
