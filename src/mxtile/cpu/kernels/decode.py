"""One register of packed weights to the words that a core multiplies, by decode family.

Each lane holds one output column. If a lane's codes make w words, word j holds codes j, j + w, j + 2w and so on,
which masks and shifts yield without moving anything between lanes. Inputs are staged in the same order.
"""

from collections.abc import Callable, Iterator, Sequence

from mxtile.cpu.isa import Isa
from mxtile.cpu.isa.cores import Core
from mxtile.cpu.jit.flow import forget_memory, stack
from mxtile.cpu.jit.vector import F16, F32, I16, U8, U16, U32, Value, where
from mxtile.cpu.kernels import numerics
from mxtile.formats.elements import BF16, Element, Integer, Minifloat, Tapered

_EACH_BYTE = 0x01010101


def _lookup_bytes(isa: Isa, table: Sequence[int], codes: Value) -> Value:
    """table[byte % len(table)] for each byte of 32-bit lanes."""
    return numerics.lookup_bytes(isa, table, codes.view(U8)).view(U32)


def _byte_codes(element: Element, raw: Value) -> list[Value]:
    return [raw >> shift for shift in range(0, 8, element.bits)]


def integer_words(isa: Isa, core: Core, element: Element, raw: Value, shift: Value | None) -> list[Value]:
    """Multiples of the element's unit, shifted left by each lane's `shift`, plus the core's offset."""
    assert element.unit
    table = [round(v / element.unit) for v in element.values[: len(numerics.float_table(element))]]
    codes = _byte_codes(element, raw)
    if isinstance(element, Integer) and element.bits == 8:
        words = [raw ^ core.offset * _EACH_BYTE]
    elif shift is None:
        words = [_lookup_bytes(isa, [(v + core.offset) % 256 for v in table], c) for c in codes]
    else:
        # Raised to be non-negative, the bytes shift without carrying into each other.
        lift = -min(table)
        lower = U8(core.offset, 4 * raw.lanes) - (U32(lift * _EACH_BYTE) << shift).view(U8)
        words = [
            ((_lookup_bytes(isa, [v + lift for v in table], c) << shift).view(U8) + lower).view(U32) for c in codes
        ]
    if core.depth == 2:
        words = [w & 0x00FF00FF for w in words] + [(w.view(U16) >> 8).view(U32) for w in words]
    return words


def float_words(
    isa: Isa, core: Core, element: Element, raw: Value, zero_point: Value | None, lowered: bool
) -> list[Value]:
    """float32 values, or pairs of bfloat16, in which every element type of up to 8 bits is exact.

    If they are to be `lowered`, every zero is negative.
    """
    count = 32 // element.bits // core.depth
    if zero_point is None and element.bits <= 8:
        table = _negative_zeros(element)
        if core.depth == 2 and len(table) <= isa.table_size(16):
            halves = [bits >> 16 for bits in table]
            return [isa.lookup(halves, (raw >> j * element.bits).view(U16)).view(U32) for j in range(count)]
        # Long tables take many shuffles, which only a type with no arithmetic to its codes is worth.
        short = len(table) <= 2 * isa.table_size(8) or isinstance(element, Tapered)
        if short and len(table) > isa.table_size(32) and not (isinstance(element, Integer) and element.bits == 8):
            return _from_pairs(core, _pairs_by_bytes(isa, element, raw))
    if element == BF16:
        return _from_pairs(core, [raw])
    singles = [numerics.decode(isa, element, raw >> shift) for shift in range(0, 32, element.bits)]
    singles = [where(x.equals(0.0), -0.0, x) for x in singles] if lowered else singles
    words = [(x if zero_point is None else x - zero_point).view(U32) for x in singles]
    return words if core.depth == 1 else [words[j] >> 16 | words[j + count] for j in range(count)]


def through_float16(element: Element, lines: Sequence[Value]) -> Iterator[Value]:
    """Minifloats of a byte each, as float32 over `numerics.float16_shortfall`."""
    assert isinstance(element, Minifloat)
    lanes = lines[0].lanes
    # Converting from memory is twice as fast as from a register, and it halves the chains that must overlap.
    halves = stack(8 * lanes * len(lines)).opaque()
    for i, raw in enumerate(lines):
        pairs = raw.view(U16).shuffle([*range(0, 2 * lanes, 2), *range(1, 2 * lanes, 2)])
        for j in range(2):
            (halves + (2 * i + j) * 4 * lanes).store(numerics.float16_bits(element, pairs, 8 * j))
    forget_memory()
    order = (4 * i + j for i in range(len(lines)) for j in (0, 2, 1, 3))
    return ((halves + 2 * lanes * i).load(F16, lanes).to(F32).view(U32) for i in order)


def lowering(shift: Value) -> Callable[[Value], Value]:
    """Divides each lane's pair of finite bfloat16 by 2^shift. Zeros are all -0, where the subtraction saturates."""
    amount = (shift << 7 | shift << 23).view(I16)
    return lambda pair: pair.view(I16).generic("ssub.sat", amount).view(U32)


def _negative_zeros(element: Element) -> list[int]:
    return [bits or numerics.SIGN for bits in numerics.float_table(element)]


def _from_pairs(core: Core, pairs: list[Value]) -> list[Value]:
    return pairs if core.depth == 2 else [w << 16 for w in pairs] + [w & 0xFFFF0000 for w in pairs]


def _pairs_by_bytes(isa: Isa, element: Element, raw: Value) -> list[Value]:
    """Look up the high and the low byte of each bfloat16, and zip them."""
    table, even, odd = _negative_zeros(element), [], []
    for codes in _byte_codes(element, raw):
        high, low = (part.view(U32) for part in numerics.bfloat_bytes(isa, table, codes.view(U8)))
        even.append((high.view(U16) << 8).view(U32) | low & 0x00FF00FF)
        odd.append(high & 0xFF00FF00 | (low.view(U16) >> 8).view(U32))
    return even + odd
