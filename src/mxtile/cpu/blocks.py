"""The parts of a transformer block around its products. Callers check the tensors, which must be contiguous."""

import ctypes
import inspect
from collections.abc import Callable, Hashable
from functools import cached_property

import torch

from mxtile.cpu import isa as isas
from mxtile.cpu.block_jobs import Heads
from mxtile.cpu.jit.compiler import Emitter, kernel
from mxtile.cpu.kernels import attention, tokenwise
from mxtile.cpu.launch import Driver
from mxtile.formats.strips import ceil_div
from mxtile.tensor.dtypes import FLOATS

_SMALL = 1 << 16  # bytes of keys for which waking a second thread does not pay


def _callable(emitter: Emitter, *constants: Hashable) -> Callable[..., int]:
    """A kernel that runs on the calling thread."""
    count = len(inspect.signature(emitter).parameters) - len(constants) - 1
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * count)(kernel(emitter, isas.current(), *constants))


def rms_norm(dtype: torch.dtype, epsilon: float) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """A function of inputs [..., H] and a weight [H]."""
    code = _callable(tokenwise.rms_norm, FLOATS[dtype], epsilon)

    def run(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        out, columns = torch.empty_like(x), weight.numel()
        code(x.numel() // columns, columns, x.data_ptr(), weight.data_ptr(), out.data_ptr())
        return out

    return run


def add_scaled(dtype: torch.dtype, factor: float) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """x + factor · y, rounded once, for tensors of one shape."""
    code = _callable(tokenwise.add_scaled, FLOATS[dtype], factor)

    def run(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        code(x.numel(), x.data_ptr(), y.data_ptr(), out.data_ptr())
        return out

    return run


def softmax_router(
    dtype: torch.dtype, experts: int, top_k: int, renormalize: bool
) -> Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, ...]]:
    """A function of tokens [T, H] and a weight [E, H], to float32 logits, float32 weights and ids."""
    code = _callable(tokenwise.softmax_router, FLOATS[dtype], experts, top_k, renormalize)
    floats, integers = (torch.empty(0, dtype=each, device="cpu") for each in (torch.float32, torch.int64))

    def run(x: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, ...]:
        tokens, columns = x.shape
        logits, weights = floats.new_empty(tokens, experts), floats.new_empty(tokens, top_k)
        ids = integers.new_empty(tokens, top_k)
        code(tokens, columns, x.data_ptr(), weight.data_ptr(), logits.data_ptr(), weights.data_ptr(), ids.data_ptr())
        return logits, weights, ids

    return run


class CausalAttention:
    """Rotates queries and keys, adds keys and values to a cache, and attends: to one new token, or a first prompt."""

    def __init__(self, heads: Heads) -> None:
        self.heads, self._isa = heads, isas.current()
        self._rotate, self._driver = _callable(tokenwise.rotate_and_cache, heads), Driver("attention", self._isa)
        self._head_bytes = heads.element.size(heads.width)

    @cached_property
    def _one(self) -> int:
        return kernel(attention.attend_one, self._isa, self.heads)

    @cached_property
    def _prompt(self) -> int:
        return kernel(attention.attend_prompt, self._isa, self.heads)

    def __call__(
        self,
        projected: tuple[int, ...],
        cos: torch.Tensor,
        sin: torch.Tensor,
        cache: tuple[int, int, int],
        past: int,
        sequences: int,
        tokens: int,
    ) -> torch.Tensor:
        """`projected` is the address and stride of q, of k and of v; `cache` that of keys, of values, and the room."""
        (_, width, count, group, _), (keys, values, room) = self.heads, cache
        out = cos.new_empty(sequences, tokens, count * group * width)
        queries, angles = out.data_ptr(), (cos.data_ptr(), sin.data_ptr(), cos.numel() // width)
        self._rotate(sequences, tokens, past, room, *projected, *angles, queries, keys, values)
        if tokens == 1:
            code, items, size = self._one, sequences * count, 4 * sequences * count * group * room
            is_small = items * past * self._head_bytes < _SMALL
        else:
            blocks = ceil_div(tokens, attention.query_block(self._isa))
            code, items, size, is_small = self._prompt, sequences * count * group * blocks, 0, False
        job = code, items, tokens, past, queries, keys, values, room
        self._driver.run(job, tokens, 1 if is_small else min(items, torch.get_num_threads()), size)
        return out
