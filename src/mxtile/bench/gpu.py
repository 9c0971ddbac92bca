"""The Triton back end against its targets. Under Triton's interpreter it runs tiny sizes, whose times mean nothing."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import mxtile
from mxtile.bench.workload import LAYERS, Batch, Run, Sizes
from mxtile.ops import backends
from mxtile.schedule import Schedule
from mxtile.schedule.tiles import count
from mxtile.tensor import QuantizedTensor

Facts = dict[str, object]
Work = Callable[[], object]


class Suite(NamedTuple):
    layers: Mapping[str, Sizes]
    few_tokens: tuple[int, ...]
    many_tokens: int
    batches: int  # of few tokens, so that no expert stays in the cache
    dense: tuple[tuple[int, int, int], ...]  # M, N, K
    grouped: tuple[tuple[int, int, int, int], ...]  # groups, rows of each, N, K
    stream_k: tuple[int, int]  # M, K
    stream_bytes: int


_FULL = Suite(
    {name: LAYERS[name] for name in ("gpt-oss-20b", "qwen3-30b")},
    few_tokens=(1, 4, 16, 64),
    many_tokens=4096,
    batches=8,
    dense=((4096, 7168, 16384), (4096, 4096, 7168), (4096, 7168, 2048), (64, 7168, 16384)),
    grouped=((8, 4096, 4096, 7168), (8, 4096, 7168, 2048)),
    stream_k=(7 * 128, 16384),
    stream_bytes=2 << 30,
)
_TINY = Suite({"tiny": Sizes(64, 32, 2, 1)}, (1,), 20, 1, ((16, 64, 128),), ((2, 16, 64, 128),), (16, 256), 1 << 10)


def _timer(work: Work, device: torch.device, captured: bool) -> Callable[[], float]:
    """The seconds that `work` takes. A CUDA graph leaves Python's share out."""
    if device.type == "cpu":
        return partial(_seconds, work, 1, lambda: None)
    work()
    if captured:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        work = graph.replay
    calls = max(3, round(0.03 / _seconds(work, 3, torch.cuda.synchronize)))
    return partial(_seconds, work, calls, torch.cuda.synchronize)


def _seconds(work: Work, calls: int, wait: Callable[[], None]) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def _race(works: list[Work], device: torch.device, rounds: int, captured: bool = True) -> list[float]:
    """Contenders take turns, since a GPU's clock follows its temperature."""
    timers = [_timer(work, device, captured) for work in works]
    return [median(times) for times in zip(*([timer() for timer in timers] for _ in range(rounds)))]


def _error(got: torch.Tensor, want: torch.Tensor) -> str:
    return f"error {float((got.float() - want.float()).norm() / want.float().norm()):.1e}"


def _bf16_layer(
    gate_up: torch.Tensor, down: torch.Tensor, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """The baseline: PyTorch's own grouped products, on dequantized weights."""
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, -1)
    routes = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    by_slot = torch.empty_like(routes).index_copy_(0, order, routes).view(*ids.shape, -1)
    return torch.bmm(weights.to(x.dtype).unsqueeze(1), by_slot).squeeze(1)


def _batch(sizes: Sizes, tokens: int, device: torch.device) -> Batch:
    scores, ids = torch.randn(tokens, sizes.experts, device=device).topk(sizes.top_k)
    return torch.randn(tokens, sizes.hidden, dtype=torch.bfloat16, device=device), ids, scores.softmax(-1)


def _random(format: str, shape: tuple[int, ...], device: torch.device, **options: Any) -> QuantizedTensor:
    return mxtile.quantize(
        torch.randn(shape, dtype=torch.bfloat16, device=device) * shape[-1] ** -0.5, format, **options
    )


def _over(layer: Run, batches: list[Batch]) -> None:
    for batch in batches:
        layer(*batch)


def _moe(suite: Suite, sizes: Sizes, bandwidth: float, device: torch.device, rounds: int) -> Iterator[tuple[str, str]]:
    hidden, inter, experts, top_k = sizes
    gate_up, down = (_random("mxfp4", (experts, n, k), device) for n, k in ((2 * inter, hidden), (hidden, inter)))
    theirs: Run = partial(_bf16_layer, gate_up.dequantize(torch.bfloat16), down.dequantize(torch.bfloat16))
    ours: dict[str, Run] = {
        inputs: mxtile.nn.Experts(gate_up, down, input_format=inputs) for inputs in ("auto", "bf16")
    }
    for tokens in (*suite.few_tokens, suite.many_tokens):
        few = tokens in suite.few_tokens
        batches = [_batch(sizes, tokens, device) for _ in range(suite.batches if few else 1)]
        read = sum(len(ids.unique()) for _, ids, _ in batches) * (gate_up.nbytes + down.nbytes) / experts
        *times, baseline = _race([partial(_over, layer, batches) for layer in (*ours.values(), theirs)], device, rounds)
        for (inputs, layer), seconds in zip(ours.items(), times):
            flops = 6 * tokens * top_k * hidden * inter / seconds
            rate = f"{read / seconds / bandwidth:.0%} of memory bandwidth" if few else f"{flops / 1e12:.0f} TFLOP/s"
            speed = f"{1e6 * seconds / len(batches):.1f} µs, {baseline / seconds:.2f}× bf16, {rate}"
            yield f"{tokens} tokens, {inputs} inputs", f"{speed}, {_error(layer(*batches[0]), theirs(*batches[0]))}"


