"""Decoding weights in registers, a 32-bit word of the checkpoint's own layout at a time (see `layout.Order`)."""

import math

import triton
import triton.language as tl

from mxtile.gpu.kernels.loads import code_pointers, scale_offsets, scales_at, zeros_at
from mxtile.gpu.kernels.numerics import bits_of, fma_pairs, inline
from mxtile.gpu.kernels.records import Operand

_BOTH = tl.constexpr(0x00010001)  # times 16 bits, puts them in both halves of a word
_ONES, _NO_SUM = tl.constexpr(0x3F803F80), tl.constexpr(0x80008000)  # pairs of 1 and of -0


@triton.constexpr_function
def _shared(block: int, step: int) -> int:
    """Values in a step that surely share a scale."""
    return math.gcd(block, step)


@inline
def _constant(BITS: tl.constexpr) -> tl.tensor:
    return tl.full((), BITS, tl.uint32)


@inline
def _pair(x: tl.tensor) -> tl.tensor:
    """Of a float32 that bfloat16 holds exactly."""
    return (bits_of(x) >> 16) * _BOTH


@inline
def _shifted(x: tl.tensor, LEFT: tl.constexpr) -> tl.tensor:
    return x << LEFT if LEFT >= 0 else x >> -LEFT


@inline
def _minifloats(words: tl.tensor, E: tl.constexpr, AT: tl.constexpr) -> tl.tensor:
    """The codes at bit `AT` of each half. Dropped into bfloat16's fields, they are only short of a power of two."""
    MAGNITUDE: tl.constexpr = (1 << E.sign_bit) - 1
    LOW: tl.constexpr = 7 - E.mantissa_bits
    SIGN: tl.constexpr = 15 - E.sign_bit
    if E.sign_bit < SIGN - LOW:
        # One multiplication makes two copies that do not overlap: one in place for the sign, one for the rest.
        NEAR: tl.constexpr = AT % 8
        codes = words >> (AT - NEAR) & ((2 * MAGNITUDE + 1) << NEAR) * _BOTH
        bits = codes * ((1 << (LOW - NEAR)) + (1 << (SIGN - NEAR))) & (0x8000 | MAGNITUDE << LOW) * _BOTH
    else:
        bits = _shifted(words, LOW - AT) & (MAGNITUDE << LOW) * _BOTH | _shifted(words, SIGN - AT) & _NO_SUM
    if E.special:
        # The magnitudes that are not finite carry into the next bit, which then fills the exponent.
        carry = bits + ((MAGNITUDE + 1 - E.special) << LOW) * _BOTH & ((MAGNITUDE + 1) << LOW) * _BOTH
        bits |= (carry >> (E.sign_bit + LOW)) * 0x7F80
    return fma_pairs(bits, _constant(((254 - E.bias) << 7) * _BOTH), _constant(_NO_SUM))


