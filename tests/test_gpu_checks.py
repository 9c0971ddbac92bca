"""The checks on first use: right kernels pass them, and kernels with injected faults never give a result.

The interpreter gets no checks of its own, so these tests put the GPU's back end in its place.
"""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from unittest.mock import patch

import pytest
import torch
from offline import hasten_interpreter
from on_gpu import ALL, BF16, DEVICE, ON_GPU, assert_near, by_reference, dense, needs_gpu, quantized
from triton.runtime.errors import OutOfResources

import mxtile
from mxtile.gpu import conversion, families, machine, passes, product, verdicts
from mxtile.gpu.kernels import routes
from mxtile.gpu.verdicts import FallbackWarning, KernelError
from mxtile.nn import Experts, Linear
from mxtile.ops import backends
from mxtile.problems import Backend
from mxtile.schedule import Schedule

pytestmark = [
    pytest.mark.filterwarnings("error::mxtile.gpu.verdicts.FallbackWarning"),
]
KERNELS = {
    "convert": passes.convert,
    "product": product.product,
    "finish_rows": conversion.finish_rows,
    "dispatch": routes.dispatch,
    "combine": routes.combine,
}


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """Each test starts with no verdicts, and with no back end forced."""
    monkeypatch.delenv("MXTILE_BACKEND", raising=False)
    monkeypatch.setattr(backends, "_checked", {})
    monkeypatch.setattr(backends, "_load", cache(backends._load.__wrapped__))
    if not ON_GPU:
        hasten_interpreter(monkeypatch)
        if not ALL:
            monkeypatch.setattr(families, "_STEPS", 1)  # The interpreter takes seconds over a layer's whole sample.
        monkeypatch.setattr(backends, "name_for", lambda device, forced=None: forced or "triton")
        monkeypatch.setattr(backends, "_compiles_for", lambda device: True)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        yield


@pytest.fixture
def inject(monkeypatch):
    """Puts `fault(launch, arguments)` in place of each launch of a kernel, below the back end's own handling."""

    def put(name, fault):
        kernel = KERNELS[name]
        run = kernel.run

        def faulty(*arguments, **options):
            return fault(lambda: run(*arguments, **options), arguments)

        monkeypatch.setattr(kernel, "run", faulty)

    return put


def output_of(name, arguments):
    """The tensor that a launch of this kernel writes."""
    if name == "product":
        return arguments[0].out.codes
    if name == "convert":
        return arguments[1].codes
    return arguments[{"finish_rows": 5, "dispatch": 3, "combine": 3}[name]]


def spoiling(name):
    """The kernel runs, and then the last row of its output is wrong. The dispatch swaps two routes."""

    def fault(launch, arguments):
        launch()
        out = output_of(name, arguments)
        if name == "dispatch":
            out[[0, 5]] = out[[5, 0]]
        else:
            out[..., -1, :] += 1

    return fault


def failing(error):
    def fault(launch, arguments):
        raise error

    return fault


def layer_and_batch(tokens=5):
    gate_up = quantized(torch.randn(3, 128, 96) / 10, "mxfp4")
    down = quantized(torch.randn(3, 96, 64) / 8, "mxfp4")
    batch = torch.randn(tokens, 96).to(BF16), torch.randint(0, 3, (tokens, 2)), torch.rand(tokens, 2)
    return lambda: Experts(gate_up, down, input_format=None), batch


def a_layer():
    make, batch = layer_and_batch()
    return lambda: make()(*batch)


def a_linear():
    w = quantized(torch.randn(48, 128), "nvfp4")
    x = torch.randn(3, 128).to(BF16)
    bias = torch.randn(48)
    return lambda: Linear(w, bias, input_format=None)(x)


def a_grouped_product():
    a = quantized(torch.randn(9, 256), "fp8_block", block=(1, 128))
    w = quantized(torch.randn(2, 64, 256) / 16, "fp8_block")
    return lambda: mxtile.grouped_matmul(a, w, [4, 5], activation=mxtile.SwiGLU())


def an_integer_sum():
    a, w = (torch.randint(-99, 99, (8, 512), dtype=torch.int8) for _ in range(2))
    onto = torch.randint(-99, 99, (8, 8), dtype=torch.int32)
    schedule = Schedule(split_k="all", k_parts=2)
    return lambda: mxtile.matmul(a, w.T, accumulate_into=onto.clone(), schedule=schedule)


