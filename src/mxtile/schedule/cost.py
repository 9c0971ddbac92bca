"""The cost model behind "auto". It times nothing, so the same call always gets the same schedule."""

from collections.abc import Iterator
from dataclasses import replace

from mxtile.schedule.options import MAX_WORKERS, Device, Schedule, Shape
from mxtile.schedule.resolve import resolve
from mxtile.schedule.tiles import Tiling, count, piece

_SUM_CYCLES = 0.25  # to store one partial sum, and add it from another core's cache


def item_cycles(device: Device, rows: float, columns: float, k: float) -> float:
    """Arithmetic overlaps the weights' journey from memory, but not that of the inputs from another cache."""
    arithmetic = (rows + device.decode_rows) * columns * k / device.products_per_cycle
    weights, inputs = columns * k * device.b_bytes, rows * k * device.a_bytes
    return (
        max(arithmetic, weights / device.bytes_per_cycle) + inputs / (8 * device.bytes_per_cycle) + device.item_cycles
    )


def cycles(t: Tiling, shape: Shape, device: Device) -> float:
    """Until the last worker is done, taking every tile as the average one."""
    across = count(t.n, t.tile_n)
    rows = (sum(shape.groups) or shape.batch * shape.m) * across / t.tiles
    columns = t.n / across if t.tiles > t.workers else min(t.tile_n, t.n)
    time = count(t.tiles - t.cut, t.workers) * item_cycles(device, rows, columns, t.k)
    if t.cut:
        width = piece(0, round(columns), t.parts_n, 0, t.align_n)[1]
        part = item_cycles(device, rows / t.parts_m, width, t.part_k or t.k)
        time += count(t.cut * t.parts_m * t.parts_n * t.parts_k, t.workers) * part
    if t.parts_k > 1:
        time += count(t.cut, t.workers) * t.parts_k * (rows * columns * _SUM_CYCLES + device.item_cycles)
    return time


def _ordered(shape: Shape, device: Device) -> Schedule:
    """The order that brings the fewest bytes from memory."""
    down = count(shape.m, device.tile[0])
    if down == 1:
        return Schedule()
    if device.workers % down == 0 and shape.batch == 1 and not shape.groups:
        return Schedule(order="resident_a")
    room, column = device.shared_cache // 2, device.tile[1] * shape.k * device.b_bytes
    if count(shape.n, device.tile[1]) * column <= room:
        return Schedule()
    # Keep a band of the weights in the shared cache, or a window of the inputs if that means fewer passes.
    band, window = int(room / column), int(room / (device.tile[0] * shape.k * device.a_bytes))
    if band >= device.workers or band >= window:
        return Schedule(order="swizzle", band=max(band, 1))
    return Schedule(order="windowed", band=max(1, min(window, device.workers)))


def _candidates(shape: Shape, device: Device, split_k: bool) -> Iterator[Schedule]:
    whole = _ordered(shape, device)
    yield whole
    left = resolve(whole, shape, device).tiles % device.workers
    if not left:
        return
    # Cut the tiles that are left into enough parts to fill one, two or four rounds.
    for parts in {min(rounds * device.workers // left, MAX_WORKERS) for rounds in (1, 2, 4)} - {1}:
        across = min(parts, device.tile[1] // device.align[1])
        splits = {(1, across)} if whole.order == "resident_a" else {(parts // across, across), (min(parts, 64), 1)}
        yield from (replace(whole, tail_split=split) for split in splits)
    if split_k:
        yield replace(whole, split_k="tail")
        yield replace(whole, split_k="tail", k_parts=max(2, device.workers // left))


def choose(shape: Shape, device: Device, split_k: bool = True) -> Schedule:
    """`split_k=False` keeps each sum in one piece, so that its bits do not depend on the shape or the workers."""
    return min(_candidates(shape, device, split_k), key=lambda s: cycles(resolve(s, shape, device), shape, device))
