"""Conversations as tokens. Trainers and engines both use this, so their formats cannot drift apart."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache

from jinja2 import TemplateError

from sweeps.core.errors import InputError, first_line
from sweeps.core.model import Model
from sweeps.core.records import Decoding, Message, Reply

_MARK = "\ufdd0"  # a Unicode noncharacter, reserved for a program's internal use
_THINK = "<think>"
_TODAY = datetime(2025, 1, 1)
"""For templates that tell the model the date. With the real one, a prompt would change while its key did not."""


def with_system_prompt(messages: Sequence[Message], model: Model) -> list[Message]:
    if model.system_prompt is None or messages[0]["role"] == "system":
        return list(messages)
    return [{"role": "system", "content": model.system_prompt}, *messages]


class ChatFormat:
    """A model's chat template and tokenizer. Needs no weights."""

    def __init__(self, model: Model) -> None:
        from transformers import AutoConfig, AutoTokenizer

        folder = model.folder(weights=False)
        try:
            config = AutoConfig.from_pretrained(folder).get_text_config()
            self._tokenizer = AutoTokenizer.from_pretrained(folder)
            # A second one, because switching the option on a shared tokenizer is not safe between threads.
            self._literal = AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the config or tokenizer of {model.name}: {first_line(error)}") from error
        if not self._tokenizer.chat_template:
            raise InputError(f"the model {model.name} has no chat template. Use its instruction-tuned version.")
        self._model = model
        specials = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, [*sorted(specials, key=len, reverse=True), _MARK])))

        limits = [model.context_tokens, getattr(config, "max_position_embeddings", None)]
        self.context_tokens: int = min(filter(None, limits), default=self._tokenizer.model_max_length)
        self.end_token = self._end_of_turn()
        opening = self._render([{"role": "user", "content": "Hi"}], open_reply=True)
        self._begins_in_thought = opening.rstrip().endswith(_THINK)
        generation = folder / "generation_config.json"
        ends = json.loads(generation.read_bytes()).get("eos_token_id") if generation.exists() else None
        ends = [self.end_token, self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self.stop_tokens: frozenset[int] = frozenset(token for token in ends if token is not None)

    @staticmethod
    @lru_cache(maxsize=8)
    def of(model: Model) -> "ChatFormat":
        return ChatFormat(model)

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The tokens before the reply. A special token spelled out in a message stays text."""
        spelled: list[str] = []

        def set_aside(match: re.Match[str]) -> str:
            spelled.append(match[0])
            return f"{_MARK}{len(spelled) - 1}{_MARK}"

        marked: list[Message] = [
            {"role": message["role"], "content": self._special.sub(set_aside, message["content"])}
            for message in with_system_prompt(messages, self._model)
        ]
        tokens: list[int] = []
        for index, piece in enumerate(self._render(marked, open_reply=True).split(_MARK)):
            tokens += self._text(spelled[int(piece)]) if index % 2 else self._markup(piece)
        return tokens

    def prompt_that_fits(self, messages: Sequence[Message], decoding: Decoding, prefill: str = "") -> list[int]:
        """The same and then the prefill, or InputError if the context cannot also hold the longest reply."""
        tokens = self.prompt(messages) + self._text(prefill)
        room = 1 if decoding.choices else decoding.max_new_tokens
        if len(tokens) + room > self.context_tokens:
            raise InputError(
                f"a prompt of {len(tokens):,} tokens and a reply of up to {room:,} do not fit the model's context "
                f"of {self.context_tokens:,}. Shorten the prompt, or lower decoding.max_new_tokens."
            )
        return tokens

    def completion(self, response: str) -> list[int]:
        """The tokens that an engine must produce to give this response and stop."""
        return [*self._text(response), self.end_token]

    def first_tokens(self, choices: Sequence[str]) -> list[int]:
        """The token that stands for each choice."""
        tokens = [self.completion(choice)[0] for choice in choices]
        if len(set(tokens)) < len(tokens):
            raise InputError(f"the choices {list(choices)} must begin with different tokens of {self._model.name}.")
        return tokens

    def reply(self, prompt: Sequence[int], new: Sequence[int], decoding: Decoding, prefill: str = "") -> Reply:
        """The reply that an engine's new tokens amount to."""
        if decoding.choices:
            return Reply(decoding.choices[self.first_tokens(decoding.choices).index(new[0])], "stop", len(prompt), 1)
        stopped = new[-1] in self.stop_tokens
        # Together, since a tokenizer may put a space between the two.
        text = self._tokenizer.decode([*self._text(prefill), *(new[:-1] if stopped else new)], skip_special_tokens=True)
        if self._begins_in_thought and "</think>" not in text:  # or its thinking would pass for an answer
            text = _THINK + text
        return Reply(text, "stop" if stopped else "length", len(prompt), len(new))

    def _end_of_turn(self) -> int:
        """The token with which the template closes a reply. It is not always the tokenizer's end token."""
        turn: list[Message] = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _MARK}]
        closing = self._special.search(self._render(turn, open_reply=False).rpartition(_MARK)[2])
        token = self._markup(closing[0])[0] if closing else self._tokenizer.eos_token_id
        if token is None:
            raise InputError(f"the model {self._model.name} has no token that ends a reply.")
        return int(token)

    def _render(self, messages: Sequence[Message], *, open_reply: bool) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=open_reply,
                enable_thinking=self._model.thinking,
                strftime_now=_TODAY.strftime,
            )
        except TemplateError as error:
            raise InputError(f"the chat template of {self._model.name} rejects a conversation: {error}") from error
        return text

    def _markup(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _text(self, text: str) -> list[int]:
        return list(self._literal.encode(text, add_special_tokens=False, verbose=False)) if text else []
