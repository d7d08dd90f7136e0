"""Training rows as tokens, with a loss on just what the model would have had to write."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial

from sweeps.data.chat_markup import MARK, is_struck_through, mark_of_prompt, mark_of_reply
from sweeps.models.chat.template import ChatTemplate
from sweeps.models.chat.turns import RenderedTurn, TurnRenderer, with_system_prompt
from sweeps.models.model import Model
from sweeps.models.tokenizer import SpecialTokens, Tokenizer
from sweeps.primitives.errors import InputError
from sweeps.primitives.reasoning import Markers
from sweeps.primitives.records import Example, Message, TokenSequence, Tool

Span = tuple[int, int]
"""A start and an end."""
Mask = Sequence[Sequence[int]]
"""The start and end of each run of characters that has no loss."""
Encode = Callable[[str], list[int]]

_BOUNDARY = "\ufdd1"  # a Unicode noncharacter, reserved for a program's internal use
_OPENING_CHARS = 8
"""So much of a template's opening tells it, and does not reach into its system prompt, which may be another."""
_AS_TEXT = "If that is meant as text, set markup_is_text=true on the row's data group."


class RenderedRows:
    """Finds the rows that have been through a chat template already, and must not go through it again.

    The model's own markup is followed, and any other is refused.
    """

    def __init__(
        self, template: ChatTemplate, specials: SpecialTokens, end_tokens: Collection[str], markers: Markers
    ) -> None:
        self._template = template
        self._specials = specials
        self._end_tokens = sorted(end_tokens)
        self._markers = markers
        self._headers = sorted({_unspaced(header.common) for header in template.reply_headers} - {""})
        """What the template writes between a request and its reply, without whitespace."""
        self._header_marks: list[str] = []
        for header in self._headers:
            self._header_marks += self._marks_in(header)

    def is_rendered(self, example: Example) -> bool:
        """Whether its prompt and response together are a chat as the model's own template writes it."""
        if [turn["role"] for turn in example.messages] != ["user"] or example.tools or example.tool_calls:
            return False
        prompt = example.messages[0]["content"].lstrip()
        is_opened = self._begins_with_special(prompt)
        if self._template.is_plain_text:
            return is_opened
        if is_opened or MARK.match(prompt) or self._begins_as_the_template_does(prompt):
            has_header = any(header in _unspaced(prompt + example.response) for header in self._headers)
        else:  # a template may have words such as `ASSISTANT:` in place of special tokens
            in_words = tuple(header for header in self._headers if not self._marks_in(header))
            has_header = bool(in_words and mark_of_prompt(prompt)) and _unspaced(prompt).endswith(in_words)
        if not has_header:
            return False
        marks = [*MARK.findall(prompt), *MARK.findall(mark_of_reply(example.response) or "")]
        return all(map(self._is_own, marks))

    def without_end_tokens(self, example: Example) -> Example:
        """The example without the end token after any reply, since the template writes one.

        Raises InputError if a turn still has the marks of a rendered one.
        """
        turns = [self._checked(turn) for turn in example.conversation]
        return replace(example, messages=turns[:-1], response=turns[-1]["content"])

    def end_token_of(self, text: str) -> str | None:
        """The model's end token, if the text ends in one."""
        token = next((token for token in self._end_tokens if text.rstrip().endswith(token)), None)
        return None if token == "</s>" and is_struck_through(text) else token

    def _checked(self, turn: Message) -> Message:
        content = turn["content"]
        mark = None
        if turn["role"] == "assistant":
            while token := self.end_token_of(content):
                content = content.rstrip().removesuffix(token)
            mark = mark_of_reply(content) or self._header_in(content, is_ended=content != turn["content"])
        elif turn["role"] == "user" and not self._template.is_plain_text:
            mark = mark_of_prompt(content) or self._header_at_end(content)
        if mark:
            raise InputError(
                f"a turn of the {turn['role']} has the chat markup {mark!r}, so it seems to be rendered already, but "
                f"the row is not one whole chat in the template of {self._template.model_name}. Give the turns "
                f"without markup. {_AS_TEXT}"
            )
        return {**turn, "content": content}

    def _header_in(self, reply: str, *, is_ended: bool) -> str | None:
        """The mark that opens a turn: at a reply's start, or anywhere in one that had an end token."""
        marks = [mark for mark in self._header_marks if mark in reply]
        opening = [mark for mark in marks if mark not in self._end_tokens and not self._markers.are_in(reply)]
        return next((mark for mark in opening if is_ended or reply.lstrip().startswith(mark)), None)

    def _header_at_end(self, prompt: str) -> str | None:
        if not self._specials.found_in(prompt):
            return None
        return next((header for header in self._headers if _unspaced(prompt).endswith(header)), None)

    def _marks_in(self, text: str) -> list[str]:
        return [match[0] for match in self._specials.found_in(text)] or MARK.findall(text)

    def _begins_as_the_template_does(self, prompt: str) -> bool:
        opening = _unspaced(self._template.opening)[:_OPENING_CHARS]
        return bool(opening) and _unspaced(prompt[: 4 * _OPENING_CHARS]).startswith(opening)

    def _begins_with_special(self, text: str) -> bool:
        matches = self._specials.found_in(text)
        return bool(matches) and matches[0].start() == 0

    def _is_own(self, mark: str) -> bool:
        return mark in self._specials.texts or mark in self._template.source or mark in self._template.sample


