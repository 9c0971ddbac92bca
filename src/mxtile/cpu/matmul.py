"""Products on the CPU. What depends only on the kinds of the operands is prepared once."""

from array import array
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

import numpy as np
import torch

from mxtile.cpu import isa as isas
from mxtile.cpu import operands, product, team
from mxtile.cpu.conversion import usable
from mxtile.cpu.isa import Isa
from mxtile.cpu.jit.compiler import kernel
from mxtile.cpu.jobs import SPARE, Setup, spare_bytes
from mxtile.cpu.kernels.finish import Epilogue, finish
from mxtile.cpu.kernels.pairing import Pairing, pair
from mxtile.cpu.launch import Driver
from mxtile.cpu.memory import Record
from mxtile.cpu.operands import Owners
from mxtile.cpu.records import TILE, TOTALS_STRIDE
from mxtile.epilogue import Activation
from mxtile.formats import Format
from mxtile.formats.elements import BF16, FP32, INT32
from mxtile.formats.presets import AUTO_INT8
from mxtile.formats.strips import Encoding, round_up
from mxtile.problems import Finish, Linear, Matmul
from mxtile.schedule import cost
from mxtile.schedule.options import Device, Schedule, Shape
from mxtile.schedule.resolve import resolve, waves
from mxtile.schedule.tiles import Tiling, count
from mxtile.tensor import PackedTensor, QuantizedTensor
from mxtile.tensor.dtypes import FLOATS, PLAIN
from mxtile.tensor.relayout import in_rows

_Words = tuple[int, ...]
_SMALL = 20_000  # cycles of work for which waking a second thread does not pay


@lru_cache(4096)
def _tiling(schedule: Schedule | None, shape: Shape, device: Device, split_k: bool) -> Tiling:
    if schedule is None:
        alone = device._replace(workers=1)
        if cost.cycles(resolve(Schedule(), shape, alone), shape, alone) < _SMALL:
            device = alone
        schedule = cost.choose(shape, device, split_k)
    return resolve(schedule, shape, device)


class _Launch(NamedTuple):
    setup: Record
    tiling: Tiling
    waves: list[tuple[int, int, int]]
    rows: int
    threads: int
    scratch: int


