"""New keys and values into their page, in the layout that `cpu.pages` describes."""

from functools import partial

from mxtile.cpu.attention_jobs import Strides
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.flow import Index, Pointer, branch, index, loop, when
from mxtile.cpu.jit.vector import U16, U32, Type, Value, interleave
from mxtile.cpu.kernels.pack import transposed
from mxtile.cpu.kernels.rows import load
from mxtile.cpu.pages import BAND, PAGE, STEP_BYTES, Heads


def store_tokens(
    isa: Isa,
    heads: Heads,
    tokens: Value,
    keys: Pointer,
    values: Pointer,
    strides: Strides[Value],
    page: Pointer,
    slot: Value,
    is_end: Value,
) -> None:
    """Store tokens that lie within one band, from this slot of the page on. `is_end` says that no token follows.

    Other threads may be storing the band's other tokens, so none of their bytes is rewritten.
    """
    key_steps = heads.key_width // heads.depth
    item = Type("u", heads.element.bits)

    def key_word(head: Value, token: Value, step: Index) -> Pointer:
        band = page + head * heads.head_bytes + token // BAND * (key_steps * STEP_BYTES)
        return band + token % BAND * 4 + step * STEP_BYTES

    def value_item(head: Value, token: Value, channel: Value) -> Pointer:
        band = page + head * heads.head_bytes + heads.key_bytes + channel // BAND * (PAGE // heads.depth * STEP_BYTES)
        return band + token // heads.depth * STEP_BYTES + channel % BAND * 4 + token % heads.depth * 2

    def whole_band(head: Value) -> None:
        for token in loop(0, BAND, isa.lanes):
            rows = [keys + head * strides.key_head + (token + i) * strides.key_token for i in range(isa.lanes)]
            whole = key_steps // isa.lanes * isa.lanes
            for step in loop(0, whole, isa.lanes):
                for j, words in enumerate(transposed([(row + step * 4).load(U32, isa.lanes) for row in rows])):
                    key_word(head, slot + token, step + j).store(words)
            for rest in loop(whole, key_steps):
                for i, row in enumerate(rows):
                    key_word(head, slot + token + i, rest).store((row + rest * 4).load(U32))
        for token in loop(0, BAND, heads.depth):
            for channel in range(0, heads.value_width, BAND):
                first = values + head * strides.value_head + token * strides.value_token + heads.element.size(channel)
                count = None if channel + BAND <= heads.value_width else index(heads.value_width - channel)
                words = load(isa, first, item, BAND, count)
                if heads.depth == 2:
                    words = interleave(words, load(isa, first + strides.value_token, item, BAND, count))
                value_item(head, slot + token, index(channel)).store(words)

    def one_by_one(head: Value) -> None:
        for token in loop(0, tokens):
            key = keys + head * strides.key_head + token * strides.key_token
            for step in loop(0, key_steps):
                key_word(head, slot + token, step).store((key + step * 4).load(U32))
            value = values + head * strides.value_head + token * strides.value_token
            for channel in loop(0, heads.value_width):
                value_item(head, slot + token, channel).store((value + channel * heads.element.size(1)).load(item))
        # The other half of the last value's word is multiplied by zero, which would not hide a NaN.
        if heads.depth == 2:
            with when((is_end > 0) & ((slot + tokens) % 2).equals(1)):
                for channel in loop(0, heads.value_width):
                    value_item(head, slot + tokens, channel).store(U16(0))

    for head in loop(0, heads.kv_heads):
        branch(tokens.equals(BAND), partial(whole_band, head), partial(one_by_one, head))
