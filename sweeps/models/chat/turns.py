"""What a model is given for one assistant turn, and what it then has to write, both by its own template."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

from sweeps.models.chat.template import CALLING, PROBE, QUESTION, RESULT, TOOL, ChatTemplate, Variables
from sweeps.models.model import Model
from sweeps.models.tokenizer import SpecialTokens
from sweeps.primitives.errors import InputError
from sweeps.primitives.reasoning import KNOWN_MARKERS, THINK, Markers
from sweeps.primitives.records import Message, Tool

TEXT_LEFT_OUT = "the chat template leaves out the text beside a tool call."
_TRAINED_WITH_THINKING = (
    "a turn has reasoning, so it is trained with thinking on. Replies are generated with it off; to turn it on, add "
    "model.thinking=true to the command."
)
_REASONING_PROBE = "Probereasoning"
_TWO_MARKS = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])\s*(<[^<>]+>|\[[^\[\]]+\])")


def with_system_prompt(messages: Sequence[Message], model: Model) -> list[Message]:
    """The conversation, with the model's system prompt if it has none of its own."""
    if model.system_prompt is None or messages[0]["role"] == "system":
        return list(messages)
    return [{"role": "system", "content": model.system_prompt}, *messages]


@dataclass(frozen=True)
class Endings:
    """How a template ends the assistant's turn, found by rendering small conversations."""

    reply: str
    """The token that ends a reply. It is not always the tokenizer's end token."""
    call: str
    """The token that ends a turn with tool calls."""
    trailer: str
    """What the template puts behind the last turn, and the model does not write."""

    @classmethod
    def of(cls, template: ChatTemplate, specials: SpecialTokens, declared: Collection[str], eos: str | None) -> Self:
        """`declared` holds the tokens at which the model's own config says to stop."""
        exchange = [QUESTION, Message(role="assistant", content=PROBE)]
        at_end = template.render(exchange, open_reply=False).rpartition(PROBE)[2]
        in_middle = template.render([*exchange, QUESTION], open_reply=True).rpartition(PROBE)[2]
        following = specials.found_in(in_middle)
        closing = _closing_token(at_end, in_middle, specials, declared)
        if closing:
            reply = closing
            trailer = at_end.partition(closing)[2]
        elif following and not in_middle[: following[0].start()].strip():  # GLM stops by opening the next turn
            reply = following[0][0]
            trailer = at_end
        elif eos:
            reply = eos
            trailer = _trailing_space(at_end)
        else:
            raise InputError(f"the model {template.model_name} has no token that ends a reply.")
        call = reply
        if template.call_style != "plain_text":
            with suppress(InputError):
                call = _call_ending(template, specials, reply, is_written=bool(closing))
        return cls(reply, call, trailer)

    def ended(self, written: str, *, has_calls: bool) -> str:
        """The rendering of a last turn, up to and with the token at which the model stops."""
        written = written.removesuffix(self.trailer)
        reply, is_ended, after = written.rpartition(self.reply)
        resembles_trailer = after.strip() and (after in self.trailer or self.trailer in after)
        if is_ended and self.trailer.strip() and resembles_trailer:
            written = reply + self.reply  # the template always opens another turn, and not always in the same way
        if written.rstrip().endswith((self.reply, self.call)):
            return written.rstrip()
        return written + (self.call if has_calls else self.reply)


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]


def _closing_token(at_end: str, in_middle: str, specials: SpecialTokens, declared: Collection[str]) -> str | None:
    """Of several special tokens in a row, the one that really stops the model."""
    matches = specials.found_in(at_end)
    if not matches:
        return None
    always_there = [match for match in matches if in_middle.startswith(at_end[: match.end()])]
    for match in always_there:
        if match[0] in declared:
            return match[0]
    if len(always_there) == len(matches) and not specials.removed_from(at_end).strip():
        return matches[-1][0]
    return matches[0][0]


