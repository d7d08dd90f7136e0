"""Conversations as tokens. Trainers and engines both use this, so their formats cannot drift apart."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

from sweeps.models.chat.template import PROBE, QUESTION, REASONING_KEYS, TOOL, ChatTemplate, with_tool_calls
from sweeps.models.chat.training_rows import RenderedRows, RowEncoder
from sweeps.models.chat.turns import Endings, TurnRenderer, with_system_prompt
from sweeps.models.model import Model
from sweeps.models.tokenizer import RawText, SpecialTokens, Tokenizer, load_tokenizer, split_tokens
from sweeps.primitives.errors import InputError
from sweeps.primitives.reasoning import THINK, Markers, joined_reply, split_reply
from sweeps.primitives.records import Decoding, Example, Message, Reply, Request, TokenSequence, Tool
from sweeps.primitives.runtime import PROGRESS
from sweeps.primitives.text import first_line, suggest


class ChatFormat:
    """A model's chat template and tokenizer. Needs no weights. A model with no template gets plain text."""

    def __init__(self, model: Model) -> None:
        config = text_config(model)
        tokenizer = load_tokenizer(model)
        self._model = model
        self._tokenizer = tokenizer
        self._specials = SpecialTokens(tokenizer, load_tokenizer(model, split_special_tokens=True))
        variables = self._specials.escape(model.chat_template_kwargs)
        self._template = ChatTemplate(tokenizer, model.name, plain_text=model.plain_text, variables=variables)
        self.raw = RawText(tokenizer, self._specials, self._template.start_tokens)
        limits = [model.context_tokens, getattr(config, "max_position_embeddings", None)]
        self.context_tokens: int = min(filter(None, limits), default=tokenizer.model_max_length)

        self._declared_ends = declared_end_tokens(model, tokenizer)
        declared_texts = [tokenizer.decode(token) for token in self._declared_ends if token < len(tokenizer)]
        endings = Endings.of(self._template, self._specials, declared_texts, tokenizer.eos_token)
        self.end_token = self._specials.encode(endings.reply)[0]
        call_end_token = self._specials.encode(endings.call)[0]
        self.stop_tokens: frozenset[int] = frozenset([self.end_token, call_end_token, *self._declared_ends])

        self._turns = TurnRenderer(self._template, self._specials, endings, tokenizer.get_added_vocab(), model.thinking)
        self._replies = ReplyDecoder(tokenizer, self._specials, self._turns.markers, self._turns.opens_reasoning)
        end_texts = self._specials.texts.intersection([endings.reply, endings.call, *declared_texts])
        self._rendered = RenderedRows(self._template, self._specials, end_texts, self._turns.markers)
        self._rows = RowEncoder(
            model=model,
            tokenizer=tokenizer,
            specials=self._specials,
            template=self._template,
            turns=self._turns,
            rendered=self._rendered,
            end_token=self.end_token,
        )

    @staticmethod
    @lru_cache(maxsize=8)
    def of(model: Model) -> "ChatFormat":
        return ChatFormat(model)

    def check_settings(self) -> None:
        """Raise InputError for a setting of the model that changes nothing in any prompt."""
        template = self._template
        variables = self._model.chat_template_kwargs
        for name in variables:
            if name not in template.names:
                known = [other for other in template.names if self._changes_a_prompt(other, PROBE)]
                raise InputError(
                    f"model.chat_template_kwargs.{name} changes nothing: the chat template of {template.model_name} "
                    f"reads no such variable. {suggest(name, known)}"
                )
            if not self._changes_a_prompt(name, variables[name]):
                raise InputError(
                    f"model.chat_template_kwargs.{name}={variables[name]} changes nothing in the prompts of "
                    f"{template.model_name}. Leave it out, or set it to null."
                )
        if self._model.thinking and not self._turns.has_thinking_switch:
            raise InputError(
                f"model.thinking=true changes nothing in the prompts of {template.model_name}: no switch for thinking "
                "was found in its chat template. Leave it out. If the template has a variable for it, set that in "
                "model.chat_template_kwargs."
            )

    def prompt(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> list[int]:
        """The tokens before the reply. A special token spelled out in a message stays text."""
        history = [self._turns.prepared(message) for message in with_system_prompt(messages, self._model)]
        return self._specials.encode(self._turns.prompt(history, self._specials.escape(tools)))

    def prompt_that_fits(
        self, messages: Sequence[Message], decoding: Decoding, prefill: str = "", tools: Sequence[Tool] = ()
    ) -> list[int]:
        """The prompt's tokens and the prefill's. Raises InputError if the longest reply would not fit too."""
        tokens = self.prompt(messages, tools)
        if decoding.choices and not prefill:  # a choice is the answer's first token, not the reasoning's
            tokens += self._specials.encode(self._turns.lead_in)
        tokens += self._prefill(prefill)
        return self._fitting(tokens, decoding)

    def prompt_of(self, request: Request, decoding: Decoding) -> list[int]:
        """`prompt_that_fits` for a request, which may be a raw prompt."""
        if request.raw is None:
            return self.prompt_that_fits(request.messages, decoding, request.prefill, request.tools)
        return self._fitting(self.raw.prompt(request.raw), decoding)

    def continuation(self, request: Request, text: str) -> TokenSequence:
        """A request's prompt and then `text`, whose tokens are the span. Raises InputError if they do not fit.

        In a conversation, the text stands where the answer begins, or after the prefill.
        """
        if request.raw is None:
            opening = self.prompt(request.messages, request.tools) + self._specials.encode(self._turns.lead_in)
            prefill_tokens, text_tokens = split_tokens(self._specials.encode_literally, request.prefill, text)
            sequence = TokenSequence.of(opening + prefill_tokens, text_tokens)
        else:
            sequence = self.raw.continuation(request.raw, text)
        self.check_fits(sequence)
        return sequence

    def check_fits(self, sequence: TokenSequence) -> None:
        """Raise InputError if the context has no room to score a sequence. vLLM needs one token more."""
        if len(sequence.tokens) >= self.context_tokens:
            raise InputError(
                f"a prompt and its continuation have {len(sequence.tokens):,} tokens, which do not fit the model's "
                f"context of {self.context_tokens:,}."
            )

    def completion(self, response: str) -> list[int]:
        """The tokens that an engine must produce to give this response and stop. `sequences` takes whole examples."""
        with suppress(InputError):  # a template that cannot show a finished turn still has an end token
            message = self._turns.prepared(Message(role="assistant", content=response))
            turn = self._turns.turn([QUESTION], message, tools=())
            if not self._template.is_plain_text and turn.prompt == self._turns.prompt([QUESTION], ()):
                return self._specials.encode_after(turn.prompt, turn.written)
        return [*self._specials.encode_literally(response), self.end_token]

    def sequences(self, example: Example) -> tuple[list[TokenSequence], set[str]]:
        """An example's tokens, with a loss on just what the model would have had to write; and notes on changes.

        Each trained turn follows exactly the prompt that the model would get for it. Turns share a sequence where they
        can. Where the template rewrites a turn once another follows, as by dropping its reasoning, a new one begins.
        """
        return self._rows.sequences(example)

    def first_tokens(self, choices: Sequence[str]) -> list[int]:
        """The token that stands for each choice."""
        tokens = []
        for choice in choices:
            encoded = self._specials.encode_literally(choice)
            tokens.append(encoded[0] if encoded else self.end_token)
        if len(set(tokens)) < len(tokens):
            raise InputError(f"the choices {list(choices)} must begin with different tokens of {self._model.name}.")
        return tokens

    def reply(self, prompt: Sequence[int], new: Sequence[int], decoding: Decoding, prefill: str = "") -> Reply:
        """The reply that an engine's new tokens amount to."""
        if decoding.choices:
            chosen = self.first_tokens(decoding.choices).index(new[0])
            return Reply(decoding.choices[chosen], "stop", len(prompt), 1)
        is_stopped = new[-1] in self.stop_tokens
        length = len(new) - 1 if is_stopped else len(new)
        # It is decoded with its prefill, since a tokenizer may put a space between the two.
        forced = self._prefill(prefill)
        before_prefill = prompt[: len(prompt) - len(forced)]
        text = self._replies.text(before_prefill, written=[*forced, *new[:length]], stop_token=new[length:])
        return Reply(text, "stop" if is_stopped else "length", len(prompt), len(new))

    def decode(self, tokens: Sequence[int]) -> str:
        """Tokens as text, with the special ones shown."""
        return self._specials.decode(tokens)

    def _fitting(self, prompt: list[int], decoding: Decoding) -> list[int]:
        room = decoding.reply_tokens
        if len(prompt) + room > self.context_tokens:
            raise InputError(
                f"a prompt of {len(prompt):,} tokens and a reply of up to {room:,} do not fit the model's context "
                f"of {self.context_tokens:,}. Shorten the prompt, or lower decoding.max_new_tokens."
            )
        return prompt

    def _prefill(self, prefill: str) -> list[int]:
        if not prefill:
            return []
        header = self._turns.lead_in if self._turns.markers.answer_header else ""
        return self._specials.encode(header) + self._specials.encode_literally(prefill)

    def _changes_a_prompt(self, name: str, value: Any) -> bool:
        """Whether some prompt with this value differs from one without it, or from one with another value."""
        template = self._template
        given = {**template.switch.set_to(self._model.thinking), **self._model.chat_template_kwargs, name: value}
        without = {other: given[other] for other in given if other != name}
        others = [without, given | {name: PROBE}, given | {name: not value}]
        earlier = Message(role="assistant", content=f"<think>{PROBE}</think>.", reasoning=PROBE)
        chats = [[QUESTION], [Message(role="system", content="."), QUESTION, earlier, QUESTION]]
        for turns, tools in product(chats, ([], [TOOL])):
            prompt = template.prompt_with(given, turns, tools)
            if prompt and any(template.prompt_with(other, turns, tools) != prompt for other in others):
                return True
        return False


def text_config(model: Model) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(model.folder(weights=False)).get_text_config()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the config of {model.name}: {first_line(error)}") from error


def declared_end_tokens(model: Model, tokenizer: Tokenizer) -> list[int]:
    """The tokens at which the model's own files say to stop."""
    file = model.folder(weights=False) / "generation_config.json"
    in_config = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
    if not isinstance(in_config, list):
        in_config = [in_config]
    return [token for token in (tokenizer.eos_token_id, *in_config) if token is not None]


class ReplyDecoder:
    """Decodes a reply to text without special tokens, with any reasoning in `<think>` marks."""

    def __init__(self, tokenizer: Tokenizer, specials: SpecialTokens, markers: Markers, opens_reasoning: bool) -> None:
        self._tokenizer = tokenizer
        self._specials = specials
        self._markers = markers
        self._opens_reasoning = opens_reasoning
        self.keeps_text = markers is THINK and THINK.closing not in specials.texts
        """Whether the model's own marks are those that are stored."""
        self.has_parser = bool(getattr(tokenizer, "response_template", None))

    def text(self, prompt: Sequence[int], written: Sequence[int], stop_token: Sequence[int]) -> str:
        """The text of a reply's tokens. `stop_token` is empty if the reply was cut off."""
        by_markers = self._by_markers(written)
        parsed = self._parsed(prompt, [*written, *stop_token]) if self.has_parser else None
        if parsed is None or parsed == split_reply(by_markers):
            return by_markers
        return joined_reply(*parsed)

    def _by_markers(self, written: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(written, skip_special_tokens=self.keeps_text)
        if self._opens_reasoning and self._markers.closing not in text:  # or its reasoning would pass for an answer
            text = self._markers.opening + text
        if self.keeps_text:
            return text
        reasoning, answer = self._markers.split(text)
        return joined_reply(self._specials.removed_from(reasoning), self._specials.removed_from(answer))

    def _parsed(self, prompt: Sequence[int], tokens: Sequence[int]) -> tuple[str, str] | None:
        """The reasoning and the answer, by the tokenizer's own parser. None where it can make nothing of the reply."""
        try:
            message = self._tokenizer.parse_response(self._tokenizer.decode(tokens), prefix=list(prompt))
            answer = with_tool_calls(message.get("content") or "", message.get("tool_calls") or [])
        except Exception:  # such as a tool call that was cut off
            return None
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
        reasoning = self._specials.removed_from(reasoning).strip()
        answer = self._specials.removed_from(answer).strip()
        return (reasoning, answer) if reasoning or answer else None


class PendingReply:
    """One request's prompt, and the tokens that have been generated for it.

    Both local engines feed it their tokens, so that they stop at the same place.
    """

    def __init__(self, chat: ChatFormat, request: Request, decoding: Decoding) -> None:
        """Raises InputError if the prompt and its longest reply do not fit the model's context."""
        self._chat = chat
        self._request = request
        self._decoding = decoding
        self.prompt = chat.prompt_of(request, decoding)
        self.seed = request.seed
        self.tokens: list[int] = []
        self.is_finished = False
        self._is_stopped = False
        longest_stop_bytes = max((len(stop.encode()) for stop in decoding.stop), default=0)
        self._tail_tokens = longest_stop_bytes + 1  # no token is shorter than a byte

    def add(self, tokens: Iterable[int]) -> None:
        """Append tokens, as far as the reply's end."""
        PROGRESS.report()
        for token in tokens:
            if self.is_finished:
                return
            self.tokens.append(token)
            self._is_stopped = token in self._chat.stop_tokens or self._has_stop_string()
            is_full = len(self.tokens) == self._decoding.reply_tokens
            self.is_finished = self._is_stopped or is_full

    def reply(self) -> Reply:
        reply = self._uncut()
        if self._decoding.choices or not self._is_stopped:
            return reply
        return replace(reply, text=reply.text[: self._first_stop(reply.text)], finish_reason="stop")

    def _uncut(self) -> Reply:
        """The reply with any stop string still in it."""
        chat = self._chat
        tokens = self.tokens
        if self._request.raw is None or self._decoding.choices:
            return chat.reply(self.prompt, tokens, self._decoding, self._request.prefill)
        written = tokens[:-1] if tokens[-1] in chat.stop_tokens else tokens
        return Reply(chat.raw.decode(written), "length", len(self.prompt), len(tokens))

    def _has_stop_string(self) -> bool:
        """Whether the last token completes a stop string. Only a match in the last few needs the whole text."""
        stops = self._decoding.stop
        if not stops:
            return False
        tail = self._chat.decode(self.tokens[-self._tail_tokens :])
        if not any(stop in tail for stop in stops):
            return False
        last = self.tokens[-1:]
        is_special = self._chat.decode(last) in stops and not self._chat.raw.decode(last)
        return is_special or self._first_stop(self._uncut().text) is not None

    def _first_stop(self, text: str) -> int | None:
        """Where the first stop string begins, after any prefill and reasoning."""
        start = len(self._request.prefill)
        if self._request.raw is None and THINK.are_in(text):
            answer = text.partition(THINK.closing)[2].lstrip()
            start = max(start, len(text) - len(answer))
        return first_stop_string(text, self._decoding.stop, start)


def first_stop_string(text: str, stops: Iterable[str], start: int) -> int | None:
    """Where the first of the stop strings begins in a text, from `start` on. None if it has none."""
    positions = [text.find(stop, start) for stop in stops]
    return min((position for position in positions if position >= 0), default=None)
