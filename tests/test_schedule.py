import json
import random
from pathlib import Path
from statistics import mean

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import QUANTIZED, assert_product, dense

import mxtile
from mxtile.schedule import Device, Schedule, plan

# Each worker's tiles, recorded from Ascend's own windowed scheduler.
RECORDED = [json.loads(line) for line in Path(__file__).with_name("windowed_schedules.jsonl").read_text().splitlines()]
ORDERS = ["row_major", "swizzle", "windowed"]
NO_CACHE = Device(1, (16, 16), (16, 16), shared_cache=0)


@pytest.mark.parametrize("case", RECORDED, ids=range(len(RECORDED)))
def test_recorded_schedules(case):
    options = {key: case[key] for key in ("tile", "tail_split", "edge_m", "edge_n") if key in case}
    schedule = Schedule(order="resident_a" if case.get("resident_a") else "windowed", **options)
    items = plan(case["m"], case["n"], 128, case["workers"], schedule, case.get("batch", 1)).items
    assert [[list(item[:5]) for item in worker] for worker in items] == case["tiles"]


def test_swizzled_bands():
    (items,) = plan(2, 4, 1, 1, Schedule((1, 1), "swizzle")).items
    assert [f"{item.row}{item.column}" for item in items] == ["00", "01", "02", "10", "11", "12", "13", "03"]


def test_stream_k_regimes():
    everything = plan(256, 512, 4096, 8, "stream_k").items
    assert [(item.column, item.k, item.depth) for (item,) in everything] == [
        (c, k, 1024) for c in (0, 256) for k in range(0, 4096, 1024)
    ]
    leftovers = plan(256, 256 * 10, 4096, 4, "stream_k").items
    assert [[item.depth for item in worker] for worker in leftovers] == [[4096, 2048, 4096]] * 4


def test_auto_plans_one_tile_for_the_most_workers():
    assert plan(256, 256, 4096, 4096).utilisation > 0


def test_empty_parts_move_no_bytes():
    halves, more = (plan(2, 1, 8, 64, Schedule(tail_split=(parts, 1)), device=NO_CACHE) for parts in (2, 8))
    assert halves.bytes_moved == more.bytes_moved


pairs = st.tuples(st.integers(1, 5), st.integers(1, 5))


@settings(max_examples=400)
@given(
    data=st.data(),
    n=st.integers(1, 60),
    steps=st.integers(1, 20),
    workers=st.integers(1, 256),
    tile=st.tuples(st.integers(1, 16), st.integers(1, 8)),
)
def test_every_row_column_and_step_is_visited_once(data, n, steps, workers, tile):
    m = data.draw(st.integers(1, 60) | st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(any))
    batch = 1 if isinstance(m, list) else data.draw(st.integers(1, 3))
    cut = (
        st.just({})
        | st.fixed_dictionaries({"tail_split": pairs})
        | st.fixed_dictionaries({"split_k": st.sampled_from(["all", "tail"]), "k_parts": st.none() | st.integers(1, 9)})
    )
    options = {
        "order": data.draw(st.sampled_from([*ORDERS, "resident_a"])),
        "band": data.draw(st.integers(1, 5)),
        **data.draw(cut),
    }
    device = Device(workers, (tile[0], 2 * tile[1]), (99, 99), (1, 2, 4))
    if data.draw(st.booleans()):
        options |= {
            "tile": device.tile,
            **data.draw(st.fixed_dictionaries({}, optional={"edge_m": pairs, "edge_n": pairs})),
        }
    try:
        items = plan(
            m,
            n,
            4 * steps - 1,
            workers,
            data.draw(st.sampled_from(["auto", *[Schedule(**options)] * 4])),
            batch,
            device,
        ).items
    except ValueError as error:
        assert "edge_" in str(error) or "resident_a" in str(error)
        assume(False)
    visits = [np.zeros((rows, n, 4 * steps - 1), int) for rows in (m if isinstance(m, list) else [m] * batch)]
    for b, row, rows, column, columns, k, depth in (item for worker in items for item in worker):
        assert column % 2 == 0 and k % 4 == 0
        assert row + rows <= len(visits[b]) and column + columns <= n and k + depth < 4 * steps
        visits[b][row : row + rows, column : column + columns, k : k + depth] += 1
    assert all((counts == 1).all() for counts in visits)


@pytest.mark.parametrize("workers", [32, 132])
def test_workers_are_kept_busy(workers):
    rng, shapes = random.Random(0), []
    while len(shapes) < 100:
        m, n, k = (round(2 ** rng.uniform(7, 13)) for _ in range(3))
        if -(-m // 256) * -(-n // 256) * -(-k // 128) >= 8 * workers:
            shapes.append((m, n, k))
    auto, whole = (
        mean(plan(*shape, workers, schedule).utilisation for shape in shapes) for schedule in ("auto", "data_parallel")
    )
    assert auto >= 0.9 > whole


SCHEDULES = [
    "auto",
    "data_parallel",
    "split_k",
    "stream_k",
    *(Schedule((16, 64), order, tail_split=(2, 1)) for order in ORDERS),
    Schedule((32, 256), tail_split=(3, 4), workers=16),
    Schedule((32, 128), "windowed", edge_m=(2, 20), edge_n=(2, 128)),
    Schedule((40, 128), "resident_a", tail_split=(1, 2), workers=4),
    Schedule((8, 64), "swizzle", split_k="all", k_parts=7),
    Schedule((16, 64), split_k="tail", k_parts=20, workers=9),
]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=range(len(SCHEDULES)))
@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_small_integers_are_exact_under_every_schedule(schedule, threads):
    torch.set_num_threads(threads)
    a, w, bias = (torch.randint(-3, 4, shape).float() for shape in ((70, 2900), (300, 2900), (300,)))
    want = a @ w.T + bias
    for left, right in ((a.to(torch.int8), w.to(torch.int8)), (a.bfloat16(), mxtile.quantize(w, "mxfp4").pack())):
        assert torch.equal(mxtile.matmul(left, right.mT, bias, torch.float32, schedule=schedule), want)


