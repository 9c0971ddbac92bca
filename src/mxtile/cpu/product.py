"""Assembles a product from its parts: a pairing, a main loop, an epilogue, and the conversions on either side."""

from functools import cache, lru_cache
from itertools import accumulate

import torch

from mxtile.cpu import machine, operands
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.compiler import kernel
from mxtile.cpu.jobs import BUFFER_BYTES, MAX_ROWS, PANEL_BYTES, Blocking, Conversion, Product
from mxtile.cpu.kernels.dequantize import dequantize
from mxtile.cpu.kernels.finish import Epilogue, finish
from mxtile.cpu.kernels.mainloop import multiply
from mxtile.cpu.kernels.massive import add_massive, stage_auto
from mxtile.cpu.kernels.pack import pack
from mxtile.cpu.kernels.pairing import Pairing
from mxtile.cpu.kernels.quantize import Recipe, quantize
from mxtile.cpu.kernels.row_major import multiply_row_major
from mxtile.cpu.kernels.stage import stage
from mxtile.cpu.memory import Record
from mxtile.cpu.operands import NO_ROWS, Owners
from mxtile.cpu.records import GROUP, PANEL, TILE
from mxtile.epilogue import Activation
from mxtile.formats.elements import FP32, INT32, Element
from mxtile.formats.strips import LINE, STRIP, Encoding, ceil_div, round_up
from mxtile.reference import codes, scales
from mxtile.schedule.options import Device
from mxtile.tensor import PackedTensor, QuantizedTensor
from mxtile.tensor.parts import row_factors

_SHORTEST_ROW_MAJOR = 512
_ROW_MAJOR_BLOCK = 2048  # values of K. Shorter runs of each row come from memory more slowly
NO_CONVERSION = Conversion(quantize=0, stage=0, block=0, whole_rows=0, k=0)


@cache
def _converter(isa: Isa, source: Encoding, target: Encoding) -> int:
    if source == target:
        return 0
    if target.scale:
        return kernel(quantize, isa, source.element, target, Recipe(row_global=target.global_scale))
    return kernel(dequantize, isa, source, target.element)


def conversion(isa: Isa, source: Encoding, target: Encoding, pairing: Pairing | None, k: int) -> Conversion:
    """Quantize rows of length `k` if the encodings differ, then stage them if there is a pairing."""
    if target.massive:
        return NO_CONVERSION._replace(stage=kernel(stage_auto, isa, source.element, pairing), k=k)
    whole_rows = bool(target.scale) and (target.global_scale or not target.block or GROUP % target.block > 0)
    whole_rows |= bool(pairing and pairing.a_normalised)
    return Conversion(
        quantize=_converter(isa, source, target),
        stage=kernel(stage, isa, pairing) if pairing else 0,
        block=target.block,
        whole_rows=int(whole_rows),
        k=k,
    )


def _rows_in_cache(pairing: Pairing, values: int) -> int:
    """Return how many staged rows of this length fit part of the second cache, with their totals."""
    return machine.cache_bytes(2) * 3 // 4 // (values // GROUP * pairing.group_bytes + 4 * TILE)


