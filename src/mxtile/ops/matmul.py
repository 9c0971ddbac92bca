"""Dense and batched products."""

from functools import lru_cache
from math import lcm, prod
from typing import Any

import torch

from mxtile.formats import Format
from mxtile.ops import blanks
from mxtile.ops.execute import checked_bias, execute
from mxtile.ops.library import operator
from mxtile.ops.operands import Operand, Options, as_quantized, output_type
from mxtile.ops.plain import torch_wins
from mxtile.problems import Finish, Matmul
from mxtile.schedule.options import Schedule, checked, is_size
from mxtile.tensor import QuantizedTensor, relayout
from mxtile.tensor.dtypes import PLAIN, check_tensor

MAX_BATCH = 1 << 24


@operator(blanks.matmul)
def matmul(
    a: Operand,
    b: Operand,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | Format | None = None,
    schedule: Schedule | str = "auto",
    *,
    precision: str | None = None,
    accumulate_into: torch.Tensor | None = None,
    partial_k: int | None = None,
    out_options: Options = None,
) -> Any:
    """As `torch.matmul`, on quantized or plain operands; `b` is usually `w.mT`. Nothing is quantized on the way in.

    `bias` is [N] or [..., 1, N]: int32 is added before scaling, float after. `out_format` returns a
    `QuantizedTensor`, and `out_options` are further arguments of `quantize` for it. `precision="tf32"` rounds float32
    operands to 10 mantissa bits. `accumulate_into` adds the product to that tensor and returns it. `partial_k` returns
    the products of each run of that many values of K, stacked, with the bias in the first.
    """
    if precision not in (None, "tf32"):
        raise ValueError(f"precision must be None or 'tf32', got {precision!r}")
    if precision:
        a, b = _tf32(a), _tf32(b)
    chosen = checked(schedule)
    simple = not (chosen or out_format or out_options) and accumulate_into is partial_k is bias is None
    if simple and isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and torch_wins(a, b, out_dtype):
        return torch.matmul(a, b)

    left = as_quantized("a", a)
    right = as_quantized("b", b, left.device)
    leading, shape = _shapes(left.shape, right.shape)
    left = left if left.ndim > 1 else relayout.reshaped(left, (1, len(left)))
    w = right.mT if right.ndim > 1 else relayout.reshaped(right, (1, len(right)))

    if accumulate_into is not None:
        _check_target(accumulate_into, shape, left, w, bias, out_dtype, out_format or partial_k)
        out_dtype = accumulate_into.dtype
    if partial_k is not None:
        if out_format:
            raise ValueError("partial_k gives plain partial sums, so it cannot go with out_format")
        partials = _partials(a, b, left, w, bias, out_dtype, schedule, partial_k)
        return partials.view(len(partials), *shape)
    out = output_type((left, w), out_dtype, out_format, out_options)
    bias, batch = _batch(leading, left, w, checked_bias(bias, left.device))
    rows, onto = prod(leading) * left.shape[-2], None
    if accumulate_into is not None:
        onto = accumulate_into.resolve_neg().contiguous().view(rows, w.shape[-2])
    problem = Matmul(left, w, rows, Finish(out, bias, None, onto), batch=batch, schedule=chosen)
    result = execute(problem, shape, (a, b.mT if isinstance(b, torch.Tensor) and b.ndim > 1 else b), out_options)
    if accumulate_into is None:
        return result
    assert isinstance(result, torch.Tensor)
    torch.autograd.graph.increment_version(accumulate_into)
    return accumulate_into if result.data_ptr() == accumulate_into.data_ptr() else accumulate_into.copy_(result)