def a_quantization():
    x = torch.randn(4, 100)
    return lambda: mxtile.quantize(x, "mxfp4", rule="mse")


def a_dequantization():
    return quantized(torch.randn(4, 100), "int4", block=(1, 32), zero_points=True).dequantize


def an_epilogue():
    arguments = torch.randint(-99, 99, (4, 64), dtype=torch.int32), torch.rand(4), torch.rand(64) / 9
    return lambda: mxtile.dequant_swiglu(*arguments)


def a_sum_of_routes():
    arguments = torch.randn(6, 40), torch.randint(0, 6, (3, 2)), torch.rand(3, 2)
    return lambda: backends.backend(arguments[0].device).combine(*arguments)


# Each operator with a kernel that it runs.
CASES = [
    (a_layer, "dispatch"),
    (a_layer, "product"),
    (a_layer, "combine"),
    (a_linear, "product"),
    (a_linear, "convert"),
    (a_grouped_product, "product"),
    (an_integer_sum, "product"),
    (a_quantization, "convert"),
    (a_dequantization, "convert"),
    (an_epilogue, "finish_rows"),
    (a_sum_of_routes, "combine"),
]
OPERATORS = list(dict.fromkeys(operator for operator, _ in CASES))


def launches(call):
    with patch.object(machine, "launch", wraps=machine.launch) as launch:
        call()
    return sum(each.args[1] > 0 for each in launch.call_args_list)


@pytest.mark.parametrize("operator", OPERATORS)
def test_right_kernels_are_checked_once_and_then_run(operator, monkeypatch):
    monkeypatch.setenv("MXTILE_BACKEND", "triton")
    call = operator()
    state = torch.get_rng_state()
    first = launches(call)
    assert first > launches(call) > 0
    assert torch.equal(torch.get_rng_state(), state)
    assert_near(dense(call()), dense(by_reference(call)), 0.01)


@pytest.mark.parametrize(("operator", "kernel"), CASES)
def test_wrong_kernels_give_way_to_the_reference(operator, kernel, inject):
    call = operator()
    inject(kernel, spoiling(kernel))
    with pytest.warns(FallbackWarning, match="differs? from the reference") as warned:
        got = call()
        assert launches(call) == 0
    assert sum(each.category is FallbackWarning for each in warned) == 1
    assert torch.equal(dense(got), dense(by_reference(call)))


@pytest.mark.parametrize(
    "spoil",
    [lambda out: out.mul_(1.02), lambda out: out[0, 0, 0].fill_(torch.nan), lambda out: out[0, :, -16:].zero_()],
    ids=["2% off", "one NaN", "the last columns lost"],
)
def test_small_faults_are_caught(spoil, inject):
    inject("product", lambda launch, arguments: (launch(), spoil(output_of("product", arguments))))
    with pytest.warns(FallbackWarning):
        a_linear()()


def test_each_tile_is_checked_and_only_the_one_that_fails_is_given_up(inject):
    w = quantized(torch.randn(128, 128), "mxfp4")
    x = torch.randn(128, 128).to(BF16)
    spoiled = spoiling("product")
    inject("product", lambda launch, args: spoiled(launch, args) if args[-1].block.m >= 128 else launch())

    def in_tiles(rows):
        return mxtile.matmul(x[:rows], w.mT, schedule=Schedule((rows, 64)))

    assert launches(lambda: in_tiles(16))
    with pytest.warns(FallbackWarning):
        assert torch.equal(in_tiles(128), by_reference(in_tiles, 128))
    assert launches(lambda: in_tiles(16))


def test_kernels_that_cannot_compile_cost_one_warning_in_all(inject):
    calls = [operator() for operator in OPERATORS]
    for kernel in KERNELS:
        inject(kernel, failing(RuntimeError("at 3:4:\n    x = tl.dot(a, b)\nptxas fatal: unsupported target")))
    with pytest.warns(FallbackWarning, match="ptxas fatal: unsupported target") as warned:
        for call in calls:
            assert torch.equal(dense(call()), dense(by_reference(call)))
    assert len(warned) == 1 and "\n" not in str(warned[0].message)


def without_a_c_compiler(monkeypatch):
    def describe(device):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")

    monkeypatch.setattr(machine, "describe", describe)
    return "C compiler"


def with_a_broken_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "mxtile.gpu.checked", None)
    return "ModuleNotFoundError"


