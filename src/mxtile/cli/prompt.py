"""From the prompt of `mxtile run` to its tokens."""

import sys
from collections.abc import Iterator
from typing import Any

from mxtile.models.text import ChatTemplate, check_vocabulary, find_chat_template, growing_prefixes, tokenize

STANDARD_INPUT = "-"


def _standard_input() -> Iterator[str]:
    """Yield ever more of standard input, without what an editor adds: a byte order mark, CRLF, a last newline."""
    if sys.stdin is None:
        raise ValueError("the prompt is -, and standard input is closed")
    try:
        for text in growing_prefixes(sys.stdin):
            yield text.removeprefix("\ufeff").replace("\r\n", "\n").removesuffix("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"the prompt on standard input is not {error.encoding.upper()} text") from error


def _check_is_text(prompt: str) -> None:
    """Python hands on the bytes of an argument that it cannot decode as surrogates, which no tokenizer takes."""
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not UTF-8 text, from character {error.start + 1} on") from error


def _read(prompt: str, tokenizer: Any, context: int | None) -> str:
    """Return the prompt's text. An input that never ends is refused once it is well past the context."""
    text = ""
    for text in _standard_input() if prompt == STANDARD_INPUT else [prompt]:
        _check_is_text(text)
        if context and len(text) > 2 * context and len(tokenize(tokenizer, text)) > 2 * context:
            raise ValueError(f"the prompt has over {2 * context} tokens, and the model's context holds {context}")
    if not text:
        raise ValueError("the prompt is empty")
    return text


def _template(model: str, tokenizer: Any, chat: bool | None) -> ChatTemplate | None:
    if chat is False:
        return None
    template = find_chat_template(model, tokenizer)
    if chat and template is None:
        raise ValueError(f"--chat needs a chat template, and {model} has none")
    return template


def encode(
    prompt: str, model: str, tokenizer: Any, *, chat: bool | None, vocabulary: int, context: int | None
) -> list[int]:
    """Return tokens that the model can read and has room to answer. `chat=None` uses a template if there is one."""
    template = _template(model, tokenizer, chat)
    text = _read(prompt, tokenizer, context)
    ids = template.encode(tokenizer, text) if template else tokenize(tokenizer, text)
    if not ids:
        raise ValueError(f"{model} has no tokenizer that can read the prompt: it gives no tokens")
    check_vocabulary(ids, tokenizer, vocabulary)
    if context and len(ids) >= context:
        raise ValueError(f"the prompt has {len(ids)} tokens, and the model's context holds {context}")
    return ids