@dataclass(frozen=True)
class RowEncoder:
    """Gives an example's sequences, and notes on what was changed. A note goes on from "In 3 of 10 rows, "."""

    model: Model
    tokenizer: Tokenizer
    specials: SpecialTokens
    template: ChatTemplate
    turns: TurnRenderer
    rendered: RenderedRows
    end_token: int

    def sequences(self, example: Example) -> tuple[list[TokenSequence], set[str]]:
        if not example.messages:
            return self._plain_text(example.response, example.masked)
        if example.markup_is_text:
            return self._templated(example)
        if self.rendered.is_rendered(example):
            return self._as_rendered(example)
        bare = self.rendered.without_end_tokens(example)
        sequences, notes = self._templated(bare)
        if bare.conversation != example.conversation:
            notes.add("a reply ends in the model's end token already, so it is not given a second.")
        for turn in bare.conversation:
            if self.specials.found_in(turn["content"]) and not self.turns.markers.are_in(turn["content"]):
                notes.add("a turn spells out a special token, which stays ordinary text.")
        return sequences, notes

    def _templated(self, example: Example) -> tuple[list[TokenSequence], set[str]]:
        """A conversation, through the chat template."""
        conversation = with_system_prompt(example.conversation, self.model)
        prepared = [self.turns.prepared(message) for message in conversation]
        tools = self.specials.escape(example.tools)
        variables = self.specials.escape(dict(example.chat_template_kwargs))
        notes = self._notes_on_template(prepared, tools)
        sequences: list[TokenSequence] = []
        text_so_far = ""
        for index, message in enumerate(conversation):
            if not message.get("train"):
                continue
            render = partial(self.turns.turn, prepared[:index], tools=tools, variables=variables)
            turn = render(prepared[index])
            mask = []
            for run in message.get("masked", ()):
                mask.append([self._offset_in_turn(turn, message, offset, render) for offset in run])

            if sequences and turn.prompt.startswith(text_so_far):  # the turn can go on in the last sequence
                earlier = sequences.pop()
                between = self.specials.encode_after(text_so_far, turn.prompt.removeprefix(text_so_far))
                prompt = earlier.tokens + between
                earlier_spans = earlier.spans
            else:
                prompt = self.specials.encode(turn.prompt)
                earlier_spans = []
            sequence = self._sequence(prompt, partial(self.specials.encode_after, turn.prompt), turn.written, mask)
            sequences.append(TokenSequence(sequence.tokens, earlier_spans + sequence.spans))
            text_so_far = turn.prompt + turn.written
            notes |= turn.notes
        return sequences, notes

    def _offset_in_turn(
        self, turn: RenderedTurn, message: Message, offset: int, render: Callable[[Message], RenderedTurn]
    ) -> int:
        """Where an offset in a message's content is in what the model writes. A template may trim or rearrange it."""
        content = message["content"]
        marked = self.turns.prepared({**message, "content": content[:offset] + _BOUNDARY + content[offset:]})
        return shared_length(turn.written, render(marked).written)

    def _notes_on_template(self, messages: Sequence[Message], tools: Sequence[Tool]) -> set[str]:
        template = self.template
        notes = set()
        if template.is_plain_text:
            notes.add("prompts and replies are joined as plain text, since the model has no chat template.")
        has_calls = any("tool_calls" in message for message in messages)
        if (tools and not template.knows_tools) or (has_calls and template.call_style == "plain_text"):
            notes.add("tools or calls are written as text, in <tools> and <tool_call>, as the template lacks them.")
        if messages[0]["role"] == "system" and not template.knows_system:
            notes.add("the system turn opens the first user turn, since the chat template has no system role.")
        return notes

    def _as_rendered(self, example: Example) -> tuple[list[TokenSequence], set[str]]:
        """A prompt and a response that have the template's markup already."""
        if example.reasoning or any(example.chat_template_kwargs.values()):
            raise InputError("the prompt is rendered already, so its reasoning or chat_template_kwargs have no place.")
        notes = {"the prompt is rendered already, so it goes through no chat template, and its special tokens act."}
        if self.model.system_prompt is not None or self.model.thinking or self.model.chat_template_kwargs:
            notes.add(
                "the prompt is rendered already, so the model's settings for the chat template leave it as it is."
            )
        prompt = example.messages[0]["content"]
        start = self.template.start_tokens
        if self.template.sample.startswith(start) and not prompt.startswith(start):  # the tokenizer was to add it
            prompt = start + prompt
        if self.rendered.end_token_of(example.response):
            response = example.response.rstrip()
        else:
            response = example.response + self.specials.decode([self.end_token])
        encode = partial(self.specials.encode_after, prompt)
        return [self._sequence(self.specials.encode(prompt), encode, response, example.masked)], notes

    def _plain_text(self, text: str, mask: Mask) -> tuple[list[TokenSequence], set[str]]:
        """Text that begins with a special token is a chat that was rendered beforehand, so its special tokens act.

        So they do in a text that comes in segments, with a mask.
        """
        specials = self.specials.found_in(text)
        notes = set()
        encode: Encode = self._encode_plain
        if specials and (specials[0].start() == 0 or mask):
            if not mask:
                notes.add(
                    "the text begins with a special token, so it is taken as rendered already, and trained whole."
                )
            encode = partial(self.tokenizer.encode, add_special_tokens=False, verbose=False)
            if specials[-1].end() == len(text.rstrip()):  # it needs no end token
                return [self._sequence([], encode, text, mask)], notes
        elif specials:
            notes.add("the text spells out a special token, which is trained as ordinary text.")

        end_token = self.end_token if self.tokenizer.eos_token_id is None else self.tokenizer.eos_token_id
        tokens = [*encode(text), end_token]
        masked = [_masked_tokens(tokens, text, run, encode, self.specials.decode) for run in mask]
        return [TokenSequence(tokens, _spans_without((1, len(tokens)), masked))], notes

    def _encode_plain(self, text: str) -> list[int]:
        return self.specials.encode(self.template.start_tokens + self.specials.escape(text))

    def _sequence(self, prompt: list[int], encode: Encode, text: str, mask: Mask) -> TokenSequence:
        """A prompt, and a text with a loss on all but its masked characters."""
        written = encode(text)
        sequence = TokenSequence.of(prompt, written)
        if not mask:
            return sequence
        masked = []
        for run in mask:
            start, end = _masked_tokens(written, text, run, encode, self.specials.decode)
            masked.append((len(prompt) + start, len(prompt) + end))
        spans = _spans_without(sequence.spans[0], masked)
        if not spans:
            raise InputError("its mask leaves no whole token to train on.")
        return TokenSequence(sequence.tokens, spans)


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _masked_tokens(
    tokens: list[int],
    text: str,
    run: Sequence[int],
    encode: Encode,
    decode: Callable[[Sequence[int]], str],
) -> Span:
    """Those of a text's tokens that hold any of a run of its characters.

    The text is tokenised as a whole, as the model would write it. A token that only begins with a masked space is
    trained, since it is the first word of what follows.
    """
    start, end = run
    first = shared_length(tokens, encode(text[:start]))
    through = encode(text[:end])
    if tokens[: len(through)] != through:
        through = encode(text[:end].rstrip(" "))
    last = shared_length(tokens, through)
    characters = len(decode(through))
    while last < len(tokens) and len(decode(tokens[:last])) < characters:
        last += 1
    return first, last


def _spans_without(span: Span, masked: Sequence[Span]) -> list[Span]:
    """What is left of a span between some runs."""
    spans = []
    start, end = span
    for first, last in [*sorted(masked), (end, end)]:
        if start < first:
            spans.append((start, first))
        start = max(start, last)
    return spans


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the start that two sequences have in common."""
    for index, (in_first, in_second) in enumerate(zip(first, second, strict=False)):
        if in_first != in_second:
            return index
    return min(len(first), len(second))
