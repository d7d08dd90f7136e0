"""Tokenising rendered text in which the template's special tokens act, and those that a user spelled out stay text."""

import re
from functools import lru_cache
from typing import Any

from sweeps.models.model import Model
from sweeps.models.tokenizer import Tokenizer, load_tokenizer

_MARK = "\ufdd0"  # a Unicode noncharacter, reserved for a program's internal use


class SpecialTokens:
    """Escapes special tokens in users' text before a template sees it, and encodes the template's output."""

    def __init__(self, tokenizer: Tokenizer, model: Model) -> None:
        self._tokenizer = tokenizer
        # A second one, because switching the option on a shared tokenizer is not safe between threads.
        self._literal = load_tokenizer(model, split_special_tokens=True)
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

    def encode(self, rendered: str) -> list[int]:
        tokens: list[int] = []
        for index, piece in enumerate(rendered.split(_MARK)):
            if index % 2:
                tokens += self.encode_literally(self._escaped[int(piece)])
            else:
                tokens += self._tokenizer.encode(piece, add_special_tokens=False, verbose=False)
        return tokens

    def encode_after(self, before: str, rendered: str) -> list[int]:
        """The tokens of `rendered` as they are in the middle of a text, where a tokenizer adds no space."""
        specials = self.found_in(before)
        context = before[specials[-1].start() :] if specials else before  # nothing merges across a special token
        context_tokens, together = self._encode_context(context), self.encode(context + rendered)
        if together[: len(context_tokens)] == context_tokens:
            return together[len(context_tokens) :]
        return self.encode(rendered)  # a token would span the two, but the model is given the first by itself

    def encode_literally(self, text: str) -> list[int]:
        return list(self._literal.encode(text, add_special_tokens=False, verbose=False)) if text else []
