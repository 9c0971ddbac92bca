"""Each operator's result without its values. `torch.compile` traces these; the operators check the arguments."""

from typing import Any

import torch

from mxtile.epilogue import Activation
from mxtile.formats import Block, Format, get_format
from mxtile.ops.operands import Operand, Options, output_type
from mxtile.tensor import QuantizedTensor, parts


def quantize(
    x: torch.Tensor, format: str | Format, block: Block | None = None, rule: Any = None, *, axis: int = -1, **given: Any
) -> QuantizedTensor:
    transposed = x.ndim > 1 and axis in (-2, x.ndim - 2)
    format, shape = get_format(format, block), (x.mT if transposed else x).shape
    scales, zero_points, overall = given.get("scales"), given.get("zero_points"), given.get("global_scale")
    dtype = given.get("scale_dtype") if scales is None else getattr(scales, "dtype", torch.float32)
    if dtype is not None and format.scale:
        format = parts.with_scale_dtype(format, dtype)
    if overall is None and scales is None and format.two_level:
        overall = x.new_empty(shape[:-2], dtype=torch.float32)
    q = QuantizedTensor.empty(format, shape, x.device, parts.checked_global_scale(format, shape, overall, x.device))
    if zero_points is not None and zero_points is not False:
        zero_points = torch.empty_like(q.scales, dtype=torch.int8)
        q = QuantizedTensor(format, shape, q.codes, q.scales, zero_points, q.global_scale)
    return q.mT if transposed else q


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(q.shape, dtype=dtype, device=q.device)


def _output(shape: tuple[int, ...], device: torch.device, out: torch.dtype | Format, options: Options) -> Operand:
    if isinstance(out, Format):
        return quantize(torch.empty(shape or (1,), dtype=torch.float32, device=device), out, **(options or {}))
    return torch.empty(shape, dtype=out, device=device)


def matmul(
    a: Operand,
    b: Operand,
    bias: Any = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | Format | None = None,
    schedule: Any = None,
    **given: Any,
) -> Operand:
    if (target := given.get("accumulate_into")) is not None:
        return target.new_empty(target.shape)
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:])
    if step := given.get("partial_k"):
        shape = (max(1, (a.shape[-1] + step - 1) // step), *shape)
    options = given.get("out_options")
    return _output(shape, a.device, output_type((a, b), out_dtype, out_format, options), options)


def grouped_matmul(
    a: Operand,
    w: Operand,
    counts: Any = None,
    offsets: Any = None,
    bias: Any = None,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | Format | None = None,
    schedule: Any = None,
    out_options: Options = None,
) -> Operand:
    out = output_type((a, w), out_dtype, out_format, out_options, activated=activation is not None)
    columns = w.shape[1] // 2 if activation is not None and activation.gated else w.shape[1]
    return _output((a.shape[0], columns), a.device, out, out_options)


def dequant_swiglu(
    acc: torch.Tensor,
    row_scales: Any = None,
    column_scales: Any = None,
    bias: Any = None,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
    out_format: str | Format | None = None,
    **given: Any,
) -> Operand:
    options = given.get("out_options")
    out = output_type((acc,), out_dtype, out_format, options)
    columns = acc.shape[-1] // 2 if activation is None or activation.gated else acc.shape[-1]
    return _output((*acc.shape[:-1], columns), acc.device, out, options)


def linear(x: Operand, w: Operand, *_: Any, **__: Any) -> torch.Tensor:
    dtype = x.dtype if isinstance(x, torch.Tensor) else torch.float32
    return torch.empty((*x.shape[:-1], w.shape[0]), dtype=dtype, device=x.device)


def moe(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return x.new_empty(x.shape)
