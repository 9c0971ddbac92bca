"""All that differs between a GPU and Triton's interpreter, whose bfloat16 and FP8 arithmetic is wrong.

Each function here has a twin in integers and float32 for the interpreter. The rest of the kernels run as they are.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def inline(function: Callable[..., Any]) -> Any:
    """A function that kernels call. The interpreter would spend milliseconds setting itself up again at each call."""
    compiled = triton.jit(function)
    return compiled.rewrite() if INTERPRETED else compiled


@inline
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@inline
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@inline
def widen(x: tl.tensor) -> tl.tensor:
    """To float32."""
    if x.dtype == tl.bfloat16:
        wide = float_of(x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16)
    elif INTERPRETED and x.dtype == tl.float8e5:
        wide = (x.to(tl.uint8, bitcast=True).to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif INTERPRETED and x.dtype == tl.float8e4nv:
        code = x.to(tl.uint8, bitcast=True).to(tl.uint32)
        wide = tl.where(code & 127 == 127, float("nan"), float_of((code & 127) << 20 | (code & 128) << 24) * 2.0**120)
    else:
        wide = x.to(tl.float32)
    return wide


@inline
def narrow(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """From float32, to nearest even."""
    if INTERPRETED and tl.bfloat16 == TYPE:
        bits = bits_of(x)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FFF)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(TYPE)
    return result


@inline
def fma_pairs(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """x·y + z on both bfloat16 halves of 32-bit words, for results that need no rounding."""
    if INTERPRETED:
        low = float_of(x << 16) * float_of(y << 16) + float_of(z << 16)
        high = float_of(x & 0xFFFF0000) * float_of(y & 0xFFFF0000) + float_of(z & 0xFFFF0000)
        result = bits_of(low) >> 16 | bits_of(high) & 0xFFFF0000
    else:
        result = tl.inline_asm_elementwise("fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [x, y, z], tl.uint32, True, 1)
    return result


@inline
def dot(left: tl.tensor, right: tl.tensor, totals: tl.tensor) -> tl.tensor:
    """totals + left · rightᵀ"""
    if INTERPRETED and left.dtype != tl.int8:
        left, right = widen(left), widen(right)
    return tl.dot(left, tl.trans(right), totals, out_dtype=totals.dtype)


@inline
def fma_now(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """x·y + z in float32, which the compiler may neither put off nor fold into the dot that gave x."""
    if INTERPRETED:
        result = x * y + z
    else:
        result = tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [x, y, z], tl.float32, False, 1)
    return result


@inline
def wait_for_dots() -> None:
    """On Hopper. Before CUDA 13.3, ptxas lets a loop overwrite registers that its last dots are still reading."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
