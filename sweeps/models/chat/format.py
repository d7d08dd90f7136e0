"""Conversations as tokens. Trainers and engines both use this, so their formats cannot drift apart."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any

from sweeps.models.chat.template import PROBE, QUESTION, REASONING_KEYS, TOOL, ChatTemplate, with_tool_calls
from sweeps.models.chat.training_rows import RenderedRows, masked_tokens, shared_length, spans_without
from sweeps.models.chat.turns import Endings, RenderedTurn, TurnRenderer
from sweeps.models.model import Model
from sweeps.models.tokenizer import RawText, SpecialTokens, Tokenizer, load_tokenizer, split_tokens
from sweeps.primitives.errors import InputError
from sweeps.primitives.reasoning import THINK, Markers, joined_reply, split_reply
from sweeps.primitives.records import Decoding, Example, Message, Reply, Request, TokenSequence, Tool
from sweeps.primitives.runtime import PROGRESS
from sweeps.primitives.text import first_line, suggest

_BOUNDARY = "\ufdd1"  # a Unicode noncharacter, reserved for a program's internal use


def with_system_prompt(messages: Sequence[Message], model: Model) -> list[Message]:
    if model.system_prompt is None or messages[0]["role"] == "system":
        return list(messages)
    return [{"role": "system", "content": model.system_prompt}, *messages]


class ChatFormat:
    """A model's chat template and tokenizer. Needs no weights. A model with no template gets plain text."""

    def __init__(self, model: Model) -> None:
        folder = model.folder(weights=False)
        config, tokenizer = text_config(model), load_tokenizer(model)
        self._model, self._tokenizer = model, tokenizer
        self._specials = SpecialTokens(tokenizer, model)
        variables = self._specials.escape(model.chat_template_kwargs)
        self._template = ChatTemplate(tokenizer, model.name, plain_text=model.plain_text, variables=variables)
        limits = [model.context_tokens, getattr(config, "max_position_embeddings", None)]
        self.context_tokens: int = min(filter(None, limits), default=tokenizer.model_max_length)

        declared = [token for token in (tokenizer.eos_token_id, *_generation_ends(folder)) if token is not None]
        self._declared_ends = declared
        declared_texts = [tokenizer.decode(token) for token in declared if token < len(tokenizer)]
        endings = Endings.of(self._template, self._specials, declared_texts, tokenizer.eos_token)
        self.end_token, call_end = (self._specials.encode(text)[0] for text in (endings.reply, endings.call))
        self.stop_tokens: frozenset[int] = frozenset([self.end_token, call_end, *declared])
        added = tokenizer.get_added_vocab()
        self._turns = TurnRenderer(self._template, self._specials, endings, added, model.thinking)
        self._replies = ReplyDecoder(tokenizer, self._specials, self._turns.markers, self._turns.opens_reasoning)
        self.raw = RawText(tokenizer, self._specials, self._template.start_tokens)
        end_tokens = self._specials.texts.intersection([endings.reply, endings.call, *declared_texts])
        self._rendered = RenderedRows(self._template, self._specials, end_tokens, self._turns.markers)

    @staticmethod
    @lru_cache(maxsize=8)
    def of(model: Model) -> "ChatFormat":
        return ChatFormat(model)

    def check_settings(self) -> None:
        """Raise InputError for a setting of the model that changes nothing in any prompt."""
        template, variables = self._template, self._model.chat_template_kwargs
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
        return self._specials.encode(self._turns.prompt(self._prepared(messages), self._specials.escape(tools)))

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
            written = split_tokens(self._specials.encode_literally, request.prefill, text)
            sequence = TokenSequence.of(opening + written[0], written[1])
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
            turn = self._turns.turn([QUESTION], self._turns.prepared(Message(role="assistant", content=response)), ())
            if not self._template.is_plain_text and turn.prompt == self._turns.prompt([QUESTION], ()):
                return self._specials.encode_after(turn.prompt, turn.written)
        return [*self._specials.encode_literally(response), self.end_token]

    def sequences(self, example: Example) -> tuple[list[TokenSequence], set[str]]:
        """An example's tokens, with a loss on just what the model would have had to write; and notes on changes.

        Each trained turn follows exactly the prompt that the model would get for it. Turns share a sequence where they
        can. Where the template rewrites a turn once another follows, as by dropping its reasoning, a new one begins.
        """
        if not example.messages:
            return self._plain_text(example.response, example.masked)
        if example.markup_is_text:
            return self._templated(example)
        if self._rendered.is_rendered(example):
            return self._as_rendered(example)
        bare = self._rendered.without_end_tokens(example)
        sequences, notes = self._templated(bare)
        if bare.conversation != example.conversation:
            notes.add("a reply ends in the model's end token already, so it is not given a second.")
        texts = (turn["content"] for turn in bare.conversation)
        if any(self._specials.found_in(text) and not self._turns.markers.are_in(text) for text in texts):
            notes.add("a turn spells out a special token, which stays ordinary text.")
        return sequences, notes

    def first_tokens(self, choices: Sequence[str]) -> list[int]:
        """The token that stands for each choice."""
        tokens = [[*self._specials.encode_literally(choice), self.end_token][0] for choice in choices]
        if len(set(tokens)) < len(tokens):
            raise InputError(f"the choices {list(choices)} must begin with different tokens of {self._model.name}.")
        return tokens

    def reply(self, prompt: Sequence[int], new: Sequence[int], decoding: Decoding, prefill: str = "") -> Reply:
        """The reply that an engine's new tokens amount to."""
        if decoding.choices:
            return Reply(decoding.choices[self.first_tokens(decoding.choices).index(new[0])], "stop", len(prompt), 1)
        stopped, forced = new[-1] in self.stop_tokens, self._prefill(prefill)
        body, stop_token = (new[:-1], new[-1:]) if stopped else (new, [])
        # With the prefill, since a tokenizer may put a space between the two.
        text = self._replies.text(prompt[: len(prompt) - len(forced)], [*forced, *body], stop_token)
        return Reply(text, "stop" if stopped else "length", len(prompt), len(new))

    def decode(self, tokens: Sequence[int]) -> str:
        """Tokens as text, with the special ones shown."""
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def _fitting(self, prompt: list[int], decoding: Decoding) -> list[int]:
        room = 1 if decoding.choices else decoding.max_new_tokens
        if len(prompt) + room > self.context_tokens:
            raise InputError(
                f"a prompt of {len(prompt):,} tokens and a reply of up to {room:,} do not fit the model's context "
                f"of {self.context_tokens:,}. Shorten the prompt, or lower decoding.max_new_tokens."
            )
        return prompt

    def _prepared(self, messages: Sequence[Message]) -> list[Message]:
        return [self._turns.prepared(message) for message in with_system_prompt(messages, self._model)]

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

    def _templated(self, example: Example) -> tuple[list[TokenSequence], set[str]]:
        conversation = example.conversation
        messages = self._prepared(conversation)
        tools, variables = map(self._specials.escape, (example.tools, dict(example.chat_template_kwargs)))
        sequences: list[TokenSequence] = []
        notes, text = self._changes(messages, tools), ""
        for place, given in enumerate(conversation, len(messages) - len(conversation)):
            if given.get("train"):
                render = partial(self._turns.turn, messages[:place], tools=tools, variables=variables)
                turn = render(messages[place])
                masked = [[self._place_in(turn, given, end, render) for end in run] for run in given.get("masked", ())]
                earlier = sequences.pop() if sequences and turn.prompt.startswith(text) else None
                sequences.append(self._extended(earlier, text, turn, masked))
                text = turn.prompt + turn.written
                notes |= turn.notes
        return sequences, notes

    def _place_in(
        self, turn: RenderedTurn, message: Message, place: int, render: Callable[[Message], RenderedTurn]
    ) -> int:
        """Where a place in a message's content is in what the model writes. A template may trim or rearrange it."""
        content = message["content"]
        marked = self._turns.prepared({**message, "content": content[:place] + _BOUNDARY + content[place:]})
        return shared_length(turn.written, render(marked).written)

    def _extended(
        self, earlier: TokenSequence | None, earlier_text: str, turn: RenderedTurn, masked: Sequence[Sequence[int]]
    ) -> TokenSequence:
        """`masked` holds the runs of characters in the turn's text that have no loss."""
        if earlier:
            prompt = earlier.tokens + self._specials.encode_after(earlier_text, turn.prompt[len(earlier_text) :])
        else:
            prompt = self._specials.encode(turn.prompt)
        sequence = self._sequence(prompt, partial(self._specials.encode_after, turn.prompt), turn.written, masked)
        return TokenSequence(sequence.tokens, earlier.spans + sequence.spans) if earlier else sequence

    def _sequence(
        self, prompt: list[int], encode: Callable[[str], list[int]], text: str, masked: Sequence[Sequence[int]]
    ) -> TokenSequence:
        """A prompt, and a text with a loss on all but its `masked` characters."""
        written = encode(text)
        sequence = TokenSequence.of(prompt, written)
        runs = [masked_tokens(written, text, run, encode, self.decode) for run in masked]
        spans = spans_without(sequence.spans[0], [(len(prompt) + start, len(prompt) + end) for start, end in runs])
        if masked and not spans:
            raise InputError("its mask leaves no whole token to train on.")
        return TokenSequence(sequence.tokens, spans) if masked else sequence

    def _as_rendered(self, example: Example) -> tuple[list[TokenSequence], set[str]]:
        if example.reasoning or any(example.chat_template_kwargs.values()):
            raise InputError("the prompt is rendered already, so its reasoning or chat_template_kwargs have no place.")
        notes = {"the prompt is rendered already, so it goes through no chat template, and its special tokens act."}
        if self._model.system_prompt is not None or self._model.thinking or self._model.chat_template_kwargs:
            notes.add(
                "the prompt is rendered already, so the model's settings for the chat template leave it as it is."
            )
        prompt, response = example.messages[0]["content"], example.response
        start = self._template.start_tokens
        if self._template.sample.startswith(start) and not prompt.startswith(start):  # the tokenizer was to add it
            prompt = start + prompt
        is_ended = self._rendered.end_token_of(response)
        response = response.rstrip() if is_ended else response + self.decode([self.end_token])
        encode = partial(self._specials.encode_after, prompt)
        return [self._sequence(self._specials.encode(prompt), encode, response, example.masked)], notes

    def _plain_text(self, text: str, masked: Sequence[Sequence[int]]) -> tuple[list[TokenSequence], set[str]]:
        """Text that begins with a special token is a chat that was rendered beforehand, so its special tokens act.

        So they do in a text that comes in segments, with a mask.
        """
        specials, notes = self._specials.found_in(text), set()
        encode: Callable[[str], list[int]]
        if specials and (specials[0].start() == 0 or masked):
            if not masked:
                notes.add(
                    "the text begins with a special token, so it is taken as rendered already, and trained whole."
                )
            encode = partial(self._tokenizer.encode, add_special_tokens=False, verbose=False)
            is_ended = specials[-1].end() == len(text.rstrip())
        else:
            if specials:
                notes.add("the text spells out a special token, which is trained as ordinary text.")
            encode = self._encode_plain
            is_ended = False
        end_token = self.end_token if self._tokenizer.eos_token_id is None else self._tokenizer.eos_token_id
        if is_ended:
            return [self._sequence([], encode, text, masked)], notes
        tokens = [*encode(text), end_token]
        runs = [masked_tokens(tokens, text, run, encode, self.decode) for run in masked]
        return [TokenSequence(tokens, spans_without((1, len(tokens)), runs))], notes

    def _encode_plain(self, text: str) -> list[int]:
        return self._specials.encode(self._template.start_tokens + self._specials.escape(text))

    def _changes(self, messages: Sequence[Message], tools: Sequence[Tool]) -> set[str]:
        template, notes = self._template, set()
        if template.is_plain_text:
            notes.add("prompts and replies are joined as plain text, since the model has no chat template.")
        has_calls = any("tool_calls" in message for message in messages)
        if (tools and not template.knows_tools) or (has_calls and template.call_style == "plain_text"):
            notes.add("tools or calls are written as text, in <tools> and <tool_call>, as the template lacks them.")
        if messages[0]["role"] == "system" and not template.knows_system:
            notes.add("the system turn opens the first user turn, since the chat template has no system role.")
        return notes


