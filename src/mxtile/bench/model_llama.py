"""A Granite MoE model as llama.cpp runs it: the same MXFP4 experts, and dense layers in its 8-bit format."""

import time
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import torch

import mxtile
from mxtile.exchange import to_gguf

VERSION = f"llama-cpp-python {llama_cpp.__version__}"
_TYPES = gguf.GGMLQuantizationType
_silence = llama_cpp.llama_log_callback(lambda *_: None)


def _rotary_pairs_adjacent(weight: torch.Tensor, heads: int) -> torch.Tensor:
    return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def write_gguf(model: Any, path: Path) -> None:
    """From the float model. It has no tokenizer, since it is given token ids."""
    config, writer = model.config, gguf.GGUFWriter(path, "granitemoe")
    settings = {
        writer.add_block_count: config.num_hidden_layers,
        writer.add_context_length: config.max_position_embeddings,
        writer.add_embedding_length: config.hidden_size,
        writer.add_feed_forward_length: config.intermediate_size,
        writer.add_head_count: config.num_attention_heads,
        writer.add_head_count_kv: config.num_key_value_heads,
        writer.add_expert_count: config.num_local_experts,
        writer.add_expert_used_count: config.num_experts_per_tok,
        writer.add_layer_norm_rms_eps: config.rms_norm_eps,
        writer.add_rope_freq_base: config.rope_parameters["rope_theta"],
        writer.add_attention_scale: config.attention_multiplier,
        writer.add_embedding_scale: config.embedding_multiplier,
        writer.add_residual_scale: config.residual_multiplier,
        writer.add_logit_scale: config.logits_scaling,
        writer.add_vocab_size: config.vocab_size,
        writer.add_tokenizer_model: "none",
    }
    for add, value in settings.items():
        add(value)

    def put(name: str, weight: torch.Tensor, kind: Any) -> None:
        if kind == _TYPES.MXFP4:
            data = to_gguf(mxtile.quantize(weight, "mxfp4"))
        else:
            data = gguf.quantize(weight.detach().float().numpy(), kind)
        writer.add_tensor(f"{name}.weight", data, raw_dtype=kind)

    put("token_embd", model.model.embed_tokens.weight, _TYPES.Q8_0)
    put("output", model.lm_head.weight, _TYPES.Q8_0)
    put("output_norm", model.model.norm.weight, _TYPES.F32)
    for index, layer in enumerate(model.model.layers):
        attention, moe = layer.self_attn, layer.block_sparse_moe
        gate, up = moe.experts.gate_up_proj.chunk(2, 1)
        tensors = {
            _TYPES.F32: {
                "attn_norm": layer.input_layernorm.weight,
                "ffn_norm": layer.post_attention_layernorm.weight,
                "ffn_gate_inp": moe.router.weight,
            },
            _TYPES.Q8_0: {
                "attn_q": _rotary_pairs_adjacent(attention.q_proj.weight, config.num_attention_heads),
                "attn_k": _rotary_pairs_adjacent(attention.k_proj.weight, config.num_key_value_heads),
                "attn_v": attention.v_proj.weight,
                "attn_output": attention.o_proj.weight,
            },
            _TYPES.MXFP4: {"ffn_gate_exps": gate, "ffn_up_exps": up, "ffn_down_exps": moe.experts.down_proj},
        }
        for kind, weights in tensors.items():
            for name, weight in weights.items():
                put(f"blk.{index}.{name}", weight, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Llama:
    """Through llama-cpp-python's bindings to the C interface, with no sampling: only the model is timed."""

    def __init__(self, path: Path, flash_attention: bool, context: int) -> None:
        llama_cpp.llama_log_set(_silence, None)
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        if not self._model:
            raise OSError(f"llama.cpp cannot load {path}")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx, settings.flash_attn_type = context, int(flash_attention)
        settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
        self._context = llama_cpp.llama_init_from_model(self._model, settings)

    def _decode(self, ids: list[int]) -> float:
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        if llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise OSError("llama.cpp failed to decode")
        llama_cpp.llama_synchronize(self._context)
        return time.perf_counter()

    def times(self, prompt: list[int], answer: list[int]) -> list[float]:
        """When it started, when it had read the prompt, and when each token of the answer."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        return [time.perf_counter(), self._decode(prompt), *(self._decode([token]) for token in answer)]

    def logits(self, count: int) -> torch.Tensor:
        """After the last token."""
        return torch.tensor(llama_cpp.llama_get_logits_ith(self._context, -1)[:count])

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)
