"""Methods of every transformers model that must know about packed layers. Without any, they do what they did."""

from collections.abc import Callable
from typing import Any

from mxtile.import_hooks import wrap_method
from mxtile.models.packed_modules import ModelLinear
from mxtile.nn.module import check_state_dict


def _resize_token_embeddings(
    original: Callable[..., Any],
    model: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A packed head that must change its size becomes a float one, whose new rows can be trained."""
    head = model.get_output_embeddings()
    if isinstance(head, ModelLinear):
        embedding = model.get_input_embeddings()
        size = embedding.num_embeddings if new_num_tokens is None else new_num_tokens
        needs_padding = pad_to_multiple_of is not None and size % pad_to_multiple_of != 0
        if size == embedding.num_embeddings == head.out_features and not needs_padding:
            return embedding
        model.set_output_embeddings(head.to_float(model.dtype))
    elif head is not None:
        for module in head.modules():
            if isinstance(module, ModelLinear):
                raise ValueError(f"{module.layer.name} is packed under an adapter; resize before adding adapters")
    return original(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


def _load_from_state_dict(
    original: Callable[..., Any], model: Any, state: Any, prefix: str, *args: Any, **kwargs: Any
) -> None:
    """PyTorch calls this before it loads any child, so a refused state dict leaves the float weights alone too."""
    check_state_dict(model, state, prefix)
    original(model, state, prefix, *args, **kwargs)


def install() -> None:
    """Wrap the methods, now or whenever transformers is imported."""
    wrap_method("transformers.modeling_utils", "PreTrainedModel", "resize_token_embeddings", _resize_token_embeddings)
    wrap_method("transformers.modeling_utils", "PreTrainedModel", "_load_from_state_dict", _load_from_state_dict)