@inline
def _register(words: tl.tensor, zeros: tl.tensor, scales: tl.tensor, P: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    E: tl.constexpr = P.w.element
    codes = words >> INDEX * E.bits
    if P.order.lanes == 4:
        # Each nibble becomes its value plus 128 without a carry, then loses the 128.
        offset = _constant(0x78) if zeros is None else (0x78 - zeros).to(tl.uint32)
        result = ((codes & 0x0F0F0F0F) ^ 0x08080808) + offset * 0x01010101 ^ 0x80808080
    elif E.family == "minifloat":
        result = _minifloats(words, E, INDEX * E.bits)
    elif E.bits == 4:
        # From 128 up, bfloat16's mantissa counts in ones: this is (136 + value) - (136 + zero point).
        offset = _constant(0xC308) if zeros is None else (0xC308 + zeros).to(tl.uint32)
        result = fma_pairs((codes & 0x000F000F) ^ 0x43084308, _constant(_ONES), offset * _BOTH)
    else:
        # 128 plus the low seven bits, less 128 or 256 according to the sign.
        result = fma_pairs((codes & 0x007F007F) | 0x43004300, _constant(_ONES), (codes & 0x00800080) | 0xC300C300)
        if zeros is not None:
            result = fma_pairs(result, _constant(_ONES), _pair((-zeros).to(tl.float32)))
    if scales is not None:
        result = fma_pairs(result, scales, _constant(_NO_SUM))
    return result


@inline
def _four(first: tl.tensor, second: tl.tensor, third: tl.tensor, fourth: tl.tensor) -> tl.tensor:
    """Stacked in this order along two new axes."""
    return tl.join(tl.join(first, third), tl.join(second, fourth))


@inline
def _for_each_word(x: tl.tensor, WORDS: tl.constexpr) -> tl.tensor:
    ROWS: tl.constexpr = x.shape[0]
    RUNS: tl.constexpr = x.shape[1]
    return tl.reshape(tl.broadcast_to(x[:, :, None], ROWS, RUNS, WORDS // RUNS), ROWS, WORDS)


@inline
def decoded(
    w: Operand, P: tl.constexpr, matrix: tl.tensor, rows: tl.tensor, k: tl.tensor, size: tl.tensor
) -> tl.tensor:
    """A step of these rows of `size` bytes from column `k`, as bfloat16 or int8 in `P.order`."""
    L: tl.constexpr = P.w
    ORDER: tl.constexpr = P.order
    STEP: tl.constexpr = P.block.step
    WORDS: tl.constexpr = STEP // ORDER.per_word
    RUN: tl.constexpr = _shared(L.block, STEP)
    index = (k // ORDER.per_word + tl.arange(0, WORDS))[None, :]
    row_starts = code_pointers(w, matrix, rows, k * 0).to(tl.pointer_type(tl.uint32))
    words = tl.load(row_starts[:, None] + index, index < size // 4, 0)

    zeros, scales = None, None
    if w.scales is not None or w.zeros is not None:
        starts = (k + tl.arange(0, STEP // RUN) * RUN)[None, :]
        offsets, inside = scale_offsets(w, L, matrix, rows[:, None], starts), starts < size // 4 * ORDER.per_word
        if w.zeros is not None:
            zeros = _for_each_word(zeros_at(w, offsets, inside, True), WORDS)
        if P.pairing.w_scaling == "before":
            scales = _for_each_word(_pair(scales_at(w, L, offsets, inside, True)), WORDS)

    first, second = _register(words, zeros, scales, P, 0), _register(words, zeros, scales, P, 1)
    if ORDER.registers == 4:
        registers = _four(first, second, _register(words, zeros, scales, P, 2), _register(words, zeros, scales, P, 3))
    else:
        registers = tl.join(first, second)
    if ORDER.lanes == 4:
        low, high = registers.to(tl.int8), (registers >> 16).to(tl.int8)
        values = _four(low, (registers >> 8).to(tl.int8), high, (registers >> 24).to(tl.int8))
    else:
        values = tl.join(registers.to(tl.uint16), (registers >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    by_thread = tl.reshape(values, P.block.n, STEP // ORDER.group, 4, ORDER.words * ORDER.registers, ORDER.lanes)
    return tl.reshape(tl.permute(by_thread, 0, 1, 3, 2, 4), P.block.n, STEP)


@inline
def reordered(x: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Whole groups of inputs, in the order that `decoded` gives."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    by_word = tl.reshape(x, ROWS, COLUMNS // ORDER.group, 4, ORDER.words, ORDER.lanes, ORDER.registers)
    return tl.reshape(tl.permute(by_word, 0, 1, 3, 5, 2, 4), ROWS, COLUMNS)


@inline
def position(column: tl.tensor, ORDER: tl.constexpr) -> tl.tensor:
    """Where `reordered` puts a column."""
    word, inside = column % ORDER.group // ORDER.per_word, column % ORDER.per_word
    register = word % ORDER.words * ORDER.registers + inside % ORDER.registers
    lane = (register * 4 + word // ORDER.words) * ORDER.lanes + inside // ORDER.registers
    return column // ORDER.group * ORDER.group + lane
