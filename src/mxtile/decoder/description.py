"""A decoder-only transformer as data. The tensors are the model's own, and are read where they are."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from mxtile.epilogue import Activation
from mxtile.formats import Format
from mxtile.ops.attention import WIDEST_HEAD
from mxtile.ops.operands import Operand
from mxtile.ops.route import route
from mxtile.problems import ExpertWeights, Routing
from mxtile.tensor.dtypes import FLOATS


class Dense(NamedTuple):
    weight: Operand  # [N, K]
    bias: torch.Tensor | None = None
    input_format: Format | None = None


class Norm(NamedTuple):
    """An RMS norm."""

    weight: torch.Tensor
    epsilon: float


class GroupedAttention(NamedTuple):
    """Causal attention with rotary embedding. A norm of queries or keys is as wide as one head, or as all of them."""

    query: Dense
    key: Dense
    value: Dense
    output: Dense
    head_width: int
    scale: float
    window: int | None = None
    sinks: torch.Tensor | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    clip: float | None = None  # of queries, keys and values, after the norms

    @property
    def heads(self) -> int:
        return len(self.query.weight) // self.head_width

    @property
    def kv_heads(self) -> int:
        return len(self.key.weight) // self.head_width


class Mlp(NamedTuple):
    gate: Dense
    up: Dense
    down: Dense
    activation: Activation


class Moe(NamedTuple):
    """`experts` that are not weights are a function of tokens, ids and weights, at which the list of stages breaks."""

    router: Dense
    routing: Routing
    experts: ExpertWeights | Callable[..., torch.Tensor]
    correction_bias: torch.Tensor | None = None
    shared: Mlp | None = None
    shared_gate: Dense | None = None


class Block(NamedTuple):
    attention_norm: Norm
    attention: GroupedAttention
    mlp_norm: Norm
    mlp: Mlp | Moe


class Transformer(NamedTuple):
    embeddings: torch.Tensor  # their type is that of the activations
    frequencies: torch.Tensor  # of the rotary embedding, which turns channel i with channel i + len(frequencies)
    blocks: tuple[Block, ...]
    norm: Norm
    head: Dense
    rotation_scale: float = 1.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # of each branch
    logit_divisor: float = 1.0  # applies to the head's inputs, so a head that has one has no bias


def tensors(part: Any) -> Iterator[torch.Tensor]:
    """Yield the plain tensors in a description, or in a part of one."""
    if isinstance(part, torch.Tensor):
        yield part
    elif isinstance(part, tuple):
        for field in part:
            yield from tensors(field)


def _require(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


def _check_dense(dense: Dense, outputs: int, inputs: int) -> None:
    _require(dense.weight.shape == (outputs, inputs) and outputs > 0, "its layers' sizes do not fit together")
    _require(dense.weight.device.type == "cpu", "some of its weights are not on the CPU")
    _require(dense.bias is None or dense.bias.shape == (outputs,), "a bias does not fit its layer")


def _check_mlp(mlp: Mlp, hidden: int) -> None:
    width = len(mlp.gate.weight)
    _check_dense(mlp.gate, width, hidden)
    _check_dense(mlp.up, width, hidden)
    _check_dense(mlp.down, hidden, width)


def _check_moe(moe: Moe, hidden: int) -> None:
    experts = len(moe.router.weight)
    _check_dense(moe.router, experts, hidden)
    route(torch.zeros(0, experts, device="cpu"), correction_bias=moe.correction_bias, **moe.routing._asdict())
    if isinstance(moe.experts, ExpertWeights):
        _require(moe.experts.down.shape[:2] == (experts, hidden), "its experts do not fit their router")
    if moe.shared:
        _check_mlp(moe.shared, hidden)
    if moe.shared_gate:
        _check_dense(moe.shared_gate, 1, hidden)


def _check_attention(attention: GroupedAttention, hidden: int, pairs: int) -> None:
    width = attention.head_width
    _require(2 * pairs <= width <= WIDEST_HEAD and width % 2 == 0, f"it has heads of {width} values")
    _require(attention.kv_heads and attention.heads % attention.kv_heads == 0, "its heads do not form groups")
    _check_dense(attention.query, attention.heads * width, hidden)
    _check_dense(attention.key, attention.kv_heads * width, hidden)
    _check_dense(attention.value, attention.kv_heads * width, hidden)
    _check_dense(attention.output, hidden, attention.heads * width)
    _require(attention.sinks is None or attention.sinks.shape == (attention.heads,), "its sinks do not fit its heads")
    _require(attention.window is None or attention.window > 0, f"it has a window of {attention.window}")
    if attention.query_norm or attention.key_norm:
        norms = [norm for norm in (attention.query_norm, attention.key_norm) if norm]
        shapes = [norm.weight.shape for norm in norms]
        fits = shapes in ([(width,), (width,)], [(attention.heads * width,), (attention.kv_heads * width,)])
        _require(fits and len({(n.weight.dtype, n.epsilon) for n in norms}) == 1, "its query and key norms differ")


def check(model: Transformer) -> None:
    """Raise ValueError, with the reason, unless the kernels can run this model and stay within its tensors."""
    for tensor in tensors(model):
        _require(
            type(tensor) in (torch.Tensor, torch.nn.Parameter), f"it has a weight that is a {type(tensor).__name__}"
        )
        _require(tensor.is_cpu, "some of its weights are not on the CPU")
        _require(tensor.dtype in FLOATS, f"it has a weight of {tensor.dtype}")
        _require(tensor.layout == torch.strided and tensor.is_contiguous(), "it has a weight that is not contiguous")
    _require(model.blocks and model.embeddings.ndim == 2 and model.frequencies.ndim == 1, "it has no usable layers")
    hidden = model.embeddings.shape[1]
    _check_dense(model.head, len(model.head.weight), hidden)
    _require(model.logit_divisor == 1 or model.head.bias is None, "its head has both a bias and a divisor")
    for block in model.blocks:
        for norm in (block.attention_norm, block.mlp_norm, model.norm):
            _require(norm.weight.shape == (hidden,), "a norm does not fit its layer")
        _check_attention(block.attention, hidden, len(model.frequencies))
        if isinstance(block.mlp, Moe):
            _check_moe(block.mlp, hidden)
        else:
            _check_mlp(block.mlp, hidden)
    attentions = [block.attention for block in model.blocks]
    _require(len({(a.heads, a.kv_heads, a.head_width) for a in attentions}) == 1, "its layers have different heads")
    _require(len({a.window for a in attentions} - {None}) <= 1, "its layers have windows of several sizes")