@lru_cache(1024)
def _shapes(a: torch.Size, b: torch.Size) -> tuple[torch.Size, tuple[int, ...]]:
    """The product's leading axes, and all of them."""
    given = f"got shapes {list(a)} and {list(b)}"
    if not a or not b or a[-1] != b[-min(2, len(b))]:
        raise ValueError(f"a [..., M, K] and b [..., K, N] must agree on K, {given}")
    try:
        leading = a[:-2] if len(b) < 3 else torch.broadcast_shapes(a[:-2], b[:-2])
    except RuntimeError:
        raise ValueError(f"the leading axes of a and b must broadcast, {given}") from None
    if len(b) > 2 and prod(leading) > MAX_BATCH:
        raise ValueError(f"a batch must have at most {MAX_BATCH} matrices, got shape {list(leading)}")
    return leading, (*leading, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _tf32(x: Operand) -> Operand:
    """Nearest, ties away from zero."""
    if not isinstance(x, torch.Tensor) or x.dtype != torch.float32:
        return x
    exact = x.detach()
    rounded = torch.where(exact.isfinite(), (exact.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32), exact)
    return x + (rounded - exact).nan_to_num(0.0) if x.requires_grad else rounded


def _batch(
    leading: torch.Size, a: QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The bias as rows, and which matrices and bias make each matrix of output."""
    if bias is None and w.ndim == 2:
        return None, None
    n, own = w.shape[-2], torch.Size()
    if bias is not None:
        own = bias.shape[:-2]
        fits = len(own) <= len(leading) and all(size in (1, full) for size, full in zip(own[::-1], leading[::-1]))
        if not bias.ndim or bias.shape[-1] != n or bias.shape[-2:-1] not in ((), (1,)) or not fits:
            raise ValueError(f"bias must have shape [{n}] or broadcast to {[*leading, 1, n]}, got {list(bias.shape)}")
        bias = bias if bias.ndim == 1 else bias.reshape(prod(own), n)
    if prod(w.shape[:-2]) == prod(own) == 1:
        return bias, None
    sources = (
        torch.arange(prod(axes), device="cpu").view(axes).expand(leading) for axes in (a.shape[:-2], w.shape[:-2], own)
    )
    return bias, torch.stack(tuple(sources), -1).view(-1, 3)


def _check_target(
    target: torch.Tensor,
    shape: tuple[int, ...],
    a: QuantizedTensor,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    other_output: object,
) -> None:
    check_tensor("accumulate_into", target, [t for t in PLAIN if out_dtype in (None, t)] or PLAIN, a.device)
    if target.shape != shape:
        raise ValueError(f"accumulate_into must have the product's shape {list(shape)}, got {list(target.shape)}")
    if other_output:
        raise ValueError("accumulate_into cannot go with out_format or partial_k")
    if target.requires_grad and torch.is_grad_enabled():
        raise ValueError("accumulate_into has no gradient; call it under torch.no_grad(), or add the product")
    inputs = [*a.tensors(), *w.tensors(), *([bias] if isinstance(bias, torch.Tensor) else [])]
    if target.numel() and any(t.untyped_storage().data_ptr() == target.untyped_storage().data_ptr() for t in inputs):
        raise ValueError("accumulate_into must not share memory with a, b or bias")


def _partials(
    a: Operand,
    b: Operand,
    left: QuantizedTensor,
    w: QuantizedTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    schedule: Schedule | str,
    step: int,
) -> torch.Tensor:
    unit = lcm(*(lcm(q.encoding.block or 1, 2 if q.format.element.bits == 4 else 1) for q in (left, w)))
    if not is_size(step) or step % unit:
        raise ValueError(
            f"partial_k must be a positive multiple of {unit}, under 2^31, to keep blocks whole; got {step!r}"
        )
    k = left.shape[-1]

    def slices(given: Operand, q: QuantizedTensor, transposed: bool) -> list[Operand]:
        if isinstance(given, torch.Tensor):
            return list(torch.atleast_2d(given.mT if transposed and given.ndim > 1 else given).split(step, -1))
        q = relayout.in_rows(q)
        return [relayout.columns(q, start, min(start + step, k)) for start in range(0, max(k, 1), step)]

    pairs = enumerate(zip(slices(a, left, False), slices(b, w, True)))
    return torch.stack([matmul(x, y.mT, None if i else bias, out_dtype, schedule=schedule) for i, (x, y) in pairs])
