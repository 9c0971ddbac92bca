"""The families that run on the decoder, as data, and the description of a model that is read from that data."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

import torch

from mxtile.decoder.description import Block, Dense, GroupedAttention, Mlp, Moe, Norm, Transformer
from mxtile.epilogue import GeGLU, SwiGLU
from mxtile.models.packed_modules import ModelExperts, ModelLinear
from mxtile.ops.moe import expert_weights
from mxtile.ops.operands import resolve_input_format
from mxtile.problems import Routing


class At(NamedTuple):
    """A setting that is found at this path of attributes."""

    path: str


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama with a softmax router. Query and key norms, sinks and biases are just found."""

    # From the whole model.
    base: str = "model"
    sectioned_positions: str | None = None  # if images get three positions: where the offset that they leave is kept
    # From the config.
    window: At | None = None
    window_by_layer: bool = False  # whether only the layers that `layer_types` marks have the window
    clip: At | None = None
    embedding_scale: At | float = 1.0
    residual_scale: At | float = 1.0
    logit_divisor: At | float = 1.0
    # From a layer, and then from its MoE block.
    mlp: str = "mlp"
    router: str = "gate"
    routing: dict[str, Any] = field(default_factory=dict)  # arguments of `route`, with paths from the router
    correction_bias: str | None = None
    shared: str | None = None
    shared_gate: str | None = None


_WINDOW = At("sliding_window")
_OPTIONAL_RENORMALIZING = {"renormalize": At("norm_topk_prob")}
_GRANITE: dict[str, Any] = {
    "embedding_scale": At("embedding_multiplier"),
    "residual_scale": At("residual_multiplier"),
    "logit_divisor": At("logits_scaling"),
}
FAMILIES = {
    "Glm4MoeForCausalLM": Family(
        routing={
            "scoring": "sigmoid",
            "renormalize": At("norm_topk_prob"),
            "groups": At("num_group"),
            "top_groups": At("topk_group"),
            "scale": At("routed_scaling_factor"),
        },
        correction_bias="gate.e_score_correction_bias",
        shared="shared_experts",
    ),
    "GptOssForCausalLM": Family(window=_WINDOW, window_by_layer=True, router="router"),
    "GraniteForCausalLM": Family(**_GRANITE),
    "GraniteMoeForCausalLM": Family(**_GRANITE, mlp="block_sparse_moe", router="router"),
    "LlamaForCausalLM": Family(),
    "MiniMaxM2ForCausalLM": Family(routing={"scoring": "sigmoid"}, correction_bias="e_score_correction_bias"),
    "MistralForCausalLM": Family(window=_WINDOW),
    "MixtralForCausalLM": Family(window=_WINDOW),
    "OlmoeForCausalLM": Family(clip=At("clip_qkv"), routing=_OPTIONAL_RENORMALIZING),
    "Qwen2ForCausalLM": Family(window=_WINDOW, window_by_layer=True),
    "Qwen2MoeForCausalLM": Family(
        window=_WINDOW,
        window_by_layer=True,
        routing=_OPTIONAL_RENORMALIZING,
        shared="shared_expert",
        shared_gate="shared_expert_gate",
    ),
    "Qwen3ForCausalLM": Family(window=_WINDOW, window_by_layer=True),
    "Qwen3MoeForCausalLM": Family(window=_WINDOW, routing=_OPTIONAL_RENORMALIZING),
    "Qwen3VLMoeForConditionalGeneration": Family(base="model.language_model", sectioned_positions="model.rope_deltas"),
}
_ACTIVATIONS = {"silu": SwiGLU(), "swish": SwiGLU(), "gelu": GeGLU(), "gelu_pytorch_tanh": GeGLU(approximate=True)}


def family_of(model: Any) -> Family | None:
    """Code that comes with a model is not transformers' family, whatever its name."""
    return FAMILIES.get(type(model).__name__) if type(model).__module__.startswith("transformers.") else None


