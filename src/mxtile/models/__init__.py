"""Models from transformers, with their experts on mxtile's layers."""

import os
from importlib.util import find_spec
from typing import Any

from mxtile.formats import Format
from mxtile.ops.moe import InputFormats


def require_transformers() -> None:
    if not find_spec("transformers"):
        raise ImportError("loading a model needs transformers: install mxtile with its transformers extra")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    quantize: str | Format | None = None,
    input_format: InputFormats = "auto",
    **transformers_kwargs: Any,
) -> Any:
    """An ordinary transformers language model whose routed experts are `mxtile.nn.Experts`.

    `quantize` names a format for a float checkpoint's experts, each of which is quantized as it is read.
    """
    require_transformers()
    from mxtile.models.loading import load

    return load(name_or_path, quantize, input_format, transformers_kwargs)
