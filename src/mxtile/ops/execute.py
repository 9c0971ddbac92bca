"""What `matmul` and `grouped_matmul` share once their shapes are settled: outputs, bias, exactness and gradients."""

from collections.abc import Callable
from typing import Any

import torch

from mxtile import reference
from mxtile.formats import Format
from mxtile.formats.elements import E8M0, FP32, Integer
from mxtile.ops.backends import backend
from mxtile.ops.conversion import quantize
from mxtile.ops.operands import Operand, Options
from mxtile.problems import Matmul
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, PLAIN, check_tensor
from mxtile.tensor.relayout import reshaped


def checked_bias(bias: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    """As int32 or float32."""
    if bias is None:
        return None
    check_tensor("bias", bias, PLAIN, device)
    return bias.float() if bias.dtype in FLOATS else bias


def _check_integers(p: Matmul) -> None:
    how = p.finish
    exact, early = how.out == torch.int32, how.bias is not None and how.bias.dtype == torch.int32
    if not (exact or early):
        return
    what, encodings = "out_dtype=torch.int32" if exact else "an int32 bias", (p.a.encoding, p.w.encoding)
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
    how, bias, format = p.finish, p.finish.bias, None
    if isinstance(how.out, Format) and not (_fused(how.out, options) and shape):
        format, how = how.out, how._replace(out=torch.float32)
    if bias is not None:
        how = how._replace(bias=bias.detach().resolve_neg().contiguous())
    p = p if how is p.finish else p._replace(finish=how)
    run = (backend(p.a.device) if p.rows and p.w.numel() else reference).matmul
    sources = [t if isinstance(t, torch.Tensor) and t.requires_grad else None for t in (*inputs, bias)]
    if torch.is_grad_enabled() and any(t is not None for t in sources) and how.out in FLOATS and format is None:
        if how.onto is not None:
            raise ValueError("accumulate_into has no gradient; call it under torch.no_grad(), or add the product")
        out = _Differentiable.apply(run, p, *sources)
    else:
        out = run(p)
    if format is not None:
        return quantize(out.view(shape or (1,)), format, **(options or {}))
    if out.shape == shape:
        return out
    return reshaped(out, shape) if isinstance(out, QuantizedTensor) else out.view(shape)


class _Differentiable(torch.autograd.Function):
    """Gradients for plain operands and the bias, recomputed by the reference."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[Matmul], Any], p: Matmul, *sources: torch.Tensor | None) -> Any:
        ctx.problem = p
        ctx.save_for_backward(*sources)
        return run(p)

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