@pytest.mark.parametrize("workers", [1, 3, 7, 82, 128, 170])
def test_stream_k_over_groups(workers):
    counts, a, w = (
        [1, 0, 17, 130],
        torch.randint(-3, 4, (148, 2880)).float(),
        torch.randint(-3, 4, (4, 48, 2880)).float(),
    )
    want = torch.cat([rows @ matrix.T for rows, matrix in zip(a.split(counts), w)])
    schedule = Schedule(split_k="tail", workers=workers)
    assert torch.equal(mxtile.grouped_matmul(a.to(torch.int8), w.to(torch.int8), counts, schedule=schedule), want.int())


@pytest.mark.parametrize("format", QUANTIZED)
def test_splitting_k_in_every_format(format):
    x, w, bias = torch.randn(5, 1500).bfloat16(), mxtile.quantize(torch.randn(70, 1500), format), torch.randn(70)
    for weights in (w, w.pack()):
        got = mxtile.matmul(x, weights.mT, bias, schedule=Schedule(split_k="all", k_parts=5))
        assert_product(got, x.double(), dense(w).T, bias)


@pytest.mark.parametrize("format", ["int8", "mxfp8"])
def test_the_epilogue_runs_after_the_parts_are_summed(format):
    a, w = torch.randint(-3, 4, (300, 1000), dtype=torch.int8), torch.randint(-3, 4, (2, 600, 1000), dtype=torch.int8)
    arguments = {"counts": [290, 10], "bias": torch.randn(2, 600), "activation": mxtile.SwiGLU(), "out_format": format}
    whole = mxtile.grouped_matmul(a, w, **arguments, schedule="data_parallel").dequantize()
    for schedule in (Schedule((16, 128), split_k="all", k_parts=4), Schedule(tail_split=(2, 2), workers=64)):
        assert torch.equal(mxtile.grouped_matmul(a, w, **arguments, schedule=schedule).dequantize(), whole)


def test_parts_are_summed_in_ascending_k():
    a = torch.zeros(2, 3 * 128)
    a[0, ::128], a[1, ::128] = torch.tensor([2.0**24, 1, -(2.0**24)]), torch.tensor([2.0**24, -(2.0**24), 1])
    for run in range(50):
        torch.set_num_threads(1 + run % 4)
        assert mxtile.matmul(a, torch.ones(384, 1), schedule=Schedule(split_k="all", k_parts=3)).flatten().tolist() == [
            0,
            1,
        ]


def test_the_workspace_does_not_grow_with_the_output():
    assert (
        plan(8192, 8192, 4096, 4, "split_k").workspace
        == plan(16384, 16384, 4096, 4, "split_k").workspace
        <= 64 * 256 * 256 * 4
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Schedule(tile=(0, 64)), "tile must be two positive integers"),
        (lambda: Schedule(order="spiral"), "order must be"),
        (lambda: Schedule(order=["swizzle"]), "order must be"),
        (lambda: plan(1, 1, 1, 2, Schedule(workers=3)), "workers must agree with the schedule's 3, got 2"),
        (lambda: Schedule(k_parts=2), "k_parts needs split_k"),
        (lambda: Schedule(split_k="all", tail_split=(2, 2)), "use one of them"),
        (lambda: Schedule(workers=10**6), "at most 4096"),
        (lambda: plan(0, 1, 1, 1), "m must be a positive integer"),
        (lambda: plan(1, 1, 1), "workers must be a positive integer"),
        (lambda: plan(2**30, 2**30, 1, 1), "at most 2000000 work items"),
        (lambda: plan(1040, 256, 1, 8, Schedule((256, 256), edge_m=(3, 100))), r"edge_m=\(3, 100\) cannot cover 1040"),
        (lambda: plan(768, 256, 1, 8, Schedule(order="resident_a")), "3 rows of tiles divide the 8 workers"),
        (
            lambda: mxtile.matmul(torch.ones(4, 4), torch.ones(4, 4), schedule=Schedule((16, 50))),
            r"multiple of \(1, 64\)",
        ),
        (
            lambda: mxtile.matmul(torch.ones(4, 4), torch.ones(4, 4), schedule=Schedule((512, 256))),
            r"at most \(256, 256\)",
        ),
    ],
)
def test_impossible_parameters(call, words):
    with pytest.raises(ValueError, match=words):
        call()
