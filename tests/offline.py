"""Compiles what operators would launch on a GPU, without one, and prints a line of JSON about each kernel.

    python tests/offline.py 90 "mxfp4 layer, 16 tokens" ...

The operators run as they are, on CPU tensors whose memory is never touched. Only the launch is left out.
"""

import io
import json
import os
import re
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from types import SimpleNamespace

import torch

import mxtile
from mxtile.tensor.parts import scales_shape

# Multiprocessors, and bytes of shared memory for one program: A100, L4, H100 and B200.
GPUS = {80: (108, 163 << 10), 89: (58, 99 << 10), 90: (132, 227 << 10), 100: (148, 227 << 10)}


def blank(format, *shape, block=None, scale_dtype=None, zero_points=False):
    if isinstance(format, torch.dtype):
        return torch.empty(shape, dtype=format)
    format = mxtile.get_format(format, block)
    codes = torch.empty(*shape[:-1], format.element.size(shape[-1]), dtype=torch.uint8)
    scales = torch.empty(scales_shape(format, shape), dtype=scale_dtype or getattr(torch, format.scale.dtype))
    zeros = torch.zeros(scales.shape, dtype=torch.int8) if zero_points else None
    return mxtile.QuantizedTensor.from_parts(codes, scales, format, None, zeros, 1.0 if format.two_level else None)


def layer(format, tokens, sizes=(2880, 2880, 32, 4), dtype=torch.bfloat16, **options):
    hidden, inter, experts, top_k = sizes
    weights = blank(format, experts, 2 * inter, hidden), blank(format, experts, hidden, inter)
    batch = blank(dtype, tokens, hidden), blank(torch.int64, tokens, top_k), blank(torch.float32, tokens, top_k)
    return lambda: mxtile.moe(*batch, *weights, **{"input_format": None} | options)


def dense(a, w, m, n=4096, k=7168, w_options=None, **options):
    a, w = blank(a, m, k, block=(1, 128) if a == "fp8_block" else None), blank(w, n, k, **w_options or {})
    return lambda: mxtile.matmul(a, w.mT, **{"out_dtype": torch.bfloat16} | options)


def grouped(a, w, rows, **options):
    a, w = blank(a, 8 * rows, 7168, block=(1, 128) if a == "fp8_block" else None), blank(w, 8, 4096, 7168)
    return lambda: mxtile.grouped_matmul(a, w, [rows] * 8, **options)


BF16, QWEN = torch.bfloat16, (2048, 768, 128, 8)
GPT_OSS = {
    "activation": mxtile.SwiGLU(1.702, 7.0, 1.0, interleaved=True),
    "gate_up_bias": torch.empty(32, 5760),
    "down_bias": torch.empty(32, 2880),
}
# One of each family of kernels.
CASES = {
    "mxfp4 layer, 16 tokens": lambda: layer("mxfp4", 16, **GPT_OSS),
    "block fp8": lambda: dense("fp8_block", "fp8_block", 4096),
    "int8, stream-k": lambda: dense("int8", "int8", 16, schedule="stream_k"),
    "hif8, by value": lambda: dense(BF16, "hif8", 16, schedule="data_parallel"),
    "quantize": lambda: lambda: mxtile.quantize(blank(BF16, 64, 4096), "mxfp4").dequantize(),
    "epilogue": lambda: lambda: mxtile.dequant_swiglu(blank(torch.int32, 64, 4096), torch.empty(64), torch.empty(4096)),
}
# What else speed on an H100 depends on.
HOPPER_CASES = {
    "mxfp4 layer, 4096 tokens": lambda: layer("mxfp4", 4096, **GPT_OSS),
    "grouped block fp8": lambda: grouped("fp8_block", "fp8_block", 1024, activation=mxtile.SwiGLU(), out_dtype=BF16),
}
SWEEP = {
    **{
        f"{format} layer, {inputs} inputs, {tokens} tokens": lambda c=(format, tokens, QWEN), i=inputs: layer(
            *c, input_format=i
        )
        for format, inputs in [("mxfp4", None), ("mxfp4", "bf16"), ("mxfp4", "mxfp8"), ("fp8_block", "fp8_block")]
        for tokens in (1, 64, 512, 4096)
    },
    **{
        f"{a} x {w}, {m} rows": lambda c=(a, w, m): dense(*c)
        for a, w in [
            *((BF16, name) for name, format in mxtile.FORMATS.items() if format.scale),
            *((name, name) for name in ("int8", "fp8", "mxfp8", "nvfp4")),
            ("int8", "int4"),
            (torch.float16, "mxfp4"),
            (torch.float32, "mxfp4"),
        ]
        for m in (1, 64, 4096)
    },
    **{
        f"int4 with zero points, {m} rows": lambda m=m: dense(
            BF16, "int4", m, w_options={"block": (1, 32), "scale_dtype": BF16, "zero_points": True}
        )
        for m in (1, 4096)
    },
    **{f"grouped {t}": lambda t=t: grouped(t, t, 512) for t in (BF16, torch.float16, torch.float32)},
    "int8 with SwiGLU to mxfp8": lambda: grouped("int8", "int8", 512, activation=mxtile.SwiGLU(), out_format="mxfp8"),
    "mxfp4, stream-k": lambda: dense(BF16, "mxfp4", 256, 17024, 8192, schedule="stream_k"),
    "float16 layer": lambda: layer("mxfp4", 16, dtype=torch.float16),
    "nvfp4 inputs": lambda: layer("nvfp4", 16, input_format="nvfp4"),
}


