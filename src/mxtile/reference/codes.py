"""Values to codes and back, by searching each element type's list of values."""

import math
from functools import cache

import torch

from mxtile.formats.elements import Element, Integer, Minifloat, Plain, Tapered


@cache
def _magnitudes(element: Element) -> tuple[tuple[float, ...], tuple[int, ...]]:
    """The finite values from zero up, and their codes."""
    half = 1 << element.sign_bit if isinstance(element, Minifloat) else 128
    values, codes = zip(*sorted((v, code) for code, v in enumerate(element.values[:half]) if math.isfinite(v)))
    return values, codes


def decode(element: Element, codes: torch.Tensor) -> torch.Tensor:
    """float32 values of codes held one to an item."""
    if isinstance(element, Plain):
        return codes.float()
    return torch.tensor(element.values, dtype=torch.float32, device=codes.device)[codes.view(torch.uint8).int()]


def encode(
    element: Element, x: torch.Tensor, rounding: str = "nearest", zero_points: torch.Tensor | int = 0
) -> torch.Tensor:
    """uint8 codes, one to a byte. Saturates, and NaN gives 0."""
    x = torch.where(x.isnan(), 0.0, x)
    if isinstance(element, Integer):
        steps = ((x / element.step).round() + zero_points).clamp(element.lowest, element.max / element.step)
        return steps.to(torch.int8).view(torch.uint8) & (1 << element.bits) - 1
    values, codes = _magnitudes(element)
    grid, magnitude = torch.tensor(values, dtype=torch.float32, device=x.device), x.abs().contiguous()
    below = torch.bucketize(magnitude, grid[1:-1], right=True, out_int32=True)
    midpoint = ((grid[:-1] + grid[1:]) / 2)[below]
    if rounding == "floor":
        up = (magnitude >= grid[below + 1]) | (x < 0) & (magnitude > grid[below])
    elif rounding == "away" or isinstance(element, Tapered):
        up = magnitude >= midpoint
    else:
        up = (magnitude > midpoint) | (magnitude == midpoint) & (below % 2 == 1)
    result = torch.tensor(codes, dtype=torch.uint8, device=x.device)[below + up]
    if isinstance(element, Minifloat):
        return result | x.signbit().to(torch.uint8) << element.sign_bit
    return result | (x.signbit() & (result != 0)).to(torch.uint8) << 7