@pytest.mark.parametrize("break_it", [without_a_c_compiler, with_a_broken_triton])
def test_a_triton_that_cannot_start_leaves_everything_to_the_reference(break_it, monkeypatch):
    calls = [operator() for operator in OPERATORS]
    cause = break_it(monkeypatch)
    with pytest.warns(FallbackWarning, match=cause) as warned:
        for call in calls:
            assert torch.equal(dense(call()), dense(by_reference(call)))
    assert len(warned) == 1 and backends.name_in_use(torch.empty(0).device) == "reference"
    monkeypatch.setenv("MXTILE_BACKEND", "triton")
    with pytest.raises(KernelError, match=cause):
        calls[0]()


def test_a_layer_with_packed_weights_survives_a_failure_after_its_check(inject):
    make, (x, ids, weights) = layer_and_batch()
    layer = make()
    want = layer(x, ids, weights)
    inject("product", failing(OutOfResources(300_000, 232_448, "shared memory")))
    with pytest.warns(FallbackWarning, match="shared memory"):
        assert_near(layer(x, ids, weights), want, 0.01)
    ids[0] = 99
    assert launches(lambda: layer(x, ids, weights)) == 0 and not layer(x, ids, weights)[0].any()


@pytest.mark.parametrize("fault", [spoiling("convert"), failing(RuntimeError("no ptxas"))], ids=["wrong", "failing"])
def test_a_forced_back_end_raises_every_time_and_never_falls_back(fault, inject, monkeypatch):
    monkeypatch.setenv("MXTILE_BACKEND", "triton")
    call = a_quantization()
    inject("convert", fault)
    for _ in range(2):
        with pytest.raises(KernelError, match="MXTILE_BACKEND=triton forbids the reference"):
            call()


def test_a_lack_of_memory_condemns_no_kernel(inject):
    errors = [torch.OutOfMemoryError("CUDA out of memory")]
    inject("convert", lambda launch, args: failing(errors.pop())(launch, args) if errors else launch())
    call = a_quantization()
    with pytest.raises(torch.OutOfMemoryError):
        call()
    assert launches(call) == 2


def test_every_operator_of_a_back_end_has_its_checked_form():
    checked = backends.backend(torch.empty(0).device)
    assert [name for name in vars(Backend) if not name.startswith("_") and not hasattr(checked, name)] == []


def test_a_refused_argument_is_still_refused():
    x = torch.randn(600, 64)
    with pytest.raises(ValueError, match=r"tile must be .* at most"):
        mxtile.matmul(x, x.T, schedule=Schedule((512, 64)))


def test_the_callers_modes_do_not_reach_a_check():
    call = a_linear()
    x = torch.randn(4, 100)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(DEVICE, BF16), torch.inference_mode():
            assert launches(lambda: mxtile.quantize(x, "nvfp4")) == 2
            assert launches(call) == 4
    finally:
        torch.set_default_dtype(torch.float32)


def test_threads_share_one_check_and_one_warning(monkeypatch):
    call = a_quantization()
    together = threading.Barrier(4)
    checked = []

    def check(family, device):
        checked.append(family)
        raise KernelError("it differs")

    def work(_):
        together.wait()
        return dense(call())

    monkeypatch.setattr(families.QuantizeFamily, "check", check)
    with warnings.catch_warnings(record=True, action="always") as warned, ThreadPoolExecutor(4) as threads:
        results = list(threads.map(work, range(4)))
    assert len(checked) == len(warned) == 1
    assert all(torch.equal(result, dense(by_reference(call))) for result in results)


def test_a_compiled_layer_is_checked_when_it_first_runs(inject):
    make, batch = layer_and_batch()
    compiled = torch.compile(make(), fullgraph=True, backend="aot_eager")
    inject("combine", spoiling("combine"))
    with pytest.warns(FallbackWarning), torch.no_grad():
        got = compiled(*batch)
    assert torch.equal(got, by_reference(lambda: make()(*batch)))


def test_a_graph_captures_only_kernels_that_have_been_checked(monkeypatch):
    call = a_quantization()
    with patch.object(verdicts, "is_capturing", return_value=True):
        with pytest.raises(RuntimeError, match="make the same call once before capturing"):
            call()
    call()
    with patch.object(verdicts, "is_capturing", return_value=True):
        assert launches(call) == 1


@needs_gpu
def test_a_checked_layer_is_captured():
    make, batch = layer_and_batch()
    layer = make()
    want = layer(*batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = layer(*batch)
    graph.replay()
    assert torch.equal(captured, want)