def hasten_interpreter(monkeypatch):
    """It spends a third of its time looking for integer overflows, which it reports only in debug mode."""
    from triton.runtime.interpreter import interpreter_builder

    monkeypatch.setattr(interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False))


def main_loops(ptx):
    """The text of each innermost loop that holds a wgmma."""
    loops = re.finditer(r"^(\$L__BB\w+):((?:(?!^\$L__BB).)*?)bra\s+\1;", ptx, re.MULTILINE | re.DOTALL)
    return [loop[2] for loop in loops if "wgmma.mma" in loop[2]]


def leaves_registers_in_flight(loop):
    """Whether a dot that reads its left operand from registers may still be running when the loop comes round."""
    last = loop[loop.rindex("wgmma.mma") :]
    return last[: last.index(";")].count("{") > 1 and "wgmma.wait_group.sync.aligned 0" not in last


def report(kernel, planned, log):
    ptx, metadata = kernel.asm["ptx"], kernel.metadata
    facts = {"kernel": metadata.name, "shared": metadata.shared, "warps": metadata.num_warps}
    facts["instructions"] = sorted(set(re.findall(r"wgmma\.mma\S+|mma\.sync\S+|tcgen05\.mma|cp\.async\.\w+", ptx)))
    # Triton 3.6 compiles a descriptor inside a tuple, but cannot launch with it.
    assert not any(isinstance(kind, tuple) and "tensordesc" in str(kind) for kind in kernel.src.signature.values())
    facts["atomics"] = sorted(set(re.findall(r"\b(?:atom|red)\.global\S+", ptx)))
    facts["flushes"] = sorted(set(re.findall(r"\b(?:add|sub|mul|fma|div|abs)\.\S*ftz\S*", ptx)))
    if hasattr(planned, "block"):
        facts |= {"dot": planned.pairing.dot, "reading": planned.pairing.reading, "resident": planned.block.resident}
        facts["block"] = f"{planned.block.m}x{planned.block.n * planned.block.panels}x{planned.block.step}"
    if metadata.target.arch == 90:
        facts["registers"] = int(re.search(r"Used (\d+) registers", log)[1])
        facts["spills"] = int(re.search(r"(\d+) bytes spill stores", log)[1])
        facts["serialized"] = re.findall(r"instructions are serialized (.*)", log)
        loops = main_loops(ptx)
        assert bool(loops) == (metadata.name == "product")
        facts["registers_in_flight"] = any(map(leaves_registers_in_flight, loops))
        facts["moves_in_loop"] = any(re.search(r"shfl\.|st\.shared|stmatrix", loop) for loop in loops)
    return facts


def compile_cases(capability, names, describe=report):
    import triton
    from triton.backends.compiler import GPUTarget

    from mxtile.gpu import machine
    from mxtile.ops import backends

    os.environ["MXTILE_BACKEND"] = "triton"
    backends._interpreting = lambda: True
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    machine.describe = lambda device: machine.Machine(capability, *GPUS[capability])
    triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
    logs = {}

    def compile_only(kernel, programs, beside, *arguments, **options):
        if programs:
            with redirect_stdout(io.StringIO()) as printed:
                compiled = kernel.warmup(*arguments, grid=(programs,), **machine.OPTIONS | options)
            log = logs.setdefault(compiled.hash, printed.getvalue())
            print(json.dumps({"case": name} | describe(compiled, arguments[-1], log)), flush=True)

    machine.launch = compile_only
    for name in names:
        (CASES | HOPPER_CASES | SWEEP)[name]()()


if __name__ == "__main__":
    compile_cases(int(sys.argv[1]), sys.argv[2:])
