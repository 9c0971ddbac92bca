"""What a caller can ask of a schedule, and what a back end tells it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mxtile.schedule import tiles

ORDERS = {
    "row_major": tiles.ROW_MAJOR,
    "swizzle": tiles.SWIZZLE,
    "windowed": tiles.WINDOWED,
    "resident_a": tiles.RESIDENT_A,
}
MAX_WORKERS = 4096


@dataclass(frozen=True)
class Schedule:
    """How a product's tiles are ordered, cut and dealt to workers. What is left as None, the back end picks.

    tile: rows and columns of output in a tile.
    order: "row_major"; "swizzle", in bands of `band` (3) tile columns; "windowed", in windows of `band` (4) tile
        rows; or "resident_a", where each worker stays on one row of tiles.
    tail_split: the parts along M and N into which the last round's tiles are cut.
    edge_m, edge_n: (count, size): the last `count` tiles share what the others leave, all but one of them `size` long.
    split_k: which tiles are cut along K: "all", or the "tail" that does not fill a round; into `k_parts` parts.
    """

    tile: tuple[int, int] | None = None
    order: str = "row_major"
    band: int | None = None
    tail_split: tuple[int, int] = (1, 1)
    edge_m: tuple[int, int] | None = None
    edge_n: tuple[int, int] | None = None
    split_k: str | None = None
    k_parts: int | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        for name in ("tile", "tail_split", "edge_m", "edge_n"):
            pair = getattr(self, name)
            if pair is not None or name == "tail_split":
                if not isinstance(pair, tuple | list) or len(pair) != 2 or not all(map(is_size, pair)):
                    raise ValueError(f"{name} must be two positive integers, got {pair!r}")
                object.__setattr__(self, name, tuple(pair))
        for name in ("band", "k_parts", "workers"):
            if getattr(self, name) is not None and not is_size(getattr(self, name)):
                raise ValueError(f"{name} must be a positive integer, got {getattr(self, name)!r}")
        if not isinstance(self.order, str) or self.order not in ORDERS:
            raise ValueError(f"order must be one of {', '.join(ORDERS)}; got {self.order!r}")
        if self.split_k not in (None, "all", "tail"):
            raise ValueError(f"split_k must be None, 'all' or 'tail', got {self.split_k!r}")
        if self.k_parts and not self.split_k:
            raise ValueError("k_parts needs split_k='all' or 'tail'")
        if self.split_k and self.tail_split != (1, 1):
            raise ValueError("tail_split and split_k both cut the last tiles: use one of them")
        if max(self.workers or 1, self.k_parts or 1, self.tail_split[0] * self.tail_split[1]) > MAX_WORKERS:
            raise ValueError(f"workers and the parts of a tile must each be at most {MAX_WORKERS}, got {self}")


def is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31


NAMED = {"data_parallel": Schedule(), "split_k": Schedule(split_k="all"), "stream_k": Schedule(split_k="tail")}


def checked(schedule: Any) -> Schedule | None:
    """None stands for "auto"."""
    if isinstance(schedule, Schedule):
        return schedule
    if not isinstance(schedule, str) or (schedule != "auto" and schedule not in NAMED):
        raise ValueError(f"schedule must be auto, {', '.join(NAMED)} or a Schedule; got {schedule!r}")
    return NAMED.get(schedule)


class Shape(NamedTuple):
    """`batch` products of m × k by k × n; or with `groups`, one for each of those counts of rows."""

    m: int
    n: int
    k: int
    batch: int = 1
    groups: tuple[int, ...] = ()


class Device(NamedTuple):
    """A back end's limits and speeds for one kind of product. Times are in cycles, for one worker."""

    workers: int
    tile: tuple[int, int]  # preferred
    largest_tile: tuple[int, int]
    align: tuple[int, int, int] = (1, 1, 128)  # where tiles and their parts may start: scale blocks, pairs, strips
    a_bytes: float = 1  # per value
    b_bytes: float = 1
    products_per_cycle: float = 64
    decode_rows: float = 1  # getting weights ready costs as much as multiplying this many more rows
    bytes_per_cycle: float = 6
    item_cycles: float = 500
    shared_cache: int = 32 << 20
