"""`save_pretrained` for a model that has packed layers."""

import json
import os
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils.hub import convert_file_size_to_int

from mxtile.models import hf_internals
from mxtile.models.packed_modules import ModelExperts, ModelLinear
from mxtile.models.tensor_names import on_disk
from mxtile.models.writing import card, companions, destination, folders, staging
from mxtile.models.writing.copied import Copied
from mxtile.models.writing.settings import with_settings
from mxtile.models.writing.source import Source, after_saving_over, reopen
from mxtile.models.writing.tensors import Output, Saver
from mxtile.parallel import ExpertParallel
from mxtile.tensor import QuantizedTensor


def _outputs(model: Any) -> Iterator[Output]:
    for name, module in model.named_modules():
        if isinstance(module, ExpertParallel):
            raise ValueError("this rank holds only some of the experts; load the model in one process to save it")
        if name.endswith((".base_layer", ".original_module")):  # PEFT moves a layer here to wrap it.
            layer = name.rpartition(".")[0]
            raise ValueError(f"{layer} has an adapter on it; save the adapter, and the model without it")
        if isinstance(module, ModelExperts | ModelLinear):
            if name != module.layer.name:
                raise ValueError(f"{module.layer.name} has been moved to {name}; put it back to save the model")
            weights = {key: each for key, each in module.tensors().items() if isinstance(each, QuantizedTensor)}
            asymmetric = frozenset(key for key, weight in weights.items() if weight.encoding.zero_points)
            yield Output(module.layer, module.formats, asymmetric)


def _floats(model: Any, packed: set[str]) -> dict[str, torch.Tensor]:
    """Return the state of all but the packed layers. `state_dict` would unpack every one of those to get it."""
    left_out = {*hf_internals.tied_weights(model), *hf_internals.ignored_on_save(model)}
    floats = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if path in packed:
            continue
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            key = f"{path}.{name}".lstrip(".")
            if tensor is None or name in module._non_persistent_buffers_set or key in left_out:
                continue
            if tensor.is_meta:
                raise ValueError(f"{key} has no values to save: it is on the meta device, or offloaded")
            floats[key] = tensor.detach()
    return floats


def _can_undo(conversion: Any) -> bool:
    """Return whether a conversion is undone when saving. transformers reads the model's own form of the others.

    One that transposes matrices to fit the model has nothing to undo. One that deals experts out to several layers
    would need all of those unpacked at once.
    """
    if hf_internals.only_renames(conversion):
        return True
    targets = hf_internals.source_patterns(hf_internals.reverse(conversion))
    deals_experts = sum("experts" in target for target in targets) > 1
    return not deals_experts and not hf_internals.only_transposes_to_fit(conversion)


def _conversions(model: Any) -> list[Any]:
    conversions = model.hf_quantizer.conversions
    return list(filter(_can_undo, hf_internals.default_conversions(model) if conversions is None else conversions))


def _unread(source: Source | None, dtype: torch.dtype) -> Copied | None:
    """Return the source's tensors that the model does not hold."""
    if source is None or not (keys := source["unread"]["keys"]):
        return None
    copied = reopen(source, dtype)
    if copied is None:
        warnings.warn(
            f"{source['folder']} has changed since it was loaded, so the {len(keys)} tensors that the model did not "
            f"read from it are not saved, first {keys[0]}",
            stacklevel=5,
        )
    return copied


