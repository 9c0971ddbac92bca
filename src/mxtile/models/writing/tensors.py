"""Layers as the tensors of a standard checkpoint, with the `quantization_config` that describes them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from mxtile.formats import FORMATS, Format
from mxtile.formats.elements import E4M3, E8M0
from mxtile.models import stacking
from mxtile.models.layers import Layer
from mxtile.models.packed_modules import Formats, ModelExperts, ModelLinear, Tensors
from mxtile.models.schemes import Scheme, compressed_tensors
from mxtile.models.schemes.layouts import SCALE, Layout, part_name
from mxtile.models.tensor_names import Names, names_on_disk, on_disk, pattern
from mxtile.ops.operands import Operand
from mxtile.parallel import ExpertParallel
from mxtile.tensor import QuantizedTensor


class Output(NamedTuple):
    """A layer to be saved."""

    layer: Layer
    formats: Formats
    asymmetric: frozenset[str] = frozenset()


class _Module(NamedTuple):
    """A quantized linear layer as checkpoints see it. The first expert stands for them all."""

    names: tuple[str, str]  # on disk and in the model
    format: Format
    asymmetric: bool
    is_expert: bool
    columns: int


def _is_mxfp4(format: Format) -> bool:
    return format == FORMATS["mxfp4"]


class Saver:
    """Picks a scheme that holds all these layers, or refuses. `floats` are the other weights' names on disk."""

    def __init__(
        self,
        model: Any,
        conversions: list[Any] | None,
        outputs: Sequence[Output],
        floats: Iterable[str],
        method: str | None,
    ) -> None:
        self._model, self._conversions, self._projections = model, conversions, Names(model).projections
        keys = {o.layer.name: f"{o.layer.name}{'.0.w' * bool(o.layer.activation)}.weight" for o in outputs}
        renamed = names_on_disk(model, conversions, keys.values())
        self._stems = {name: renamed[key].removesuffix(".weight").removesuffix(".0.w") for name, key in keys.items()}
        modules = [module for output in outputs for module in self._modules(output)]
        unquantized = sorted({key.removesuffix(".weight") for key in floats if key.endswith(".weight")})
        self.settings: dict[str, Any] | None = None
        if modules:
            native = None if method == compressed_tensors.METHOD else self._native(modules, unquantized)
            self.settings = native or self._compressed(modules, unquantized)

    def _roles(self, layer: Layer, name: str) -> list[str]:
        """The projections of one expert that a parameter holds."""
        gate, up, down = self._projections
        return [gate, up] if layer.is_paired(name) else [down if name.startswith("down") else up]

    def _modules(self, output: Output) -> Iterator[_Module]:
        layer = output.layer
        for name, format in output.formats.items():
            for tail in [f".0.{role}" for role in self._roles(layer, name)] if layer.activation else [""]:
                names = self._stems[layer.name] + tail, layer.name + tail
                yield _Module(names, format, name in output.asymmetric, bool(tail), layer.shapes[name][-1])

    def _native(self, modules: list[_Module], unquantized: list[str]) -> dict[str, Any] | None:
        """The scheme of gpt-oss or of DeepSeek, where one fits: more programs read those."""
        family = self._model.config.model_type
        fp4 = all(_is_mxfp4(m.format) and m.columns % 32 == 0 for m in modules if m.is_expert)
        if family == "gpt_oss":
            fits = fp4 and all(m.is_expert for m in modules)
            return {"quant_method": "mxfp4", "modules_to_not_convert": unquantized} if fits else None
        fp4 = fp4 and family == "deepseek_v4" and any(m.is_expert for m in modules)
        formats = {m.format for m in modules if not (fp4 and m.is_expert)} or {FORMATS["fp8_block"]}
        format = formats.pop()
        if formats or format.element != E4M3 or format.name != "fp8_block" or None in format.block:
            return None
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(format.block),
            "scale_fmt": "ue8m0" if format.scale == E8M0 else "float",
            "expert_dtype": "fp4" if fp4 else "fp8",
            "modules_to_not_convert": unquantized,
        }

    def _compressed(self, modules: list[_Module], unquantized: list[str]) -> dict[str, Any]:
        kinds: dict[str, set[Any]] = defaultdict(set)
        for module in modules:
            kinds[pattern(module.names[1])].add((module.format, module.asymmetric))
        targets: dict[Any, set[str]] = defaultdict(set)
        for module in sorted(modules, key=lambda m: not m.is_expert):  # transformers takes the first group for experts
            size = module.format.block[1]
            if size and module.format.block[0] == 1 and module.columns % size:
                raise ValueError(
                    f"{module.names[0]} has {module.columns} columns, and checkpoints of {module.format} need a "
                    f"multiple of {size}"
                )
            for name in module.names:
                exact = (
                    re.escape(name) if not module.is_expert else r"\.\d+\.".join(map(re.escape, name.rsplit(".0.", 1)))
                )
                target = pattern(name) if len(kinds[pattern(module.names[1])]) == 1 else exact
                targets[module.format, module.asymmetric, module.is_expert].add(f"re:{target}$")
        groups = [compressed_tensors.group_for(key[0], key[1], sorted(each)) for key, each in targets.items()]
        storages = {group["format"] for group in groups}
        patterns = re.compile("|".join(target[3:] for group in groups for target in group["targets"]))
        return {
            "quant_method": compressed_tensors.METHOD,
            "format": storages.pop() if len(storages) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
            "ignore": [name for name in unquantized if patterns.match(name)],
        }

    def _layout(self, names: Sequence[str], is_expert: bool) -> Layout:
        assert self.settings
        layout = Scheme(self.settings).layouts(names, is_expert)[0]
        if self.settings["quant_method"] == "fp8" and self._model.config.model_type == "deepseek_v4":
            return replace(layout, scales=SCALE)
        if layout.format.scale != E8M0 and self.settings["quant_method"] == compressed_tensors.METHOD:
            return replace(layout, dtypes=(None, torch.float32))
        return layout

    def _encoded(self, key: str, tensor: Operand, layout: Layout | None) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(tensor, torch.Tensor):
            yield key, tensor
        else:
            assert layout
            yield from ((part_name(key, suffix), part) for suffix, part in layout.encode(tensor).items())

    def _one_by_one(self, output: Output, name: str, tensor: Operand) -> Iterator[tuple[str, torch.Tensor]]:
        layer, is_bias = output.layer, name not in output.layer.matrices
        pair = [tensor[..., None] if is_bias else tensor]
        if layer.is_paired(name):
            pair = stacking.split(pair[0], layer.interleaved, output.formats.get(name))
        for role, half in zip(self._roles(layer, name), pair):
            stem = self._stems[layer.name]
            layout = None if is_bias else self._layout([f"{stem}.0.{role}", f"{layer.name}.0.{role}"], True)
            for expert in range(layer.experts):
                key = f"{stem}.{expert}.{role}.{'bias' if is_bias else 'weight'}"
                yield from self._encoded(key, half[expert, :, 0] if is_bias else half[expert], layout)

    def tensors(
        self, output: Output, tensors: Tensors, dtype: torch.dtype | None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """A layer's tensors, with its floats in `dtype` if one is given."""
        layer, stem = output.layer, self._stems[output.layer.name]
        apart = layer.activation and self.settings and self.settings["quant_method"] != "mxfp4"
        for name, tensor in tensors.items():
            tensor = tensor.unpack() if isinstance(tensor, QuantizedTensor) else tensor
            if name not in output.formats:
                values = tensor.codes if isinstance(tensor, QuantizedTensor) else tensor
                tensor = values.to(dtype or values.dtype)
            if not output.formats:
                assert isinstance(tensor, torch.Tensor)
                floats = {f"{layer.name}.{name}": layer.oriented(name, tensor)}
                yield from on_disk(self._model, self._conversions, floats).items()
            elif apart:
                yield from self._one_by_one(output, name, tensor)
            else:
                layout = self._layout([stem, layer.name], bool(layer.activation))
                yield from self._encoded(f"{stem}.{name}", tensor, layout)


def owned(tensor: torch.Tensor) -> torch.Tensor:
    """In memory of its own on the CPU, as safetensors wants."""
    is_whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return (tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)).cpu()


