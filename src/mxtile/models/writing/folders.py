"""Writing a checkpoint's weights and settings into a folder."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

NamedTensors = Iterable[tuple[str, torch.Tensor]]
SHARD_BYTES = 2 * 10**9


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", "utf-8")


def weights_stem(variant: str | None) -> str:
    """Return what the names of a checkpoint's weight files start with."""
    return f"model.{variant}" if variant else "model"


def index_name(variant: str | None) -> str:
    return f"model.safetensors.index.{variant}.json" if variant else "model.safetensors.index.json"


def owned(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in memory of its own on the CPU, as safetensors wants it."""
    is_whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    return (tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)).cpu()


def _shards(tensors: NamedTensors, shard_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the tensors in runs of about `shard_bytes`. Each run is emptied when the next is asked for."""
    shard: dict[str, torch.Tensor] = {}
    addresses: set[int] = set()
    size = 0
    previous_module = None
    for key, tensor in tensors:
        # The parts of one linear layer stay together, for programs that read a shard at a time.
        module = key.rpartition(".")[0]
        if shard and size >= shard_bytes and module != previous_module:
            yield shard
            shard.clear()
            addresses.clear()
            size = 0
        tensor = owned(tensor)
        shard[key] = tensor.clone() if tensor.data_ptr() in addresses else tensor
        addresses.add(tensor.data_ptr())
        size += tensor.nbytes
        previous_module = module
    yield shard


def write_shards(folder: Path, tensors: NamedTensors, shard_bytes: int, variant: str | None = None) -> int:
    """Write the tensors with one shard in memory at a time, and return their size in bytes."""
    keys_by_file: dict[Path, list[str]] = {}
    total = 0
    for number, shard in enumerate(_shards(tensors, shard_bytes), 1):
        path = folder / f"shard-{number}"  # The final name has the number of shards in it.
        try:
            save_file(shard, path, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write shard {number}: {error}") from error
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it readable by its owner alone.
        keys_by_file[path] = list(shard)
        total += sum(tensor.nbytes for tensor in shard.values())

    count = len(keys_by_file)
    weight_map: dict[str, str] = {}
    for number, (path, keys) in enumerate(keys_by_file.items(), 1):
        place = f"-{number:05}-of-{count:05}" if count > 1 else ""
        name = f"{weights_stem(variant)}{place}.safetensors"
        path.rename(folder / name)
        weight_map |= dict.fromkeys(keys, name)
    if count > 1:
        write_json(folder / index_name(variant), {"metadata": {"total_size": total}, "weight_map": weight_map})
    return total
