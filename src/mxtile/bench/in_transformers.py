"""The benchmarks' work inside Qwen3-MoE, in the modules that a loaded model has. This needs transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeSparseMoeBlock
from transformers.utils import logging

import mxtile
from mxtile.bench.workload import Run, Sizes
from mxtile.models.layers import Layer, expert_layers
from mxtile.models.packed_modules import ModelExperts, ModelLinear
from mxtile.models.recipe import Recipe


def one_layer(sizes: Sizes) -> Any:
    """The config of a model that is little more than these experts."""
    return Qwen3MoeConfig(
        hidden_size=sizes.hidden,
        moe_intermediate_size=sizes.inter,
        num_experts=sizes.experts,
        num_experts_per_tok=sizes.top_k,
        norm_topk_prob=True,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        vocab_size=128,
        dtype="bfloat16",
    )


def moe_block(experts: mxtile.nn.Experts, sizes: Sizes) -> Run:
    """The block's own router chooses the experts."""
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(one_layer(sizes))
    (layer,) = expert_layers(block)
    block.experts = ModelExperts(layer, dict(zip(layer.matrices, (experts.gate_up, experts.down))), {}, Recipe())
    block.gate.weight = torch.nn.Parameter(torch.randn(sizes.experts, sizes.hidden).bfloat16() * sizes.hidden**-0.5)
    return lambda x, *_: block(x[None])[0]


def linear(w: mxtile.QuantizedTensor) -> ModelLinear:
    return ModelLinear(Layer("", {"weight": tuple(w.shape)}, ("weight",)), {"weight": w}, {}, Recipe())


@contextmanager
def no_progress_bars() -> Iterator[None]:
    previous = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous)
