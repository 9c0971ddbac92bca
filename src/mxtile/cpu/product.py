"""Assembles a product from its parts: a pairing, a main loop, an epilogue, and the conversions on either side."""

from functools import cache
from typing import NamedTuple

import torch

from mxtile.cpu import machine, operands
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.compiler import kernel
from mxtile.cpu.jobs import BUFFER_BYTES, MAX_ROWS, PANEL_BYTES, Conversion, Product
from mxtile.cpu.kernels.finish import Epilogue, finish
from mxtile.cpu.kernels.mainloop import multiply
from mxtile.cpu.kernels.pack import pack
from mxtile.cpu.kernels.pairing import Pairing
from mxtile.cpu.kernels.quantize import dequantize, quantize
from mxtile.cpu.kernels.stage import stage
from mxtile.cpu.operands import NO_ROWS, Owners
from mxtile.cpu.records import GROUP, PANEL, TILE
from mxtile.epilogue import Activation
from mxtile.formats.elements import FP32, INT32, Element
from mxtile.formats.strips import LINE, STRIP, Encoding, ceil_div, round_up
from mxtile.reference import codes, scales
from mxtile.tensor import PackedTensor, QuantizedTensor
from mxtile.tensor.parts import row_factors

NO_CONVERSION = Conversion(0, 0, 0, 0)


@cache
def conversion(isa: Isa, source: Encoding, target: Encoding, pairing: Pairing | None) -> Conversion:
    """Quantize rows if the encodings differ, then stage them if there is a pairing."""
    step = 0
    if source != target:
        step = (
            kernel(quantize, isa, source.element, target, "floor", "nearest", target.global_scale)
            if target.scale
            else kernel(dequantize, isa, source, target.element)
        )
    whole_rows = bool(target.scale) and (target.global_scale or not target.block or GROUP % target.block > 0)
    whole_rows |= bool(pairing and pairing.a_normalised)
    return Conversion(step, kernel(stage, isa, pairing) if pairing else 0, target.block, int(whole_rows))


class Blocking(NamedTuple):
    rows: int  # the most in a work item
    k_block: int
    k_chunk: int


