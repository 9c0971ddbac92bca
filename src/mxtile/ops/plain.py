"""When a product of plain floats goes to PyTorch instead."""

import torch

from mxtile.tensor.dtypes import FLOATS


def torch_wins(a: torch.Tensor, b: torch.Tensor, out_dtype: torch.dtype | None) -> bool:
    """Operands that do not fit each other stay here too, for the error."""
    if a.dtype not in FLOATS or b.dtype != a.dtype or out_dtype not in (None, a.dtype) or a.device != b.device:
        return False
    if (
        a.ndim < 1
        or b.ndim < 1
        or a.shape[-1] != b.shape[-min(2, b.ndim)]
        or torch.strided != a.layout
        or torch.strided != b.layout
    ):
        return False
    if b.ndim > 2 and any(x != y and 1 not in (x, y) for x, y in zip(a.shape[-3::-1], b.shape[-3::-1])):
        return False
    return not a.is_cpu or not _ours_is_faster(a, b)


def _ours_is_faster(a: torch.Tensor, b: torch.Tensor) -> bool:
    return b.ndim == 2 and a.shape[-1] >= 1 << 16
