"""Models from transformers, with their experts and dense layers on mxtile's kernels.

`loading` and `in_place` are the two ways in. Both find a model's `layers`, quantize them by a `recipe`, and put
`packed_modules` in their place. `reading` and `writing` deal with checkpoints, in the layouts that `schemes` describes.
`inference` then hands each call to the decoder, if one of the `families` describes the model.

transformers is optional, so the modules here import it and this one imports them when called.
"""

import os
from importlib.util import find_spec
from typing import Any

import torch

from mxtile.formats import Format
from mxtile.models.recipe import Recipe
from mxtile.ops.moe import InputFormats


def require_transformers() -> None:
    if not find_spec("transformers"):
        raise ImportError("models need transformers: install mxtile with its transformers extra")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    quantize: str | Format | None = None,
    input_format: InputFormats = "auto",
    *,
    dense: str | Format | None = None,
    rule: str = "floor",
    experts_device: torch.device | str | None = None,
    shortcuts: bool = True,
    expert_parallel: "bool | torch.distributed.ProcessGroup" = False,
    **transformers_kwargs: Any,
) -> Any:
    """An ordinary transformers model whose experts and quantized dense layers stay packed.

    `quantize` names a format for a float checkpoint's experts, and `dense` one for the dense layers and output head
    that are not quantized yet. Each is quantized as it is read; `rule` picks MX scales. `experts_device` keeps the
    experts on one device, wherever the rest of the model is or goes. `shortcuts=False` leaves all but the packed
    layers to the family's own code: the model then uses neither the decoder nor mxtile's attention.

    With `expert_parallel`, True or a process group, each rank reads and holds only its share of the experts. Loading
    and `generate` are then collective; see also `serve`.
    """
    require_transformers()
    from mxtile.models.loading import load

    recipe = Recipe.checked(quantize, dense, rule, input_format, experts_device, shortcuts)
    return load(os.fspath(name_or_path), recipe, expert_parallel, transformers_kwargs)


def quantize_model(
    model: Any,
    quantize: str | Format | None = "mxfp4",
    input_format: InputFormats = "auto",
    *,
    dense: str | Format | None = None,
    rule: str = "floor",
    experts_device: torch.device | str | None = None,
    shortcuts: bool = True,
) -> Any:
    """Quantize a transformers model in place, and return it. The arguments are those of `from_pretrained`."""
    require_transformers()
    from mxtile.models import prediction  # noqa: F401  (importing it serves `generate(use_mtp=True)`)
    from mxtile.models.in_place import quantize_in_place

    return quantize_in_place(model, Recipe.checked(quantize, dense, rule, input_format, experts_device, shortcuts))


def serve(model: Any) -> None:
    """Run this rank's experts for the other ranks' tokens, until every rank is serving.

    `generate` ends by doing this. Call it on a rank that has no prompt, or has made its last call of the model.
    """
    from mxtile.models import sharding

    sharding.serve(model)
