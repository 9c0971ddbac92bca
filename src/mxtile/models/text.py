"""From a user's text to a model's tokens."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from mxtile.models.reading.files import Checkpoint

# The files in which a multimodal model's processor may keep a template that its tokenizer does not know of.
_PROCESSOR_FILES = ("processor_config.json", "chat_template.json", "preprocessor_config.json")
_FIRST_READ = 4096  # characters


def growing_prefixes(stream: TextIO) -> Iterator[str]:
    """Yield ever longer starts of a stream, each twice the one before, and last the whole of it."""
    text = stream.read(_FIRST_READ)
    yield text
    while more := stream.read(max(len(text), _FIRST_READ)):
        text += more
        yield text


def tokenize(tokenizer: Any, text: str, add_special_tokens: bool = True) -> list[int]:
    try:
        return tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
    except Exception as error:  # The tokenizers library raises nothing more specific.
        raise ValueError(f"the tokenizer of {tokenizer.name_or_path} cannot read the text: {error}") from error


def leading_tokens(stream: TextIO, tokenizer: Any, count: int) -> list[int]:
    """Return the first tokens of a stream, and read only a few times the text that they take.

    Cutting a text can change the tokens before the cut, so they count once twice as much text gives the same ones.
    """
    enough = count + tokenizer.num_special_tokens_to_add()
    settled = None
    ids: list[int] = []
    for text in growing_prefixes(stream):
        ids = tokenize(tokenizer, text)
        if ids[:count] == settled:
            break
        settled = ids[:count] if len(ids) > enough else None
    return ids[:count]


def check_vocabulary(ids: list[int], tokenizer: Any, vocabulary: int) -> None:
    """Refuse tokens for which the model has no embedding."""
    if (largest := max(ids, default=0)) >= vocabulary:
        token = tokenizer.convert_ids_to_tokens(largest)
        raise ValueError(
            f"the tokenizer of {tokenizer.name_or_path} gives token {largest} ({token!r}), "
            f"and the model's vocabulary has only {vocabulary}"
        )


class ChatTemplate(NamedTuple):
    source: str  # Jinja
    origin: str  # where it was found, for messages
    is_processors: bool

    def _render(self, tokenizer: Any, content: Any) -> str:
        messages = [{"role": "user", "content": content}]
        try:
            return tokenizer.apply_chat_template(
                messages, chat_template=self.source, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise ValueError(f"the chat template in {self.origin} fails: {type(error).__name__}: {error}") from error

    def _wrap(self, tokenizer: Any, prompt: str) -> str:
        """Some templates take a message's content only as a list of parts, and drop a string without a word."""
        failures = []
        for as_content in (str, lambda text: [{"type": "text", "text": text}]):
            try:
                if self._render(tokenizer, as_content("one")) != self._render(tokenizer, as_content("two")):
                    return self._render(tokenizer, as_content(prompt))
            except ValueError as error:
                failures.append(error)
        raise failures[0] if failures else ValueError(f"the chat template in {self.origin} leaves out the prompt")

    def encode(self, tokenizer: Any, prompt: str) -> list[int]:
        """Return the tokens of a user's message, up to where the answer starts."""
        text = self._wrap(tokenizer, prompt)
        # A tokenizer's template writes all the special tokens. A processor adds them unless its template has.
        has_start = tokenizer.bos_token is not None and text.startswith(tokenizer.bos_token)
        return tokenize(tokenizer, text, add_special_tokens=self.is_processors and not has_start)


def _default_template(templates: Any, origin: str) -> str:
    """Return the one template, or the default among several that are held by name or as a list of records."""
    if isinstance(templates, list) and all(isinstance(each, dict) for each in templates):
        templates = {each.get("name"): each.get("template") for each in templates}
    if isinstance(templates, dict):
        if "default" not in templates:
            raise ValueError(f"{origin} has chat templates named {', '.join(map(str, templates))}, and no default")
        templates = templates["default"]
    if not isinstance(templates, str):
        raise ValueError(f"the chat template in {origin} must be text, got {type(templates).__name__}")
    return templates


def find_chat_template(name: str, tokenizer: Any) -> ChatTemplate | None:
    """Return the template of a model's tokenizer, or else that of its processor, or None if it has neither."""
    if tokenizer.chat_template:
        origin = f"the tokenizer of {name}"
        return ChatTemplate(_default_template(tokenizer.chat_template, origin), origin, is_processors=False)
    checkpoint = Checkpoint(name, {})
    for file in _PROCESSOR_FILES:
        content = checkpoint.json(file)
        origin = f"{file} of {name}"
        if content and (templates := content.get("chat_template")):
            return ChatTemplate(_default_template(templates, origin), origin, is_processors=True)
        if content is not None and file == "chat_template.json":
            raise ValueError(f'{origin} has no "chat_template"')
    return None
