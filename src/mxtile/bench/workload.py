"""One MoE layer's weights and inputs: the same work for every contender."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import mxtile
from mxtile.bench.limits import cores, past_the_caches
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import bits

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]
Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
_CHECKED_TOKENS = 8


class Engine(ABC):
    """A C++ engine's layer. Only `compute` is timed: inside the engine, nothing is converted or copied from PyTorch."""

    @abstractmethod
    def feed(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        """Put a batch where the engine reads it."""

    @abstractmethod
    def compute(self) -> None:
        """Run the layer on the batch that was fed last."""

    @abstractmethod
    def result(self) -> torch.Tensor:
        """Return what was computed last."""

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self.feed(x, ids, weights)
        self.compute()
        return self.result()


class Sizes(NamedTuple):
    hidden: int
    inter: int
    experts: int
    top_k: int


LAYERS = {
    "gpt-oss-20b": Sizes(2880, 2880, 32, 4),
    "qwen3-30b": Sizes(2048, 768, 128, 8),
    "granite-1b": Sizes(1024, 512, 32, 8),
    "olmoe": Sizes(2048, 1024, 64, 8),
    "glm-4.5-air": Sizes(4096, 1408, 128, 8),
    "mixtral": Sizes(4096, 14336, 8, 2),
    "deepseek-v3": Sizes(7168, 2048, 256, 8),
    "deepseek-v4": Sizes(4096, 2048, 256, 6),
}
LAYER_CHOICES = f"{', '.join(LAYERS)}, or hidden,intermediate,experts,top-k"


def sizes_of(name: str) -> Sizes:
    numbers = name.split(",")
    if len(numbers) == 4 and all(n.isdecimal() and int(n) for n in numbers) and int(numbers[3]) <= int(numbers[2]):
        return Sizes(*map(int, numbers))
    if name not in LAYERS:
        raise ValueError(f"layer must be one of {LAYER_CHOICES}; got {name!r}")
    return LAYERS[name]


def arithmetic(format: str | mxtile.Format) -> str:
    """The dot instruction that weights in this format meet bfloat16 inputs with."""
    element = mxtile.get_format(format).element
    if element.unit:
        return "int16" if element.bits > 4 and "int16" in cores() else "int8"
    return "float32" if element.name in ("fp16", "fp32") else "bf16"


def peer_type(format: str, rows: float) -> torch.dtype:
    """What PyTorch is fastest in, with this many rows for each matrix. Without bfloat16 dots, only a few gain by it."""
    is_narrow = arithmetic(format) != "float32" and (rows <= 4 or cores()["bf16"] != cores()["float32"])
    return torch.bfloat16 if is_narrow else torch.float32


def stacked(q: QuantizedTensor, count: int) -> QuantizedTensor:
    """Copies of a matrix, each in memory of its own."""
    codes, scales = (t if t is None else bits(t).repeat(count, 1, 1).view(t.dtype) for t in (q.codes, q.scales))
    return QuantizedTensor.from_parts(codes, scales, q.format, global_scale=q.global_scale, shape=(count, *q.shape))


def varied(q: QuantizedTensor, experts: Sequence[int]) -> QuantizedTensor:
    """Return a different matrix for each expert: expert e has the codes of `q`, moved down by e rows.

    That is as cheap as a copy, yet no system can share their memory, and using the wrong expert shows as an error.
    """
    stack = stacked(q, len(experts))
    codes = bits(q.codes)
    for matrix, expert in zip(bits(stack.codes), experts):
        matrix.copy_(codes.roll(expert, dims=0))
    return stack


def copies(w: Any) -> list[Any]:
    """Enough of some weights that, taken in turn, they always come from memory."""
    count = -(-past_the_caches() // w.nbytes)
    if isinstance(w, torch.Tensor):
        return [w.clone() for _ in range(count)]
    all_of_them = stacked(w, count).pack()
    return [all_of_them[i] for i in range(count)]


class Layer:
    """`gate_up` and `down` are the first expert's matrices, from which `varied` makes the others."""

    def __init__(self, name: str, format: str) -> None:
        self.hidden, self.inter, self.experts, self.top_k = sizes_of(name)
        self.name, self.format, rng = name, format, torch.Generator().manual_seed(0)
        # int4 as Kimi K2 stores it, which kt-kernel reads.
        options = {"block": (1, 32), "scale_dtype": torch.bfloat16} if format == "int4" else {}
        self.gate_up, self.down = (
            mxtile.quantize(torch.randn(n, k, generator=rng) * k**-0.5, format, **options)  # type: ignore[arg-type]
            for n, k in ((2 * self.inter, self.hidden), (self.hidden, self.inter))
        )
        self.expert_bytes = self.gate_up.nbytes + self.down.nbytes
        self.copies = min(64, -(-past_the_caches() // (self.experts * self.expert_bytes)))

    def batches(self, tokens: int, skewed: bool = False) -> list[Batch]:
        """Skewed routing sends nearly every token to one expert, and the rest mostly to a few."""
        rng, batches = torch.Generator().manual_seed(tokens), []
        for _ in range(61 if tokens < 64 else 3):
            favour = -3 * (torch.randperm(self.experts, generator=rng) + 1).log() if skewed else 0
            scores, ids = (torch.randn(tokens, self.experts, generator=rng) + favour).topk(self.top_k)
            batches.append((torch.randn(tokens, self.hidden, generator=rng).bfloat16(), ids, scores.softmax(-1)))
        return batches

    def operations(self, tokens: int) -> int:
        return 6 * tokens * self.top_k * self.hidden * self.inter

    def bytes(self, tokens: int, skewed: bool = False) -> float:
        batches = self.batches(tokens, skewed)
        return self.expert_bytes * sum(len(ids.unique()) for _, ids, _ in batches) / len(batches)

    def stacks(self, experts: Sequence[int] | None = None) -> tuple[QuantizedTensor, QuantizedTensor]:
        """Return `gate_up` and `down` for some of the experts, or for all of them."""
        experts = range(self.experts) if experts is None else experts
        return varied(self.gate_up, experts), varied(self.down, experts)

    def error(self, run: Run, tokens: int) -> float:
        """Return the error relative to float32 on the dequantized weights, over a few tokens from across a batch."""
        batch = self.batches(tokens)[0]
        checked = torch.linspace(0, tokens - 1, min(tokens, _CHECKED_TOKENS)).long()
        got = run(*batch)[checked].float()
        x, ids, weights = (part[checked] for part in batch)
        want = _one_expert_at_a_time(x.float(), ids, weights, self._dequantized)
        return float((got - want).norm() / want.norm())

    def _dequantized(self, expert: int) -> list[torch.Tensor]:
        return [stack.dequantize()[0] for stack in self.stacks([expert])]


def _one_expert_at_a_time(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, matrices_of: Callable[[int], Sequence[torch.Tensor]]
) -> torch.Tensor:
    out = torch.zeros(x.shape)
    for expert in ids.unique().tolist():
        gate_up, down = matrices_of(expert)
        tokens, slots = torch.where(ids == expert)
        gate, up = F.linear(x[tokens], gate_up).chunk(2, -1)
        out.index_add_(0, tokens, F.linear(F.silu(gate) * up, down) * weights[tokens, slots, None])
    return out


def in_mxtile(layer: Layer) -> Run:
    return mxtile.nn.Experts(*layer.stacks())


def as_function(experts: mxtile.nn.Experts) -> Run:
    return partial(mxtile.moe, gate_up=experts.gate_up, down=experts.down)


def pytorch(layer: Layer) -> Run:
    """What transformers does on a CPU: the weights dequantized, one expert at a time."""

    @cache
    def widened(dtype: torch.dtype) -> list[tuple[torch.Tensor, torch.Tensor]]:
        gate_up, down = (stack.dequantize(dtype) for stack in layer.stacks())
        return list(zip(gate_up, down))

    def run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        dtype = peer_type(layer.format, ids.numel() / layer.experts)
        return _one_expert_at_a_time(x.to(dtype), ids, weights, widened(dtype).__getitem__)

    return run
