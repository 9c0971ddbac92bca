"""Passes over rows, and a product's inputs in the form that its tensor cores read."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from mxtile.formats import Format
from mxtile.formats.elements import FP32, INT8
from mxtile.formats.strips import round_up
from mxtile.gpu import machine, operands
from mxtile.gpu.kernels.rows import convert
from mxtile.gpu.operands import Matrices
from mxtile.gpu.records import Conversion, Layout, Operand, Order, Output, Pairing, number
from mxtile.schedule.tiles import count
from mxtile.tensor.dtypes import dtype_of

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8, "fp8": torch.uint8}
_VALUES = 2048  # in a tile of a pass


class Pass(NamedTuple):
    """The arguments of `kernels.rows.convert`."""

    source: Operand
    out: Operand
    m: int
    n: int
    length: int
    conversion: Conversion | None

    def programs(self, matrices: int = 1) -> int:
        if (c := self.conversion) is None:
            return 0
        return matrices * count(self.m, c.rows) * (1 if c.whole_rows else count(self.length, c.columns))

    def run(self, matrices: int = 1) -> None:
        machine.launch(convert, self.programs(matrices), self.out.codes, *self)


@cache
def _conversion(source: Layout, scaled: bool, factored: bool, output: Output, times: int) -> Conversion:
    narrow = Conversion(source, scaled, factored, output, times * _VALUES // 256, 256)
    # A program that walks along whole rows takes fewer of them, in longer strides.
    return replace(narrow, rows=times * _VALUES // 1024, columns=1024) if narrow.whole_rows else narrow


def make_pass(source: Matrices, out: Operand, output: Output, scaled: bool = True, factored: bool = True) -> Pass:
    times = machine.pass_rows(out.codes.device, source.rows)
    conversion = _conversion(source.layout, scaled, factored, output, times)
    return Pass(source.operand, out, source.rows, source.columns, round_up(source.columns, output.padding), conversion)


def _exponents(layout: Layout, pairing: Pairing) -> Layout:
    """As staging sees the scales."""
    return replace(layout, part="exponent") if pairing.early_exponents else layout


def _rest(layout: Layout) -> Layout:
    """As the product then does."""
    return replace(layout, part="mantissa") if layout.part == "exponent" else layout


@cache
def staged_output(format: Format | None, k: int, pairing: Pairing, order: Order | None) -> Output:
    """How rows of `k` values are written for a product to read, after being quantized to `format`."""
    layout = Layout(number(format.element if format else FP32))
    if format and format.scale:
        block = operands.row_encoding(format, k).block
        layout = Layout(layout.element, number(format.scale), 1, block)
        layout = _exponents(layout, pairing)
    two_level, folded = bool(format and format.two_level), pairing.a_scaling == "before" or pairing.early_exponents
    return Output(layout, own_factors=two_level, staged=pairing.dot, folded=folded, terms=pairing.a_terms, order=order)


def allocate(output: Output, format: Format | None, shape: tuple[int, int, int], device: torch.device) -> Operand:
    """For a stack of staged rows."""
    matrices, rows, k = shape
    length = round_up(k, output.padding)
    values = torch.empty(matrices, rows, output.terms * length, dtype=_DTYPES[output.staged], device=device)
    operand = Operand(values, *operands.strides(values))
    if format and format.scale:
        blocks = count(k, output.layout.block or k)
        scales = torch.empty(matrices, rows, blocks, dtype=dtype_of(format.scale), device=device)
        operand = operands.with_scales(operand, operands.raw(scales, format.scale))
        operand = operand._replace(table=operands.table(format.element, device))
    if output.own_factors:
        factors = torch.empty(matrices, rows, dtype=torch.float32, device=device)
        operand = operand._replace(factors=factors, factor_stride=rows if matrices > 1 else 0)
    return operand


class Inputs(NamedTuple):
    """What a product reads, once `staging` has run."""

    operand: Operand
    layout: Layout
    length: int
    staging: Pass


def written(out: Operand, output: Output, format: Format | None, staging: Pass) -> Inputs:
    """Rows that are staged into `out`."""
    if output.staged == "fp8":
        assert format
        out = out._replace(codes=out.codes.view(dtype_of(format.element)))
    return Inputs(out, _rest(output.layout), staging.length, staging)


def stage(a: Matrices, format: Format | None, pairing: Pairing, order: Order | None) -> Inputs:
    """Inputs that are in that form already are left where they are."""
    x, element, device = a.operand, a.encoding.element, a.operand.codes.device
    if format and not format.scale and format.element == element:
        format = None
    native = pairing.dot == "fp8" or (x.codes.dtype == _DTYPES[pairing.dot] and x.zeros is None)
    if native and not format and not order and a.aligned(16) and a.columns % 16 == 0:
        return Inputs(a.typed().operand, a.layout, a.columns, Pass(x, x, 0, 0, 0, None))

    output = staged_output(format, a.columns, pairing, order)
    out = allocate(output, format, (a.stacked, a.rows, a.columns), device)
    if format:
        return written(out, output, format, make_pass(a, out, output))
    # Scales that the pass does not multiply in are read where they are.
    kept = x._replace(codes=out.codes, matrix_stride=out.matrix_stride, row_stride=out.row_stride, column_stride=1)
    a = a._replace(layout=_exponents(a.layout, pairing))
    layout = _rest(a.layout)
    if pairing.dot == "fp8":
        kept = kept._replace(codes=out.codes.view(dtype_of(element)))
        a, out = a._replace(layout=Layout(number(INT8))), out._replace(codes=out.codes.view(torch.int8))
    staging = make_pass(a, out, output, scaled=output.folded, factored=False)
    return Inputs(kept, layout, staging.length, staging)
