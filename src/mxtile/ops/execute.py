"""What `matmul` and `grouped_matmul` share once their shapes are settled: outputs, bias, exactness and gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from mxtile import reference
from mxtile.formats import Format, get_format
from mxtile.formats.elements import E8M0, FP32, Integer
from mxtile.ops.backends import backend
from mxtile.ops.conversion import quantize
from mxtile.ops.operands import Operand
from mxtile.problems import Matmul
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, PLAIN, check_dtype, check_tensor, dtype_of
from mxtile.tensor.relayout import reshaped

Options = Mapping[str, Any] | None


def output_type(
    operands: tuple[QuantizedTensor, ...],
    out_dtype: torch.dtype | None,
    out_format: str | Format | None,
    out_options: Options,
) -> torch.dtype | Format:
    """By default the type of the plain float operands; int32 for two plain int8 ones; otherwise float32."""
    if out_format is not None:
        if out_dtype is not None:
            raise ValueError(f"give out_dtype or out_format, not both; got {out_dtype} and {out_format}")
        return get_format(out_format, argument="out_format")
    if out_options:
        raise ValueError("out_options are arguments for quantizing the output, so they need an out_format")
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, PLAIN)
        return out_dtype
    plain = {dtype_of(q.format.element) for q in operands if q.format.scale is None}
    if all(q.format.scale is None for q in operands) and plain == {torch.int8}:
        return torch.int32
    floats = plain - {torch.int8}
    return floats.pop() if len(floats) == 1 else torch.float32


def checked_bias(bias: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    """As int32 or float32."""
    if bias is None:
        return None
    check_tensor("bias", bias, PLAIN, device)
    return bias.float() if bias.dtype in FLOATS else bias


def _check_integers(p: Matmul) -> None:
    how, encodings = p.finish, (p.a.encoding, p.w.encoding)
    exact, early = how.out == torch.int32, how.bias is not None and how.bias.dtype == torch.int32
    if not (exact or early):
        return
    what = "out_dtype=torch.int32" if exact else "an int32 bias"
    if not all(isinstance(e.element, Integer) for e in encodings):
        raise ValueError(f"{what} needs integer operands, got {p.a.format} and {p.w.format}")
    if not exact:
        along_k = p.w.transposed and p.w.global_scale is not None and p.w.global_scale.ndim == p.w.ndim - 1
        if along_k or any(e.block for e in encodings):
            raise ValueError("an int32 bias is added before scaling, which has no meaning when scales change along K")
        return
    if how.activation or (how.bias is not None and not early):
        raise ValueError(f"{what} gives unscaled sums, so it takes no activation and only an int32 bias")
    if any(e.zero_points and e.block % 16 for e in encodings):
        raise ValueError(f"{what} needs zero points in blocks that are multiples of 16 along K")
    added = sum(int(t.long().abs().max()) for t in (how.bias, how.onto) if t is not None and t.numel())
    longest = (2**31 - 1 - added) // (encodings[0].integer_bound * encodings[1].integer_bound)
    if p.a.shape[-1] > longest:
        raise ValueError(
            f"{what} could overflow: K must be at most {max(longest, 0)} for these operands, got {p.a.shape[-1]}"
        )


def _fused(format: Format, options: Options) -> bool:
    """Whether the epilogue can quantize: each row on its own, in blocks that start on a byte."""
    whole_bytes = format.element.bits == 8 or (format.block[1] or 0) % 2 == 0
    return not options and format.block[0] == 1 and whole_bytes and format.scale in (E8M0, FP32)


def execute(p: Matmul, shape: tuple[int, ...], inputs: tuple[Operand, Operand], options: Options) -> Operand:
    """Run a problem and give its result this shape. `inputs` are the operands as they came, [..., M or N, K]."""
    _check_integers(p)
    how, format = p.finish, None
    if isinstance(how.out, Format) and not (_fused(how.out, options) and shape):
        format, how = how.out, how._replace(out=torch.float32)
    bias = how.bias
    p = p._replace(finish=how._replace(bias=None if bias is None else bias.detach().contiguous()))
    empty = not (p.rows and p.w.numel())

    def run() -> Any:
        return (reference if empty else backend(p.a.device)).matmul(p)

    sources = [t if isinstance(t, torch.Tensor) and t.requires_grad else None for t in (*inputs, bias)]
    if how.out in FLOATS and format is None and torch.is_grad_enabled() and any(t is not None for t in sources):
        if how.onto is not None:
            raise ValueError("accumulate_into has no gradient; call it under torch.no_grad(), or add the product")
        out = _Differentiable.apply(run, p, *sources)
    else:
        out = run()
    if isinstance(out, QuantizedTensor):
        return out if out.shape == shape else reshaped(out, shape)
    return out.view(shape) if format is None else quantize(out.view(shape or (1,)), format, **(options or {}))


class _Differentiable(torch.autograd.Function):
    """Gradients for plain operands and the bias, recomputed by the reference."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], torch.Tensor], p: Matmul, *sources: torch.Tensor | None) -> torch.Tensor:
        ctx.problem = p
        ctx.save_for_backward(*sources)
        return run()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        p = ctx.problem
        with torch.enable_grad():
            a, w, bias = leaves = [t if t is None else t.detach().requires_grad_() for t in ctx.saved_tensors]
            left, right = (
                q if t is None else QuantizedTensor(q.format, q.shape, t.reshape(q.shape))
                for q, t in ((p.a, a), (p.w, w))
            )
            out = reference.matmul(
                p._replace(a=left, w=right, finish=p.finish if bias is None else p.finish._replace(bias=bias))
            )
        assert isinstance(out, torch.Tensor)
        if out.requires_grad:
            out.backward(upstream)
        return None, None, *(t if t is None else torch.zeros_like(t) if t.grad is None else t.grad for t in leaves)
