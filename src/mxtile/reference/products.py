"""Matrix products and their epilogue."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, cast

import torch

from mxtile.epilogue import Activation, Math
from mxtile.formats import Format
from mxtile.formats.elements import INT8
from mxtile.problems import Finish, Linear, Matmul, Quantization
from mxtile.reference.conversion import as_input, dequantize, elements, quantize, quantize_rows
from mxtile.tensor import QuantizedTensor
from mxtile.tensor.dtypes import FLOAT_FORMATS


def _wide(device: torch.device) -> torch.dtype:
    return torch.float64 if device.type in ("cpu", "cuda") else torch.float32


def values(q: QuantizedTensor, scaled: bool = True) -> torch.Tensor:
    """In the widest float type that the device has."""
    wide = _wide(q.device)
    dense = dequantize(q.stored, wide) if scaled else (elements(q.stored) / (q.format.element.unit or 1)).to(wide)
    return dense.mT if q.transposed else dense


def activate(sums: torch.Tensor, activation: Activation | None) -> torch.Tensor:
    if activation is None:
        return sums
    parts: Any = (sums,)
    if activation.gated:
        parts = (sums[..., 0::2], sums[..., 1::2]) if activation.pairs_adjacent else sums.tensor_split(2, -1)
    return activation.apply(cast(Math, torch), *parts)


def finish(
    sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
) -> torch.Tensor:
    """Sums [M, N] to outputs of a plain type."""
    assert isinstance(how.out, torch.dtype)
    x, bias = sums.to(_wide(sums.device)), how.bias
    if bias is not None and bias.dtype == torch.int32:
        x, bias = x + bias, None
    if row_scales is not None:
        x = x * row_scales.unsqueeze(-1)
    if column_scales is not None:
        x = x * column_scales
    x = activate(x if bias is None else x + bias, how.activation)
    x = x if how.onto is None else x + how.onto
    return x.to(how.out) if how.out == torch.int32 else x.float().to(how.out)


def then_quantize(
    finish: Callable[..., torch.Tensor], quantize: Callable[[torch.Tensor, Quantization], QuantizedTensor]
) -> Callable[..., QuantizedTensor]:
    """A back end's `finish_quantized`, as two of its other operators."""

    def both(
        sums: torch.Tensor, row_scales: torch.Tensor | None, column_scales: torch.Tensor | None, how: Finish
    ) -> QuantizedTensor:
        assert isinstance(how.out, Format)
        floats = finish(sums.flatten(0, -2), row_scales, column_scales, how._replace(out=torch.float32))
        return quantize(floats.unflatten(0, sums.shape[:-1]), Quantization(how.out))

    return both


finish_quantized = then_quantize(finish, quantize)


def _matrix(q: QuantizedTensor, index: int) -> QuantizedTensor:
    return q[tuple(map(int, torch.unravel_index(torch.tensor(index), q.shape[:-2])))] if q.ndim > 2 else q


def _row_scales(q: QuantizedTensor) -> torch.Tensor:
    """Of a matrix whose scales are constant along K: the values of a column of ones."""
    stored, format = q.stored, q.format
    shape = (1, stored.shape[1]) if q.transposed else (stored.shape[0], 1)
    ones = torch.ones(shape, dtype=torch.int8, device=q.device)
    unit, step = Format("int8", INT8, format.block, format.scale), format.element.unit or 1
    return values(QuantizedTensor(unit, shape, ones, stored.scales, None, q.global_scale)).flatten() * step


def _runs(p: Matmul) -> Iterator[tuple[int, slice, slice, int, int]]:
    """(matrix of a, its rows, rows of output, matrix of w, row of bias)"""
    m = p.a.shape[-2]
    if p.batch is not None:
        for i, (a, w, bias) in enumerate(p.batch.tolist()):
            yield a, slice(m), slice(i * m, (i + 1) * m), w, bias
    elif p.ends is None:
        yield from ((i, slice(m), slice(i * m, (i + 1) * m), 0, 0) for i in range(p.rows // m if m else 0))
    else:
        for i, (start, end) in enumerate(pairwise([0, *p.ends])):
            if end > start:
                yield 0, slice(start, end), slice(start, end), i, i


def matmul(p: Matmul) -> torch.Tensor | QuantizedTensor:
    how, a = p.finish, p.a
    dtype = how.out if isinstance(how.out, torch.dtype) else torch.float32
    shape = p.rows, how.columns(p.w.shape[-2])
    out = torch.zeros(shape, dtype=dtype, device=a.device) if how.onto is None else how.onto
    exact, late = dtype == torch.int32, how.bias is not None and how.bias.dtype == torch.int32
    for a_index, rows, out_rows, w_index, bias_row in _runs(p):
        left, right = _matrix(a, a_index), _matrix(p.w, w_index)
        inputs = values(left, not (exact or late))[rows]
        if p.input_format:
            inputs = as_input(inputs.float(), p.input_format, inputs.dtype)
        sums = inputs @ values(right, not (exact or late)).mT
        by_row, by_column = (_row_scales(left)[rows], _row_scales(right)) if late and not exact else (None, None)
        bias = how.bias[bias_row] if how.bias is not None and how.bias.ndim > 1 else how.bias
        onto = None if how.onto is None else out[out_rows]
        out[out_rows] = finish(sums, by_row, by_column, Finish(dtype, bias, how.activation, onto))
    return quantize_rows(out, how.out) if isinstance(how.out, Format) else out


def linear(w: QuantizedTensor, dtype: torch.dtype, biased: bool, input_format: Format | None) -> Linear:
    def run(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1])
        a = QuantizedTensor(FLOAT_FORMATS[dtype], rows.shape, rows)
        return cast(torch.Tensor, matmul(Matmul(a, w, len(rows), Finish(dtype, bias), input_format))).view(
            *x.shape[:-1], -1
        )

    return run