def text_config(model: Model) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(model.folder(weights=False)).get_text_config()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the config of {model.name}: {first_line(error)}") from error


def _generation_ends(folder: Path) -> list[int | None]:
    file = folder / "generation_config.json"
    ends = json.loads(file.read_bytes()).get("eos_token_id") if file.exists() else None
    return ends if isinstance(ends, list) else [ends]


class ReplyDecoder:
    """Decodes a reply to text without special tokens, with any reasoning in `<think>` marks."""

    def __init__(self, tokenizer: Tokenizer, specials: SpecialTokens, markers: Markers, opens_reasoning: bool) -> None:
        self._tokenizer, self._specials = tokenizer, specials
        self._markers, self._opens_reasoning = markers, opens_reasoning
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
        return joined_reply(*map(self._specials.removed_from, self._markers.split(text)))

    def _parsed(self, prompt: Sequence[int], tokens: Sequence[int]) -> tuple[str, str] | None:
        """The reasoning and the answer, by the tokenizer's own parser. None where it can make nothing of the reply."""
        try:
            message = self._tokenizer.parse_response(self._tokenizer.decode(tokens), prefix=list(prompt))
            answer = with_tool_calls(message.get("content") or "", message.get("tool_calls") or [])
        except Exception:  # such as a tool call that was cut off
            return None
        reasoning = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
        parts = self._specials.removed_from(reasoning).strip(), self._specials.removed_from(answer).strip()
        return parts if any(parts) else None


