"""Kernels that do nothing but reach the machine's limits. They run as conversions of rows (see `drivers.rows`)."""

from mxtile.cpu.isa import Isa
from mxtile.cpu.isa.cores import Core
from mxtile.cpu.jit.flow import Variable, at, loop
from mxtile.cpu.jit.vector import F32, I32, U32, Value
from mxtile.cpu.records import Rows


def chains(isa: Isa) -> int:
    """Independent sums, to hide a dot's latency."""
    return isa.registers * 3 // 4


def read(isa: Isa, streams: int, ahead: int, rows: Value, columns: Value, source: Rows[Value], _: Rows[Value]) -> Value:
    """Load every byte, in this many interleaved streams, prefetching `ahead` bytes on if that is not 0."""
    total = Variable(U32(0, 16))
    start, length = at(source.codes) + source.row * source.stride, rows * columns // streams
    for offset in loop(0, length, 64):
        for stream in range(streams):
            line = start + length * stream + offset
            if ahead:
                (line + ahead).prefetch()
            total.value ^= line.load(U32, 16)
    return total.value.reduce("or")


def dots(isa: Isa, core: Core, rows: Value, columns: Value, source: Rows[Value], _: Rows[Value]) -> Value:
    """rows · columns · chains dot instructions, on operands that the first cache holds."""
    data, type = at(source.codes), I32 if core.integer else F32
    weights = [(data + 64 * i).load(U32, isa.lanes) for i in range(2)]
    totals = [Variable(type(0, isa.lanes)) for _ in range(chains(isa))]
    for i in loop(0, rows * columns):
        for j, (first, second) in enumerate(zip(totals[::2], totals[1::2])):
            x = (data + i % 64 * 64 + j * 4).load(U32).splat(isa.lanes)
            first.value, second.value = isa.dots(core, [first.value, second.value], weights, x)
    return sum((total.value.view(U32) for total in totals), U32(0)).reduce("or")
