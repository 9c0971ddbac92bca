"""Which folders a checkpoint may be written to, and which of their files it makes stale."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from mxtile.models.writing import staging
from mxtile.models.writing.folders import index_name, weights_stem

# Some reader takes each of these for the model's weights, or for their description.
_OTHER_WEIGHTS = "pytorch_model*.bin", "pytorch_model.bin.index.json", "consolidated*.safetensors*"
_OTHER_SETTINGS = "hf_quant_config.json", "quantization_config.json", "quantize_config.json"
# What a converted checkpoint brings along. Those of another model would be read in place of a missing one.
_REST_OF_A_MODEL = (
    "model*.safetensors",
    "*.index.json",
    "model.safetensors.index.*.json",
    "generation_config.json",
    "tokenizer*.json",
    "*_tokens*.json",
    "chat_template.*",
    "additional_chat_templates",
)
# An empty volume has this folder, and so has one that was only looked at in a file manager.
_NOT_CONTENT = staging.SCRATCH, "lost+found", ".DS_Store"


def _matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {path for path in folder.iterdir() if any(path.match(pattern) for pattern in patterns)}


def _listed_in(index: Path) -> set[str]:
    """Return the files that an index lists. A damaged checkpoint is a good one to replace, so this never fails."""
    try:
        return set(json.loads(index.read_bytes())["weight_map"].values())
    except (AttributeError, LookupError, OSError, TypeError, ValueError):
        return set()


def weight_files(folder: Path, variant: str | None = None) -> set[Path]:
    """Return the safetensors of the checkpoint in a folder, whole or in shards, and their index."""
    usual = re.compile(rf"{re.escape(weights_stem(variant))}(-\d+-of-\d+)?\.safetensors")
    index = index_name(variant)
    listed = {name for name in _listed_in(folder / index) if str(name).endswith(".safetensors")}
    return {path for path in folder.iterdir() if usual.fullmatch(path.name) or path.name in {index, *listed}}


def stale_weights(folder: Path, variant: str | None = None) -> set[Path]:
    """Return the files that could be loaded in place of new weights."""
    is_checkpoint = (folder / "config.json").exists()
    others = _matching(folder, _OTHER_WEIGHTS + _OTHER_SETTINGS) if is_checkpoint and not variant else set()
    return weight_files(folder, variant) | others


def stale_model(folder: Path) -> set[Path]:
    """Return the weights of the checkpoint in a folder, and the settings that belong with them."""
    return stale_weights(folder) | _matching(folder, _REST_OF_A_MODEL)


def check_folder(out: Path) -> None:
    """Refuse a destination that no checkpoint should be written to."""
    try:
        resolved = out.resolve()
    except RuntimeError as error:
        raise OSError(f"cannot write {out}: its links form a loop") from error
    for folder in (resolved, *resolved.parents):
        if folder.name.startswith("models--") and (folder / "snapshots").is_dir():
            raise ValueError(f"{out} is in the Hub's cache, which holds the original model; choose another folder")
    if out.exists() and not out.is_dir():
        raise FileExistsError(f"{out} exists, and is not a folder")
    if (out / "adapter_config.json").exists():
        raise FileExistsError(f"{out} holds an adapter, which would be loaded with the model; choose another folder")


def check_vacant(out: Path, overwrite: bool) -> None:
    """Refuse a folder that has anything in it, unless that is a checkpoint which may be replaced."""
    if not out.exists() or all(path.name in _NOT_CONTENT for path in out.iterdir()):
        return
    if not (out / "config.json").is_file():
        raise FileExistsError(f"{out} is neither empty nor a checkpoint; choose another folder")
    if not overwrite:
        raise FileExistsError(f"{out} already holds a checkpoint; pass --overwrite, or choose another folder")


def _folders_behind(path: Path) -> Iterator[Path]:
    """Yield each folder that a file is reached through: those above it, and above every link on the way to it."""
    visited = set()
    while path not in visited:
        visited.add(path)
        folder = path.parent.resolve()
        yield folder
        yield from folder.parents
        if path.is_symlink():
            path = folder / path.readlink()


def check_apart(out: Path, originals: Iterable[Path]) -> None:
    """Refuse a destination that holds any of the source's files, by whatever links or mounts they are reached.

    Links from `out` to the source are harmless, hard or symbolic: files are replaced, and never written through.
    """
    if not out.is_dir():
        return
    folders = {folder for path in originals for folder in _folders_behind(path)}
    if any(folder.is_dir() and folder.samefile(out) for folder in folders):
        raise ValueError(f"{out} holds the original model; choose another folder")
