"""When a product of plain floats goes to PyTorch instead."""

from functools import cache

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
    """Only where PyTorch has no good kernel for the job, so that the choice holds on machines nobody has timed."""
    if b.ndim != 2 or b.numel() < 1 << 20 or not a.numel():
        return False
    if torch.is_grad_enabled() and (a.requires_grad or b.requires_grad):
        return False
    rows = a.numel() // len(b)
    if rows * b.shape[1] <= 1024 and len(b) >= 1 << 16:
        return True  # it does not split K between threads
    return b.stride(0) == 1 and rows > 1 and not _has_library_kernel(a.dtype)


@cache
def _has_library_kernel(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        from mxtile.cpu import machine

        return not machine.name().endswith(("znver4", "znver5"))  # MKL does not use their AVX-512
    native = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return not torch.backends.mkldnn.is_available() or getattr(torch.ops.mkldnn, native)()
