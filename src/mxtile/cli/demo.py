from typing import Annotated

import torch
import typer

import mxtile
from mxtile import reference
from mxtile.bench import moe
from mxtile.bench.race import race
from mxtile.bench.workload import LAYER_CHOICES, Sizes, sizes_of
from mxtile.cli.console import err, facts, out, size, timings
from mxtile.cli.info import describe
from mxtile.ops.moe import expert_weights

_TOLERANCE = 2e-3  # a rounding that goes the other way moves a row by a code's step


def _check(sizes: Sizes) -> tuple[float, int]:
    """The worst row's error against the reference, with random experts; and the packed size."""
    weights = []
    for n, k in ((2 * sizes.inter, sizes.hidden), (sizes.hidden, sizes.inter)):
        codes = torch.randint(0, 256, (sizes.experts, n, -(-k // 2)), dtype=torch.uint8)
        scales = torch.randint(118, 121, (sizes.experts, n, -(-k // 32)), dtype=torch.uint8)
        weights.append(mxtile.QuantizedTensor.from_parts(codes, scales, "mxfp4", shape=(sizes.experts, n, k)))
    x, routing = torch.randn(3, sizes.hidden), mxtile.route(torch.randn(3, sizes.experts), sizes.top_k)
    experts = mxtile.nn.Experts(weights[0], weights[1])
    want = reference.experts(
        expert_weights(weights[0], weights[1], None, None, experts.activation, "auto"), x.dtype, x.dtype
    )(x, *routing)
    error = (experts(x, *routing) - want).norm(dim=1) / want.norm(dim=1)
    return float(error.max()), experts.gate_up.nbytes + experts.down.nbytes


def demo(layer: Annotated[str, typer.Option(help=f"{LAYER_CHOICES}.")] = "gpt-oss-20b") -> None:
    """Build one MXFP4 MoE layer, check it against the reference, and time it beside PyTorch. Downloads nothing."""
    sizes = sizes_of(layer)
    torch.manual_seed(0)
    out.print(facts(describe()))
    with err.status("Building and checking the layer (the first run also compiles its kernels)"):
        error, packed = _check(sizes)
    wide = 6 * sizes.experts * sizes.hidden * sizes.inter
    out.line()
    out.print(f"{layer}: {sizes.experts} experts of {sizes.hidden} × {sizes.inter}, {sizes.top_k} for each token")
    out.print(f"Weights take {size(packed)} packed, against {size(wide)} in bf16.")
    if not error < _TOLERANCE:
        raise ValueError(f"the layer differs from the reference by {error:.2g}; please report this with `mxtile info`")
    out.print(f"It matches the reference: the worst row differs by {error:.1e}.")
    out.line()
    with err.status("Timing"):
        results = [result for case in moe.cases(layer, "mxfp4", (1, 16, 512), {}) for result in race(case, 2)]
    out.print(timings(results))
