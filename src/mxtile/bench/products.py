"""Dense and grouped products, and quantizing, against PyTorch and torchao."""

import os
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F

import mxtile
from mxtile.bench.race import Case, cycling
from mxtile.bench.workload import arithmetic, copies, peer_type, varied
from mxtile.tensor import QuantizedTensor

Shapes = Sequence[tuple[int, int]]
SHAPES = ((4096, 4096), (14336, 2048), (2048, 14336))  # N and K
_WEIGHTS = ("mxfp4", "int4", "nvfp4", "int8", "mxfp8", "fp8", "fp8_block", "mxfp6", "mxfp6_e3m2", "hif8", "bf16")


def _times(a: Any, w: Any) -> Any:
    return mxtile.matmul(a, w.mT)


def int8(shapes: Shapes) -> Iterator[Case]:
    for n, k in shapes:
        w = mxtile.quantize(torch.randn(n, k), "int8")
        packed, plain = copies(w), copies(w.codes)
        unpacked = [QuantizedTensor.from_parts(codes, w.scales, "int8") for codes in plain]
        for m in (1, 16, 1024):
            a = mxtile.quantize(torch.randn(m, k), "int8")
            contenders = {
                "mxtile": cycling(partial(_times, a), packed),
                "mxtile, not packed": cycling(partial(_times, a), unpacked),
                "torch._int_mm, unscaled": cycling(partial(lambda a, w: torch._int_mm(a, w.T), a.codes), plain),
            }
            yield Case(f"int8 × int8 {m}×{n}×{k}", contenders, 2 * m * n * k, arithmetic("int8"), w.nbytes)


def linear(shapes: Shapes) -> Iterator[Case]:
    for n, k in shapes:
        values = torch.randn(n, k).bfloat16()
        plain = {m: copies(values.to(peer_type("bf16", m))) for m in (1, 256)}
        for format in _WEIGHTS:
            w = mxtile.quantize(values, format)
            packed = copies(w)
            for inputs in ("auto", None) if format in ("mxfp4", "int4", "int8") else ("auto",):
                dots = arithmetic(format) if inputs else "bf16"
                for m, peer in plain.items():
                    x = torch.randn(m, k).bfloat16()
                    ours = cycling(partial(mxtile.linear, x, input_format=inputs), packed)
                    contenders = {"mxtile": ours, "PyTorch": cycling(partial(F.linear, x.to(peer[0].dtype)), peer)}
                    yield Case(f"{format}, inputs {inputs} {m}×{n}×{k}", contenders, 2 * m * n * k, dots, w.nbytes)


def plain(shapes: Shapes) -> Iterator[Case]:
    for n, k in shapes[:1]:
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            weights = copies(torch.randn(n, k).to(dtype))
            for m in (1, 16, 256):
                x = torch.randn(m, k).to(dtype)
                contenders = {
                    "mxtile": cycling(partial(_times, x), weights),
                    "torch.matmul": cycling(partial(F.linear, x), weights),
                }
                yield Case(f"{str(dtype).removeprefix('torch.')} {m}×{n}×{k}", contenders)


def _grouped_in_pytorch(a: QuantizedTensor, w: QuantizedTensor, rows: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    results = []
    for codes, scales, matrix, columns in zip(a.codes.split(rows), a.scales.split(rows), w.codes, w.scales):
        gate, up = (torch._int_mm(codes, matrix.T) * columns.T).mul_(scales).chunk(2, -1)
        h = F.silu(gate).mul_(up)
        scale = h.abs().amax(-1, keepdim=True) / 127
        results.append((h.div_(scale).round_().to(torch.int8), scale))
    return results


def grouped(_: Shapes) -> Iterator[Case]:
    experts, n, k = 8, 4096, 7168
    w = varied(mxtile.quantize(torch.randn(n, k), "int8"), range(experts))
    packed = w.pack()
    for m in (128, 2048):
        a, counts = mxtile.quantize(torch.randn(m, k), "int8"), [m // experts] * experts
        ours = partial(mxtile.grouped_matmul, a, counts=counts, activation=mxtile.SwiGLU(), out_format="int8")
        contenders = {
            "mxtile": cycling(ours, [packed]),
            "mxtile, not packed": cycling(ours, [w]),
            "PyTorch operators": cycling(partial(_grouped_in_pytorch, a, rows=counts[0]), [w]),
        }
        yield Case(
            f"grouped int8 + SwiGLU + int8, {experts} × {m // experts}×{n}×{k}",
            contenders,
            2 * m * n * k,
            arithmetic("int8"),
            w.nbytes,
        )


def _inductor_with_byte_scales(module: torch.fx.GraphModule, inputs: list[Any]) -> Any:
    """Compile a graph whose E8M0 scales stay plain bytes, since PyTorch's compiler for CPUs lacks that type."""
    from torch import _inductor

    for node in module.graph.nodes:
        node.args = tuple(torch.uint8 if argument is torch.float8_e8m0fnu else argument for argument in node.args)
    module.recompile()
    return _inductor.compile(module, inputs)


def quantize(_: Shapes) -> Iterator[Case]:
    x = torch.randn(4096, 4096).bfloat16()
    for format, element in (("mxfp8", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)):
        contenders = {"mxtile": cycling(partial(mxtile.quantize, format=format), [x])}
        if find_spec("torchao"):
            from torchao.prototype.mx_formats.mx_tensor import to_mx

            eager = partial(to_mx, elem_dtype=element, block_size=32)
            if shutil.which(os.environ.get("CXX", "c++")):  # torchao is written to be compiled, which needs this.
                compiled = torch.compile(eager, fullgraph=True, backend=_inductor_with_byte_scales)
                contenders["torchao"] = cycling(compiled, [x])
            contenders["torchao, not compiled"] = cycling(eager, [x])
        yield Case(f"quantize 4096² bf16 to {format}", contenders)
