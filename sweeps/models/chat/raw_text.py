"""Text that goes through no chat template, as tokens. It is cut where lm-eval cuts it, so that scores agree."""

from collections.abc import Callable, Sequence

from sweeps.models.chat.special_tokens import SpecialTokens
from sweeps.models.tokenizer import Tokenizer
from sweeps.primitives.records import TokenSequence


class RawText:
    def __init__(self, tokenizer: Tokenizer, specials: SpecialTokens, start_tokens: str) -> None:
        self._tokenizer, self._specials, self._start = tokenizer, specials, start_tokens
        first = tokenizer.bos_token_id
        self._before_text: int = tokenizer.eos_token_id if first is None else first

    def escape(self, text: str) -> str:
        """Text to put into a raw prompt, in which a special token that is spelled out stays text."""
        return str(self._specials.escape(text))

    def prompt(self, text: str) -> list[int]:
        """A raw prompt's tokens, after the tokenizer's start token if it has one."""
        start = [] if text.startswith(self._start) else self._specials.encode(self._start)
        return start + self._specials.encode(text) or [self._before_text]

    def continuation(self, context: str, text: str) -> TokenSequence:
        if context.strip():
            return TokenSequence.of(*split_tokens(self.prompt, context, text))
        return TokenSequence.of([self._before_text], self._specials.encode(context + text))

    def windows(self, text: str, size: int) -> list[TokenSequence]:
        """A long text in parts, each of which predicts up to `size` tokens, from as many before them as fit."""
        tokens = [self._before_text, *(self.prompt(text) if text else [])]
        bounds = [(start, min(start + size, len(tokens))) for start in range(1, len(tokens), size)]
        return [TokenSequence.of(tokens[max(end - size - 1, 0) : start], tokens[start:end]) for start, end in bounds]

    def opening(self, text: str, tokens: int) -> str:
        """A text, cut to its first tokens."""
        encoded = self._specials.encode_literally(text)
        return text if len(encoded) <= tokens else self.decode(encoded[:tokens])

    def decode(self, tokens: Sequence[int]) -> str:
        """What a model wrote after a raw prompt, without special tokens."""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))


def split_tokens(encode: Callable[[str], list[int]], context: str, text: str) -> tuple[list[int], list[int]]:
    """The tokens of a context and of the text after it. Spaces at the context's end go with the text."""
    before, together = encode(context.rstrip()), encode(context + text)
    if text and len(together) <= len(before):  # one token holds the context's end and all of the text
        return together[:-1], together[-1:]
    return before, together[len(before) :]
