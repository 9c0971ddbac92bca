"""Queries and keys on their way from the projections to attention: norms, clipping and rotary embedding."""

from typing import NamedTuple

from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Pointer, at, loop, stack, sweep, when
from mxtile.cpu.jit.vector import F32, I64, Value, fma, maximum, minimum
from mxtile.cpu.kernels.residual import PIECE, RmsNorm, inverse_rms, reader
from mxtile.cpu.kernels.rows import LANES, store_floats
from mxtile.cpu.pages import Heads
from mxtile.cpu.step_jobs import Rotation
from mxtile.formats.elements import FP32
from mxtile.formats.strips import round_up


class Rotary(NamedTuple):
    pairs: int  # channel i turns with channel i + pairs, and any channels after those stay as they are
    norm: RmsNorm | None = None
    norms_each_head: bool = True  # or else all of a token's heads together
    clip: float | None = None  # applies to the values too


def rotate(
    isa: Isa,
    heads: Heads,
    rotary: Rotary,
    tokens: Value,
    queries: Value,
    keys: Pointer,
    angles: Pointer,
    details: Pointer,
) -> None:
    """Work in place. `queries` may be 0, and each token's values follow its keys."""
    rotation: Rotation[Value] = details.read(Rotation)
    element = heads.element
    width = heads.key_width
    norm = rotary.norm
    held = stack(4 * round_up(width, PIECE))

    def clipped(x: Value) -> Value:
        return x if rotary.clip is None else minimum(maximum(x, -rotary.clip), rotary.clip)

    def one_head(head: Pointer, weight: Pointer, inverse: Value, cos: Pointer) -> None:
        def prepare(column: Value, count: Value | None) -> None:
            x = reader(isa, element, head)(column, count)
            x = clipped(x * inverse * reader(isa, norm.weight, weight)(column, count) if norm else x)
            (held + column * 4).store(x)
            if 2 * rotary.pairs < width:
                store_floats(isa, element, head + column * element.size(1), x, count)

        def turn(column: Value, count: Value | None) -> None:
            places = held, held + 4 * rotary.pairs, cos, cos + 4 * rotary.pairs
            a, b, c, s = (reader(isa, FP32, place, LANES)(column, count) for place in places)
            store_floats(isa, element, head + column * element.size(1), fma(a, c, -(b * s)), count)
            store_floats(isa, element, head + (column + rotary.pairs) * element.size(1), fma(b, c, a * s), count)

        sweep(0, width, PIECE, prepare)
        sweep(0, rotary.pairs, LANES, turn)

    def all_heads(row: Pointer, count: int, weight: Pointer, cos: Pointer) -> None:
        inverse = F32(1)
        if norm and not rotary.norms_each_head:
            inverse = inverse_rms(reader(isa, element, row), I64(count * width), norm.epsilon)
        for number in loop(0, count):
            head = row + number * element.size(width)
            if norm and rotary.norms_each_head:
                one_head(head, weight, inverse_rms(reader(isa, element, head), width, norm.epsilon), cos)
            else:
                one_head(head, weight + number * (norm.weight.size(width) if norm else 0), inverse, cos)

    def clip_values(values: Pointer) -> None:
        def piece(column: Value, count: Value | None) -> None:
            x = clipped(reader(isa, element, values)(column, count))
            store_floats(isa, element, values + column * element.size(1), x, count)

        sweep(0, I64(heads.kv_heads * heads.value_width), PIECE, piece)

    for token in loop(0, tokens):
        offset = token * rotation.stride
        cos = angles + token * (8 * rotary.pairs)
        with when(queries > 0):
            all_heads(at(queries) + offset, heads.kv_heads * heads.group, at(rotation.query_norm), cos)
        all_heads(keys + offset, heads.kv_heads, at(rotation.key_norm), cos)
        if rotary.clip is not None:
            clip_values(keys + offset + element.size(heads.kv_heads * width))
