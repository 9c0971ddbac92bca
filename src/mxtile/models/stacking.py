"""Quantized matrices that checkpoints store apart and the kernels take together: gate and up, and the experts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import gcd

import torch

from mxtile.formats import Format
from mxtile.ops.operands import Operand
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import bits
from mxtile.tensor.parts import row_factors


def _combined(
    pieces: Sequence[QuantizedTensor],
    shape: Sequence[int],
    combine: Callable[[list[torch.Tensor]], torch.Tensor],
    global_scale: torch.Tensor | None,
) -> QuantizedTensor:
    def plane(name: str) -> torch.Tensor | None:
        tensors = [getattr(piece, name) for piece in pieces]
        return None if tensors[0] is None else combine([bits(t) for t in tensors]).view(tensors[0].dtype)

    codes = plane("codes")
    assert codes is not None
    return QuantizedTensor(pieces[0].format, shape, codes, plane("scales"), plane("zero_points"), global_scale)


def _with_height(q: QuantizedTensor, height: int | None) -> QuantizedTensor:
    """Scales repeated for shorter blocks, or such repeats dropped again."""
    if q.format.block[0] == height:
        return q
    rows = torch.arange(0, q.shape[-2], height or q.shape[-2], device=q.device) // q.format.extent(*q.shape[-2:])[0]
    scales, zeros = (t if t is None else bits(t)[..., rows, :].view(t.dtype) for t in (q.scales, q.zero_points))
    return QuantizedTensor(
        replace(q.format, block=(height, q.format.block[1])), q.shape, q.codes, scales, zeros, q.global_scale
    )


def _half(index: int, rows: int, interleaved: bool) -> slice:
    return slice(index, None, 2) if interleaved else slice(index * rows // 2, (index + 1) * rows // 2)


def join(halves: Sequence[Operand], interleaved: bool) -> Operand:
    """The rows of two matrices [..., N, K] in one. No block of the result has rows from both."""

    def rows_of(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.stack(list(tensors), -2 if interleaved else -3).flatten(-3, -2)

    first, second = halves
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return rows_of([first, second])
    assert isinstance(first, QuantizedTensor) and isinstance(second, QuantizedTensor)
    *leading, rows, columns = first.shape
    height, scale = 1 if interleaved else gcd(rows, first.format.extent(rows, columns)[0]), None
    if first.global_scale is not None and second.global_scale is not None:
        scale = torch.stack([first.global_scale.expand(leading), second.global_scale.expand(leading)], -1)
        scale = scale.tile(rows) if interleaved else scale
    pieces = [_with_height(half, height) for half in (first, second)]
    return _combined(pieces, (*leading, 2 * rows, columns), rows_of, scale)


def split(whole: Operand, interleaved: bool, format: Format | None = None) -> list[Operand]:
    """The inverse of `join`, for halves that had this format."""
    *leading, rows, columns = whole.shape
    runs = [_half(index, rows, interleaved) for index in (0, 1)]
    if isinstance(whole, torch.Tensor):
        return [whole[..., run, :] for run in runs]
    assert format is not None
    by_row = _with_height(whole.unpack(), 1)
    scales = None if whole.global_scale is None else row_factors(whole.global_scale, whole.shape)

    def half(run: slice) -> QuantizedTensor:
        scale = None if scales is None else scales[..., run.start]
        return _combined([by_row], (*leading, rows // 2, columns), lambda t: t[0][..., run, :], scale)

    return [_with_height(half(run), format.block[0]) for run in runs]


def stack(matrices: Sequence[Operand]) -> Operand:
    """Matrices of one format, along a new first axis."""
    quantized = [matrix for matrix in matrices if isinstance(matrix, QuantizedTensor)]
    if not quantized:
        return torch.stack(list(matrices))  # type: ignore[arg-type]
    scales = [q.global_scale for q in quantized if q.global_scale is not None]
    scale = torch.stack(scales) if scales else None
    return _combined(quantized, (len(quantized), *quantized[0].shape), torch.stack, scale)
