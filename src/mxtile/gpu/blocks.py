"""The blocks that a kind of product may use: shapes of accumulator that fit a multiprocessor."""

from dataclasses import dataclass, replace
from functools import cache
from math import gcd
from typing import NamedTuple

from mxtile.formats.strips import Encoding
from mxtile.gpu import machine
from mxtile.gpu.epilogue import Epilogue
from mxtile.gpu.layout import Layout
from mxtile.gpu.machine import Machine
from mxtile.gpu.operands import Matrices
from mxtile.gpu.pairing import Pairing, pair


@dataclass(frozen=True)
class Block:
    """What a program holds at once: `panels` accumulators of `m` inputs by `n` rows of weights."""

    m: int
    n: int
    step: int
    warps: int
    resident: int  # programs that share a multiprocessor
    panels: int = 1
    inputs_left: bool = False  # of the dots. Only that side may come from registers, and only the other be narrow.
    short_m: int = 0  # tiles with no more rows than this take a smaller accumulator

    def width(self, gated: bool) -> int:
        """Columns of output in an accumulator."""
        return self.n // 2 if gated and self.panels == 1 else self.n

    def tile(self, gated: bool) -> tuple[int, int]:
        """Rows and columns of output in all the accumulators."""
        return self.m, self.n * self.panels // (2 if gated else 1)

    @property
    def can_split(self) -> bool:
        """Adding up parts of K takes the registers of two accumulators."""
        return self.panels == 1 and self.m * self.n <= 128 * 128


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

_RESERVED = 2 << 10  # shared memory of a program that is not for stages


class Kind(NamedTuple):
    """All but the shape of a product."""

    pairing: Pairing
    w: Encoding
    tidy: bool  # rows of weights start and end on multiples of 16 bytes
    tall_scales: bool  # the weights need no more than one scale for each step of a panel
    gated: bool
    machine: Machine


def kind_of(a: Encoding, w: Matrices, epilogue: Epilogue, most_a_terms: int = 3) -> Kind:
    gpu = machine.describe(w.operand.codes.device)
    pairing = pair(a, w.encoding, w.columns, w.aligned(4), gpu.has_fp8, most_a_terms)
    tall = pairing.w_scaling != "step" or share_a_scale(w.layout, _TWO_PANELS.n, epilogue, w.rows // 2)
    return Kind(pairing, w.encoding, w.tidy, tall, epilogue.gated, gpu)


def share_a_scale(w: Layout, rows: int, epilogue: Epilogue, half: int) -> bool:
    """Whether each run of this many rows of gate, of up, or of ungated weights does. Gate has `half` rows."""
    consecutive = not epilogue.gated or (not epilogue.adjacent and half % rows == 0)
    return not w.block_rows or (consecutive and w.block_rows % rows == 0)


def stages(kind: Kind, block: Block) -> int:
    """How many steps of the operands fit in a program's share of shared memory."""
    pairing, w = kind.pairing, kind.w
    if pairing.reading == "gather":
        return 2
    row_bytes = w.element.size(block.step)
    if pairing.reading == "words":
        # Each scale and zero point comes as a word and its place in that word.
        row_bytes += 8 * (w.zero_points + (pairing.w_scaling == "before")) * block.step // gcd(w.block, block.step)
    size = block.m * block.step * pairing.input_bytes + block.n * block.panels * row_bytes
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
