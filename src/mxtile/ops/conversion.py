"""quantize, dequantize and pack."""

import torch

from mxtile.formats import Block, Format, get_format
from mxtile.formats.elements import E8M0, Minifloat
from mxtile.formats.presets import ROUNDINGS, RULES
from mxtile.ops import blanks
from mxtile.ops.backends import backend
from mxtile.ops.library import operator
from mxtile.problems import Quantization
from mxtile.tensor import QuantizedTensor, parts
from mxtile.tensor.dtypes import FLOATS, check_dtype, check_tensor, dtype_of
from mxtile.tensor.relayout import reshaped


@operator(blanks.quantize)
def quantize(
    x: torch.Tensor,
    format: str | Format,
    block: Block | None = None,
    rule: str = "floor",
    *,
    rounding: str = "nearest",
    axis: int = -1,
    scales: torch.Tensor | float | None = None,
    scale_dtype: torch.dtype | None = None,
    zero_points: torch.Tensor | bool | None = None,
    global_scale: torch.Tensor | float | None = None,
    smooth: torch.Tensor | None = None,
) -> QuantizedTensor:
    """Quantize in blocks of `block=(rows, columns)`, the format's own by default; None spans an axis.

    `rule` picks power-of-two scales: "floor", "ceil" or "mse". `rounding` can be "away" or "floor" for FP4.
    `scales`, `zero_points` and `global_scale` are used as given; `zero_points=True` computes them. `smooth`
    multiplies x first. `axis=-2` quantizes `x.mT`, with the other arguments describing that, and transposes the result.
    """
    check_tensor("x", x, FLOATS)
    format = get_format(format, block)
    if x.ndim == 0:
        raise ValueError("x must have at least one axis, got a scalar")
    if axis not in (-1, x.ndim - 1, *((-2, x.ndim - 2) if x.ndim > 1 else ())):
        raise ValueError(f"axis must be one of the last two of x's {x.ndim}, got {axis!r}; use x.movedim({axis!r}, -1)")
    transposed = x.ndim > 1 and axis in (-2, x.ndim - 2)
    x = (x.mT if transposed else x).detach().resolve_neg()
    if smooth is not None:
        x = x.float() * _broadcast("smooth", smooth, x.shape, x.device).detach()
    if scale_dtype is not None and format.scale:
        format = parts.with_scale_dtype(format, scale_dtype, "scale_dtype")
    if isinstance(scales, int | float):
        scales = torch.tensor(float(scales), dtype=torch.float32, device=x.device)
    if isinstance(scales, torch.Tensor) and scales.numel() == 1:
        scales = scales.reshape(()).expand(parts.scales_shape(format, x.shape))
    if scales is not None:
        format, scales = parts.checked_scales(format, x.shape, scales, x.device)
    _check_rules(format, rule, rounding, given=scales is not None)
    matrices = x if x.ndim > 1 else x[None]

    if asymmetric := zero_points is True:
        parts.check_has_zero_points(format)
        if scales is not None or format.scale == E8M0:
            raise ValueError("zero_points=True picks float scales too, so it cannot go with given or E8M0 scales")
    if zero_points is None or isinstance(zero_points, bool):
        zero_points = None
    elif scales is None:
        raise ValueError("given zero_points need given scales; zero_points=True picks both")
    else:
        zero_points = parts.checked_zero_points(format, x.shape, zero_points, x.device)
    global_scale = parts.checked_global_scale(format, x.shape, global_scale, x.device)
    if global_scale is not None and scales is None and not (format.two_level or asymmetric):
        raise ValueError(f"global_scale needs given scales, or narrow block scales like nvfp4's; got {format}")

    if format.scale is None:
        q = QuantizedTensor(format, matrices.shape, matrices.to(dtype_of(format.element), copy=True))
    else:
        if scales is not None:
            scales, zero_points = (None if t is None else torch.atleast_2d(t) for t in (scales, zero_points))
        how = Quantization(format, rule, rounding, scales, zero_points, global_scale, asymmetric)
        q = backend(x.device).quantize(matrices, how)
    q = reshaped(q, x.shape) if x.ndim == 1 else q
    return q.mT if transposed else q


def _broadcast(name: str, tensor: torch.Tensor, shape: torch.Size, device: torch.device) -> torch.Tensor:
    check_tensor(name, tensor, FLOATS, device)
    if tensor.ndim > len(shape) or any(a not in (1, b) for a, b in zip(tensor.shape[::-1], shape[::-1])):
        raise ValueError(f"{name} must broadcast to shape {list(shape)}, got {list(tensor.shape)}")
    return tensor


def _check_rules(format: Format, rule: str, rounding: str, given: bool) -> None:
    if rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(RULES)}; got {rule!r}")
    if rule != "floor" and (format.scale != E8M0 or given):
        raise ValueError(
            f"rule={rule!r} picks power-of-two scales, so it has no meaning for {'given ones' if given else format}"
        )
    if rounding not in ROUNDINGS:
        raise ValueError(f"rounding must be one of {', '.join(ROUNDINGS)}; got {rounding!r}")
    if rounding != "nearest" and not (isinstance(format.element, Minifloat) and format.element.bits == 4):
        raise ValueError(f"rounding={rounding!r} is defined for FP4 only, got {format}")


@operator(blanks.dequantize)
def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    check_dtype("dtype", dtype, (*FLOATS, torch.float64))
    if q.ndim == 1:
        return dequantize(reshaped(q, (1, len(q))), dtype)[0]
    if q.format.scale is None:
        return q.codes.to(dtype, copy=True)
    values = backend(q.device).dequantize(q.stored, dtype)
    return values.mT if q.transposed else values


def pack(q: QuantizedTensor, sections: int = 1) -> QuantizedTensor:
    """Each of `sections` equal runs of rows will be used on its own, as the gate and up halves are."""
    if q.ndim == 1 or torch.compiler.is_dynamo_compiling():
        return q
    packed = backend(q.device).pack(q.stored, sections)
    return packed.mT if q.transposed else packed