def _call_ending(template: ChatTemplate, specials: SpecialTokens, reply: str, *, is_written: bool) -> str:
    """The token that ends a turn with tool calls. `is_written` says whether a last turn has its own end token."""
    at_end = template.render([QUESTION, CALLING], [TOOL], open_reply=False).rpartition(PROBE)[2].rstrip()
    matches = specials.found_in(at_end)
    if reply in at_end:
        return reply
    if is_written:
        return matches[-1][0] if matches and matches[-1].end() == len(at_end) else reply
    answered = template.render([QUESTION, CALLING, RESULT], [TOOL], open_reply=True).rpartition(PROBE)[2]
    following = specials.found_in(answered.removeprefix(at_end))
    return following[0][0] if following else reply


@dataclass(frozen=True)
class RenderedTurn:
    prompt: str
    written: str
    """What follows the prompt, up to and with the token that stops the model."""
    notes: frozenset[str] = frozenset()
    """Where the turn is not trained just as the data has it. Each goes on from "In 3 of 10 training rows, "."""


class TurnRenderer:
    """Renders one assistant turn. It takes messages that `prepared` gave."""

    def __init__(
        self,
        template: ChatTemplate,
        specials: SpecialTokens,
        endings: Endings,
        added_tokens: Collection[str],
        thinking: bool,
    ) -> None:
        self._template = template
        self._specials = specials
        self._endings = endings
        self._thinking = thinking
        reasoned = Message(role="assistant", content=PROBE, reasoning=_REASONING_PROBE)
        exchange = ""
        with suppress(InputError):
            exchange = template.render([QUESTION, reasoned], open_reply=False, thinking=True)
        self._renders_reasoning = _REASONING_PROBE in exchange
        self.markers = self._find_markers(exchange, added_tokens)
        self._prompt_ends: list[str] = []
        """What prompts end in, and finished turns lack."""
        for header in template.reply_headers:
            opens_block = self.markers.opening in header.of_prompt
            if header.of_prompt.strip() and (opens_block or not header.of_exchange.strip()):
                self._prompt_ends.append(header.of_prompt)
        opening = re.escape(self.markers.opening)
        closing = re.escape(self.markers.closing)
        self._block_at_end = re.compile(rf"(?:{opening}\s*)?(?:{closing}\s*)?\Z")
        self._empty_block = re.compile(rf"\s*(?:{opening}\s*)?{closing}\n*")
        prompts = [template.render([QUESTION], open_reply=True, thinking=on) for on in (False, True)]
        self.opens_reasoning = self._is_open(self._trailing_block(prompts[thinking]))
        """Whether every reply begins inside a block of reasoning."""
        self.has_thinking_switch = prompts[0] != prompts[1]
        self._rewrites_marks = self._renders_reasoning or self.markers is not THINK or THINK.closing in specials.texts
        """Whether reasoning in a turn's content cannot go to the template as it stands."""
        self.knows_reasoning = self._rewrites_marks or self.opens_reasoning or THINK.closing in template.source
        """Whether the template knows reasoning. If not, `<think>` in a turn is text like any other."""

    def prepared(self, message: Message) -> Message:
        """The message with its special tokens escaped, and any reasoning in its content set apart."""
        if message["role"] == "assistant" and self._rewrites_marks and not message.get("reasoning"):
            message = self._with_reasoning_apart(message)
        escaped: Message = self._specials.escape(message)
        return escaped

    def prompt(self, history: Sequence[Message], tools: Sequence[Tool]) -> str:
        return self._template.render(history, tools, open_reply=True, thinking=self._thinking)

    def turn(
        self, history: Sequence[Message], message: Message, tools: Sequence[Tool], variables: Variables | None = None
    ) -> RenderedTurn:
        """The prompt and text of a turn, with its row's `variables` for the template.

        One with reasoning is rendered with thinking on, as the model would write it.
        """
        given_block = ""  # the reasoning and its marks, as the content has them
        if self.knows_reasoning and not self._rewrites_marks and "reasoning" not in message:
            content = message["content"]
            message = self._with_reasoning_apart(message)
            given_block = content[: len(content) - len(message["content"])]
        reasoning = message.get("reasoning", "")
        thinking, variables = self._thinking_and_others(variables or {})
        notes = set()
        if reasoning:
            thinking = True
            if not self._thinking and self.has_thinking_switch:
                notes.add(_TRAINED_WITH_THINKING)

        render = partial(self._template.render, tools=tools, thinking=thinking, variables=variables)
        prompt = render(history, open_reply=True)
        whole = render([*history, message], open_reply=False)
        block = self._trailing_block(prompt)
        if reasoning and self.markers.closing in block:  # an empty block would leave the reasoning no place
            prompt = prompt.removesuffix(block)
            block = ""
        written = whole[len(prompt) :] if whole.startswith(prompt) else self._written_apart(prompt, block, whole)

        if reasoning and reasoning.strip() not in written:
            written = self._left_out_reasoning(reasoning, given_block, block) + self._without_empty_block(written)
            if not self.knows_reasoning:
                notes.add("the chat template has no place for reasoning, so it is written in <think> marks.")
        elif self._is_open(block) and self.markers.closing not in written:
            written = self._block_of("", block) + written
        notes |= self._check_complete(message, written, whole)
        written = self._endings.ended(written, has_calls="tool_calls" in message)
        return RenderedTurn(prompt, written, frozenset(notes))

    @cached_property
    def lead_in(self) -> str:
        """What the model writes before an answer for which it does not reason."""
        try:
            turn = self.turn([QUESTION], Message(role="assistant", content=PROBE), tools=())
        except InputError:
            return ""
        lead_in = turn.written.partition(PROBE)[0]
        return lead_in if lead_in.strip() else ""

    def _left_out_reasoning(self, reasoning: str, given_block: str, prompt_block: str) -> str:
        """What the model must write for reasoning that the template left out, after a prompt that ends in a block."""
        begun = prompt_block if self._is_open(prompt_block) else ""
        if given_block and begun:
            given_block = given_block.lstrip().removeprefix(self.markers.opening).removeprefix(_trailing_space(begun))
        return given_block or self._block_of(reasoning, begun)

    def _thinking_and_others(self, variables: Variables) -> tuple[bool, Variables]:
        """Whether a row is trained with thinking on, and its other variables. Raises InputError for an unread one."""
        template = self._template
        thinking = self._thinking
        others = {}
        for name, value in variables.items():
            is_switch = isinstance(value, bool) and name in ("enable_thinking", "thinking", template.switch.name)
            if is_switch and (self.has_thinking_switch or self.opens_reasoning):
                is_negated = name == template.switch.name and template.switch.on is False
                thinking = not value if is_negated else value
            elif name in template.names:
                others[name] = value
            elif value:
                raise InputError(
                    f"the chat template of {template.model_name} reads no variable {name}, so the row's would change "
                    "nothing. To train without it, put its column in the data group's ignore_columns."
                )
        return thinking, others

    def _find_markers(self, reasoned: str, added_tokens: Collection[str]) -> Markers:
        """The template's marks of reasoning. `reasoned` is an exchange whose answer has reasoning."""
        before, _, after = reasoned.partition(_REASONING_PROBE)
        between = after.partition(PROBE)[0]
        exchange = [QUESTION, Message(role="assistant", content=PROBE)]
        plain = self._template.render(exchange, open_reply=False, thinking=True)
        evidence = between if self._renders_reasoning else self._template.source + plain
        for markers in KNOWN_MARKERS:
            if (markers.answer_header or markers.closing) in evidence:
                return markers

        closing = between.strip() if self._renders_reasoning else ""
        prompt = self._template.render([QUESTION], open_reply=True, thinking=True)
        if closing and before.startswith(prompt) and before != prompt:
            opening = before.removeprefix(prompt).strip()
            header = plain.removeprefix(prompt).partition(PROBE)[0].strip()
            if header and opening not in header and closing.endswith(header):
                return Markers(opening, closing.removesuffix(header).strip(), header)
            return Markers(opening, closing)

        in_prompts = self._markers_in_prompts(closing)
        if in_prompts:
            return in_prompts
        return next((markers for markers in KNOWN_MARKERS if markers.closing in added_tokens), THINK)

    def _markers_in_prompts(self, closing: str) -> Markers | None:
        """Marks of no known family, by what only a prompt ends in. `closing` is what follows rendered reasoning."""
        thinking_off, thinking_on = (header.of_prompt.strip() for header in self._template.reply_headers)
        if any(markers.opening in thinking_off + thinking_on for markers in KNOWN_MARKERS):
            return None
        if thinking_on and thinking_off != thinking_on and thinking_off.startswith(thinking_on):
            return Markers(thinking_on, thinking_off.removeprefix(thinking_on).strip())
        if thinking_on and closing:
            return Markers(thinking_on, closing)
        empty_block = _TWO_MARKS.fullmatch(thinking_off)
        return Markers(empty_block[1], empty_block[2]) if empty_block else None

    def _with_reasoning_apart(self, message: Message) -> Message:
        content = message["content"]
        for markers in (self.markers, *KNOWN_MARKERS):
            is_opened = content.lstrip().startswith(markers.opening)
            needs_no_opening = markers is self.markers and (self.opens_reasoning or self._renders_reasoning)
            if markers.closing in content and (is_opened or needs_no_opening):
                reasoning, _, answer = content.lstrip().removeprefix(markers.opening).partition(markers.closing)
                answer = answer.removeprefix(markers.answer_header).lstrip("\n")
                return {**message, "content": answer, "reasoning": reasoning.strip()}
        return message

    def _trailing_block(self, prompt: str) -> str:
        """The marks of reasoning at a prompt's end, or whatever else it ends in that a finished turn lacks."""
        blocks = ["", *(end for end in self._prompt_ends if prompt.endswith(end))]
        match = self._block_at_end.search(prompt, max(len(prompt) - 100, 0))
        if match and not self.markers.answer_header:  # there the closing is also how the assistant's turn begins
            blocks.insert(0, match[0])
        return max(blocks, key=lambda block: len(block.strip()))

    def _is_open(self, block: str) -> bool:
        return self.markers.opening in block and self.markers.closing not in block

    def _written_apart(self, prompt: str, block: str, whole: str) -> str:
        """The last turn of `whole`, where the template renders a finished turn otherwise than it prompts for one."""
        stem = prompt.removesuffix(block)
        if whole.startswith(stem):
            written = whole[len(stem) :]
        else:  # an earlier turn has changed too, so look for the assistant's header
            specials = self._specials.found_in(stem)
            header = stem[specials[-1].start() :] if specials else stem.rstrip("\n").rpartition("\n")[2]
            body = whole.removesuffix(self._endings.trailer)
            if header not in body:
                raise InputError(
                    f"the chat template of {self._template.model_name} ends a prompt in {stem[-40:]!r} but does not "
                    "write that before a finished reply, so what the model has to write cannot be told."
                )
            written = whole[body.rindex(header) + len(header) :]
        if self._is_open(block):
            return written.removeprefix(self.markers.opening)
        return self._without_empty_block(written) if block else written

    def _without_empty_block(self, written: str) -> str:
        match = self._empty_block.match(written)
        return written[match.end() :] if match else written

    def _block_of(self, reasoning: str, begun: str) -> str:
        """The rest of a block of reasoning, of which the prompt has `begun`."""
        markers = self.markers
        is_on_one_line = markers.answer_header or (begun and not begun.endswith("\n"))
        line_break = "" if is_on_one_line else "\n"
        block = reasoning + line_break + markers.closing
        if not begun:
            block = markers.opening + line_break + block
        if markers is THINK and not is_on_one_line:
            block += "\n\n"
        return block

    def _check_complete(self, message: Message, written: str, whole: str) -> set[str]:
        """Raise InputError if the template lost what the turn is about. Returns a note if it lost less."""
        template = f"the chat template of {self._template.model_name}"
        names = Counter(call["function"]["name"] for call in message.get("tool_calls", []))
        if any(written.count(name) < count for name, count in names.items()):
            raise InputError(f"{template} does not write every tool call of a turn that has {names.total()}.")
        if message["content"].strip() in written:
            return set()
        if names:
            return {TEXT_LEFT_OUT}
        raise InputError(f"{template} does not write an assistant's turn as it is given: it gives {whole[-80:]!r}.")