class PendingReply:
    """One request's prompt, and the tokens that have been generated for it."""

    def __init__(self, chat: ChatFormat, request: Request, decoding: Decoding) -> None:
        """Raises InputError if the prompt and its longest reply do not fit the model's context."""
        self._chat, self._request, self._decoding = chat, request, decoding
        self.prompt, self.seed = chat.prompt_of(request, decoding), request.seed
        self.tokens: list[int] = []
        self._is_stopped = self.is_finished = False
        self._tail_tokens = max((len(stop.encode()) for stop in decoding.stop), default=0) + 1

    def add(self, tokens: Iterable[int]) -> None:
        """Append tokens, as far as the reply's end."""
        PROGRESS.report()
        for token in tokens:
            if self.is_finished:
                return
            self.tokens.append(token)
            self._is_stopped = token in self._chat.stop_tokens or self._has_stop_string()
            is_full = len(self.tokens) == self._decoding.max_new_tokens or bool(self._decoding.choices)
            self.is_finished = self._is_stopped or is_full

    def reply(self) -> Reply:
        reply = self._uncut()
        if self._decoding.choices or not self._is_stopped:
            return reply
        return replace(reply, text=reply.text[: self._first_stop(reply.text)], finish_reason="stop")

    def _uncut(self) -> Reply:
        chat, tokens = self._chat, self.tokens
        if self._request.raw is None or self._decoding.choices:
            return chat.reply(self.prompt, tokens, self._decoding, self._request.prefill)
        written = tokens[:-1] if tokens[-1] in chat.stop_tokens else tokens
        return Reply(chat.raw.decode(written), "length", len(self.prompt), len(tokens))

    def _has_stop_string(self) -> bool:
        """Whether the last token completes a stop string. Only a match in the last few needs the whole text."""
        stops, chat, last = self._decoding.stop, self._chat, self.tokens[-1:]
        if not stops or not any(stop in chat.decode(self.tokens[-self._tail_tokens :]) for stop in stops):
            return False
        is_special = chat.decode(last) in stops and not chat.raw.decode(last)
        return is_special or self._first_stop(self._uncut().text) is not None

    def _first_stop(self, text: str) -> int | None:
        """Where the first stop string begins, after any prefill and reasoning."""
        start = len(self._request.prefill)
        if self._request.raw is None and (THINK.closing in text or text.lstrip().startswith(THINK.opening)):
            start = max(start, len(text) - len(text.partition(THINK.closing)[2].lstrip()))
        return min((place for stop in self._decoding.stop if (place := text.find(stop, start)) >= 0), default=None)