class PreparedProduct:
    """For all weights of one kind and shape. It holds none of them."""

    def __init__(self, how: "_ProductFor", w: QuantizedTensor) -> None:
        self.isa = isa = how.isa
        self.k = w.shape[-1]
        self.n = Finish(how.out, activation=how.activation).columns(w.shape[-2])
        a = operands.unscaled(how.a) if how.out == torch.int32 else how.a
        b = operands.unscaled(w.encoding) if how.out == torch.int32 else w.encoding
        staged = operands.row_encoding(how.input_format) if how.input_format else a
        self.pairing: Pairing = pair(isa, staged, b, self.k)
        self.input = product.conversion(isa, a, staged, self.pairing, self.k)
        if isinstance(how.out, Format):
            out = FP32
            self.output = product.conversion(isa, Encoding(FP32), operands.row_encoding(how.out), None, self.n)
        else:
            out = PLAIN[how.out]
            self.output = product.NO_CONVERSION
        bias = None if how.bias is None else PLAIN[how.bias]
        self.product = product.build(isa, self.pairing, w, out, bias, how.activation, self.output, how.accumulates)
        self.k_block = max(self.product.blocking.k_block, self.product.blocking.long_block)
        device = product.device(isa, self.pairing, self.k, how.activation, self.output, not self.product.pack)
        self.device = device._replace(tile=(self.product.blocking.rows, device.tile[1]))
        self._last: tuple[object, _Launch] | None = None

    @cached_property
    def driver(self) -> Driver:
        """A decoder has a driver of its own, and never compiles this one."""
        return Driver("matmul", self.isa)

    def _launch(
        self, m: int, rows: int, shape: Shape, schedule: Schedule | None, keep_order: bool, threads: int
    ) -> _Launch:
        pairing, device = self.pairing, self.device._replace(workers=threads)
        t = _tiling(schedule, shape, device, pairing.exact or not keep_order)
        (held, fills), threads, tallest = waves(t), min(threads, t.workers), min(t.tile_m, shape.m)
        # With one tile across, nobody shares staged rows: each item stages its own, a block at a time, in cache.
        own = count(t.n, t.tile_n) == 1 and shape.batch * shape.m <= m
        own &= not (self.input.whole_rows or pairing.a.massive)
        row_bytes = pairing.row_bytes(self.k_block if own else self.k)
        widest = (self.k_block if own else self.k) if self.input.quantize else 0
        spare = round_up(SPARE + max(map(spare_bytes, (widest, TILE))), 64)
        thread_bytes = round_up(spare + own * tallest * row_bytes, 4096)
        counters, partial_bytes = t.workers + held, tallest * TOTALS_STRIDE
        # Staged rows go last: hardware prefetchers stride past them, and would steal lines that a thread is writing.
        spaces, partials, floats, staged, end = accumulate((
            64 * counters,
            threads * thread_bytes,
            held * t.parts_k * partial_bytes,
            self.output.whole_rows * rows * 4 * round_up(t.n, 16),
            0 if own else m * row_bytes,
        ))  # fmt: skip
        totals = INT32 if pairing.exact else FP32
        add = kernel(finish, self.isa, Epilogue(totals, totals, accumulate=True)) if held else 0
        setup = Setup(
            add=add,
            relax=team.RELAX,
            m=m,
            staged=0 if own else staged,
            own_staged=spare,
            staged_bytes=row_bytes,
            group_bytes=pairing.group_bytes,
            counters=counters,
            partials=partials,
            partial_bytes=partial_bytes,
            floats=floats,
            threads=spaces,
            thread_bytes=thread_bytes,
            input=self.input,
            tiling=t,
        )
        return _Launch(setup=Record(setup), tiling=t, waves=fills, rows=rows, threads=threads, scratch=end)

    def launch(self, m: int, rows: int, shape: Shape, schedule: Schedule | None, keep_order: bool) -> _Launch:
        """For `m` rows of inputs and `rows` of outputs. `keep_order` makes sums the same for any shape or team."""
        key = m, rows, shape, schedule, keep_order, torch.get_num_threads()
        if (last := self._last) is None or last[0] != key:
            last = self._last = key, self._launch(*key)
        return last[1]

    def run(self, launch: _Launch, w: Record, a: _Words, out: _Words, bias: int, groups: _Words = (0, 0)) -> None:
        for wave in launch.waves:
            job = launch.setup.address, w.address, bias, *groups, *wave, *a, *out  # the words of a MatmulJob
            self.driver.run(job, launch.rows, launch.threads, launch.scratch)


def device_for(format: Format, k: int) -> Device:
    """What the schedules are told of packed weights in this format, times inputs in the format that suits them best."""
    b = Encoding(format.element, format.scale, format.block[1] or 0)
    a = operands.row_encoding(AUTO_INT8) if b.element.unit else Encoding(BF16)
    return product.device(isas.current(), pair(isas.current(), a, b, k), k, None, product.NO_CONVERSION, packed=True)


_by_kind: dict[object, PreparedProduct] = {}


class _ProductFor(NamedTuple):
    """All that a product's kernels depend on, apart from its weights."""

    isa: Isa
    a: Encoding
    out: torch.dtype | Format
    bias: torch.dtype | None
    activation: Activation | None
    accumulates: bool
    input_format: Format | None

    def prepare(self, w: QuantizedTensor) -> tuple[PreparedProduct, Record]:
        w = usable(w, self.activation)
        kind = self, type(w), w.shape[-2:], w.encoding, w.transposed and w.stored.encoding
        if (prepared := _by_kind.get(kind)) is None:
            if len(_by_kind) > 1000:
                _by_kind.clear()
            prepared = _by_kind[kind] = PreparedProduct(self, w)
        return prepared, product.bound(prepared.product, w, prepared.pairing)