@lru_cache(4096)
def blocking(pairing: Pairing, k: int, packed: bool) -> Blocking:
    """A chunk of decoded weights takes part of the first cache, and a block of staged rows part of the second."""
    per_group = 4 * PANEL * (GROUP // pairing.core.depth + 2 * GROUP // pairing.step())
    chunk = GROUP * max(1, min(machine.cache_bytes(1) * 3 // 4, BUFFER_BYTES) // per_group)
    short_chunk = min(chunk, max(GROUP, 1024 // pairing.b.element.bits))

    def even(longest: int) -> int:
        while not packed and _scratch_strip(pairing.b, longest)[-1] * (PANEL // STRIP) > PANEL_BYTES:
            longest //= 2
        return round_up(ceil_div(k, ceil_div(k, longest)), GROUP)

    block, long_block = even(2048 // pairing.value_bytes), even(4096 * 8 // max(pairing.b.element.bits, 8))
    if (pairing.folds or pairing.a.massive) and not packed:
        long_block = block  # such weights fold and meet massive values block by block, whatever the rows
    return Blocking(
        rows=max(16, min(_rows_in_cache(pairing, block), MAX_ROWS)),
        k_block=block,
        k_chunk=chunk,
        long_rows=_rows_in_cache(pairing, long_block) // 2,
        long_block=long_block,
        short_chunk=short_chunk,
    )


def _reads_rows(pairing: Pairing, w: QuantizedTensor) -> bool:
    """Return whether the weights are floats whose rows are long enough to repay summing each one's lanes."""
    is_plain = pairing.b.scale is None and pairing.b.element.bits >= 16 and not pairing.a_rescaled
    return is_plain and not isinstance(w, PackedTensor) and not w.transposed and w.shape[-1] >= _SHORTEST_ROW_MAJOR


def _row_major_blocking(pairing: Pairing, k: int) -> Blocking:
    """Lanes are summed at the end of each block, so blocks must not depend on the rows."""
    block = round_up(ceil_div(k, ceil_div(k, _ROW_MAJOR_BLOCK)), GROUP)
    rows = max(16, min(_rows_in_cache(pairing, block), MAX_ROWS))
    return blocking(pairing, k, packed=True)._replace(rows=rows, k_block=block, long_block=block)


def _scratch_strip(encoding: Encoding, k_block: int) -> tuple[int, int, int]:
    """Where the planes of one block of K end. A block may start and end inside a line of scales."""
    first, second, third = encoding.planes(k_block)
    return first + 2 * LINE, first + second + 4 * LINE, first + second + third + 4 * LINE


@lru_cache(4096)
def device(
    isa: Isa, pairing: Pairing, k: int, activation: Activation | None, output: Conversion, packed: bool
) -> Device:
    """What the schedules need to know. Tiles start on a panel, so the same strips always fold together."""
    width = TILE // 2 if activation and activation.gated else TILE
    align = GROUP if output.stage else PANEL if output.whole_rows else max(PANEL, output.block)
    return Device(
        workers=1,
        tile=(blocking(pairing, k, packed).rows, width),
        largest_tile=(MAX_ROWS, width),
        align=(1, align, GROUP),
        a_bytes=pairing.group_bytes / GROUP,
        b_bytes=pairing.b.element.bits / 8 * (TILE // width),
        products_per_cycle=1.5 * isa.lanes * pairing.core.depth / (TILE // width),
        decode_rows=1 if packed else 5,
        shared_cache=machine.cache_bytes(3),
    )


def _column_factors(w: QuantizedTensor, pairing: Pairing) -> torch.Tensor | None:
    """Whatever multiplies each output column and is not applied in the main loop."""
    encoding, factors = pairing.b, None
    if pairing.column_scales:
        assert encoding.scale
        stored = w.stored
        by_block = stored.scales if encoding.scale == FP32 else codes.decode(encoding.scale, stored.scales)
        by_column = scales.per_value(w.format, by_block, stored.shape).select(-2 if w.transposed else -1, 0)
        factors = by_column if pairing.unit(encoding) == 1 else by_column * pairing.unit(encoding)
    if encoding.global_scale:
        assert w.global_scale is not None
        overall = row_factors(w.global_scale, w.shape)
        factors = overall if factors is None else factors * overall
    return None if factors is None else factors.expand(w.shape[:-1])


def bound(product: Product, w: QuantizedTensor, pairing: Pairing) -> Record:
    """A product in memory, with the addresses of these weights. It keeps them alive."""
    owners: Owners = []
    factors = operands.address(_column_factors(w, pairing), owners)
    if isinstance(w, PackedTensor):
        strips, folds = operands.address(w.strips, owners), operands.address(w.folds, owners)
        return Record(product._replace(column_factors=factors, strips=strips, folds=folds), owners)
    return Record(product._replace(column_factors=factors, source=operands.rows_of(w.stored, owners)), owners)


def build(
    isa: Isa,
    pairing: Pairing,
    w: QuantizedTensor,
    out: Element,
    bias: Element | None,
    activation: Activation | None,
    output: Conversion,
    onto: bool = False,
) -> Product:
    """For any weights of this kind and shape. `out` is what the epilogue writes, before the `output` conversion."""
    blocks = blocking(pairing, w.shape[-1], isinstance(w, PackedTensor))
    totals = INT32 if pairing.exact else FP32
    epilogue = Epilogue(
        totals, out, pairing.row_factors, pairing.column_scales or pairing.b.global_scale, bias, activation, onto
    )
    height, k = w.shape[-2:]
    encoding = pairing.b
    halves = activation.halves if activation else 1
    width = PANEL if height > PANEL // 2 else round_up(height, STRIP)
    is_row_major = _reads_rows(pairing, w)
    general = 0 if is_row_major else kernel(multiply, isa, pairing, False, width)
    packer = zeros_at = codes_at = strip_bytes = 0
    if is_row_major:
        blocks = _row_major_blocking(pairing, k)
    elif isinstance(w, PackedTensor):
        zeros_at, codes_at, strip_bytes = accumulate(w.encoding.planes(k))
    else:
        packer = kernel(pack, isa, encoding, w.stored.encoding if w.transposed else None)
        zeros_at, codes_at, strip_bytes = _scratch_strip(encoding, max(blocks.k_block, blocks.long_block))
    return Product(
        multiply=general,
        multiply_folded=kernel(multiply, isa, pairing, True, width) if pairing.folds else general,
        multiply_row_major=kernel(multiply_row_major, isa, pairing) if is_row_major else 0,
        add_massive=kernel(add_massive, isa, pairing) if pairing.a.massive else 0,
        pack=packer,
        finish=kernel(finish, isa, epilogue),
        k=k,
        height=height,
        halves=halves,
        adjacent=2 if activation and activation.pairs_adjacent else 1,
        column_factors=0,
        bias_size=bias.size(1) if bias else 0,
        out_size=out.size(1),
        strips=0,
        folds=0,
        matrix_strips=halves * ceil_div(height // halves, STRIP),
        strip_bytes=strip_bytes,
        zeros_at=zeros_at,
        codes_at=codes_at,
        code_bits=encoding.element.bits,
        scale_bits=encoding.scale.bits if encoding.scale else 0,
        block=encoding.block,
        transposed=int(w.transposed),
        blocking=blocks,
        source=NO_ROWS,
        output=output,
    )