def _setting(holder: Any, setting: Any) -> Any:
    return attrgetter(setting.path)(holder) if isinstance(setting, At) else setting


def _dense(module: Any) -> Dense:
    if isinstance(module, ModelLinear):
        return Dense(module.weight, module.bias, resolve_input_format(module.input_format, module.weight))
    return Dense(module.weight, getattr(module, "bias", None))


def _norm(module: Any) -> Norm:
    return Norm(module.weight, float(module.variance_epsilon))


def _attention(family: Family, config: Any, module: Any, number: int) -> GroupedAttention:
    is_windowed = not family.window_by_layer or config.layer_types[number] == "sliding_attention"
    return GroupedAttention(
        query=_dense(module.q_proj),
        key=_dense(module.k_proj),
        value=_dense(module.v_proj),
        output=_dense(module.o_proj),
        head_width=module.head_dim,
        scale=float(module.scaling),
        window=_setting(config, family.window) if is_windowed else None,
        sinks=getattr(module, "sinks", None),
        query_norm=_norm(module.q_norm) if hasattr(module, "q_norm") else None,
        key_norm=_norm(module.k_norm) if hasattr(module, "k_norm") else None,
        clip=_setting(config, family.clip),
    )


def _mlp(config: Any, module: Any) -> Mlp:
    if config.hidden_act not in _ACTIVATIONS:
        raise ValueError(f"its activation is {config.hidden_act}")
    return Mlp(
        gate=_dense(module.gate_proj),
        up=_dense(module.up_proj),
        down=_dense(module.down_proj),
        activation=_ACTIVATIONS[config.hidden_act],
    )


def _moe(family: Family, config: Any, module: Any) -> Moe:
    router = module.get_submodule(family.router)
    experts = module.experts
    is_here = isinstance(experts, ModelExperts) and experts.down.device.type == "cpu"
    return Moe(
        router=_dense(router),
        routing=Routing(router.top_k, **{name: _setting(router, each) for name, each in family.routing.items()}),
        experts=expert_weights(*experts._arguments()) if is_here else experts,
        correction_bias=attrgetter(family.correction_bias)(module) if family.correction_bias else None,
        shared=_mlp(config, module.get_submodule(family.shared)) if family.shared else None,
        shared_gate=_dense(module.get_submodule(family.shared_gate)) if family.shared_gate else None,
    )


def _block(family: Family, config: Any, layer: Any, number: int) -> Block:
    mlp = layer.get_submodule(family.mlp)
    return Block(
        attention_norm=_norm(layer.input_layernorm),
        attention=_attention(family, config, layer.self_attn, number),
        mlp_norm=_norm(layer.post_attention_layernorm),
        mlp=_moe(family, config, mlp) if hasattr(mlp, "experts") else _mlp(config, mlp),
    )


def describe(family: Family, base: Any, head: torch.nn.Module) -> Transformer:
    """Describe the stack of layers and the output head as they are now, or raise ValueError with the reason."""
    config = base.config
    rotary = base.rotary_emb
    if "dynamic" in rotary.rope_type or rotary.rope_type == "longrope":
        raise ValueError(f"its {rotary.rope_type} rotary embedding changes with the length of the context")
    if len(base.layers) != config.num_hidden_layers:
        raise ValueError(f"it has {len(base.layers)} layers, and its config says {config.num_hidden_layers}")
    if base.embed_tokens.max_norm is not None:
        raise ValueError("its embedding has a max_norm")
    return Transformer(
        embeddings=base.embed_tokens.weight,
        frequencies=rotary.inv_freq,
        blocks=tuple(_block(family, config, layer, number) for number, layer in enumerate(base.layers)),
        norm=_norm(base.norm),
        head=_dense(head),
        rotation_scale=float(rotary.attention_scaling),
        embedding_scale=float(_setting(config, family.embedding_scale)),
        residual_scale=float(_setting(config, family.residual_scale)),
        logit_divisor=float(_setting(config, family.logit_divisor)),
    )
