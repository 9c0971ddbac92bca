"""A schedule's work items for one product, to look at."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from mxtile.schedule import cost, tiles
from mxtile.schedule.options import MAX_WORKERS, Device, Schedule, Shape, checked, is_size
from mxtile.schedule.resolve import resolve, waves

MAX_ITEMS = 2_000_000  # in a plan that is listed


class Item(NamedTuple):
    batch: int
    row: int
    rows: int
    column: int
    columns: int
    k: int
    depth: int


class Plan:
    """`schedule` is the one given or chosen, and `items[w]` lists worker w's work in order."""

    def __init__(self, schedule: Schedule, shape: Shape, device: Device) -> None:
        self.schedule, self.shape, self.device = schedule, shape, device
        self.tiling = resolve(schedule, shape, device)
        if tiles.item_count(self.tiling) > MAX_ITEMS:
            raise ValueError(f"a plan lists at most {MAX_ITEMS} work items, got {tiles.item_count(self.tiling)}")

    def _dealt(self) -> Iterator[tuple[int, Item]]:
        """Each item that is not empty, and its worker."""
        t, shape = self.tiling, self.shape
        heights = shape.groups or (shape.m,) * shape.batch
        firsts = [0, *accumulate(tiles.count(m, t.tile_m) * tiles.count(t.n, t.tile_n) for m in heights)]
        for number in range(tiles.item_count(t)):
            tile, part = tiles.place(t, number, tiles.count(shape.m, t.tile_m))
            batch = bisect_right(firsts, tile) - 1
            _, *region = tiles.region(t, heights[batch], tile - firsts[batch], part, tile >= t.tiles - t.cut)
            item = Item(batch, *region)
            if item.rows and item.columns:
                yield number % t.workers, item

    @cached_property
    def items(self) -> list[list[Item]]:
        items: list[list[Item]] = [[] for _ in range(self.tiling.workers)]
        for worker, item in self._dealt():
            items[worker].append(item)
        return items

    @property
    def utilisation(self) -> float:
        """The mean worker's multiplications over the busiest one's."""
        loads = [sum(item.rows * item.columns * item.depth for item in items) for items in self.items]
        return sum(loads) / len(loads) / max(loads)

    @property
    def cycles(self) -> float:
        """The cost model's estimate."""
        return cost.cycles(self.tiling, self.shape, self.device)

    @property
    def workspace(self) -> int:
        """Bytes of float32 partial sums."""
        t = self.tiling
        return waves(t)[0] * t.parts_k * min(t.tile_m, self.shape.m) * min(t.tile_n, t.n) * 4

    @property
    def bytes_moved(self) -> int:
        """Operands read past a shared cache that drops its oldest panels first, plus outputs and partial sums."""
        cached: dict[tuple[int, ...], float] = {}
        moved = held = 0.0
        for _, item in self._dealt():
            a = (0, item.batch, item.row, item.rows, item.k), item.rows * item.depth * self.device.a_bytes
            b = (1, item.batch, item.column, item.columns, item.k), item.columns * item.depth * self.device.b_bytes
            for panel, size in (a, b):
                if cached.pop(panel, None) is None:
                    moved, held = moved + size, held + size
                cached[panel] = size
            while held > self.device.shared_cache and cached:
                held -= cached.pop(next(iter(cached)))
            moved += 4 * item.rows * item.columns * (1 if item.depth == self.tiling.k else 2)
        return round(moved)


def plan(
    m: int | Sequence[int],
    n: int,
    k: int,
    workers: int | None = None,
    schedule: Schedule | str = "auto",
    batch: int = 1,
    device: Device | None = None,
) -> Plan:
    """The work items of `batch` m × n × k products, or of groups with these numbers of rows.

    Without a `device`, tiles are 256 × 256 unless the schedule says otherwise, and can be cut anywhere along M and N.
    """
    groups = tuple(m) if isinstance(m, Sequence) else ()
    if not all(rows == 0 or is_size(rows) for rows in groups) or (groups and batch != 1):
        raise ValueError(f"m must be a size, or the rows of each group with batch=1; got {m!r} and batch={batch!r}")
    shape = Shape(max(groups, default=0) if isinstance(m, Sequence) else m, n, k, batch, groups)
    chosen = checked(schedule)
    for name, value in zip(("m", "n", "k", "batch"), shape):
        if not is_size(value):
            raise ValueError(f"{name} must be a positive integer under 2^31, got {value!r}")
    workers = _workers(workers, chosen, device)
    device = device._replace(workers=workers) if device else Device(workers, (256, 256), (2**31, 2**31))
    return Plan(chosen or cost.choose(shape, device), shape, device)


def _workers(workers: int | None, schedule: Schedule | None, device: Device | None) -> int:
    """The caller's, or else the schedule's, or else the device's."""
    scheduled = schedule.workers if schedule else None
    if workers is None:
        workers = scheduled or (device.workers if device else None)
    if workers is None or not is_size(workers) or workers > MAX_WORKERS:
        raise ValueError(f"workers must be a positive integer of at most {MAX_WORKERS}, got {workers!r}")
    if scheduled not in (None, workers):
        raise ValueError(f"workers must agree with the schedule's {scheduled}, got {workers}")
    return workers
