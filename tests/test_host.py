"""Life inside a host program: threads, forks, signals and memory."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from conftest import output_of, python, start_python

import mxtile
from mxtile.cpu import memory
from mxtile.cpu.jit import compiler

LAYER = """
import os, torch, mxtile
torch.manual_seed(0)
layer = mxtile.nn.Experts(*(mxtile.quantize(torch.randn(8, n, 256), "mxfp4") for n in (512, 256)))
batch = torch.randn(60, 256), *mxtile.route(torch.randn(60, 8), 2)
want = layer(*batch)
def same():
    return bool((layer(*batch).numpy() == want.numpy()).all())
"""


def small_layer(experts=8, hidden=256):
    return mxtile.nn.Experts(*(mxtile.quantize(torch.randn(experts, n, hidden), "mxfp4") for n in (2 * hidden, hidden)))


def batch(tokens, experts=8, hidden=256, top_k=2):
    return torch.randn(tokens, hidden), *mxtile.route(torch.randn(tokens, experts), top_k)


def test_concurrent_callers_of_one_layer_get_the_serial_results():
    layer, w = small_layer(), mxtile.quantize(torch.randn(300, 256), "int8").pack()
    batches = [batch(tokens) for tokens in (1, 5, 33, 70)]
    wanted = [(layer(*b), mxtile.linear(b[0], w)) for b in batches]

    def caller(i):
        b, (first, second) = batches[i], wanted[i]
        return all(torch.equal(layer(*b), first) and torch.equal(mxtile.linear(b[0], w), second) for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(caller, range(4)))


def test_concurrent_stream_k_calls_share_nothing():
    ones = torch.ones(16, 8192, dtype=torch.int8)
    schedule = mxtile.schedule.Schedule(split_k="tail", workers=170)

    def caller(_):
        return all((mxtile.matmul(ones, ones.T, schedule=schedule) == 8192).all() for _ in range(300))

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(caller, range(2)))


def test_the_thread_count_can_change_between_calls_and_exceed_the_cores():
    layer, b = small_layer(), batch(60)
    want = layer(*b)
    for threads in (1, 3, 4 * os.cpu_count(), 2):
        torch.set_num_threads(threads)
        assert torch.equal(layer(*b), want) and torch.get_num_threads() == threads


def test_one_thread_stays_one_thread():
    code = LAYER + "print(torch.get_num_threads(), len(os.listdir('/proc/self/task')))"
    assert python(code, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1") == "1 1"


def test_a_team_smaller_than_asked_finishes_the_job():
    assert python(LAYER + "torch.set_num_threads(6); print(same())", OMP_THREAD_LIMIT="2") == "True"


@pytest.mark.parametrize("imports", ["import numba, mxtile, torch", "import torch, mxtile, numba"])
def test_either_import_order(imports):
    code = "x = torch.ones(512, 512); q = mxtile.quantize(x, 'mxfp4')\n"
    code += "print({float(y.mean()) for _ in range(5) for y in (x @ x, mxtile.matmul(x, q.mT))})"
    assert python(f"{imports}\n{code}") == "{512.0}"


def test_forked_children_and_data_loader_workers():
    code = """
if not (child := os.fork()):
    os._exit(0 if same() else 1)
class Data:
    __len__ = lambda self: 4
    __getitem__ = lambda self, i: same()
print(os.waitpid(child, 0)[1], all(torch.utils.data.DataLoader(Data(), num_workers=2)), same())
"""
    assert python(LAYER + code) == "0 True True"


def test_a_child_may_be_the_first_to_run_a_kernel():
    code = """
import os, torch, mxtile
x = torch.ones(1024, 1024); x @ x; x + x
if not (child := os.fork()):
    import signal; signal.alarm(200)
    os._exit(int(mxtile.quantize(x, "int8").codes[5, 5]))
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""
    assert python(code) == "127"


def test_ctrl_c_and_a_failed_allocation_leave_the_layer_working():
    code = """
import resource, signal, threading
long = [t.repeat(300, 1) for t in batch]
threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    while True:
        layer(*long)
except KeyboardInterrupt:
    print(same())
longer = [t.repeat(1500, 1) for t in batch]
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + longer[0].nbytes + (8 << 20), -1))
try:
    layer(*longer)
except MemoryError:
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    print(same())
"""
    assert output_of(start_python(LAYER + code)).split() == ["True", "True"]


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def test_changing_shapes_compile_nothing_and_leave_memory_flat():
    layer, b = small_layer(hidden=64), batch(97, hidden=64)
    x, w = torch.randn(97, 640), mxtile.quantize(torch.randn(211, 640), "mxfp4")
    packed = w.pack()

    def calls(count):
        for i in range(0, count, 4):
            tokens = 97 - i % 97
            layer(*(t[:tokens] for t in b))
            mxtile.linear(x[:tokens], packed)
            mxtile.matmul(x[: tokens % 7 + 1], w[: 40 + i % 171].mT)
            mxtile.quantize(x[:tokens, : 40 + i % 599], "mxfp4")

    calls(2400)
    kernels, before = len(compiler._loaded), resident()
    calls(int(os.environ.get("MXTILE_TEST_CALLS", 4000)))
    assert len(compiler._loaded) == kernels and resident() - before < 8 << 20


def test_scratch_stays_bounded_at_ten_times_the_usual_size():
    layer, b = small_layer(1024, 64), batch(20_000, 1024, 64, top_k=32)
    with ThreadPoolExecutor(1) as fresh:
        out, size = fresh.submit(lambda: (layer(*b), memory.scratch.space.size)).result()
    assert size < 1.5 * memory.SCRATCH_BUDGET
    assert torch.equal(out[-3:], layer(*(t[-3:] for t in b)))


def test_sizes_past_the_limits_are_refused_before_anything_is_allocated():
    one = torch.ones(1, 1)
    with pytest.raises(ValueError, match="x must have axes shorter than 2"):
        mxtile.quantize(one.expand(1, 2**31), "int8")
    with pytest.raises(ValueError, match="a must have axes shorter than 2"):
        mxtile.matmul(one.expand(2**40, 1), mxtile.quantize(one, "int8"))
    with pytest.raises(ValueError, match="x must have axes shorter than 2"):
        mxtile.linear(one.expand(2**40, 1), mxtile.quantize(one, "int8"))
    with pytest.raises(ValueError, match="at most 16777216 matrices"):
        mxtile.matmul(one.expand(2**30, 1, 0, 1), mxtile.quantize(one.expand(2, 1, 1), "int8"))


def test_small_and_large_calls_keep_the_same_threads():
    """libgomp ends the threads that a smaller team leaves out."""
    code = """
import os, torch, mxtile
torch.set_num_threads(8)
w, seen = mxtile.quantize(torch.randn(512, 512), "int8").pack(), []
for rows in [*range(1, 400, 19)] * 2:
    mxtile.linear(mxtile.quantize(torch.randn(rows, 512), "mxfp8"), w)
    mxtile.matmul(torch.randn(rows, 512), w.mT, schedule=mxtile.schedule.Schedule((256, 256)))
    torch.zeros(1 << 18).add_(1)
    seen.append(frozenset(os.listdir("/proc/self/task")))
print(len(set(seen[21:])))
"""
    assert python(code) == "1"
