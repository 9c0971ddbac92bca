"""The last stage of a MoE layer: each token's routes, weighted and summed in slot order."""

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, Variable, at, loop, sweep, when
from mxtile.cpu.jit.vector import F32, I64, Value
from mxtile.cpu.kernels import numerics
from mxtile.cpu.kernels.rows import LANES, less, load_floats, store
from mxtile.cpu.records import Rows
from mxtile.formats.elements import Element


def combine(
    isa: Isa,
    element: Element,
    weight_element: Element,
    first: Value,
    last: Value,
    top_k: Value,
    columns: Value,
    positions: Pointer,
    weights: Pointer,
    routes: Pointer,
    stride: Value,
    out: Pointer,
) -> None:
    """`positions` gives each slot's row of `routes`, or -1 where it has none."""
    size, offsets = element.size(1), range(0, 4 * isa.lanes, LANES)
    for token in loop(first, last):

        def piece(column: Value, count: Value | None, token: Value = token) -> None:
            totals = [Variable(F32(0, LANES)) for _ in offsets]
            for slot in loop(token * top_k, (token + 1) * top_k):
                position = (positions + slot * 8).load(I64)
                with when(position >= 0):
                    weight = load_floats(isa, weight_element, weights + slot * weight_element.size(1), None, lanes=0)
                    row = routes + position * stride + column * size
                    for i, total in zip(offsets, totals):
                        total.value += load_floats(isa, element, row + i * size, less(count, i)) * weight
            for i, total in zip(offsets, totals):
                target = out + (token * columns + column + i) * size
                store(isa, target, numerics.narrow(isa, element, total.value), less(count, i))

        sweep(0, columns, 4 * isa.lanes, piece)


def combine_rows(
    isa: Isa,
    element: Element,
    weight_element: Element,
    rows: Value,
    columns: Value,
    source: Rows[Value],
    target: Rows[Value],
) -> None:
    """For the driver of whole rows. The source's zeros are the positions, its scales the weights, and its blocks k."""
    slots = source.blocks, columns, at(source.zeros), at(source.scales)
    first, routes = target.row, at(source.codes)
    combine(isa, element, weight_element, first, first + rows, *slots, routes, source.stride, at(target.codes))
