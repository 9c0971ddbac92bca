"""Models from transformers, with their experts on mxtile's layers."""

from typing import Any


def from_pretrained(
    name_or_path: Any, quantize: Any = None, input_format: Any = "auto", **transformers_kwargs: Any
) -> Any:
    """An ordinary transformers language model whose routed experts are `mxtile.nn.Experts`.

    `quantize` names a format for a float checkpoint's experts, each of which is quantized as it is read.
    """
    try:
        import transformers  # noqa: F401
    except ImportError as error:
        raise ImportError("loading a model needs transformers: pip install 'mxtile[transformers]'") from error
    from mxtile.models.loading import load

    return load(name_or_path, quantize, input_format, transformers_kwargs)
