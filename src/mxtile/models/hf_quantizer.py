"""mxtile as a quantizer of transformers, which gives it a say in loading and in `save_pretrained`."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxtile.models import hf_internals, packed_model
from mxtile.models.writing import in_memory
from mxtile.models.writing.source import Source

_METHOD = "mxtile"


@register_quantization_config(_METHOD)
class Settings(QuantizationConfigMixin):
    """`withheld` parameters are not for transformers to read."""

    def __init__(self, withheld: Sequence[str] = ()) -> None:
        self.quant_method = _METHOD
        self.withheld = withheld

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True  # adapters can train over the frozen weights
    conversions: list[Any] | None = None  # from the checkpoint's names to the model's
    method: str | None = None  # the checkpoint's scheme
    source: Source | None = None  # what else of the checkpoint is saved again

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """Make each withheld parameter a plain meta tensor, which the family's code can still initialise."""
        for name in self.quantization_config.withheld:
            if name in hf_internals.tied_weights(model):
                untie(model, name)
            path, _, key = name.rpartition(".")
            module = model.get_submodule(path)
            placeholder = torch.empty_like(getattr(module, key), device="meta")
            hf_internals.mark_initialized(placeholder)
            delattr(module, key)
            setattr(module, key, placeholder)


def untie(model: Any, name: str) -> None:
    """Record that a weight, usually the output head, is about to differ from the one that it is tied to."""
    tied = hf_internals.tied_weights(model)
    del tied[name]
    if not tied:  # The one setting stands for all of a model's ties.
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False


def attach(model: Any, conversions: list[Any] | None, method: str | None, source: Source | None = None) -> None:
    """Mark a model as mxtile's, with what `save_pretrained` must know of its checkpoint."""
    quantizer = Quantizer(Settings(), pre_quantized=False)
    quantizer.conversions = conversions
    quantizer.method = method
    quantizer.source = source
    model.hf_quantizer = quantizer
    hf_internals.set_loaded_conversions(model, [])  # They are the quantizer's to undo.
    model.is_quantized = False  # Otherwise transformers would refuse to cast and train what is still float.
    vars(model).pop("quantization_method", None)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("quantization_config", None)
    packed_model.adopt(model)


_transformers_save_pretrained = PreTrainedModel.save_pretrained


@wraps(_transformers_save_pretrained)
def _save_pretrained(model: Any, *args: Any, **kwargs: Any) -> None:
    is_ours = isinstance(getattr(model, "hf_quantizer", None), Quantizer)
    if is_ours and not hf_internals.has_adapter(model):
        in_memory.save_pretrained(model, *args, **kwargs)
    else:
        _transformers_save_pretrained(model, *args, **kwargs)


# transformers writes over a checkpoint file by file, and never tells a quantizer which folder it is writing. So the
# method is wrapped, and stays as it was for any other model. One set on the model would refer back to it, and keep its
# weights in memory until the next collection of cycles.
PreTrainedModel.save_pretrained = _save_pretrained
