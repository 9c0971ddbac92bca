"""Inputs, plain or quantized, to the staged rows that the main loop broadcasts from."""

from collections.abc import Iterable, Iterator

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, Variable, at, loop, sweep, when
from mxtile.cpu.jit.vector import F32, I8, I16, I32, I64, U8, U16, U32, Type, Value, concatenate, maximum, where
from mxtile.cpu.kernels.pairing import ROW_HEADER, Pairing
from mxtile.cpu.kernels.rows import LANES, Row, less
from mxtile.cpu.records import GROUP, Rows
from mxtile.formats.elements import BF16, Integer


def stage(isa: Isa, pairing: Pairing, rows: Value, columns: Value, source: Rows[Value], target: Rows[Value]) -> None:
    """The target's column is a multiple of GROUP. The last group is filled with zeros."""
    for r in loop(0, rows):
        row = Row(isa, pairing.a, source, r)
        header = at(target.codes) + (target.row + r) * target.stride
        _stage_row(pairing, row, columns, header, header + ROW_HEADER + target.column // GROUP * pairing.group_bytes)


def _stage_row(pairing: Pairing, row: Row, columns: Value, header: Pointer, groups: Pointer) -> None:
    width = min(pairing.a_step, 2 * LANES)
    top = Variable(U16(0, width))

    def group(k: Value, count: Value | None) -> None:
        out = groups + k // GROUP * pairing.group_bytes
        row.prefetch(k + columns, GROUP, 0)  # the next block of this row, or the next row
        if pairing.core.integer:
            store_integers(pairing, _integers(pairing, row, k, count), out)
        elif pairing.dots:
            for i in range(0, GROUP, width):
                halves = _bfloats(row, k + i, less(count, i), width)
                top.value = maximum(top.value, halves & 0x7FFF)
                (out + pairing.value_at(i)).store(_in_decode_order(pairing, halves))
        else:
            for i in range(0, GROUP, LANES):
                (out + 4 * i).store(row.values(k + i, less(count, i)))
        if pairing.a_rescaled:
            for j, i in enumerate(range(0, GROUP, pairing.a_step)):
                (out + j * pairing.record_bytes + pairing.scale_at).store(row.scales(k + i) * pairing.unit(pairing.a))

    sweep(0, columns, GROUP, group)
    if pairing.a_normalised:
        _normalise(pairing, top.value.reduce("umax") >> 7, columns, header, groups)
    elif pairing.row_factors:
        scale = F32(1) if pairing.a_rescaled else row.scales(I64(0)) * pairing.unit(pairing.a)
        header.store(scale * row.global_scale())


def _in_decode_order(pairing: Pairing, values: Value) -> Value:
    """A 32-bit word of weights decodes into several words for the core, and word j takes every so many from j on."""
    per_word, depth = 32 // pairing.b.element.bits, pairing.core.depth
    words = per_word // depth
    return values.shuffle(i - i % per_word + i % per_word // depth + i % depth * words for i in range(values.lanes))


def _integers(pairing: Pairing, row: Row, k: Value, count: Value | None) -> Iterator[Value]:
    """Yield the elements of a group as small integers, in pieces of `piece_width`."""
    element = pairing.a.element
    width = piece_width(pairing)
    for i in range(0, GROUP, width):
        if isinstance(element, Integer) and element.bits == 8 and not pairing.a.zero_points:
            yield row.codes(k + i, less(count, i), width).view(I8)
        else:
            pieces = [row.elements(k + j, less(count, j)) for j in range(i, i + width, LANES)]
            yield (concatenate(pieces) * (1 / pairing.unit(pairing.a))).to(I32).to(_staged_type(pairing))


def piece_width(pairing: Pairing) -> int:
    return min(pairing.step(), 2 * LANES)


def _staged_type(pairing: Pairing) -> Type:
    return I8 if pairing.value_bytes == 1 else I16


def store_integers(pairing: Pairing, pieces: Iterable[Value], out: Pointer) -> None:
    """Fill whole records with these values, and with the terms that cancel the weights' offset."""
    width = piece_width(pairing)
    staged = _staged_type(pairing)
    sums = []
    for i, values in zip(range(0, GROUP, width), pieces):
        values = _in_decode_order(pairing, values)
        (out + pairing.value_at(i)).store(values.to(staged))
        halves = [[j for j in range(width) if j & 2 == half] for half in (0, 2)]
        sums.append([_sum(values.shuffle(lanes)) for lanes in halves] if pairing.core.halves else [_sum(values)])
    # With zero points the offset differs by column, and the main loop multiplies by it.
    offset = 1 if pairing.b.zero_points else pairing.core.offset
    for step in pairing.corrections:
        for j in range(len(sums) * width // step):
            totals = [sum(part, I32(0)) * -offset for part in zip(*sums[j * step // width : (j + 1) * step // width])]
            total = totals[0] if len(totals) == 1 else totals[0] & 0xFFFF | totals[1] << 16
            record, position = divmod(j, pairing.a_step // step)
            (out + record * pairing.record_bytes + pairing.corrections_at(step) + 4 * position).store(total)


def _sum(values: Value) -> Value:
    if values.type == I8:  # x86 sums unsigned bytes in one instruction
        return (values.view(U8) ^ 128).to(I32).reduce("add") - 128 * values.lanes
    return values.to(I32).reduce("add")


def _bfloats(row: Row, k: Value, count: Value | None, width: int) -> Value:
    if row.encoding.element == BF16:
        return row.codes(k, count, width)
    return (concatenate([row.elements(k + i, less(count, i)) for i in range(0, width, LANES)]).view(U32) >> 16).to(U16)


def _normalise(pairing: Pairing, exponent: Value, columns: Value, header: Pointer, groups: Pointer) -> None:
    factor = where(exponent > 127 + 64, F32(2.0**64), where(exponent < 127 - 64, F32(2.0**-64), 1.0))
    header.store(factor)
    with when((factor > 1.0) | (factor < 1.0), likely=False):
        for i in loop(0, (columns + GROUP - 1) // GROUP * pairing.group_bytes, 2 * LANES):
            values = ((groups + i).load(U16, LANES).to(U32) << 16).view(F32)
            (groups + i).store(((values / factor).view(U32) >> 16).to(U16))
