"""A product's inputs, in the form that its tensor cores read."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from mxtile.formats import Format
from mxtile.formats.elements import FP32, INT8
from mxtile.formats.strips import round_up
from mxtile.gpu import machine, operands
from mxtile.gpu.kernels.records import Operand
from mxtile.gpu.layout import Layout, Order, Output, number
from mxtile.gpu.operands import Matrices, Target
from mxtile.gpu.pairing import Pairing
from mxtile.gpu.passes import Pass, make_pass
from mxtile.gpu.planning import Plan
from mxtile.schedule.tiles import count
from mxtile.tensor.dtypes import dtype_of

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.int8, "fp8": torch.uint8}


class Inputs(NamedTuple):
    """What a product reads."""

    operand: Operand
    layout: Layout
    length: int  # of a row, with its padding


def _when_staged(layout: Layout, pairing: Pairing) -> Layout:
    """With the part of each scale that staging may multiply in."""
    return replace(layout, part="exponent") if pairing.early_exponents else layout


def _when_read(layout: Layout) -> Layout:
    """With the part that is then left to the product."""
    return replace(layout, part="mantissa") if layout.part == "exponent" else layout


@cache
def _output(format: Format | None, k: int, pairing: Pairing, order: Order | None) -> Output:
    layout = Layout(number(format.element if format else FP32))
    if format and format.scale:
        block = operands.row_encoding(format, k).block
        layout = _when_staged(Layout(layout.element, number(format.scale), 1, block), pairing)
    two_level, folded = bool(format and format.two_level), pairing.a_scaling == "before" or pairing.early_exponents
    return Output(layout, own_factors=two_level, staged=pairing.dot, folded=folded, terms=pairing.a_terms, order=order)


def allocate(
    plan: Plan, format: Format | None, shape: tuple[int, int, int], device: torch.device
) -> tuple[Target, Inputs]:
    """Room for a stack of rows that are quantized to `format` on their way in: as it is written, and as it is read."""
    matrices, rows, k = shape
    output = _output(format, k, plan.kind.pairing, plan.order)
    length = round_up(k, output.padding)
    machine.check_size("the length of a row, once split into bfloat16 terms,", output.terms * length)
    values = torch.empty(matrices, rows, output.terms * length, dtype=_DTYPES[output.staged], device=device)
    written = operands.of_stack(values)
    if format and format.scale:
        blocks = count(k, output.layout.block or k)
        scales = torch.empty(matrices, rows, blocks, dtype=dtype_of(format.scale), device=device)
        written = operands.with_scales(written, operands.raw(scales, format.scale))
        written = written._replace(table=operands.table(format.element, device))
    if output.own_factors:
        factors = torch.empty(matrices, rows, dtype=torch.float32, device=device)
        written = written._replace(factors=factors, factor_stride=rows if matrices > 1 else 0)
    read = written
    if format and output.staged == "fp8":
        read = written._replace(codes=values.view(dtype_of(format.element)))
    return Target(written, output), Inputs(read, _when_read(output.layout), length)


def stage(plan: Plan, a: Matrices, format: Format | None) -> tuple[Inputs, Pass]:
    """The inputs, and the pass that must run first. Those that are in that form already are left where they are."""
    x, pairing = a.operand, plan.kind.pairing
    if format and not format.scale and format.element == a.encoding.element:
        format = None
    native = pairing.dot == "fp8" or (x.codes.dtype == _DTYPES[pairing.dot] and x.zeros is None)
    if native and a.tidy and not format and not plan.order:
        return Inputs(a.typed().operand, a.layout, a.columns), Pass()

    target, inputs = allocate(plan, format, (a.stacked, a.rows, a.columns), x.codes.device)
    if format:
        return inputs, make_pass(a, target)
    # Only the codes move. The scales that the pass does not multiply in are read where they are.
    out, layout = target.operand, _when_staged(a.layout, pairing)
    moved = x._replace(codes=out.codes, matrix_stride=out.matrix_stride, row_stride=out.row_stride, column_stride=1)
    source = a._replace(layout=layout)
    if pairing.dot == "fp8":
        # These codes stay as they are, so the pass copies them as if they were integers.
        moved = moved._replace(codes=out.codes.view(dtype_of(a.encoding.element)))
        source = a._replace(layout=Layout(number(INT8)))
        target = target._replace(operand=out._replace(codes=out.codes.view(torch.int8)))
    staging = make_pass(source, target, scaled=target.output.folded, factored=False)
    return Inputs(moved, _when_read(layout), inputs.length), staging
