"""Launching the product kernel."""

from dataclasses import fields
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from mxtile.formats.strips import Encoding
from mxtile.gpu import blocks, machine, planning
from mxtile.gpu.blocks import Kind
from mxtile.gpu.kernels.product import product
from mxtile.gpu.operands import Matrices, with_shifts
from mxtile.gpu.pairing import pair
from mxtile.gpu.records import Block, Epilogue, Grid, Job, Layout, Operand, Output, Product
from mxtile.gpu.staging import Inputs
from mxtile.schedule.resolve import waves
from mxtile.schedule.tiles import Tiling


class Routing(NamedTuple):
    direction: str = ""
    routes: torch.Tensor | None = None
    top_k: int = 1


class Outputs(NamedTuple):
    """`n` columns, in rows that a tiling covers with their padding."""

    operand: Operand
    output: Output
    n: int
    epilogue: Epilogue
    bias: torch.Tensor | None


def kind_of(a: Encoding, w: Matrices, epilogue: Epilogue, most_a_terms: int = 3) -> Kind:
    gpu = machine.describe(w.operand.codes.device)
    pairing = pair(a, w.encoding, w.columns, w.aligned(4), gpu.capability >= 89, most_a_terms)
    tall = pairing.w_scaling != "step" or _in_one_block(w.layout, blocks.PANEL, epilogue, w.rows // 2)
    return Kind(pairing, w.encoding, w.aligned(16) and w.columns % 16 == 0, tall, epilogue.gated, gpu)


def _in_one_block(w: Layout, rows: int, epilogue: Epilogue, n: int) -> bool:
    """Whether each run of this many rows of gate, of up, or of ungated weights has one scale, for `n` outputs."""
    consecutive = not epilogue.gated or (not epilogue.adjacent and n % rows == 0)
    return not w.block_rows or (consecutive and w.block_rows % rows == 0)


def _one_scale(w: Layout, block: Block, grid: Grid, epilogue: Epilogue, n: int) -> bool:
    """Whether each panel is such a run."""
    regular = grid.tile_n % block.n == 0 and grid.parts_n == grid.edge_n == 1 and block.width(epilogue.gated) == block.n
    return not w.block_rows or (regular and _in_one_block(w, block.n, epilogue, n))


@lru_cache(4096)
def _specialise(
    kind: Kind, block: Block, t: Tiling, a: Layout, w: Layout, output: Output, epilogue: Epilogue, n: int, routing: str
) -> Product:
    grid = Grid(*(getattr(t, field.name) for field in fields(Grid)))
    stages = blocks.stages(kind, block)
    one_scale = kind.pairing.w_scaling == "step" and _one_scale(w, block, grid, epilogue, n)
    order = planning.order(kind, block)
    return Product(
        kind.pairing,
        a,
        w,
        block,
        stages,
        order,
        epilogue,
        output,
        grid,
        t.cut > 0,
        t.parts_k > 1,
        one_scale,
        kind.machine.capability == 90,
        routing,
    )


def _box(x: Operand, rows: int, p: Product, capability: int) -> Any:
    """A descriptor for Hopper's copy engine, if the block is large enough to need the registers that it frees."""
    matrices, height, length = x.codes.shape
    stacked = x.row_stride >= length and (matrices == 1 or x.matrix_stride == height * x.row_stride)
    if capability < 90 or p.block.m < 128 or not stacked:
        return None
    return TensorDescriptor(x.codes, [matrices * height, length], [x.row_stride, 1], [rows, p.block.step])


def multiply(
    kind: Kind,
    block: Block,
    t: Tiling,
    m: int,
    a: Inputs,
    w: Matrices,
    out: Outputs,
    runs: torch.Tensor | None = None,
    routing: Routing = Routing(),  # noqa: B008
) -> None:
    """Without `runs` there is one, of `m` rows. With `routing`, the tiles of `t` are only an upper bound."""
    p = _specialise(kind, block, t, a.layout, w.layout, out.output, out.epilogue, out.n, routing.direction)
    codes, reading, capability = out.operand.codes, kind.pairing.reading, kind.machine.capability
    w = w.typed() if reading == "direct" else w._replace(operand=with_shifts(w.operand)) if reading == "words" else w
    a_box = None if routing.direction == "gathered" else _box(a.operand, block.m, p, capability)
    consecutive = reading == "direct" and (not kind.gated or (block.panels == 2 and not out.epilogue.adjacent))
    w_box = _box(w.operand, block.n, p, capability) if consecutive else None

    held, fills = waves(t)
    partials = arrivals = None
    if held:
        dtype = torch.int32 if kind.pairing.integer_totals else torch.float32
        partials = codes.new_empty(held * t.parts_k * block.m * block.n, dtype=dtype)
        arrivals = codes.new_zeros(held, dtype=torch.int32)
    w_length = w.encoding.element.size(w.columns) if reading == "words" else w.columns
    bias_stride = out.bias.shape[1] if out.bias is not None and out.bias.ndim > 1 else 0
    job = Job(
        a.operand, w.operand, out.operand, a.length, w_length, t.n, out.n, out.bias, bias_stride, runs,
        routing.routes, routing.top_k, partials, arrivals,
    )  # fmt: skip
    options = {"num_warps": block.warps, "num_stages": p.stages, "enable_fp_fusion": True}
    for start, stop, first_cut in fills:
        sizes = m, t.k, t.tiles, t.cut, t.parts_k, t.part_k, start, stop, first_cut, t.workers
        machine.launch(product, min(t.workers, stop - start), codes, job, a_box, w_box, *sizes, p, **options)
