"""Loading through transformers' quantizer hooks, so that no more than one layer's float experts is ever in memory."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxtile.formats import Format, get_format
from mxtile.models.experts import PendingExperts, find_experts
from mxtile.ops.moe import InputFormats
from mxtile.ops.operands import row_format

_METHOD = "mxtile"
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


@register_quantization_config(_METHOD)
class _Settings(QuantizationConfigMixin):
    def __init__(self, format: Format | None) -> None:
        self.quant_method, self.format = _METHOD, format

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "format": self.format and self.format.name}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = True  # adapters can train over the frozen experts

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: torch.nn.Module, **kwargs: Any) -> None:
        found = list(find_experts(model))
        if not found:
            raise ValueError(
                f"{type(model).__name__} has no experts that mxtile can run: it is not a MoE model on transformers' experts interface"
            )
        for name, module in found:
            model.set_submodule(name, PendingExperts(module, name))

    def param_needs_quantization(self, model: torch.nn.Module, param_name: str, **kwargs: Any) -> bool:
        path, _, key = param_name.rpartition(".")
        module = model.get_submodule(path)
        return isinstance(module, PendingExperts) and key in module.matrices

    def get_quantize_ops(self) -> ConversionOps:
        return _Take(self.quantization_config.format)


class _Take(ConversionOps):
    def __init__(self, format: Format | None) -> None:
        self.format = format

    def convert(self, input_dict: dict[str, Any], model: Any, missing_keys: set[str], **kwargs: Any) -> dict[str, Any]:
        for name, tensor in input_dict.items():
            path, _, key = name.rpartition(".")
            model.get_submodule(path).take(key, tensor[0] if isinstance(tensor, list) else tensor, self.format)
            missing_keys.discard(name)
        return {}


def load(name_or_path: Any, quantize: str | Format | None, input_format: InputFormats, options: dict[str, Any]) -> Any:
    format = None if quantize is None else get_format(quantize, argument="quantize")
    for each in input_format if isinstance(input_format, tuple) else (input_format,):
        if each not in (None, "auto"):
            row_format(each, "input_format")
    options = {"trust_remote_code": False, "use_safetensors": True, **options}
    config = options.get("config") or _read_config(name_or_path, options)
    if getattr(config, "quantization_config", None):
        method = config.quantization_config.get("quant_method")
        raise ValueError(f"{name_or_path} is already quantized ({method}); mxtile reads float checkpoints only")
    wants_report = options.pop("output_loading_info", False)
    model, report = AutoModelForCausalLM.from_pretrained(
        name_or_path, quantization_config=_Settings(format), output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name_or_path} lacks {len(missing)} of the model's weights, first {missing[0]}")
    for name, module in list(model.named_modules()):
        if isinstance(module, PendingExperts):
            model.set_submodule(name, module.build(input_format))
    return (model, report) if wants_report else model


def _read_config(name_or_path: Any, options: dict[str, Any]) -> Any:
    try:
        return AutoConfig.from_pretrained(name_or_path, **{key: options[key] for key in _HUB_OPTIONS if key in options})
    except OSError as error:
        reason = str(error).strip().splitlines()[0]
        raise OSError(
            f"cannot find model {str(name_or_path)!r} as a folder or on the Hugging Face Hub: {reason}"
        ) from error
