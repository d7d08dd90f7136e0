"""Training rows that have been through a chat template already. They must not go through it again."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from sweeps.data.markup import MARK, is_struck_through, mark_of_prompt, mark_of_reply
from sweeps.models.chat.template import ChatTemplate
from sweeps.models.tokenizer import SpecialTokens
from sweeps.primitives.errors import InputError
from sweeps.primitives.reasoning import Markers
from sweeps.primitives.records import Example, Message

_OPENING_CHARS = 8
"""So much of a template's opening tells it, and does not reach into its system prompt, which may be another."""
_AS_TEXT = "If that is meant as text, set markup_is_text=true on the row's data group."


class RenderedRows:
    """Tells the model's own markup, which is followed, from any other, which is refused."""

    def __init__(
        self, template: ChatTemplate, specials: SpecialTokens, end_tokens: Collection[str], markers: Markers
    ) -> None:
        self._template, self._specials = template, specials
        self._end_tokens = sorted(end_tokens)
        self._markers = markers
        self._headers = sorted({_unspaced(header.common) for header in template.reply_headers} - {""})
        """What the template writes between a request and its reply, without whitespace."""
        self._header_marks = [mark for header in self._headers for mark in self._marks_in(header)]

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
        return [found[0] for found in self._specials.found_in(text)] or MARK.findall(text)

    def _begins_as_the_template_does(self, prompt: str) -> bool:
        opening = _unspaced(self._template.opening)[:_OPENING_CHARS]
        return bool(opening) and _unspaced(prompt[: 4 * _OPENING_CHARS]).startswith(opening)

    def _begins_with_special(self, text: str) -> bool:
        return any(found.start() == 0 for found in self._specials.found_in(text)[:1])

    def _is_own(self, mark: str) -> bool:
        return mark in self._specials.texts or mark in self._template.source or mark in self._template.sample


def _unspaced(text: str) -> str:
    return "".join(text.split())


Run = tuple[int, int]
"""A start and an end."""


def masked_tokens(
    tokens: list[int],
    text: str,
    run: Sequence[int],
    encode: Callable[[str], list[int]],
    decode: Callable[[Sequence[int]], str],
) -> Run:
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


def spans_without(span: Run, masked: Sequence[Run]) -> list[Run]:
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
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
