"""mxtile as a quantizer of transformers, which gives it a say in loading and in `save_pretrained`."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxtile.models.writing.in_memory import model_tensors

_METHOD = "mxtile"


@register_quantization_config(_METHOD)
class Settings(QuantizationConfigMixin):
    """`withheld` parameters are not for transformers to read, nor are the modules that match `patterns` unexpected."""

    def __init__(self, withheld: Sequence[str] = (), patterns: Sequence[str] = ()) -> None:
        self.quant_method, self.withheld, self.patterns = _METHOD, withheld, patterns

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


@register_quantizer(_METHOD)
class Quantizer(HfQuantizer):
    is_trainable = True  # adapters can train over the frozen weights
    conversions: list[Any] | None = None  # from the checkpoint's names to the model's
    method: str | None = None  # the checkpoint's scheme

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        """A withheld parameter becomes a plain meta tensor, which the family's code can still initialise."""
        for name in self.quantization_config.withheld:
            if name in model.all_tied_weights_keys:
                untie(model, name)
            path, _, key = name.rpartition(".")
            module = model.get_submodule(path)
            placeholder = torch.empty_like(getattr(module, key), device="meta")
            placeholder._is_hf_initialized = True  # type: ignore[attr-defined]
            delattr(module, key)
            setattr(module, key, placeholder)
        patterns = {rf"(^|\.){pattern}\.\w+$" for pattern in self.quantization_config.patterns}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *patterns}

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, torch.Tensor] | None, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # only the adapter is saved
        tensors, settings = model_tensors(model, self.conversions, self.method)
        vars(model.config).pop("quantization_config", None)
        if settings:
            model.config.quantization_config = settings
        return tensors, {}


def untie(model: Any, name: str) -> None:
    """The output head is about to differ from the embedding."""
    del model.all_tied_weights_keys[name]
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False


def attach(model: Any, conversions: list[Any] | None, method: str | None) -> None:
    quantizer = model.hf_quantizer = Quantizer(Settings(), pre_quantized=False)
    quantizer.conversions, quantizer.method = conversions, method
    model._weight_conversions = []  # the quantizer hands over tensors that have their names on disk already
    model.is_quantized = False  # or transformers would refuse to cast and train what is still float
    vars(model).pop("quantization_method", None)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            vars(module.config).pop("quantization_config", None)