def _fp8_operands(groups: int, m: int, n: int, k: int, device: torch.device) -> tuple[QuantizedTensor, QuantizedTensor]:
    return _random("fp8_block", (groups * m, k), device, block=(1, 128)), _random("fp8_block", (groups, n, k), device)


def _fp8_result(work: Callable[[], Any], a: QuantizedTensor, w: QuantizedTensor, rounds: int, captured: bool) -> str:
    (seconds,) = _race([work], a.device, rounds, captured)
    flops, read = 2 * a.numel() * w.shape[1] / seconds, (a.nbytes + w.nbytes) / seconds
    error = _error(work()[-16:], a[-16:].dequantize() @ w[-1].dequantize().T)
    return f"{1e6 * seconds:.1f} µs, {flops / 1e12:.0f} TFLOP/s, {read / 1e9:.0f} GB/s, {error}"


def _block_fp8(suite: Suite, device: torch.device, rounds: int) -> Iterator[tuple[str, str]]:
    for m, n, k in suite.dense:
        a, w = _fp8_operands(1, m, n, k, device)
        work = partial(mxtile.matmul, a, w[0].mT, out_dtype=torch.bfloat16)
        yield f"{m}×{n}×{k}", _fp8_result(work, a, w, rounds, captured=True)
    for groups, m, n, k in suite.grouped:
        a, w = _fp8_operands(groups, m, n, k, device)
        work = partial(mxtile.grouped_matmul, a, w, [m] * groups, out_dtype=torch.bfloat16)
        # It sends its table of groups from the host, which a graph cannot capture.
        yield f"{groups} groups of {m}×{n}×{k}", _fp8_result(work, a, w, rounds, captured=False)


def _stream_k(suite: Suite, processors: int, device: torch.device, rounds: int) -> Iterator[tuple[str, str]]:
    """A few tiles more than a wave. The named schedules are free to avoid that by choosing other tiles."""
    m, k = suite.stream_k
    n = (processors // count(m, 128) + 1) * 128
    a, w = (torch.randn(rows, k, dtype=torch.bfloat16, device=device) for rows in (m, n))
    fixed = [Schedule((128, 128), split_k=split, workers=processors) for split in (None, "tail")]
    schedules: list[Schedule | str] = [*fixed, "data_parallel", "stream_k"]
    times = _race([partial(mxtile.matmul, a, w.T, schedule=schedule) for schedule in schedules], device, rounds)
    for name, (whole, split) in (("in 128×128 tiles", times[:2]), ("in the cost model's tiles", times[2:])):
        yield f"bf16 {m}×{n}×{k} {name}", f"{1e6 * split:.1f} µs, {whole / split:.2f}× data-parallel"


def measure(rounds: int) -> dict[str, Facts]:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    if backends.name_for(device, backends.forced()) != "triton":
        raise ValueError("the GPU benchmarks need Triton and an NVIDIA GPU from Ampere on")
    import triton

    from mxtile.gpu.machine import describe

    torch.manual_seed(0)
    suite, name = (_FULL, torch.cuda.get_device_name()) if device.type == "cuda" else (_TINY, "Triton's interpreter")
    stream = torch.ones(suite.stream_bytes // 4, dtype=torch.float32, device=device)
    bandwidth = stream.nbytes / _race([stream.sum], device, rounds)[0]
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    sections: dict[str, Facts] = {"GPU": {"name": name, "versions": versions, "reads, GB/s": bandwidth / 1e9}}
    for layer, sizes in suite.layers.items():
        title = f"MXFP4 MoE, {layer} (targets: 2.5× bf16 to 64 tokens, 75% from 16; 500 TFLOP/s and 1× at 4096)"
        sections[title] = dict(_moe(suite, sizes, bandwidth, device, rounds))
    sections["Block FP8 (target: 1100 TFLOP/s)"] = dict(_block_fp8(suite, device, rounds))
    sections["Stream-K (target: 1.5×)"] = dict(_stream_k(suite, describe(device).processors, device, rounds))
    return sections
