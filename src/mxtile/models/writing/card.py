"""The model card: a section of README.md that says what a checkpoint holds, and how to load it.

The source's own README follows that section, and its front matter, which has the licence, stays at the top. Texts are
handled as bytes, so that they come through unchanged in any encoding.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from mxtile.models.writing.companions import README

_CARD = b"<!-- mxtile: card -->\n"
_ORIGINAL = b"<!-- mxtile: original -->\n"
_END = b"\n<!-- mxtile: end -->\n"
_SECTION = re.compile(rb"<!-- mxtile: card -->.*?<!-- mxtile: original -->\s*(.*?)\r?\n<!-- mxtile: end -->\s*", re.S)
_FRONT_MATTER = re.compile(rb"(?:\xef\xbb\xbf)?(?:\s*---\r?\n.*?\n---[ \t]*(?:\r?\n|\Z))?", re.S)

_TEMPLATE = """\
# Quantized with mxtile

This checkpoint is in the `{method}` layout.

{formats}

```python
import mxtile

model = mxtile.from_pretrained("this folder, or its name on the Hub")
```

{readers}

"""
_READS = "transformers can also load it alone, and may then expand the weights to floats."
_REFUSES = "transformers alone stops with an error, because {reason}."


def describe(method: str, formats: Mapping[str, str], obstacle: str | None, caution: str | None) -> str:
    """Return the card's text.

    `formats` are by kind of layer, `obstacle` is why transformers cannot load them, and `caution` is for other engines.
    """
    transformers = _REFUSES.format(reason=obstacle) if obstacle else _READS
    return _TEMPLATE.format(
        method=method,
        formats="\n".join(f"- {kind}: {names}" for kind, names in formats.items()),
        readers=f"{transformers} {caution}" if caution else transformers,
    )


def _credit(source: Path | None) -> str:
    """Name a source that is on the Hub, since loading it does not download its licence."""
    match = source and re.search(r"/models--([\w.-]+)/snapshots/", source.as_posix())
    return f"It was made from `{match[1].replace('--', '/')}`, whose licence applies.\n\n" if match else ""


def _read(folder: Path | None) -> tuple[bytes, bytes]:
    """Return the front matter of a folder's README, and the rest."""
    text = (folder / README).read_bytes() if folder and (folder / README).is_file() else b""
    match = _FRONT_MATTER.match(text)
    assert match
    front = match[0]
    if front.rstrip(b" \t").endswith(b"---"):
        front += b"\n"
    return front, text[match.end() :]


def write(folder: Path, card: str | None, source: Path | None, replaced: Path) -> None:
    """Write README.md in `folder`, with the source's README and whatever a user wrote in the one that it replaces."""
    front, original = _read(source)
    original = _SECTION.sub(rb"\1", original)  # The source may have been written by mxtile.
    old_front, old_text = _read(replaced)
    own = _SECTION.sub(b"", old_text)
    is_source = source is not None and source.resolve() == replaced.resolve()
    if is_source or own.strip() == original.strip():  # It is in the section already.
        own = b""
    if old_front and (own.strip() or not _SECTION.search(old_text)) and old_front != front:
        original = front + original  # A README has one front matter, and the user's comes first.
        front = old_front
    section = _CARD + (card + _credit(source)).encode() + _ORIGINAL + original + _END if card else original
    if (text := front + section + own) or old_text:
        (folder / README).write_bytes(text)