class _Snapshot:
    """A model, checked and ready to be written."""

    def __init__(self, model: Any) -> None:
        quantizer = model.hf_quantizer
        self._model = model
        self._source: Source | None = quantizer.source
        self._outputs = list(_outputs(model))
        floats = _floats(model, {output.layer.name for output in self._outputs})
        conversions = _conversions(model)
        self._floats = on_disk(model, conversions, floats)
        self._copied = _unread(self._source, model.dtype)
        self._saver = Saver(
            model,
            conversions,
            self._outputs,
            floats=self._floats,
            copied=self._copied,
            calibration=self._source["calibration"] if self._source else None,
            method=quantizer.method,
        )

    def _tensors(self) -> folders.NamedTensors:
        yield from self._floats.items()
        for output in self._outputs:
            for name, tensor in self._model.get_submodule(output.layer.name).tensors().items():
                yield from self._saver.parameter(output, name, tensor, self._model.dtype)
        yield from self._saver.from_source()

    def _write_config(self, folder: Path) -> None:
        model = self._model
        model.config.dtype = model.dtype
        model.config.architectures = [type(model).__name__]
        if model.is_remote_code():
            custom_object_save(model, folder, config=model.config)
        model.config.save_pretrained(folder)
        config = json.loads((folder / "config.json").read_bytes())
        if self._copied and self._source and (whole := self._source["unread"]["whole_config"]):
            del config["architectures"]
            shared = {key: config[key] for key in ("dtype", "tie_word_embeddings") if key in config}
            config = whole | shared | {"text_config": config}
        folders.write_json(folder / "config.json", with_settings(config, self._saver.settings, unties_head=False))

    def _write_documents(self, folder: Path, out: Path) -> None:
        """Write the model card, and the source's licence unless the destination has a file of that name."""
        name = self._source["folder"] if self._source else self._model.name_or_path
        source = Path(name) if name and Path(name, "config.json").is_file() else None
        if source:
            licences = [path for path in companions.licences(source) if not (out / path.name).exists()]
            companions.copy(licences, source, folder)
        card.write(folder, self._saver.card(), source=source, replaced=out)

    def _find_stale(self, variant: str | None, out: Path) -> set[Path]:
        if variant and (others := destination.weight_files(out)) and (out / "config.json").is_file():
            settings = json.loads((out / "config.json").read_bytes()).get("quantization_config")
            if settings != self._saver.settings:
                raise FileExistsError(
                    f"{min(others)} is quantized differently, and cannot share a config.json with the variant "
                    f"{variant!r}; choose another folder"
                )
        return destination.stale_weights(out, variant)

    def write(self, out: Path, shard_bytes: int, variant: str | None) -> list[str]:
        """Write the checkpoint, and return the names of its files."""
        destination.check_folder(out)
        with staging.staged(out, partial(self._find_stale, variant)) as folder:
            self._write_config(folder)
            if self._model.can_generate():
                # Its own save_pretrained refuses settings that published models have, such as top_p without do_sample.
                path = folder / "generation_config.json"
                self._model.generation_config.to_json_file(path, keys_to_pop=["compile_config"])
            self._write_documents(folder, out)
            folders.write_shards(folder, self._tensors(), shard_bytes, variant)
            names = [path.name for path in folder.iterdir()]
        if self._copied and self._source and out.samefile(self._source["folder"]):
            self._model.hf_quantizer.source = after_saving_over(self._source, variant)
        return names


def _upload(folder: Path, names: list[str], token: str | bool | None, options: dict[str, Any]) -> None:
    """Push the files of a checkpoint to the Hub, and none of the folder's others."""
    hub = HfApi(token=token)
    repository = hub.create_repo(options.get("repo_id", folder.name), private=options.get("private"), exist_ok=True)
    hub.upload_folder(
        repo_id=repository.repo_id,
        folder_path=folder,
        commit_message=options.get("commit_message"),
        create_pr=options.get("create_pr"),
        allow_patterns=names + [path.name for path in companions.licences(folder)],
    )


def _is_own_state(model: Any, state_dict: dict[str, torch.Tensor]) -> bool:
    try:
        torch.testing.assert_close(state_dict, model.state_dict(), rtol=0, atol=0, equal_nan=True, check_device=False)
    except AssertionError:
        return False
    return True


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: dict[str, torch.Tensor] | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = folders.SHARD_BYTES,
    variant: str | None = None,
    token: str | bool | None = None,
    **options: Any,
) -> None:
    """Save a model as a standard checkpoint, whole or not at all. The arguments are those of transformers."""
    if options.get("distributed_checkpoint"):
        raise ValueError("distributed_checkpoint cannot be used with packed layers")
    if state_dict is not None and not _is_own_state(model, state_dict):
        raise ValueError("state_dict differs from the model's own; load it into the model, and then save that")
    shard_bytes = convert_file_size_to_int(max_shard_size)
    snapshot = _Snapshot(model)
    if model.should_save_on_this_rank(is_main_process):
        out = Path(save_directory)
        names = snapshot.write(out, shard_bytes, variant)
        if push_to_hub:
            _upload(out.resolve(), names, token, options)
