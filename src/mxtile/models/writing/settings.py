"""Choosing a scheme for a model's quantized layers, and the `quantization_config` that describes them in it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mxtile.formats import FORMATS
from mxtile.formats.elements import E4M3, E8M0
from mxtile.models.schemes import compressed_tensors
from mxtile.models.writing import groups, plain_transformers
from mxtile.models.writing.projections import FloatLayers, Projection


class Choice(NamedTuple):
    settings: dict[str, Any]
    obstacle: str | None = None  # why transformers alone does not load the checkpoint


def _is_mxfp4(projection: Projection) -> bool:
    return projection.format == FORMATS["mxfp4"] and projection.shape[1] % 32 == 0


def _gpt_oss(projections: Sequence[Projection], floats: FloatLayers) -> dict[str, Any] | None:
    """Return the settings of gpt-oss's scheme, if it holds these layers."""
    if not all(projection.is_expert and _is_mxfp4(projection) for projection in projections):
        return None
    return {"quant_method": "mxfp4", "modules_to_not_convert": floats.dense + floats.experts}


def _deepseek(projections: Sequence[Projection], floats: FloatLayers, family: str) -> dict[str, Any] | None:
    """Return the settings of DeepSeek's scheme, if it holds these layers."""
    experts = [projection for projection in projections if projection.is_expert]
    has_fp4_experts = family == "deepseek_v4" and bool(experts) and all(map(_is_mxfp4, experts))
    formats = {each.format for each in projections if not (has_fp4_experts and each.is_expert)}
    format = formats.pop() if formats else FORMATS["fp8_block"]
    if formats or format.element != E4M3 or format.name != "fp8_block" or None in format.block:
        return None
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(format.block),
        "modules_to_not_convert": floats.dense + floats.experts,
    }
    if format.scale == E8M0:
        settings["scale_fmt"] = "ue8m0"
    if family == "deepseek_v4":
        settings["expert_dtype"] = "fp4" if has_fp4_experts else "fp8"
    return settings


def choose(
    model: Any,
    projections: Sequence[Projection],
    floats: FloatLayers,
    float_keys: Sequence[str],
    source_method: str | None,
) -> Choice:
    """Return the scheme for these layers, or refuse layers that none holds.

    More programs read the schemes of gpt-oss and DeepSeek, so those come first, unless the source was in
    compressed-tensors'. That one is also taken where transformers has to be stopped, as its error can then say why.
    """
    family = model.config.model_type
    is_free = source_method != compressed_tensors.METHOD
    if is_free and family == "gpt_oss" and (settings := _gpt_oss(projections, floats)):
        return Choice(settings)
    if is_free and family != "gpt_oss" and (settings := _deepseek(projections, floats, family)):
        obstacle = plain_transformers.obstacle_in_fp8(model, projections, float_keys)
        if obstacle is None:
            needs_gpu = plain_transformers.needs_gpu_for_fp8(projections)
            return Choice(settings, "it needs a GPU for partial blocks of FP8" if needs_gpu else None)
        if source_method == "fp8":
            return Choice(settings | plain_transformers.STOP_IN_FP8, obstacle)
    settings = groups.describe(projections, floats)
    if obstacle := plain_transformers.obstacle_in_compressed_tensors(model, projections, float_keys):
        return Choice(settings | plain_transformers.STOP_IN_COMPRESSED_TENSORS, obstacle)
    return Choice(settings | plain_transformers.loading_hints(projections))


def with_settings(config: dict[str, Any], settings: dict[str, Any] | None, unties_head: bool) -> dict[str, Any]:
    """Return the content of config.json, with these settings in place of any that described other weights."""

    def cleaned(part: dict[str, Any]) -> dict[str, Any]:
        outdated = "quantization_config", "compression_config", "expert_dtype", "transformers_weights"
        kept = {key: value for key, value in part.items() if key not in outdated}
        return kept | {"tie_word_embeddings": False} if unties_head and "tie_word_embeddings" in part else kept

    config = {key: cleaned(value) if isinstance(value, dict) else value for key, value in cleaned(config).items()}
    if unties_head:
        config["tie_word_embeddings"] = False
    if settings and "expert_dtype" in settings:  # DeepSeek-V4's readers look for it here.
        config["expert_dtype"] = settings["expert_dtype"]
    return config | {"quantization_config": settings} if settings else config
