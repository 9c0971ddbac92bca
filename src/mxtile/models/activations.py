"""Finds which activation a family's experts use, by comparing candidates with the family's own code."""

from collections.abc import Iterator
from itertools import product

import torch

from mxtile.epilogue import Activation, GeGLU, ReLU2, SwiGLU
from mxtile.models import hf_internals
from mxtile.reference.products import activate

_SIZES = (0.0, 0.01, 0.3, 0.9, 1.7, 2.6, 4.1, 6.5, 11.0, 40.0, 300.0, 9000.0)


def _settings(module: torch.nn.Module, word: str) -> set[float]:
    """The positive numbers that the module or its children hold under names with this word."""
    values = (value for part in module.modules() for name, value in vars(part).items() if word in name)
    return {value for value in values if type(value) in (int, float) and 0 < value < 1e30}


def _candidates(module: torch.nn.Module) -> Iterator[Activation]:
    if not module.has_gate:
        yield ReLU2()
        return
    alphas, limits = [1.0, *_settings(module, "alpha")], [None, *_settings(module, "limit")]
    caps = [None, *_settings(module, "softcap")]
    for interleaved, gate_first in product((False, True), (True, False)):
        for alpha, limit, offset, after, cap, up_cap in product(alphas, limits, (0.0, 1.0), (False, True), caps, caps):
            yield SwiGLU(alpha, limit, offset, interleaved, gate_first, after, cap, up_cap)
        yield from (GeGLU(approximate, interleaved, gate_first) for approximate in (False, True))


def identify(module: torch.nn.Module, name: str) -> Activation:
    sizes = torch.tensor([sign * size for size in _SIZES for sign in (1, -1)], dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(sizes, sizes)
    probe = torch.cat([pairs, pairs.flip(0) * 0.7], 1)
    with torch.device("cpu"):
        expected = hf_internals.activate(module, probe.clone())
        for candidate in _candidates(module):
            if torch.allclose(
                activate(probe, candidate), expected, rtol=2e-5, atol=1e-6 * probe.abs().amax().item() ** 0.5
            ):
                return candidate
    raise ValueError(f"{name} ({type(module).__name__}) has an activation that mxtile does not know")
