"""Proving a model's description against its family's own code.

The proof uses a twin: the same classes and settings, with a few narrow layers of random float32 weights. That takes a
few hundredths of a second for a model of any size, and needs only its config. In the model's own type, rounding would
hide small differences and flip routes. And the twin's window is short enough for a few tokens to reach.
"""

from copy import deepcopy
from itertools import cycle, islice
from typing import Any

import torch

from mxtile.decoder import reference
from mxtile.models import hf_internals
from mxtile.models.families import Family, describe

_LAYERS = 2
_TOKENS = 7
_TOLERANCE = 1e-3
# Settings that the twin takes, where the model has them at all.
_SMALLER = {
    "vocab_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 4,
    "moe_intermediate_size": 4,
    "shared_expert_intermediate_size": 4,
    "first_k_dense_replace": 1,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [0],
    "sliding_window": 3,
    "clip_qkv": 0.5,
}


def _twin_config(base: Any) -> Any:
    config = deepcopy(base.config)
    head_width = base.layers[0].self_attn.head_dim
    for name, value in _SMALLER.items():
        if getattr(config, name, None):
            setattr(config, name, value)
    if getattr(base.config, "decoder_sparse_step", 1) > 1:
        config.mlp_only_layers = [0]
    if layer_types := getattr(config, "layer_types", None):
        config.layer_types = list(islice(cycle(sorted(set(layer_types))), _LAYERS))
    config.num_hidden_layers = _LAYERS
    config.hidden_size = config.num_attention_heads * head_width
    config.head_dim = head_width
    config.pad_token_id = None
    hf_internals.use_own_code(config)
    return config


def _twin(model: Any, family: Family) -> tuple[Any, Any, torch.nn.Module]:
    """Return what to call, its stack of layers, and its output head. Of a multimodal model, only the text is built."""
    base = model.get_submodule(family.base)
    config = _twin_config(base)
    if model.config is base.config:
        whole = hf_internals.model_from_config(type(model), config, torch.float32)
        return whole, whole.get_submodule(family.base), whole.lm_head
    stack = hf_internals.model_from_config(type(base), config, torch.float32)
    return stack, stack, torch.nn.Linear(config.hidden_size, config.vocab_size, dtype=torch.float32)


def _randomize(twin: Any) -> None:
    for name, tensor in twin.state_dict().items():
        if tensor.ndim == 1:
            tensor.normal_(1 if name.endswith("weight") else 0, 0.3)
        else:
            tensor.normal_(0, max(tensor.shape[1:]) ** -0.5 * (4 if tensor.ndim == 3 else 1))


def prove(model: Any, family: Family) -> set[type]:
    """Return the classes of module that the proof covers, or raise ValueError with the reason that it failed."""
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.device("cpu"):
            torch.default_generator.manual_seed(0)
            twin, base, head = _twin(model, family)
            _randomize(twin.eval())
            ids = torch.arange(_TOKENS) * 3
            positions = torch.arange(_TOKENS) + 50
            ours = reference.logits(describe(family, base, head), ids, positions)
            output = twin(input_ids=ids[None], position_ids=positions[None], use_cache=False, return_dict=True)
            theirs = head(output.last_hidden_state[0]) if twin is base else output.logits[0]
    except ValueError:
        raise
    except Exception as error:  # whatever the family's code has become, the general path can still run it
        raise ValueError(f"its description does not fit its code ({type(error).__name__}: {error})") from error
    distance = float((ours - theirs).norm() / theirs.norm())
    if not distance < _TOLERANCE:
        raise ValueError(f"its own code gives logits {distance:.1%} away from its description's")
    return {type(module) for module in twin.modules()} | {type(head)}
