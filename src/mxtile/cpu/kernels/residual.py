"""The residual stream of a decoder, which is float32: its start, and each sum with the norm that follows it."""

from collections.abc import Callable
from typing import NamedTuple

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Index, Pointer, Variable, at, loop, sweep, when
from mxtile.cpu.jit.vector import F32, I64, Value, fma
from mxtile.cpu.kernels import functions
from mxtile.cpu.kernels.finish import Epilogue, finish
from mxtile.cpu.kernels.rows import LANES, across, load_floats, store, store_floats
from mxtile.cpu.records import Accumulators
from mxtile.cpu.step_jobs import Gating, Lookup, ResidualSum
from mxtile.epilogue import Activation
from mxtile.formats.elements import FP32, Element

PIECE = 2 * LANES
Read = Callable[[Value, Value | None], Value]  # a piece of a row, from its column and count


class RmsNorm(NamedTuple):
    weight: Element
    epsilon: float


def reader(isa: Isa, element: Element, row: Pointer, lanes: int = PIECE) -> Read:
    return lambda column, count: load_floats(isa, element, row + column * element.size(1), count, lanes)


def inverse_rms(read: Read, columns: Index, epsilon: float) -> Value:
    squares = Variable(F32(0, PIECE))

    def piece(column: Value, count: Value | None) -> None:
        x = read(column, count)
        squares.value = fma(x, x, squares.value)

    sweep(0, columns, PIECE, piece)
    size = columns if isinstance(columns, int) else columns.to(F32)
    return 1.0 / (across(squares.value) / size + epsilon).generic("sqrt")


def look_up(
    isa: Isa,
    element: Element,
    scale: float,
    frequency: Element,
    rotation_scale: float,
    first: Value,
    tokens: Value,
    details: Pointer,
) -> None:
    """Start each token's residual from its embedding, and find the cosines and sines that rotate its heads."""
    lookup: Lookup[Value] = details.read(Lookup)
    table = at(lookup.table_at).follow()

    def one(token: Value) -> None:
        row = table + (at(lookup.ids) + token * 8).load(I64) * lookup.columns * element.size(1)
        residual = at(lookup.residual) + token * lookup.columns * 4
        position = (at(lookup.positions) + token * 8).load(I64).to(F32)
        angles = at(lookup.angles) + token * lookup.frequency_count * 8

        def embed(column: Value, count: Value | None) -> None:
            store(isa, residual + column * 4, reader(isa, element, row)(column, count) * scale, count)

        def turn(column: Value, count: Value | None) -> None:
            cos, sin = functions.cos_and_sin(
                reader(isa, frequency, at(lookup.frequencies), LANES)(column, count) * position
            )
            store(isa, angles + column * 4, cos * rotation_scale, count)
            store(isa, angles + (lookup.frequency_count + column) * 4, sin * rotation_scale, count)

        sweep(0, lookup.columns, PIECE, embed)
        sweep(0, lookup.frequency_count, LANES, turn)

    for token in loop(first, first + tokens):
        one(token)


def add_and_norm(
    isa: Isa,
    element: Element,
    norm: RmsNorm,
    scale: float,
    divisor: float,
    first: Value,
    tokens: Value,
    details: Pointer,
) -> None:
    """Add `scale` times the branches to the residual, and write its RMS norm over `divisor`."""
    rows: ResidualSum[Value] = details.read(ResidualSum)

    def one(token: Value) -> None:
        offset = token * rows.columns * element.size(1)
        residual = at(rows.residual) + token * rows.columns * 4
        read = reader(isa, FP32, residual)
        gate = Variable(F32(1))
        with when(rows.shared_gate > 0):
            gate.value = functions.sigmoid((at(rows.shared_gate) + token * 4).load(F32))

        for branch, factor in ((rows.branch, F32(scale)), (rows.shared, gate.value * scale)):

            def add(column: Value, count: Value | None, branch: Value = branch, factor: Value = factor) -> None:
                term = reader(isa, element, at(branch) + offset)(column, count)
                store(isa, residual + column * 4, fma(term, factor, read(column, count)), count)

            with when(branch > 0):
                sweep(0, rows.columns, PIECE, add)
        inverse = inverse_rms(read, rows.columns, norm.epsilon) / divisor

        def write(column: Value, count: Value | None) -> None:
            normed = read(column, count) * inverse * reader(isa, norm.weight, at(rows.weight))(column, count)
            store_floats(isa, element, at(rows.out) + offset + column * element.size(1), normed, count)

        sweep(0, rows.columns, PIECE, write)

    for token in loop(first, first + tokens):
        one(token)


def activate(isa: Isa, element: Element, activation: Activation, first: Value, tokens: Value, details: Pointer) -> None:
    """Apply a dense MLP's activation in place. This is the products' epilogue, on sums that are already rounded."""
    gating: Gating[Value] = details.read(Gating)
    start = gating.rows + first * gating.stride
    tile = Accumulators(
        totals=start,
        stride=gating.stride,
        second_totals=gating.columns,
        second_column=gating.columns,
        row_factors=I64(0),
        column_factors=I64(0),
        bias=I64(0),
    )
    epilogue = Epilogue(totals=element, out=element, activation=activation)
    finish(isa, epilogue, tokens, gating.columns, tile, at(start), gating.stride)
