"""The shapes of accumulator that a pairing may use, and what each asks of a multiprocessor."""

from dataclasses import replace
from functools import cache
from math import gcd
from typing import NamedTuple

from mxtile.formats.strips import Encoding
from mxtile.gpu.machine import Machine
from mxtile.gpu.records import Block, Pairing
from mxtile.schedule.options import Device
from mxtile.schedule.tiles import count

# Steps are for 16-bit dots; int8 takes twice as many. Weights are on the left, the wide side.
_ONE_ACCUMULATOR = (
    Block(16, 64, 128, warps=4, resident=4),
    Block(16, 64, 256, warps=4, resident=3),
    Block(16, 128, 128, warps=4, resident=3),
    Block(32, 128, 128, warps=4, resident=2),
    Block(64, 128, 64, warps=4, resident=2),
    Block(128, 128, 64, warps=8, resident=1, short_m=32),
    Block(256, 128, 64, warps=8, resident=1, short_m=64),
)
_TWO_ACCUMULATORS = (
    Block(16, 64, 128, warps=4, resident=4),
    Block(32, 64, 128, warps=4, resident=3),
    Block(64, 128, 128, warps=8, resident=1),
)
# A thread holds two scales of the left operand and 32 of the right, so a large block needs the right to share one.
_WEIGHTS_LEFT = Block(128, 128, 128, warps=8, resident=1, short_m=32)
_INPUTS_LEFT = Block(128, 128, 128, warps=8, resident=1, inputs_left=True)
# Two panels take turns with the accumulator for the step, so the tile is twice as large.
_TWO_PANELS = replace(_INPUTS_LEFT, panels=2)
# Loads that cannot be vectors take a register for each value.
_BY_VALUE = Block(16, 64, 32, warps=4, resident=2), Block(64, 64, 32, warps=4, resident=2)

PANEL = _TWO_PANELS.n
_RESERVED = 2 << 10  # shared memory of a program that is not for stages
_PRODUCTS = {"bf16": 1700, "fp16": 1700, "int8": 3400, "fp8": 3000}  # in a cycle of an H100's multiprocessor
_DECODE_ROWS = {"direct": 0, "words": 40, "gather": 400}  # decoding costs as much as this many more rows
_STEP_CYCLES = 120
_MEMORY, _CACHE = 13, 40  # bytes that reach a multiprocessor in a cycle, when all of them read
_LATENCY = 1000  # cycles, of memory under load


class Kind(NamedTuple):
    """All but the shape of a product."""

    pairing: Pairing
    w: Encoding
    tidy: bool  # rows of weights start and end on multiples of 16 bytes
    tall_scales: bool  # the weights need no more than one scale for each step of a panel
    gated: bool
    machine: Machine


def _input_bytes(pairing: Pairing) -> int:
    return pairing.a_terms * (1 if pairing.dot in ("int8", "fp8") else 2)


def stages(kind: Kind, block: Block) -> int:
    """How many steps of the operands fit in a program's share of shared memory."""
    pairing, w = kind.pairing, kind.w
    if pairing.reading == "gather":
        return 2
    row_bytes = w.element.size(block.step)
    if pairing.reading == "words":
        # Each scale and zero point comes as a word and its place in that word.
        row_bytes += 8 * (w.zero_points + (pairing.w_scaling == "before")) * block.step // gcd(w.block, block.step)
    size = block.m * block.step * _input_bytes(pairing) + block.n * block.panels * row_bytes
    # Before Hopper, decoded weights pass through shared memory.
    decoded = 2 * block.n * block.step if pairing.reading == "words" and kind.machine.capability < 90 else 0
    return min(5, (kind.machine.shared_bytes // block.resident - _RESERVED - decoded) // size)


@cache
def candidates(kind: Kind) -> tuple[Block, ...]:
    pairing = kind.pairing
    if pairing.reading == "gather" or not kind.tidy:
        return _BY_VALUE
    blocks = list(_TWO_ACCUMULATORS if pairing.promoted else _ONE_ACCUMULATOR)
    if pairing.reading == "words" and kind.machine.capability < 90:
        blocks = [block for block in blocks if block.m <= 128]  # the inputs take registers there too
    if pairing.promoted and pairing.a_scaling != "step":
        blocks.append(_WEIGHTS_LEFT)
    if pairing.promoted and pairing.dot in ("int8", "fp8") and pairing.reading == "direct" and kind.tall_scales:
        blocks += [_TWO_PANELS] if kind.gated else [_INPUTS_LEFT, _TWO_PANELS]
    return tuple(dict.fromkeys(filter(None, (_fitted(kind, block) for block in blocks))))


def _fitted(kind: Kind, block: Block) -> Block | None:
    """With a shorter step, or fewer neighbours, if that is what leaves room for three stages."""
    step = block.step * (2 if kind.pairing.dot == "int8" and not kind.pairing.promoted else 1)
    for resident in range(block.resident, 0, -1):
        for each in (step, step // 2):
            fitted = replace(block, step=gcd(each, kind.pairing.step_divides), resident=resident)
            if stages(kind, fitted) >= 3:
                return fitted
    return None


def device(kind: Kind, block: Block, reuse: float = 1, items: int = 2**31) -> Device:
    """For the cost model, in columns of output.

    `reuse` tiles read the same weights, all but one of them from the cache. `items` share the multiprocessors.
    """
    pairing, rows_each, processors = kind.pairing, 2 if kind.gated else 1, kind.machine.processors
    rows = block.n * block.panels
    sharing = min(block.resident, count(items, processors))
    in_flight = (stages(kind, block) - 1) * rows * kind.w.element.size(block.step)
    of_processor = min(_MEMORY * reuse * max(1, processors / items), _CACHE)
    bandwidth = min(of_processor / sharing, in_flight * min(reuse, 4) / _LATENCY)
    dots = sum(i + j < 3 for i in range(pairing.a_terms) for j in range(pairing.w_terms))
    # A step costs a barrier and its addresses, however little it multiplies. Four warps cannot fill a multiprocessor.
    overhead = _STEP_CYCLES * _PRODUCTS[pairing.dot] / (block.step * rows)
    share = 1 / max(sharing, 8 // block.warps)
    return Device(
        processors * block.resident,
        (block.m, rows // rows_each),
        (block.m, rows // rows_each),
        a_bytes=_input_bytes(pairing) * bandwidth * sharing / _CACHE,
        b_bytes=rows_each * kind.w.element.bits / 8,
        products_per_cycle=share * _PRODUCTS[pairing.dot] / (dots * rows_each),
        decode_rows=(_DECODE_ROWS[pairing.reading] + overhead) / dots,
        bytes_per_cycle=bandwidth,
        item_cycles=2 * _LATENCY + block.m * rows / (16 * share),
    )


def sum_cycles(block: Block, parts: int, rounds: int) -> float:
    """Of clearing the counters, then for each round of tiles storing a part and reading them all back."""
    return 3 * _LATENCY + rounds * (parts + 1) * (4 * block.m * block.n / _CACHE + _LATENCY / 2)
