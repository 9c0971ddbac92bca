"""Whether transformers, without mxtile, reads a checkpoint right, and making it stop where it would not.

transformers gives random values to the weights that it cannot place, and goes on with only a warning. It expands
quantized experts with code of its own, which knows fewer layouts than the library that defines them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from mxtile.formats.elements import E4M3, E8M0
from mxtile.models import hf_internals
from mxtile.models.writing.projections import Projection

# Each of these entries of a `quantization_config` makes transformers raise an error before it reads a weight. The
# compressed-tensors library, vLLM and SGLang pass over them. They go away with the rest of those settings when a
# checkpoint is expanded to floats, which an entry elsewhere in config.json would not.
_ADVICE = "load this with mxtile.from_pretrained"
# transformers takes the inner config in place of the outer one, and quotes the status that it does not know.
STOP_IN_COMPRESSED_TENSORS = {
    "quantization_config": {"config_groups": {"group_0": {"targets": []}}, "quantization_status": _ADVICE}
}
# transformers passes every entry to a constructor as a keyword.
STOP_IN_FP8 = {"self": _ADVICE}


class _Placement:
    """Where transformers puts a checkpoint's tensors in a model."""

    def __init__(self, model: Any) -> None:
        conversions = hf_internals.family_conversions(model)
        self._renamings = [each for each in conversions if hf_internals.only_renames(each)]
        self._converters = [each for each in conversions if not hf_internals.only_renames(each)]
        # It expands quantized weights only on their way through a converter whose sources are all `weight`s.
        self._expanding = [
            each
            for each in self._converters
            if all(source.rstrip("$").endswith(".weight") for source in hf_internals.source_patterns(each))
        ]
        self._stacking = list(filter(hf_internals.only_stacks, self._expanding))
        self._prefix = f"{model.base_model_prefix}."

    def _is(self, name: str | None, wanted: str) -> bool:
        return name is not None and wanted in (name, self._prefix + name, name.removeprefix(self._prefix))

    def _renamed(self, key: str) -> str:
        return hf_internals.rename(key, self._renamings)

    def finds(self, projection: Projection) -> bool:
        assert projection.parameter
        if not projection.is_expert:
            names = {end: self._renamed(f"{projection.name}.{end}") for end in ("weight", "weight_scale")}
            return all(self._is(name, f"{projection.name_in_model}.{end}") for end, name in names.items())
        weight = hf_internals.convert_name(self._renamed(f"{projection.name}.weight"), self._stacking)
        bias = hf_internals.convert_name(self._renamed(f"{projection.name}.bias"), self._converters)
        finds_bias = not projection.has_bias or self._is(bias, f"{projection.parameter}_bias")
        return self._is(weight, projection.parameter) and finds_bias

    def tries_to_expand(self, key: str) -> bool:
        return hf_internals.convert_name(self._renamed(key), self._expanding) is not None


def _in_model(projections: Iterable[Projection]) -> list[Projection]:
    return [projection for projection in projections if projection.parameter]


def _grid(projection: Projection) -> list[int]:
    """Return how many blocks a matrix has along each axis."""
    return [-(-size // (block or size)) for size, block in zip(projection.shape, projection.format.block)]


def _partial_axes(projections: Iterable[Projection]) -> list[tuple[int, int]]:
    """Return the length and the number of blocks of each axis that has whole blocks and then a partial one."""
    return [
        (size, count)
        for projection in _in_model(projections)
        for size, block, count in zip(projection.shape, projection.format.block, _grid(projection))
        if block and count > 1 and size % block
    ]


def _obstacle_in_names(model: Any, projections: Sequence[Projection]) -> str | None:
    # FP8 is right only if it is expanded as it loads; see `loading_hints`.
    if _named_weight(projection for projection in projections if projection.format.element == E4M3):
        return "it misplaces the scales of a layer whose name ends in `weight`"
    placement = _Placement(model)
    for projection in _in_model(projections):
        if not placement.finds(projection):
            return f"it has no place for this family's quantized {'experts' if projection.is_expert else 'layers'}"
    return None


def _named_weight(projections: Iterable[Projection]) -> bool:
    """Return whether a layer's own name has a word that ends in "weight". Expanding as it loads then misplaces it."""
    return any("weight." in f"{each.name}.{each.name_in_model}." for each in _in_model(projections))


def obstacle_in_fp8(model: Any, projections: Sequence[Projection], float_keys: Iterable[str]) -> str | None:
    """Return why transformers would load these layers from DeepSeek's scheme with wrong values, if it would."""
    if any(".scale" in key for key in float_keys):
        return "it takes a weight named `scale` for the scales of another"
    if any(size % count == 0 for size, count in _partial_axes(projections)):
        return "it expands FP8 as if all blocks had the same size"
    return _obstacle_in_names(model, projections)


def needs_gpu_for_fp8(projections: Sequence[Projection]) -> bool:
    """Return whether transformers raises an error when it expands these layers from DeepSeek's scheme."""
    return bool(_partial_axes(projections))


def _obstacle_in_experts(experts: Projection) -> str | None:
    format = experts.format
    if format.two_level:
        return "it leaves out the global scale of NVFP4 experts"
    if experts.asymmetric:
        return "it leaves out the zero points of experts"
    if format.element == E4M3:
        rows, columns = _grid(experts)
        is_mx = format.scale == E8M0 and format.block == (1, 32)
        if is_mx or columns > 1 or rows not in (1, experts.shape[0]):
            return "it cannot expand FP8 experts that have blocks of scales"
    elif format.element.bits == 8 and (experts.input_activations or {}).get("type") == "int":
        return "it cannot expand W8A8 experts"
    return None


def obstacle_in_compressed_tensors(
    model: Any, projections: Sequence[Projection], float_keys: Iterable[str]
) -> str | None:
    """Return why transformers cannot load these layers from compressed-tensors' scheme, or None if it can."""
    if obstacle := _obstacle_in_names(model, projections):
        return obstacle
    experts = [projection for projection in _in_model(projections) if projection.is_expert]
    # Float weights that it stacks or reshapes go through the same code, and only its branch for FP8 passes them on.
    is_fp8 = all(projection.format.element == E4M3 for projection in experts or projections)
    if not is_fp8 and any(map(_Placement(model).tries_to_expand, float_keys)):
        return "it drops the float weights that it has to stack or reshape from such a checkpoint"
    if len({projection.format for projection in experts}) > 1:
        return "it expands all experts from the same format"
    return next(filter(None, map(_obstacle_in_experts, experts)), None)


def loading_hints(projections: Sequence[Projection]) -> dict[str, Any]:
    """Return the entries of compressed-tensors' config that make transformers give the same logits as mxtile.

    Unless it expands dense layers as it loads, it rounds their inputs as the config tells other engines to, and expands
    some to bfloat16 whatever the model's type. But it then takes one group for them all, and never one that mentions
    experts, as a shared expert's does.
    """
    dense = [projection for projection in projections if not projection.is_expert]
    kinds = {(each.format, each.asymmetric, (each.input_activations or {}).get("type") == "int") for each in dense}
    has_group = any("experts" not in each.name + each.name_in_model for each in dense)
    return {"dequantize": True} if len(kinds) == 1 and has_group and not _named_weight(dense) else {}