def model_tensors(
    model: Any, conversions: list[Any] | None, method: str | None
) -> tuple[dict[str, torch.Tensor], dict[str, Any] | None]:
    """Everything that `save_pretrained` writes, and its `quantization_config`."""
    packed = {name: each for name, each in model.named_modules() if isinstance(each, ModelExperts | ModelLinear)}
    if any(isinstance(module, ExpertParallel) for module in model.modules()):
        raise ValueError("this rank holds only some of the experts; load the model in one process to save it")
    outputs = []
    for name, module in packed.items():
        if name != module.layer.name:
            raise ValueError(f"{module.layer.name} has an adapter on it; save the adapter, and the model without it")
        weights = {key: t for key, t in module.tensors().items() if isinstance(t, QuantizedTensor)}
        asymmetric = frozenset(key for key, q in weights.items() if q.encoding.zero_points)
        outputs.append(Output(module.layer, module.formats, asymmetric))
    floats = {
        key: tensor.detach()
        for path, module in model.named_modules()
        if path not in packed
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
        if (key := f"{path}.{name}".lstrip(".")) not in model.all_tied_weights_keys
        if key not in (model._keys_to_ignore_on_save or ())
    }
    tensors = on_disk(model, conversions, floats)
    saver = Saver(model, conversions, outputs, [key for key, t in tensors.items() if t.ndim > 1], method)
    for output in outputs:
        tensors.update(saver.tensors(output, packed[output.layer.name].tensors(), model.dtype))
    return {key: owned(tensor) for key, tensor in tensors.items()}, saver.settings
