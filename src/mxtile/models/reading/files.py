"""A model's files, in a folder or on the Hub: the config, and safetensors that are read one tensor at a time."""

import json
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import is_offline_mode, parse_safetensors_file_metadata
from safetensors import SafetensorError, safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2, "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8,
    "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


class Entry(NamedTuple):
    file: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        """Whether it holds values, not codes."""
        return self.dtype.is_floating_point and self.dtype.itemsize > 1


class Checkpoint:
    def __init__(self, name: str, options: Mapping[str, Any], download: bool = True) -> None:
        """`options` are transformers'. Without `download`, only the headers of shards on the Hub are fetched."""
        self.name, self.variant, self._download = name, options.get("variant"), download
        self.hub_options = {key: options[key] for key in HUB_OPTIONS if key in options}
        self._handles: dict[str, Any] = {}
        if Path(name).is_file():
            raise OSError(f"{name} is a file; give the folder that holds config.json and the safetensors")
        try:
            found = self.path("config.json")
        except (OSError, ValueError) as error:
            reason = str(error).strip().splitlines()[0]
            raise OSError(f"cannot find model {name!r} as a folder or on the Hugging Face Hub: {reason}") from error
        if found is None:
            where = (
                "it has no config.json"
                if Path(name).is_dir()
                else "it is no folder, and the Hub has no config.json for it"
            )
            raise OSError(f"cannot find model {name!r}: {where}")
        self.folder = found.parent.absolute()  # for a model on the Hub, its place in the cache

    def path(self, file: str) -> Path | None:
        if Path(self.name).is_dir():
            path = Path(self.name, self.hub_options.get("subfolder") or "", file)
            return path if path.is_file() else None
        found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.hub_options)
        return found and Path(found)

    def json(self, file: str) -> dict[str, Any] | None:
        if (path := self.path(file)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (RecursionError, ValueError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content

    def _named(self, file: str) -> str:
        stem, _, extension = file.rpartition(".")
        return f"{stem}.{self.variant}.{extension}" if self.variant else file

    def _weight_map(self, index_name: str) -> dict[str, str] | None:
        """Return the file of each tensor, or None if there is no index that still has shards to describe."""
        if (index := self.json(index_name)) is None:
            return None
        listed = index.get("weight_map")
        if not listed or not isinstance(listed, dict) or not all(isinstance(file, str) for file in listed.values()):
            raise ValueError(f"{index_name} of {self.name} needs a weight_map from tensors to files")
        files = set(listed.values())
        for file in sorted(files):
            if Path(file).is_absolute() or ".." in Path(file).parts or not file.endswith(".safetensors"):
                raise ValueError(f"{index_name} lists {file}, which is not a safetensors file inside {self.name}")
        # When transformers saves a single file over shards, it removes them and leaves their index.
        if Path(self.name).is_dir() and self.path(self._named(SAFE_WEIGHTS_NAME)) and not any(map(self.path, files)):
            return None
        return listed

    @cached_property
    def entries(self) -> dict[str, Entry]:
        """The tensors by name. Where there is an index, it decides which files count and which copy of a tensor."""
        index_name = self._named(SAFE_WEIGHTS_INDEX_NAME)
        if (listed := self._weight_map(index_name)) is None:
            return dict(self._header(self._named(SAFE_WEIGHTS_NAME), "only safetensors are read"))
        entries: dict[str, Entry] = {}
        for file in sorted(set(listed.values())):
            for key, entry in self._header(file, f"{index_name} lists it"):
                if listed.get(key, file) == file and entries.setdefault(key, entry) is not entry:
                    raise ValueError(
                        f"{entries[key].file} and {file} of {self.name} both hold {key}, "
                        f"and {index_name} does not say which is meant"
                    )
        if lost := next((key for key in listed if key not in entries), None):
            raise ValueError(f"{listed[lost]} of {self.name} lacks {lost}, which {index_name} says it has")
        return entries

    def _header(self, file: str, why: str) -> Iterator[tuple[str, Entry]]:
        if self._download or Path(self.name).is_dir() or is_offline_mode():
            if (path := self.path(file)) is None:
                raise OSError(f"{self.name} has no {file}, and {why}")
            try:
                handle = safe_open(path, "pt", backend="pread")
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from error
            self._handles[file] = handle, path
            slices = ((key, handle.get_slice(key)) for key in handle.offset_keys())
            tensors = ((key, each.get_dtype(), each.get_shape()) for key, each in slices)
        else:
            options = {key: self.hub_options.get(key) for key in ("revision", "token")}
            header = parse_safetensors_file_metadata(self.name, file, **options)
            tensors = ((key, each.dtype, each.shape) for key, each in header.tensors.items())
        for key, dtype, shape in tensors:
            if dtype not in _DTYPES:
                raise ValueError(f"{key} in {file} has type {dtype}, which mxtile cannot read")
            # The header counts 4-bit values, and PyTorch pairs of them.
            yield key, Entry(file, _DTYPES[dtype], (*shape[:-1], shape[-1] // 2) if dtype == "F4" else tuple(shape))

    def only(self, keys: Iterable[str]) -> "Checkpoint":
        """Return a view of the checkpoint that has just these tensors."""
        view = copy(self)
        view.entries = {key: self.entries[key] for key in keys}
        return view

    def peek(self, key: str) -> torch.Tensor:
        """Return a tensor of the same shape and type, on the meta device."""
        entry = self.entries[key]
        return torch.empty(entry.shape, dtype=entry.dtype, device="meta")

    def read(self, key: str, rows: range | None = None) -> torch.Tensor:
        """Return a tensor, or a run of its first axis, in memory of its own. No other part of the file is read."""
        entry = self.entries[key]
        handle, path = self._handles[entry.file]
        try:
            if rows is None or len(rows) == entry.shape[0]:
                return handle.get_tensor(key)
            with safe_open(path, "pt") as mapped:
                return mapped.get_tensor(key)[rows.start : rows.stop].clone()
        except SafetensorError as error:
            raise OSError(f"cannot read {key} from {path}, which may have changed: {error}") from error
