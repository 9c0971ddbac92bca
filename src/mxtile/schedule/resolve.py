"""From a schedule, a shape and a device to a tiling, refusing what cannot be done."""

from mxtile.schedule import tiles
from mxtile.schedule.options import ORDERS, Device, Schedule, Shape
from mxtile.schedule.tiles import Tiling, count

WORKSPACE_ROUNDS = 8  # Stream-K holds the partial sums of at most this many items for each worker


def resolve(schedule: Schedule, shape: Shape, device: Device) -> Tiling:
    workers, (align_m, align_n, align_k) = schedule.workers or device.workers, device.align
    tile_m, tile_n = schedule.tile or (device.tile[0], _even(shape.n, device.tile[1], align_n))
    if tile_m > device.largest_tile[0] or tile_n > device.largest_tile[1] or tile_m % align_m or tile_n % align_n:
        raise ValueError(
            f"tile must be a multiple of {(align_m, align_n)} and at most {device.largest_tile} for this product, "
            f"got {schedule.tile}"
        )
    if shape.groups and schedule.edge_m:
        raise ValueError("edge_m needs one number of rows, so it has no meaning for groups")
    rows_of_tiles = (
        sum(count(m, tile_m) for m in shape.groups) if shape.groups else shape.batch * count(shape.m, tile_m)
    )
    total = rows_of_tiles * count(shape.n, tile_n)
    tiling = Tiling(
        workers,
        total,
        shape.n,
        shape.k,
        tile_m,
        tile_n,
        ORDERS[schedule.order],
        schedule.band or (3 if schedule.order == "swizzle" else 4),
        int(not schedule.tile and not schedule.edge_m),
        *_edge("edge_m", schedule.edge_m, shape.m, tile_m, align_m),
        *_edge("edge_n", schedule.edge_n, shape.n, tile_n, align_n),
        align_m=align_m,
        align_n=align_n,
    )
    if tiling.order == tiles.RESIDENT_A and (shape.groups or shape.batch > 1 or workers % rows_of_tiles):
        raise ValueError(
            f"order='resident_a' needs one matrix whose {rows_of_tiles} rows of tiles divide the {workers} workers"
        )
    left = total % workers
    if schedule.split_k:
        cut, steps = total if schedule.split_k == "all" else left, count(shape.k, align_k)
        default = max(2, workers // total) if schedule.split_k == "all" else _filling_parts(left, workers, steps)
        part_k = count(steps, schedule.k_parts or default) * align_k
        if cut and part_k < shape.k:
            return tiling._replace(cut=cut, parts_k=count(shape.k, part_k), part_k=part_k)
    elif schedule.tail_split != (1, 1):
        if tiling.order == tiles.RESIDENT_A and schedule.tail_split[0] > 1:
            raise ValueError(
                f"order='resident_a' keeps rows whole, so tail_split must be (1, n); got {schedule.tail_split}"
            )
        return tiling._replace(cut=left, parts_m=schedule.tail_split[0], parts_n=schedule.tail_split[1])
    return tiling


def _even(total: int, largest: int, align: int) -> int:
    """The size that covers an axis in as few tiles as `largest` does, most evenly."""
    return count(count(total, count(total, largest)), align) * align


def _edge(name: str, edge: tuple[int, int] | None, total: int, size: int, align: int) -> tuple[int, int]:
    if edge is None:
        return 1, 0
    sharing, each = edge
    last = total - (count(total, size) - sharing) * size - (sharing - 1) * each
    if sharing > count(total, size) or each > size or each % align or not 0 < last <= size:
        raise ValueError(
            f"{name}={edge} cannot cover {total} with {count(total, size)} tiles of at most {size}, "
            f"starting at multiples of {align}"
        )
    return edge


def _filling_parts(left: int, workers: int, steps: int) -> int:
    """Into how many parts to cut the leftover tiles so that they finish soonest. More parts must gain 2%."""
    best, shortest = 1, steps
    for rounds in range(1, WORKSPACE_ROUNDS + 1 if left else 0):
        length = count(steps, rounds * workers // left)
        parts = count(steps, length)
        time = count(left * parts, workers) * length
        if time < 0.98 * shortest:
            best, shortest = parts, time
    return best


def waves(t: Tiling) -> tuple[int, list[tuple[int, int, int]]]:
    """How many tiles the workspace holds, and the (first item, last item + 1, first cut tile) of each fill of it."""
    whole, items = t.tiles - t.cut, tiles.item_count(t)
    if t.parts_k == 1:
        return 0, [(0, items, whole)]
    held = min(t.cut, max(1, max(WORKSPACE_ROUNDS * t.workers, 64) // t.parts_k))
    first = whole - min(whole, t.workers)
    starts = [0, *range(first + held * t.parts_k, first + t.cut * t.parts_k, held * t.parts_k)]
    return held, [(start, stop, whole + i * held) for i, (start, stop) in enumerate(zip(starts, [*starts[1:], items]))]