@cache
def blocking(isa: Isa, pairing: Pairing, k: int) -> Blocking:
    """A chunk of decoded weights takes part of the first cache, and a block of staged rows part of the second.

    The block's length depends on neither the rows nor the threads, since unpacked weights fold block by block.
    """
    per_group = 4 * PANEL * (GROUP // pairing.core.depth + 2 * GROUP // pairing.step())
    k_chunk = GROUP * max(1, min(machine.cache_bytes(1) * 3 // 4, BUFFER_BYTES) // per_group)
    longest = 4096 // pairing.value_bytes
    while _scratch_strip(pairing.b, longest)[-1] * (PANEL // STRIP) > PANEL_BYTES:
        longest //= 2
    k_block = round_up(ceil_div(k, ceil_div(k, longest)), GROUP)
    rows = machine.cache_bytes(2) // 2 // (k_block // GROUP * pairing.group_bytes + 4 * TILE)
    return Blocking(max(1, min(rows, MAX_ROWS) // isa.tile[0]) * isa.tile[0], k_block, k_chunk)


def _scratch_strip(encoding: Encoding, k_block: int) -> tuple[int, int, int]:
    """Where the planes of one block of K end. A block may start and end inside a line of scales."""
    first, second, third = encoding.planes(k_block)
    return first, first + second + 2 * LINE, first + second + third + 4 * LINE


def sections_for(rows: int, activation: Activation | None) -> int:
    """How many runs of a matrix's rows must each start a strip."""
    return 2 if _halves(activation) == 2 and rows // 2 % STRIP else 1


def _halves(activation: Activation | None) -> int:
    return activation.halves if activation else 1


def usable(w: QuantizedTensor, activation: Activation | None) -> QuantizedTensor:
    """Weights [..., N, K] in a layout that the main loop reads."""
    if isinstance(w, PackedTensor) and (w.transposed or w.sections != sections_for(w.shape[-2], activation)):
        w = w.unpack()
    if w.transposed and w.global_scale is not None and w.global_scale.ndim == w.ndim - 1:
        return flattened_scales(w.stored).mT  # it varies along K
    return w


def flattened_scales(q: QuantizedTensor) -> QuantizedTensor:
    """The same values with float32 scales for each row, and no global scale."""
    format, shape = q.format, q.shape
    assert format.scale and q.global_scale is not None
    tall = type(format)(format.name, format.element, (format.block[0], 1), FP32)
    grid = torch.Size((*shape[:-1], q.scales.shape[-1]))
    merged = (
        scales.per_value(tall, codes.decode(format.scale, q.scales), grid)
        * row_factors(q.global_scale, shape)[..., None]
    )
    zeros = None if q.zero_points is None else scales.per_value(tall, q.zero_points, grid).expand(grid)
    return QuantizedTensor(
        type(format)(format.name, format.element, (1, format.block[1]), FP32), shape, q.codes, merged, zeros
    )


def _column_factors(w: QuantizedTensor, pairing: Pairing) -> torch.Tensor | None:
    """Whatever multiplies each output column and is not applied in the main loop."""
    encoding, factors = pairing.b, None
    if encoding.scale and pairing.dots and not encoding.block:
        stored = w.stored
        by_block = stored.scales if encoding.scale == FP32 else codes.decode(encoding.scale, stored.scales)
        by_column = scales.per_value(w.format, by_block, stored.shape).select(-2 if w.transposed else -1, 0)
        factors = by_column if pairing.unit(encoding) == 1 else by_column * pairing.unit(encoding)
    if encoding.global_scale:
        assert w.global_scale is not None
        overall = row_factors(w.global_scale, w.shape)
        factors = overall if factors is None else factors * overall
    return None if factors is None else factors.expand(w.shape[:-1])


def weights_record(
    isa: Isa, w: QuantizedTensor, encoding: Encoding, halves: int, k_block: int, owners: Owners
) -> Product:
    """The part of a product that says where the weights are."""
    height, k = w.shape[-2:]
    strips = folds = packer = 0
    source = NO_ROWS
    if isinstance(w, PackedTensor):
        strips, folds = operands.address(w.strips, owners), operands.address(w.folds, owners)
        scales_at, size, zeros = encoding.planes(k)
        zeros_at, strip_bytes = scales_at + size, w.strips.shape[-1]
    else:
        packer = kernel(pack, isa, encoding, w.stored.encoding if w.transposed else None)
        source = operands.rows_of(w.stored, owners)
        scales_at, zeros_at, strip_bytes = _scratch_strip(encoding, k_block)
    return Product(
        0, 0, packer, 0, k, k_block, 0, height, halves, 1, 0, 0,
        strips, folds, halves * ceil_div(height // halves, STRIP), strip_bytes, scales_at, zeros_at,
        encoding.element.bits, encoding.scale.bits if encoding.scale else 0, encoding.block, int(w.transposed), source, NO_CONVERSION,
    )  # fmt: skip


def build(
    isa: Isa,
    pairing: Pairing,
    w: QuantizedTensor,
    out: Element,
    bias: Element | None,
    activation: Activation | None,
    output: Conversion,
    owners: Owners,
    accumulate: bool = False,
) -> Product:
    """`out` is what the epilogue writes, before the `output` conversion."""
    blocks, factors = blocking(isa, pairing, w.shape[-1]), _column_factors(w, pairing)
    totals = INT32 if pairing.exact else FP32
    epilogue = Epilogue(totals, out, pairing.row_factors, factors is not None, bias, activation, accumulate)
    general = kernel(multiply, isa, pairing, False)
    return weights_record(isa, w, pairing.b, _halves(activation), blocks.k_block, owners)._replace(
        multiply=general,
        multiply_folded=kernel(multiply, isa, pairing, True) if pairing.folds else general,
        finish=kernel(finish, isa, epilogue),
        k_chunk=blocks.k_chunk,
        adjacent=2 if activation and activation.pairs_adjacent else 1,
        column_factors=operands.address(factors, owners),
        out_size=out.size(1),
        output=output,
    )
