"""Predicts an expert-parallel call from a rank's arithmetic and its link, with the layer's own plan of waves.

Routing is uniform, every rank has the same load, and each has a full-duplex link to a switch that never blocks.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from mxtile.bench.workload import Sizes
from mxtile.formats import Format, get_format
from mxtile.parallel.placement import Placement
from mxtile.parallel.waves import in_waves, wave_count
from mxtile.parallel.wire import ROUTE_BYTES, Wire

TOKEN_FORMAT = get_format("int8", (1, 64))  # unlike "auto", it can be quantized before it is sent


class Traffic(NamedTuple):
    """Bytes on a rank's link, in each direction, for each wave."""

    tokens: np.ndarray
    outputs: np.ndarray

    @property
    def total(self) -> float:
        return float(self.tokens.sum() + self.outputs.sum())


@cache
def _per_token(sizes: Sizes, ranks: int) -> np.ndarray:
    """The routes and rows that a token sends to other ranks, by slice."""
    sample = np.random.default_rng(0).random((8192, sizes.experts)).argsort()[:, : sizes.top_k]
    return Placement([sizes.experts // ranks] * ranks).manifest(sample).counts.mean(0) * (ranks - 1) / len(sample)


def traffic(
    sizes: Sizes, ranks: int, tokens: int, bytes_per_second: float, waves: int | None = None, back: str | None = None
) -> Traffic:
    """For this many bfloat16 tokens on each rank, and weights that take int8 inputs."""
    formats: list[Format | None] = [TOKEN_FORMAT, get_format(back) if back else None]
    token, output = (Wire(format, torch.bfloat16, sizes.hidden).row_bytes for format in formats)
    waves = waves or wave_count(tokens * sizes.top_k * sizes.hidden * 2, bytes_per_second)
    routes, rows = in_waves(_per_token(sizes, ranks), waves) * tokens
    return Traffic(rows * token + routes * ROUTE_BYTES, routes * output)


def plain_traffic(sizes: Sizes, ranks: int, tokens: int) -> Traffic:
    each_way = np.array([tokens * sizes.top_k * (ranks - 1) / ranks * sizes.hidden * 2])
    return Traffic(each_way, each_way)


def seconds(load: Traffic, arithmetic: float, bytes_per_second: float, latency: float = 0) -> float:
    """The link carries all the tokens and then the outputs. A wave's arithmetic lies between its two transfers."""
    arrivals = 2 * latency + load.tokens.cumsum() / bytes_per_second
    computed, sent = 0.0, arrivals[-1]
    for arrival, size in zip(arrivals, load.outputs):
        computed = max(computed, arrival) + arithmetic / len(arrivals)
        sent = max(sent, computed) + size / bytes_per_second
    return float(sent + latency)
