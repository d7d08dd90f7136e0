"""A model's tokenizer, by which a template's special tokens act, and those that a user spelled stay text."""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from sweeps.models.model import Model
from sweeps.primitives.errors import InputError
from sweeps.primitives.records import TokenSequence
from sweeps.primitives.text import first_line

Tokenizer = Any  # one of transformers'

_MARK = "\ufdd0"  # a Unicode noncharacter, reserved for a program's internal use


def load_tokenizer(model: Model, *, split_special_tokens: bool = False) -> Tokenizer:
    """The model's tokenizer. With `split_special_tokens`, special tokens in a text are encoded as text."""
    from transformers import AutoTokenizer

    folder = model.folder(weights=False)
    options: dict[str, bool] = {"split_special_tokens": True} if split_special_tokens else {}
    if (folder / "tekken.json").exists():
        options["mistral_format"] = False  # or mistral_common, where it is installed, takes over without a template
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        processor_template = folder / "chat_template.json"  # a multimodal checkpoint may have only this one
        if not tokenizer.chat_template and processor_template.exists():
            tokenizer.chat_template = json.loads(processor_template.read_bytes())["chat_template"]
    except (OSError, ValueError, KeyError) as error:
        raise InputError(f"cannot load the tokenizer of {model.name}: {first_line(error)}") from error
    return tokenizer


class SpecialTokens:
    """Escapes special tokens in users' text before a template sees it, and encodes the template's output."""

    def __init__(self, tokenizer: Tokenizer, literal: Tokenizer) -> None:
        """`literal` splits special tokens. To switch that option on a shared tokenizer is not safe between threads."""
        self._tokenizer = tokenizer
        self._literal = literal
        self.texts = frozenset(token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
        self._escaped = [*sorted(self.texts, key=lambda text: (-len(text), text)), _MARK]
        self._pattern = re.compile("|".join(map(re.escape, self._escaped)))
        self._encode_context = lru_cache(maxsize=8)(self.encode)  # nearly always the assistant's header

    def escape(self, value: Any) -> Any:
        """A copy of text, or of plain data, in which no text spells a special token."""
        if isinstance(value, str):
            return self._pattern.sub(lambda match: f"{_MARK}{self._escaped.index(match[0])}{_MARK}", value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(member) for member in value]
        return value

    def found_in(self, text: str) -> list[re.Match[str]]:
        return [match for match in self._pattern.finditer(text) if match[0] != _MARK]

    def removed_from(self, text: str) -> str:
        return self._pattern.sub("", text)

    def decode(self, tokens: Sequence[int]) -> str:
        """Tokens as text, with the special ones shown."""
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def encode(self, rendered: str) -> list[int]:
        """The tokens of a text in which special tokens act, but for those that were escaped."""
        tokens: list[int] = []
        for index, piece in enumerate(rendered.split(_MARK)):
            is_escaped = index % 2 == 1  # an escape is a number between two marks
            if is_escaped:
                tokens += self.encode_literally(self._escaped[int(piece)])
            else:
                tokens += self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
        return tokens

    def encode_after(self, before: str, rendered: str) -> list[int]:
        """The tokens of `rendered` as they are in the middle of a text, where a tokenizer adds no space."""
        specials = self.found_in(before)
        context = before[specials[-1].start() :] if specials else before  # nothing merges across a special token
        context_tokens = self._encode_context(context)
        together = self.encode(context + rendered)
        if together[: len(context_tokens)] == context_tokens:
            return together[len(context_tokens) :]
        return self.encode(rendered)  # a token would span the two, but the model is given the first by itself

    def encode_literally(self, text: str) -> list[int]:
        return list(self._literal.encode(text, add_special_tokens=False, verbose=False)) if text else []


class RawText:
    """Text that goes through no chat template. It is cut where lm-eval cuts it, so that scores agree."""

    def __init__(self, tokenizer: Tokenizer, specials: SpecialTokens, start_tokens: str) -> None:
        self._tokenizer = tokenizer
        self._specials = specials
        self._start = start_tokens
        self._before_text: int = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        """The token from which a text with no context is predicted."""

    def escape(self, text: str) -> str:
        """Text to put into a raw prompt, in which a special token that is spelled out stays text."""
        return str(self._specials.escape(text))

    def prompt(self, text: str) -> list[int]:
        """A raw prompt's tokens, after the tokenizer's start token if it has one."""
        start = [] if text.startswith(self._start) else self._specials.encode(self._start)
        tokens = start + self._specials.encode(text)
        return tokens or [self._before_text]

    def continuation(self, context: str, text: str) -> TokenSequence:
        if context.strip():
            return TokenSequence.of(*split_tokens(self.prompt, context, text))
        return TokenSequence.of([self._before_text], self._specials.encode(context + text))

    def windows(self, text: str, size: int) -> list[TokenSequence]:
        """A long text in parts, each of which predicts up to `size` tokens, from as many before them as fit."""
        if not text:
            return []
        tokens = [self._before_text, *self.prompt(text)]
        windows = []
        for start in range(1, len(tokens), size):
            end = min(start + size, len(tokens))
            context_start = max(end - size - 1, 0)
            windows.append(TokenSequence.of(tokens[context_start:start], tokens[start:end]))
        return windows

    def opening(self, text: str, tokens: int) -> str:
        """A text, cut to its first tokens."""
        encoded = self._specials.encode_literally(text)
        return text if len(encoded) <= tokens else self.decode(encoded[:tokens])

    def decode(self, tokens: Sequence[int]) -> str:
        """What a model wrote after a raw prompt, without special tokens."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def split_tokens(encode: Callable[[str], list[int]], context: str, text: str) -> tuple[list[int], list[int]]:
    """The tokens of a context and of the text after it. Spaces at the context's end go with the text."""
    before = encode(context.rstrip())
    together = encode(context + text)
    if text and len(together) <= len(before):  # one token holds the context's end and all of the text
        return together[:-1], together[-1:]
    return before, together[len(before) :]
