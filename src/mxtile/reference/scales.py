"""Choosing each block's scale. Tensors here have at least two axes."""

import torch
import torch.nn.functional as F

from mxtile.formats import Format
from mxtile.formats.elements import E8M0, Integer, Minifloat
from mxtile.problems import Quantization
from mxtile.reference import codes
from mxtile.tensor.dtypes import bits, dtype_of
from mxtile.tensor.parts import row_factors


def blocks(format: Format, x: torch.Tensor) -> torch.Tensor:
    """[..., block row, row, block column, column], with short blocks filled with zeros."""
    (height, width), (down, across) = format.extent(*x.shape[-2:]), format.grid(*x.shape[-2:])
    padding = 0, across * width - x.shape[-1], 0, down * height - x.shape[-2]
    return (F.pad(x, padding) if any(padding) else x).unflatten(-1, (across, width)).unflatten(-3, (down, height))


def per_value(format: Format, per_block: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Repeat each block's item over its values, as far as broadcasting does not."""
    for axis, size in zip((-2, -1), format.extent(*shape[-2:])):
        if size > 1 and per_block.shape[axis] > 1:
            per_block = per_block.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return per_block


def _range(format: Format, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's least and greatest value, widened to hold zero."""
    tiles = blocks(format, x)
    return tiles.amin((-3, -1)).float().clamp(max=0), tiles.amax((-3, -1)).float().clamp(min=0)


def _over(x: torch.Tensor, divisor: float) -> torch.Tensor:
    """True division; by a Python number, some devices multiply by the reciprocal."""
    return x / torch.tensor(divisor, dtype=torch.float32, device=x.device)


def divisor(scale: torch.Tensor) -> torch.Tensor:
    """A zero scale gives zero codes."""
    return torch.where(scale == 0, torch.inf, scale)


def _row_amax(x: torch.Tensor) -> torch.Tensor:
    return torch.maximum(x.amax(-1), -x.amin(-1)) if x.shape[-1] else x.sum(-1)


def global_scale(format: Format, x: torch.Tensor, by_row: bool = False) -> torch.Tensor:
    """The float32 scale that brings each matrix's (or row's) largest block scale to the top of its type."""
    assert format.scale
    amax = _row_amax(x)
    if not x.is_cpu or not amax.isfinite().all():  # elsewhere, asking would make the host wait
        amax = _row_amax(x.nan_to_num(0.0, 0.0, 0.0))
    amax = F.pad(amax, (0, 0 if by_row else 1)).float()
    scale = _over(amax if by_row else amax.amax(-1), format.element.max * format.scale.max)
    return torch.where(scale > 0, scale, 1.0)


def settled(x: torch.Tensor, how: Quantization) -> Quantization:
    """With any zero points and global scale that it asks for, as if they had been given."""
    if how.asymmetric:
        scales, zero_points = _asymmetric(how.format, x)
        return how._replace(scales=scales, zero_points=zero_points, asymmetric=False)
    return how._replace(global_scale=global_scale(how.format, x)) if how.lacks_global_scale else how


def choose(x: torch.Tensor, how: Quantization) -> torch.Tensor:
    """The scales to store: those given or those the rule picks, and NaN for a block that is not finite."""
    format = how.format
    assert format.scale
    low, high = _range(format, x)
    amax = torch.maximum(high, -low).abs()
    if how.scales is not None:
        chosen = bits(how.scales)
    elif format.scale == E8M0:
        chosen = _exponents(x, amax, how).to(torch.uint8)
    elif isinstance(format.scale, Minifloat):
        assert how.global_scale is not None
        factors = row_factors(how.global_scale, x.shape)[..., :: format.extent(*x.shape[-2:])[0], None]
        chosen = codes.encode(format.scale, _over(amax, format.element.max) / factors)
    else:
        chosen = bits(_narrowed(_over(amax, format.element.max), dtype_of(format.scale)))
    nan = torch.tensor(torch.nan, dtype=torch.float32, device=x.device).to(dtype_of(format.scale))
    return torch.where(amax.isfinite(), chosen, bits(nan)).view(dtype_of(format.scale))


def _narrowed(scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return scale.clamp(max=torch.finfo(dtype).max).to(dtype)


def _asymmetric(format: Format, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and zero points that spread each block's range over all the codes."""
    element = format.element
    assert isinstance(element, Integer) and format.scale
    low, high = _range(format, x)
    steps = element.max - element.lowest
    scales = _narrowed((_over(high, steps) - _over(low, steps)).abs(), dtype_of(format.scale))
    zero_points = (element.lowest - (low / divisor(scales.float())).round()).nan_to_num(0.0)
    return scales, zero_points.clamp(element.lowest, element.max).to(torch.int8)


def inverse(exponents: torch.Tensor) -> torch.Tensor:
    return codes.decode(E8M0, (254 - exponents).to(torch.uint8))


def _exponents(x: torch.Tensor, amax: torch.Tensor, how: Quantization) -> torch.Tensor:
    element = how.format.element
    floor = ((amax.view(torch.int32) >> 23) - element.max_exponent).clamp(0, 254)
    above = (floor + 1).clamp(max=254)
    if how.rule == "floor":
        return floor
    if how.rule == "ceil":
        return torch.where(amax * inverse(floor) > element.max, above, floor)
    tiles = blocks(how.format, x).float()

    def squared_error(exponents: torch.Tensor) -> torch.Tensor:
        """In fixed point, so that the order of the sum cannot make back ends disagree."""
        scaled = tiles * inverse(exponents)[..., :, None, :, None]
        weight = inverse(127 - 20 + element.max_exponent + floor - exponents)[..., :, None, :, None]
        error = (scaled - codes.decode(element, codes.encode(element, scaled, how.rounding))) * weight
        return (error * error).long().sum((-3, -1))

    best, least = floor, squared_error(floor)
    for exponents in (above, (floor - 1).clamp(min=0)):
        error = squared_error(exponents)
        best, least = torch.where(error < least, exponents, best), torch.minimum(error, least)
    return best
