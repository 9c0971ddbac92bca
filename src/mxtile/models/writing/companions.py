"""The files that come with a model's weights: its tokenizer, templates, settings, code, licence and documents."""

import shutil
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from mxtile.models.reading.files import Checkpoint

README = "README.md"
LICENCES = "*licen[cs]e*", "notice*", "copying*", "*policy*"
_COMPANIONS = (
    *LICENCES,
    *("readme*", "*.md", "*.png", "*.jpg", "*.jpeg", "*.svg"),
    *("*.json", "*.yaml", "*.jinja", "*.jinja2", "*.py"),
    *("tokenizer*", "*.txt", "*.model", "*.tiktoken", "*.spm", "*.vocab", "*.bpe"),
)
_WEIGHTS = "*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.onnx"
# These describe the old weights.
_OUTDATED = "config.json", "*.index.json", "*.index.*.json", "hf_quant_config.json", "quantiz*_config.json"


def _matches(path: Path, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(path.name.lower(), pattern) for pattern in patterns)


def fetch(checkpoint: Checkpoint) -> None:
    """Download the companions of a checkpoint that is on the Hub, from the commit that its weights come from."""
    if Path(checkpoint.name).is_dir():
        return
    # The Hub's patterns tell cases apart, and are matched against whole paths.
    spellings = {spelling for each in _COMPANIONS for spelling in (each, each.upper(), each.title())}
    with disable_progress_bars():
        snapshot_download(
            checkpoint.name,
            revision=checkpoint.folder.name,
            allow_patterns=[*spellings, *(f"*/{spelling}" for spelling in spellings)],
            ignore_patterns=[*_WEIGHTS, "*/*/*"],
        )


def _files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if path.is_file() and not path.name.startswith(".")]


def find(folder: Path) -> Iterator[Path]:
    """Return the companions in a folder, and in the subfolders directly in it that hold no weights of their own."""
    files = _files(folder)
    for subfolder in sorted(folder.iterdir()):
        if subfolder.is_dir() and not subfolder.name.startswith(".") and subfolder.name != "lost+found":
            inside = _files(subfolder)
            if not any(_matches(path, _WEIGHTS) for path in inside):
                files += inside
    return (path for path in files if _matches(path, _COMPANIONS) and not _matches(path, _WEIGHTS + _OUTDATED))


def licences(folder: Path) -> list[Path]:
    return [path for path in _files(folder) if _matches(path, LICENCES) and not _matches(path, _WEIGHTS)]


def copy(files: Iterable[Path], source: Path, target: Path) -> None:
    """Copy the contents of these files of `source` to the same places in `target`."""
    for path in files:
        place = target / path.relative_to(source)
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, place)
