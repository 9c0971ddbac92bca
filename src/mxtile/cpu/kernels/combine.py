"""The last step of a MoE layer: each token's routes, weighted and summed in slot order."""

from typing import NamedTuple

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, Variable, at, loop, sweep, when
from mxtile.cpu.jit.vector import F32, I64, Value
from mxtile.cpu.kernels import numerics
from mxtile.cpu.kernels.rows import LANES, less, load_floats, store
from mxtile.cpu.records import Routes, Rows
from mxtile.formats.elements import Element


class Elements(NamedTuple):
    route: Element
    weight: Element
    out: Element


def combine(
    isa: Isa,
    elements: Elements,
    tokens: Value,
    columns: Value,
    outputs: Rows[Value],
    target: Rows[Value],
    details: Pointer,
) -> None:
    """Write these tokens from the target's row on. `details` is a Routes record, which picks rows of `outputs`."""
    routes: Routes[Value] = details.read(Routes)
    offsets = range(0, 4 * isa.lanes, LANES)
    for token in loop(target.row, target.row + tokens):

        def piece(column: Value, count: Value | None, token: Value = token) -> None:
            totals = [Variable(F32(0, LANES)) for _ in offsets]
            for slot in loop(token * routes.top_k, (token + 1) * routes.top_k):
                position = (at(routes.positions) + slot * 8).load(I64)
                with when(position >= 0):
                    weight_at = at(routes.weights) + slot * elements.weight.size(1)
                    weight = load_floats(isa, elements.weight, weight_at, None, lanes=0)
                    row = at(outputs.codes) + position * outputs.stride
                    for i, total in zip(offsets, totals):
                        source = row + (column + i) * elements.route.size(1)
                        total.value += load_floats(isa, elements.route, source, less(count, i)) * weight
            for i, total in zip(offsets, totals):
                out = at(target.codes) + token * target.stride + (column + i) * elements.out.size(1)
                store(isa, out, numerics.narrow(isa, elements.out, total.value), less(count, i))

        sweep(0, columns, 4 * isa.lanes, piece)