def prepare(
    a: Encoding, w: QuantizedTensor, how: Finish, input_format: Format | None
) -> tuple[PreparedProduct, Record]:
    """Return the product and the record of these weights. Packed weights keep both."""
    wanted = _ProductFor(
        isa=isas.current(),
        a=a,
        out=how.out,
        bias=None if how.bias is None else how.bias.dtype,
        activation=how.activation,
        accumulates=how.onto is not None,
        input_format=input_format,
    )
    return w.prepared(wanted) if isinstance(w, PackedTensor) and not w.transposed else wanted.prepare(w)


def _batches(p: Matmul, m: int, t: Tiling) -> torch.Tensor:
    """Group records for matrices of `m` rows each."""
    assert p.batch is not None
    index, (a, w, bias), tiles = np.arange(len(p.batch)), p.batch.numpy().T, count(m, t.tile_m) * count(t.n, t.tile_n)
    return torch.from_numpy(np.stack([index * tiles, a * m, index * m, np.full_like(a, m), w, bias], 1))


def _groups(runs: list[tuple[int, int, int]], bias: torch.Tensor | None, t: Tiling) -> torch.Tensor:
    """Group records for runs of rows, each given as its matrix, first row and height."""
    words, tiles, across, own_bias = array("q"), 0, count(t.n, t.tile_n), bias is not None and bias.ndim > 1
    for matrix, start, rows in runs:
        words.extend((tiles, start, start, rows, matrix, matrix * own_bias))
        tiles += count(rows, t.tile_m) * across
    return torch.frombuffer(words, dtype=torch.int64)


def matmul(p: Matmul) -> torch.Tensor | QuantizedTensor:
    how, a = p.finish, in_rows(p.a)
    prepared, w = prepare(a.encoding, p.w, how, p.input_format)
    m, rows, n, k = prod(a.shape[:-1]), p.rows, prepared.n, prepared.k
    if p.ends is not None:
        runs = [(i, start, stop - start) for i, (start, stop) in enumerate(pairwise([0, *p.ends])) if stop > start]
        # Their order changes no schedule, and sorted they recur from call to call.
        heights = tuple(sorted(run[2] for run in runs))
        m = rows = p.ends[-1]
        shape = Shape(max(heights, default=0), n, k, 1, heights)
    else:
        shape = Shape(m, n, k) if p.batch is None else Shape(a.shape[-2], n, k, len(p.batch))

    owners: Owners = []
    out = operands.output(how, (p.rows, n), filled=rows)
    if rows:
        launch, groups = prepared.launch(m, rows, shape, p.schedule, keep_order=False), (0, 0)
        if p.ends is not None:
            groups = operands.address(_groups(runs, how.bias, launch.tiling), owners), len(runs)
        elif p.batch is not None:
            groups = operands.address(_batches(p, shape.m, launch.tiling), owners), len(p.batch)
        target = operands.plain_rows(out, owners) if isinstance(out, torch.Tensor) else operands.rows_of(out, owners)
        prepared.run(launch, w, operands.rows_of(a, owners), target, operands.address(how.bias, owners), groups)
    return out


def linear(w: QuantizedTensor, dtype: torch.dtype, biased: bool, input_format: Format | None) -> Linear:
    how = Finish(dtype, torch.empty(0, dtype=torch.float32) if biased else None)
    prepared, weights = prepare(Encoding(FLOATS[dtype]), w, how, input_format)
    (n, k), size, rest = w.shape, dtype.itemsize, operands.NO_ROWS[2:]

    def run(x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """A call at one token is over in microseconds, so every line here shows."""
        x, out, m = x.resolve_neg().contiguous(), x.new_empty((*x.shape[:-1], n)), x.numel() // k
        launch = prepared.launch(m, m, Shape(m, n, k), None, True)
        prepared.run(
            launch,
            weights,
            (x.data_ptr(), k * size, *rest),
            (out.data_ptr(), n * size, *rest),
            0 if bias is None else bias.data_ptr(),
        )
        return out

    return run
