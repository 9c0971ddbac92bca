"""Launching the product kernel."""

from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from mxtile.gpu import blocks, machine
from mxtile.gpu.blocks import Block
from mxtile.gpu.epilogue import Epilogue
from mxtile.gpu.kernels.product import product
from mxtile.gpu.kernels.records import Job, Operand
from mxtile.gpu.layout import Layout, Order, Output
from mxtile.gpu.operands import Matrices, Target, with_shifts
from mxtile.gpu.pairing import Pairing
from mxtile.gpu.planning import Plan
from mxtile.gpu.staging import Inputs
from mxtile.schedule.resolve import waves
from mxtile.schedule.tiles import Tiling


@dataclass(frozen=True)
class Grid:
    """The fields of a `Tiling` that do not change with the size of the product."""

    tile_m: int
    tile_n: int
    order: int
    band: int
    edge_m: int
    edge_m_size: int
    edge_n: int
    edge_n_size: int
    parts_m: int
    parts_n: int
    align_m: int
    align_n: int


@dataclass(frozen=True)
class Product:
    """All that the kernel knows when it is compiled."""

    pairing: Pairing
    a: Layout
    w: Layout
    block: Block
    stages: int
    order: Order | None
    epilogue: Epilogue
    output: Output
    grid: Grid
    cuts: bool  # some tiles are cut into parts
    splits_k: bool
    one_w_scale: bool  # all the rows of a panel lie in one block
    hopper: bool
    routing: str  # the `direction` of its `Rows`

    @property
    def width(self) -> int:
        return self.block.width(self.epilogue.gated)


class Rows(NamedTuple):
    """Which rows meet which weights: one run of `m`, or those in a table of `runs`.

    In a MoE layer, `routes` says from which tokens they are "gathered", or to which routes they are "scattered".
    """

    m: int
    runs: torch.Tensor | None = None
    direction: str = ""
    routes: torch.Tensor | None = None
    top_k: int = 1


class Results(NamedTuple):
    """`n` columns, in rows that a tiling covers with their padding."""

    target: Target
    n: int
    epilogue: Epilogue
    bias: torch.Tensor | None


def _one_scale(plan: Plan, grid: Grid, w: Layout, epilogue: Epilogue, n: int) -> bool:
    """Whether the rows of each panel share the scale that is applied after a step."""
    if plan.kind.pairing.w_scaling != "step":
        return False
    rows = plan.block.n
    regular = grid.tile_n % rows == 0 and grid.parts_n == grid.edge_n == 1 and plan.width == rows
    return not w.block_rows or (regular and blocks.share_a_scale(w, rows, epilogue, n))


@lru_cache(4096)
def _specialise(
    plan: Plan, t: Tiling, a: Layout, w: Layout, output: Output, epilogue: Epilogue, n: int, routing: str
) -> Product:
    grid = Grid(*(getattr(t, field.name) for field in fields(Grid)))
    return Product(
        plan.kind.pairing,
        a,
        w,
        plan.block,
        blocks.stages(plan.kind, plan.block),
        plan.order,
        epilogue,
        output,
        grid,
        cuts=t.cut > 0,
        splits_k=t.parts_k > 1,
        one_w_scale=_one_scale(plan, grid, w, epilogue, n),
        hopper=plan.kind.machine.capability == 90,
        routing=routing,
    )


def _box(x: Operand, rows: int, plan: Plan) -> Any:
    """A descriptor for Hopper's copy engine, if the block is large enough to need the registers that it frees."""
    matrices, height, length = x.codes.shape
    stacked = x.row_stride >= length and (matrices == 1 or x.matrix_stride == height * x.row_stride)
    if plan.kind.machine.capability < 90 or plan.block.m < 128 or not stacked:
        return None
    return TensorDescriptor(x.codes, [matrices * height, length], [x.row_stride, 1], [rows, plan.block.step])


def _weights(plan: Plan, w: Matrices, epilogue: Epilogue) -> tuple[Operand, int, Any]:
    """As the main loop reads them: the operand, the items in a row, and a descriptor or None."""
    reading = plan.kind.pairing.reading
    if reading == "words":
        return with_shifts(w.operand), w.encoding.element.size(w.columns), None
    if reading == "gather":
        return w.operand, w.columns, None
    operand = w.typed().operand
    consecutive = not epilogue.gated or (plan.block.panels == 2 and not epilogue.adjacent)
    return operand, w.columns, _box(operand, plan.block.n, plan) if consecutive else None


def multiply(plan: Plan, t: Tiling, rows: Rows, a: Inputs, w: Matrices, results: Results) -> None:
    """With routes, the tiles of `t` are only an upper bound."""
    block, ((out, output), n, epilogue, bias) = plan.block, results
    p = _specialise(plan, t, a.layout, w.layout, output, epilogue, n, rows.direction)
    a_box = None if rows.direction == "gathered" else _box(a.operand, block.m, plan)
    weights, w_length, w_box = _weights(plan, w, epilogue)

    held, fills = waves(t)
    partials = arrivals = None
    if held:
        dtype = torch.int32 if p.pairing.integer_totals else torch.float32
        partials = out.codes.new_empty(held * t.parts_k * block.m * block.n, dtype=dtype)
        arrivals = out.codes.new_zeros(held, dtype=torch.int32)
    bias_stride = bias.shape[1] if bias is not None and bias.ndim > 1 else 0
    job = Job(
        a.operand, weights, out, a.length, w_length, t.n, n, bias, bias_stride, rows.runs, rows.routes, rows.top_k,
        partials, arrivals,
    )  # fmt: skip
    options = {"num_warps": block.warps, "num_stages": p.stages, "enable_fp_fusion": True}
    for start, stop, first_cut in fills:
        sizes = rows.m, t.k, t.tiles, t.cut, t.parts_k, t.part_k, start, stop, first_cut, t.workers
        machine.launch(product, min(t.workers, stop - start), out.codes, job, a_box, w_box, *sizes, p, **options)
