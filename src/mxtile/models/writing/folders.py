"""Writing a checkpoint's folder so that it appears whole or not at all."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from mxtile.models.reading.files import Checkpoint

_COMPANIONS = "*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*"
_WEIGHTS = "model*.safetensors", "*.index.json", "config.json", "hf_quant_config.json"
_SETTINGS = "generation_config.json", "tokenizer*.json", "*_tokens*.json", "chat_template.*"  # would mislead if stale


def _matches(path: Path, patterns: Iterable[str]) -> bool:
    return any(path.match(pattern) for pattern in patterns)


def check_target(out: Path, source: str, overwrite: bool) -> None:
    if Path(source).is_dir() and Path(source).resolve().is_relative_to(out.resolve()):
        raise ValueError(f"{out} holds the original model; choose another folder")
    if not out.exists():
        return
    if not out.is_dir():
        raise FileExistsError(f"{out} exists, and is not a folder")
    if any(out.iterdir()) and not (out / "config.json").is_file():
        raise FileExistsError(f"{out} is neither empty nor a checkpoint; choose another folder")
    if any(out.iterdir()) and not overwrite:
        raise FileExistsError(f"{out} already holds a checkpoint; pass --overwrite, or choose another folder")


@contextmanager
def staged(out: Path, source: str, overwrite: bool) -> Iterator[Path]:
    """A folder to fill, which then becomes `out`. Of an old checkpoint there, only the model's own files are lost."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", f".{out.name}.", out.parent) as scratch:
        new = Path(scratch, "new")
        new.mkdir()
        yield new
        check_target(out, source, overwrite)
        if out.exists():
            _swap_files(new, out, Path(scratch))
        else:
            new.rename(out)


def _swap_files(new: Path, out: Path, bin: Path) -> None:
    """Without its config.json a folder is no checkpoint, so that leaves first and arrives last."""
    arriving = sorted(new.iterdir(), key=lambda path: path.name == "config.json")
    leaving = [path for path in out.iterdir() if _matches(path, _WEIGHTS + _SETTINGS) or (new / path.name).exists()]
    moves = [(path, bin / path.name) for path in sorted(leaving, key=lambda path: path.name != "config.json")]
    with ExitStack() as undo:
        for source, target in moves + [(path, out / path.name) for path in arriving]:
            undo.callback(_move_back, source, target)
            source.rename(target)
        undo.pop_all()


def _move_back(source: Path, target: Path) -> None:
    with suppress(FileNotFoundError):  # the move itself was interrupted
        target.rename(source)


def copy_companions(checkpoint: Checkpoint, folder: Path) -> None:
    """The tokenizer, generation settings, code and licence."""
    source = Path(checkpoint.name)
    if not source.is_dir():
        with disable_progress_bars():
            source = Path(snapshot_download(checkpoint.name, allow_patterns=list(_COMPANIONS), ignore_patterns="*/*"))
    for path in source.iterdir():
        if path.is_file() and _matches(path, _COMPANIONS) and not _matches(path, _WEIGHTS):
            shutil.copyfile(path, folder / path.name)


def owned(tensor: torch.Tensor) -> torch.Tensor:
    """In memory of its own on the CPU, as safetensors wants."""
    is_whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return (tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)).cpu()


def write_shards(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], shard_bytes: int) -> int:
    """Holds one shard in memory at a time, and returns the bytes of all the tensors."""
    keys: list[list[str]] = []
    shard: dict[str, torch.Tensor] = {}
    total = start = 0

    def flush() -> None:
        path = folder / str(len(keys))
        try:
            save_file(shard, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write shard {len(keys) + 1}: {error}") from error
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone
        keys.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        # The parts of one linear layer stay together, for programs that read a shard at a time.
        is_full = shard and total - start >= shard_bytes
        if is_full and key.rpartition(".")[0] != next(reversed(shard)).rpartition(".")[0]:
            flush()
            start = total
        shard[key] = owned(tensor)
        total += tensor.nbytes
    flush()
    files = [f"model-{index + 1:05}-of-{len(keys):05}.safetensors" for index in range(len(keys))]
    for index, file in enumerate(files if len(keys) > 1 else [SAFE_WEIGHTS_NAME]):
        (folder / str(index)).rename(folder / file)
    if len(keys) > 1:
        weight_map = {key: file for file, each in zip(files, keys) for key in each}
        write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
