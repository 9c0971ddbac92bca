"""The configs and tensor lists of published checkpoints, without their weights.

Settings that change no tensor are mostly left out. `tensors` and `numbers` are the totals of the published files, which
show that a table is complete; None stands where no listing gives one.
"""

from itertools import product
from typing import NamedTuple

import torch

BF16, F32, E4M3, E8M0 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e8m0fnu


class Published(NamedTuple):
    config: dict
    table: list  # of (name with a {} for each run of numbers, those runs, shape, dtype)
    tensors: int | None
    numbers: int | None
    model: str
    experts: str

    def headers(self):
        for name, runs, shape, dtype in self.table:
            yield from ((name.format(*numbers), shape, dtype) for numbers in product(*runs))


def floats(prefix, runs, shapes, dtype=BF16):
    return [(prefix + name, runs, shape, dtype) for name, shape in shapes.items()]


def linear(prefix, runs, shapes):
    return floats(prefix, runs, {f"{name}.weight": shape for name, shape in shapes.items()})


def biased(prefix, runs, shapes):
    return linear(prefix, runs, shapes) + floats(prefix, runs, {f"{n}.bias": s[:1] for n, s in shapes.items()})


def fp8(prefix, runs, shapes, scale="weight_scale_inv", scale_dtype=F32):
    grids = {f"{name}.{scale}": (-(-n // 128), -(-k // 128)) for name, (n, k) in shapes.items()}
    codes = {f"{name}.weight": shape for name, shape in shapes.items()}
    return floats(prefix, runs, codes, E4M3) + floats(prefix, runs, grids, scale_dtype)


def int4(prefix, runs, shapes):
    return [
        *floats(prefix, runs, {f"{name}.weight_packed": (n, k // 8) for name, (n, k) in shapes.items()}, torch.int32),
        *floats(prefix, runs, {f"{name}.weight_scale": (n, k // 32) for name, (n, k) in shapes.items()}),
        *floats(prefix, runs, {f"{name}.weight_shape": (2,) for name in shapes}, torch.int32),
    ]


def fp4(prefix, runs, shapes):
    return [
        *floats(prefix, runs, {f"{name}.weight": (n, k // 2) for name, (n, k) in shapes.items()}, torch.int8),
        *floats(prefix, runs, {f"{name}.scale": (n, k // 32) for name, (n, k) in shapes.items()}, E8M0),
    ]


def mlp(hidden, inner, names=("gate_proj", "up_proj", "down_proj")):
    return dict(zip(names, [(inner, hidden), (inner, hidden), (hidden, inner)]))


def deepseek_v3(prefix, layers, dense, experts, heads, vocabulary, store, store_experts, norms=BF16):
    every, sparse = [range(layers)], [range(dense, layers)]
    layer = prefix + "model.layers.{}."
    attention = {
        "q_a_proj": (1536, 7168),
        "q_b_proj": (heads * 192, 1536),
        "kv_a_proj_with_mqa": (576, 7168),
        "kv_b_proj": (heads * 256, 512),
        "o_proj": (7168, heads * 128),
    }
    layer_norms = {
        "input_layernorm.weight": (7168,),
        "post_attention_layernorm.weight": (7168,),
        "self_attn.q_a_layernorm.weight": (1536,),
        "self_attn.kv_a_layernorm.weight": (512,),
    }
    return [
        *linear(prefix, [], {"lm_head": (vocabulary, 7168), "model.embed_tokens": (vocabulary, 7168)}),
        *floats(prefix, [], {"model.norm.weight": (7168,)}, norms),
        *floats(layer, every, layer_norms, norms),
        *store(layer + "self_attn.", every, attention),
        *store(layer + "mlp.", [range(dense)], mlp(7168, 18432)),
        *store(layer + "mlp.shared_experts.", sparse, mlp(7168, 2048)),
        *store_experts(layer + "mlp.experts.{}.", [*sparse, range(experts)], mlp(7168, 2048)),
        *linear(layer, sparse, {"mlp.gate": (experts, 7168)}),
        *floats(layer, sparse, {"mlp.gate.e_score_correction_bias": (experts,)}, F32),
    ]


def deepseek_v4_block(prefix, numbers):
    runs = [numbers]
    attention = {
        "wkv": (512, 7168),
        "wq_a": (1536, 7168),
        "wq_b": (65536, 1536),
        "wo_a": (16384, 4096),
        "wo_b": (7168, 16384),
    }
    norms = {"attn.kv_norm": (512,), "attn.q_norm": (1536,), "attn_norm": (7168,), "ffn_norm": (7168,)}
    mixing = {"base": (24,), "fn": (24, 28672), "scale": (3,)}
    projections = mlp(7168, 3072, ("w1", "w3", "w2"))
    return [
        *fp8(prefix + "attn.", runs, attention, "scale", E8M0),
        *fp8(prefix + "ffn.shared_experts.", runs, projections, "scale", E8M0),
        *fp4(prefix + "ffn.experts.{}.", [numbers, range(384)], projections),
        *linear(prefix, runs, norms | {"ffn.gate": (384, 7168)}),
        *floats(prefix, runs, {"attn.attn_sink": (128,)}, F32),
        *floats(prefix + "hc_attn_", runs, mixing, F32),
        *floats(prefix + "hc_ffn_", runs, mixing, F32),
    ]


def compressor(prefix, numbers, ratio, width, norm):
    return [
        *linear(prefix, [numbers], {"wgate": (width, 7168), "wkv": (width, 7168), "norm": (norm,)}),
        *floats(prefix, [numbers], {"ape": (ratio, width)}, F32),
    ]


BLOCK_FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
KIMI_INT4 = {
    "config_groups": {
        "group_0": {
            "input_activations": None,
            "output_activations": None,
            "targets": ["Linear"],
            "weights": {
                "actorder": None,
                "block_structure": None,
                "dynamic": False,
                "group_size": 32,
                "num_bits": 4,
                "observer": "minmax",
                "observer_kwargs": {},
                "strategy": "group",
                "symmetric": True,
                "type": "int",
            },
        }
    },
    "format": "pack-quantized",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    "kv_cache_scheme": None,
    "quant_method": "compressed-tensors",
    "quantization_status": "compressed",
}
MINIMAX_FP8 = BLOCK_FP8 | {
    "fmt": "float8_e4m3fn",
    "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
}
KIMI_CODE = {
    "AutoConfig": "configuration_deepseek.DeepseekV3Config",
    "AutoModel": "modeling_deepseek.DeepseekV3Model",
    "AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM",
}
_YARN = {"mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096, "type": "yarn"}
_LATENT = {
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 61,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_KIMI_K2 = _LATENT | {
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": KIMI_CODE,
    "model_type": "kimi_k2",
    "first_k_dense_replace": 1,
    "max_position_embeddings": 131072,
    "n_group": 1,
    "topk_group": 1,
    "n_routed_experts": 384,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "num_nextn_predict_layers": 0,
    "rope_theta": 50000.0,
    "rope_scaling": _YARN | {"beta_fast": 1.0, "beta_slow": 1.0, "factor": 32.0},
    "routed_scaling_factor": 2.827,
    "vocab_size": 163840,
}
_V4_HEAD = {"hc_head_base": (4,), "hc_head_fn": (4, 28672), "hc_head_scale": (1,)}
_V4_INDEXED = range(2, 61, 2)
_QWEN_LAYER = "model.language_model.layers.{}."
_QWEN_MERGER = {"linear_fc1": (4608, 4608), "linear_fc2": (2048, 4608)}

CHECKPOINTS = {
    "moonshotai/Kimi-K2-Instruct": Published(
        config=_KIMI_K2 | {"quantization_config": BLOCK_FP8},
        table=[
            *deepseek_v3("", 61, 1, 384, 64, 163840, fp8, fp8),
            ("model.layers.{}.self_attn.rotary_emb.inv_freq", [range(61)], (56,), BF16),
        ],
        tensors=139_644,
        numbers=1_026_470_731_056,
        model="DeepseekV3ForCausalLM",
        experts="fp8_block",
    ),
    "moonshotai/Kimi-K2.5": Published(
        config={
            "architectures": ["KimiK25ForConditionalGeneration"],
            "auto_map": {
                "AutoConfig": "configuration_kimi_k25.KimiK25Config",
                "AutoModelForCausalLM": "modeling_kimi_k25.KimiK25ForConditionalGeneration",
            },
            "dtype": "bfloat16",
            "model_type": "kimi_k25",
            "text_config": _KIMI_K2 | {"quantization_config": KIMI_INT4},
            "tie_word_embeddings": False,
            "vision_config": {
                "merge_kernel_size": [2, 2],
                "mm_hidden_size": 1152,
                "patch_size": 14,
                "text_hidden_size": 7168,
                "vt_hidden_size": 1152,
                "vt_intermediate_size": 4304,
                "vt_num_attention_heads": 16,
                "vt_num_hidden_layers": 27,
            },
        },
        table=[
            *deepseek_v3("language_model.", 61, 1, 384, 64, 163840, linear, int4),
            *biased("mm_projector.", [], {"pre_norm": (1152,), "proj.0": (4608, 4608), "proj.2": (7168, 4608)}),
            *biased(
                "vision_tower.encoder.blocks.{}.",
                [range(27)],
                {"mlp.fc0": (4304, 1152), "mlp.fc1": (1152, 4304), "wo": (1152, 1152), "wqkv": (3456, 1152)}
                | {"norm0": (1152,), "norm1": (1152,)},
            ),
            *biased("vision_tower.", [], {"encoder.final_layernorm": (1152,), "patch_embed.proj": (1152, 3, 14, 14)}),
            *linear("vision_tower.", [], {"patch_embed.pos_emb": (64, 64, 1152)}),
        ],
        tensors=208_550,
        numbers=170_738_182_128,
        model="Kimi_K25ForConditionalGeneration",
        experts="int4",
    ),
    "deepseek-ai/DeepSeek-V3.2": Published(
        config=_LATENT
        | {
            "architectures": ["DeepseekV32ForCausalLM"],
            "model_type": "deepseek_v32",
            "first_k_dense_replace": 3,
            "index_head_dim": 128,
            "index_n_heads": 64,
            "index_topk": 2048,
            "max_position_embeddings": 163840,
            "n_group": 8,
            "topk_group": 4,
            "n_routed_experts": 256,
            "num_attention_heads": 128,
            "num_key_value_heads": 128,
            "num_nextn_predict_layers": 1,
            "quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"},
            "rope_scaling": _YARN | {"beta_fast": 32, "beta_slow": 1, "factor": 40},
            "rope_theta": 10000,
            "vocab_size": 129280,
        },
        table=[
            *deepseek_v3("", 62, 3, 256, 128, 129280, fp8, fp8, norms=F32),
            *fp8("model.layers.{}.self_attn.indexer.", [range(62)], {"wk": (128, 7168), "wq_b": (8192, 1536)}),
            *linear("model.layers.{}.self_attn.indexer.", [range(62)], {"weights_proj": (64, 7168)}),
            *floats("model.layers.{}.self_attn.indexer.k_norm.", [range(62)], {"weight": (128,), "bias": (128,)}, F32),
            *linear("model.layers.61.", [], {"eh_proj": (7168, 14336), "enorm": (7168,), "hnorm": (7168,)}),
            *linear("model.layers.61.", [], {"embed_tokens": (129280, 7168)}),
            *linear("model.layers.61.shared_head.", [], {"head": (129280, 7168), "norm": (7168,)}),
        ],
        tensors=92_425,
        numbers=685_396_921_376,
        model="DeepseekV32ForCausalLM",
        experts="fp8_block",
    ),
    # As first published, its config does not say that the experts have four bits.
    "deepseek-ai/DeepSeek-V4-Pro": Published(
        config={
            "architectures": ["DeepseekV4ForCausalLM"],
            "model_type": "deepseek_v4",
            "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
            "compress_rope_theta": 160000,
            "hc_mult": 4,
            "head_dim": 512,
            "hidden_size": 7168,
            "index_head_dim": 128,
            "index_n_heads": 64,
            "index_topk": 1024,
            "max_position_embeddings": 1048576,
            "moe_intermediate_size": 3072,
            "n_routed_experts": 384,
            "n_shared_experts": 1,
            "num_attention_heads": 128,
            "num_experts_per_tok": 6,
            "num_hidden_layers": 61,
            "num_hash_layers": 3,
            "num_key_value_heads": 1,
            "num_nextn_predict_layers": 1,
            "o_groups": 16,
            "o_lora_rank": 1024,
            "q_lora_rank": 1536,
            "qk_rope_head_dim": 64,
            "quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"},
            "rope_scaling": {"factor": 16, "original_max_position_embeddings": 65536, "type": "yarn"},
            "rope_theta": 10000,
            "scoring_func": "sqrtsoftplus",
            "swiglu_limit": 10.0,
            "tie_word_embeddings": False,
            "torch_dtype": "bfloat16",
            "vocab_size": 129280,
        },
        table=[
            *linear("", [], {"embed": (129280, 7168), "head": (129280, 7168), "norm": (7168,)}),
            *floats("", [], _V4_HEAD, F32),
            *deepseek_v4_block("layers.{}.", range(61)),
            *compressor("layers.{}.attn.compressor.", [0, *range(1, 61, 2)], 128, 512, 512),
            *compressor("layers.{}.attn.compressor.", _V4_INDEXED, 4, 1024, 512),
            *compressor("layers.{}.attn.indexer.compressor.", _V4_INDEXED, 4, 256, 128),
            *linear("layers.{}.attn.indexer.", [_V4_INDEXED], {"weights_proj": (64, 7168)}),
            *fp8("layers.{}.attn.indexer.", [_V4_INDEXED], {"wq_b": (8192, 1536)}, "scale", E8M0),
            ("layers.{}.ffn.gate.tid2eid", [range(3)], (129280, 6), torch.int64),
            ("layers.{}.ffn.gate.bias", [range(3, 61)], (384,), F32),
            *deepseek_v4_block("mtp.{}.", [0]),
            *fp8("mtp.0.", [], {"e_proj": (7168, 7168), "h_proj": (7168, 7168)}, "scale", E8M0),
            *linear("mtp.0.", [], {"enorm": (7168,), "hnorm": (7168,), "norm": (7168,)}),
            *floats("mtp.0.", [], _V4_HEAD | {"ffn.gate.bias": (384,)}, F32),
        ],
        tensors=145_116,
        numbers=861_608_274_846,
        model="DeepseekV4ForCausalLM",
        experts="mxfp4",
    ),
    # Its config announces prediction layers that were never published.
    "MiniMaxAI/MiniMax-M2.5": Published(
        config={
            "architectures": ["MiniMaxM2ForCausalLM"],
            "model_type": "minimax_m2",
            "attn_type_list": [1] * 62,
            "head_dim": 128,
            "hidden_size": 3072,
            "intermediate_size": 1536,
            "max_position_embeddings": 196608,
            "mtp_transformer_layers": 1,
            "num_attention_heads": 48,
            "num_experts_per_tok": 8,
            "num_hidden_layers": 62,
            "num_key_value_heads": 8,
            "num_local_experts": 256,
            "num_mtp_modules": 3,
            "qk_norm_type": "per_layer",
            "quantization_config": MINIMAX_FP8,
            "rope_theta": 5000000,
            "rotary_dim": 64,
            "scoring_func": "sigmoid",
            "shared_intermediate_size": 0,
            "tie_word_embeddings": False,
            "use_mtp": True,
            "use_qk_norm": True,
            "use_routing_bias": True,
            "vocab_size": 200064,
        },
        table=[
            *linear("", [], {"lm_head": (200064, 3072), "model.embed_tokens": (200064, 3072), "model.norm": (3072,)}),
            *linear("model.layers.{}.", [range(62)], {"input_layernorm": (3072,), "post_attention_layernorm": (3072,)}),
            *linear("model.layers.{}.self_attn.", [range(62)], {"q_norm": (6144,), "k_norm": (1024,)}),
            *fp8(
                "model.layers.{}.self_attn.",
                [range(62)],
                {"q_proj": (6144, 3072), "k_proj": (1024, 3072), "v_proj": (1024, 3072), "o_proj": (3072, 6144)},
            ),
            *floats(
                "model.layers.{}.block_sparse_moe.",
                [range(62)],
                {"gate.weight": (256, 3072), "e_score_correction_bias": (256,)},
                F32,
            ),
            *fp8(
                "model.layers.{}.block_sparse_moe.experts.{}.",
                [range(62), range(256)],
                mlp(3072, 1536, ("w1", "w3", "w2")),
            ),
        ],
        tensors=None,
        numbers=228_703_644_928,
        model="MiniMaxM2ForCausalLM",
        experts="fp8_block",
    ),
    # The experts' shapes are the published ones. vLLM's loader transposes their block scales with them.
    "Qwen/Qwen3-VL-30B-A3B-Instruct-FP8": Published(
        config={
            "architectures": ["Qwen3VLMoeForConditionalGeneration"],
            "model_type": "qwen3_vl_moe",
            "quantization_config": BLOCK_FP8,
            "text_config": {
                "dtype": "bfloat16",
                "head_dim": 128,
                "hidden_size": 2048,
                "moe_intermediate_size": 768,
                "num_attention_heads": 32,
                "num_experts": 128,
                "num_experts_per_tok": 8,
                "num_hidden_layers": 48,
                "num_key_value_heads": 4,
                "vocab_size": 151936,
            },
            "tie_word_embeddings": False,
            "vision_config": {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "out_hidden_size": 2048},
        },
        table=[
            *linear("", [], {"lm_head": (151936, 2048)}),
            *linear("model.language_model.", [], {"embed_tokens": (151936, 2048), "norm": (2048,)}),
            *linear(_QWEN_LAYER, [range(48)], {"input_layernorm": (2048,), "post_attention_layernorm": (2048,)}),
            *linear(_QWEN_LAYER, [range(48)], {"mlp.gate": (128, 2048)}),
            *linear(_QWEN_LAYER + "self_attn.", [range(48)], {"q_norm": (128,), "k_norm": (128,)}),
            *fp8(
                _QWEN_LAYER + "self_attn.",
                [range(48)],
                {"q_proj": (4096, 2048), "k_proj": (512, 2048), "v_proj": (512, 2048), "o_proj": (2048, 4096)},
            ),
            (_QWEN_LAYER + "mlp.experts.gate_up_proj", [range(48)], (128, 2048, 1536), E4M3),
            (_QWEN_LAYER + "mlp.experts.gate_up_proj_scale_inv", [range(48)], (128, 16, 12), F32),
            (_QWEN_LAYER + "mlp.experts.down_proj", [range(48)], (128, 768, 2048), E4M3),
            (_QWEN_LAYER + "mlp.experts.down_proj_scale_inv", [range(48)], (128, 6, 16), F32),
            *biased(
                "model.visual.blocks.{}.",
                [range(27)],
                {"attn.qkv": (3456, 1152), "attn.proj": (1152, 1152), "norm1": (1152,), "norm2": (1152,)}
                | {"mlp.linear_fc1": (4304, 1152), "mlp.linear_fc2": (1152, 4304)},
            ),
            *biased("model.visual.merger.", [], _QWEN_MERGER | {"norm": (1152,)}),
            *biased("model.visual.deepstack_merger_list.{}.", [range(3)], _QWEN_MERGER | {"norm": (4608,)}),
            *biased("model.visual.", [], {"patch_embed.proj": (1152, 3, 2, 16, 16)}),
            *linear("model.visual.", [], {"pos_embed": (2304, 1152)}),
        ],
        tensors=None,
        numbers=None,
        model="Qwen3VLMoeForConditionalGeneration",
        experts="fp8_block",
    ),
}
