"""The shortcut for ordinary rotary attention: one product for q, k and v, and a cache that grows in place."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import is_grad_enabled
from torch.compiler import is_compiling
from transformers.cache_utils import DynamicCache, DynamicLayer

from mxtile.cpu.block_jobs import KEY_ALIGN, Heads
from mxtile.cpu.blocks import CausalAttention
from mxtile.cpu.memory import allocate
from mxtile.formats.strips import STRIP, round_up
from mxtile.models.packed_modules import ModelLinear
from mxtile.models.shortcuts import FAMILIES, Shortcut, family, is_plain
from mxtile.ops.linear import PreparedLinear
from mxtile.tensor import PackedTensor
from mxtile.tensor.dtypes import FLOATS

_PROJECTIONS = "q_proj", "k_proj", "v_proj"
_WIDEST = 128  # head, for the kernels' stack


class _Room:
    """Spare places after a cache layer's keys and values, which are views of these buffers.

    Whoever else changes the layer replaces those views, and the next token then gets a new room.
    """

    def __init__(self, like: torch.Tensor, shape: tuple[int, int, int, int], layer: Any, past: int) -> None:
        self.buffers = keys, values = like.new_empty(shape), like.new_empty(shape)
        self.kind, self.cache = (like.dtype, shape[0]), (keys.data_ptr(), values.data_ptr(), shape[2])
        self.keys, self.values, self.length = keys, values, past
        if past:
            keys[:, :, :past], values[:, :, :past] = layer.keys, layer.values

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the cache must not write to these addresses


class _Merged(NamedTuple):
    product: PreparedLinear
    sources: list[tuple[Any, ...]]  # each projection, and the weight and input format that it had
    starts: list[int]  # of the projections' columns, and their end


def _merge(parts: list[Any]) -> _Merged | None:
    """The projections' strips are moved next to one another, so nothing is held twice."""
    if not all(type(part) is ModelLinear and isinstance(part.weight, PackedTensor) for part in parts):
        return None
    weights, first = [part.weight for part in parts], parts[0].weight
    kinds = {
        (w.format, w.encoding, w.shape[1], part.input_format, part.bias is None) for w, part in zip(weights, parts)
    }
    height = first.format.block[0]  # no block or strip may have rows from two projections
    is_aligned = height and all(len(w) % height == len(w) % STRIP == 0 for w in weights)
    if len(kinds) > 1 or first.global_scale is not None or not is_aligned:
        return None
    starts = [0, *accumulate(map(len, weights))]
    with torch.inference_mode(False):
        strips = allocate(sum(w.strips.numel() for w in weights)).view(-1, first.strips.shape[1])
        torch.cat([w.strips for w in weights], out=strips)
        folds = torch.cat([w.folds for w in weights])

        def rows(start: int, stop: int) -> PackedTensor:
            run, shape = slice(start // STRIP, stop // STRIP), (stop - start, first.shape[1])
            return PackedTensor(first.format, shape, strips[run], folds[run], None, 1, first.asymmetric)

        for part, start, stop in zip(parts, starts, starts[1:]):
            part._set_weight("weight", rows(start, stop))
        product = PreparedLinear(rows(0, starts[-1]), parts[0].input_format)
    return _Merged(product, [(part, part.weight, part.input_format) for part in parts], starts)


class Attention(Shortcut):
    @staticmethod
    def suits(module: Any) -> bool:
        return (
            family(module, "Attention") in FAMILIES
            and module.head_dim % 32 == 0
            and module.head_dim <= _WIDEST
            and not getattr(module.config, "clip_qkv", None)
        )

    def _prepared(self, dtype: torch.dtype) -> CausalAttention:
        module = self.module
        sizes = module.head_dim, module.config.num_key_value_heads, module.num_key_value_groups
        return self.kernels.setdefault(dtype, CausalAttention(Heads(FLOATS[dtype], *sizes, float(module.scaling))))

    def _merged(self) -> _Merged | None:
        """None if the projections cannot be merged, or must be called for their hooks or adapters."""
        children, merged = self.module._modules, self.kernels.get("merged")
        parts = [children[name] for name in _PROJECTIONS]
        for part in parts:
            if (
                type(part) is not ModelLinear
                or part._forward_hooks
                or part._forward_pre_hooks
                or "forward" in vars(part)
            ):
                return None
        sources = [(part, part.weight, part.input_format) for part in parts]
        if "merged" not in self.kernels or (merged and merged.sources != sources):
            merged = self.kernels["merged"] = _merge(parts)
        return merged

    def _project(self, x: torch.Tensor, heads: Heads) -> tuple[list[torch.Tensor], tuple[int, ...]]:
        """Tensors that hold q, k and v, and the address and stride of each in them."""
        children, size = self.module._modules, x.element_size()
        columns = heads.kv_heads * heads.width
        sizes = [columns * heads.group, columns, columns]
        merged = self._merged()
        if merged and merged.starts == [0, sizes[0], sizes[0] + columns, sizes[0] + 2 * columns]:
            has_bias = children["q_proj"]._buffers["bias"] is not None
            whole = merged.product(x, torch.cat([children[name].bias for name in _PROJECTIONS]) if has_bias else None)
            if "q_norm" not in children:
                start, (_, k, v, end) = whole.data_ptr(), merged.starts
                return [whole], (start, end * size, start + k * size, end * size, start + v * size, end * size)
            parts = list(whole.split(sizes, -1))
        else:
            parts = [children[name](x) for name in _PROJECTIONS]
        for index, name in enumerate(("q_norm", "k_norm")):
            if norm := children.get(name):
                parts[index] = norm(parts[index].contiguous().unflatten(-1, (-1, norm.weight.shape[0])))
        parts = [part.to(x).reshape(*x.shape[:2], count).contiguous() for part, count in zip(parts, sizes)]
        return parts, tuple(word for part, count in zip(parts, sizes) for word in (part.data_ptr(), count * size))

    def _room(self, x: torch.Tensor, heads: Heads, layer: Any) -> _Room | None:
        """With places for these tokens; None if the kernels cannot continue this layer's past."""
        sequences, tokens, _ = x.shape
        room: Any = getattr(layer, "_room", None)
        is_current = room and room.keys is layer.keys and room.values is layer.values
        if is_current and tokens == 1 and room.length < room.cache[2] and room.kind == (x.dtype, sequences):
            return room
        past = 0 if layer is None else layer.get_seq_length()
        if past:
            expected = x.dtype, x.device, (sequences, heads.kv_heads, past, heads.width)
            if tokens > 1 or any((t.dtype, t.device, t.shape) != expected for t in (layer.keys, layer.values)):
                return None
        places = round_up(past + tokens + (layer is not None) * max(128, past // 8), KEY_ALIGN)
        return _Room(x, (sequences, heads.kv_heads, places, heads.width), layer, past)

    def _run(self, x: torch.Tensor, angles: Any, cache: Any) -> torch.Tensor | None:
        module, dtype, layer = self.module, x.dtype, None
        if cache is not None:
            layers, index = cache.layers if type(cache) is DynamicCache else (), module.layer_idx
            if index >= len(layers) or type(layer := layers[index]) is not DynamicLayer or cache.offloading:
                return None
        cos, sin = angles
        if not (
            is_plain(x, dtype) and is_plain(cos, dtype) and is_plain(sin, dtype) and dtype in FLOATS and x.ndim == 3
        ):
            return None
        attend, (sequences, tokens, _) = self.kernels.get(dtype) or self._prepared(dtype), x.shape
        heads, shape = attend.heads, cos.shape
        if shape != sin.shape or shape not in ((1, tokens, heads.width), (sequences, tokens, heads.width)):
            return None
        if not (sequences and tokens) or (room := self._room(x, heads, layer)) is None:
            return None
        _held, projected = self._project(x, heads)
        out = attend(projected, cos, sin, room.cache, room.length, sequences, tokens)
        if layer is not None:
            if not layer.is_initialized:
                layer.lazy_initialization(*room.buffers)
            length = room.length = room.length + tokens
            keys, values = room.buffers
            room.keys, room.values = layer.keys, layer.values = keys.narrow(2, 0, length), values.narrow(2, 0, length)
            layer._room = room
        return module._modules["o_proj"](out)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if is_compiling() or is_grad_enabled() or args or module.training or torch.is_autocast_enabled("cpu"):
            return self.own(*args, **kwargs)
        # The config's own attribute lookup takes as long as a norm.
        is_sdpa = object.__getattribute__(module.config, "__dict__").get("_attn_implementation_internal") == "sdpa"
        # Under sdpa, no mask means that every token sees all those before it.
        is_causal = is_sdpa and kwargs.get("attention_mask") is None and kwargs.get("is_causal") is not False
        angles, out = kwargs.get("position_embeddings"), None
        if is_causal and angles and "cache" in kwargs:
            out = self._run(kwargs["hidden_states"], angles, kwargs["cache"])
        return self.own(**kwargs) if out is None else (out, None)
