"""A chat template, and giving it each conversation in a form that it renders whole.

Templates leave out in silence what they do not know. So each is first tried on small conversations, and what it would
lose is then written in another way.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

from sweeps.models.tokenizer import Tokenizer
from sweeps.primitives.errors import InputError
from sweeps.primitives.hashing import digest
from sweeps.primitives.records import Message, Tool, ToolCall
from sweeps.primitives.text import first_line

PROBE = "Probetext"
"""A text to look for in what a template renders."""
QUESTION = Message(role="user", content="Hi")
CALL = ToolCall(id="call_1", type="function", function={"name": "probetool", "arguments": f'{{"text": "{PROBE}"}}'})
CALLING = Message(role="assistant", content="", tool_calls=[CALL])
RESULT = Message(role="tool", content="Proberesult", name="probetool", tool_call_id="call_1")
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Text"}}}
_FUNCTION = {"name": "probetool", "description": "Probedescription", "parameters": _PARAMETERS}
TOOL: Tool = {"type": "function", "function": _FUNCTION}
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The keys of a message under which templates look for its reasoning."""

_QUESTION_PROBE = "Probequestion"
_PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]]*\]|\w+|.", re.DOTALL)
"""A mark, a word or a character. Two texts may begin alike only up to the end of one."""
TODAY = datetime(2025, 1, 1)
"""The date that templates tell the model. With the real one, a prompt would change while its key did not."""
_PLAIN_TEXT = (
    "{{ start_tokens }}{% for message in messages %}{{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}"
    "{% elif not loop.last and loop.nextitem.role != 'assistant' %}{{ '\\n\\n' }}{% endif %}{% endfor %}"
)
"""The template of a base model, whose reply goes on where its prompt stops."""
_RESERVED_NAMES = {
    *("messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "padding", "truncation", "max_length", "strftime_now", "start_tokens"),
}
"""The arguments with which a template is applied. No setting may replace them."""
_ABOUT_THINKING = re.compile(r"think|thought|reason|deliberat|reflect|(?:^|_)cot(?:_|$)", re.IGNORECASE)
_NEGATED = re.compile(r"no_?think|(?:^|_)(?:no|non|disable|skip|suppress|without)_", re.IGNORECASE)
_MODES = (("chat", "thinking"), ("disabled", "enabled"), ("off", "on"), ("no_think", "think"))

Variables = Mapping[str, Any]
CallStyle = Literal["object", "json_text", "short_ids", "plain_text"]
Turn = dict[str, Any]
"""A message in the form that one template takes."""


@dataclass(frozen=True)
class Switch:
    """A variable that turns thinking on and off, with its two values."""

    name: str
    off: Any = False
    on: Any = True

    def set_to(self, thinking: bool) -> dict[str, Any]:
        return {self.name: self.on if thinking else self.off}


USUAL_SWITCH = Switch("enable_thinking")


@dataclass(frozen=True)
class ReplyHeader:
    """What a template writes between the user's text and the reply."""

    common: str
    """The part that a prompt and a finished exchange both have."""
    of_prompt: str
    """What only a prompt goes on with."""
    of_exchange: str
    """What only a finished exchange goes on with."""


class ChatTemplate:
    """A tokenizer's chat template, and what trying it has shown about it."""

    def __init__(
        self, tokenizer: Tokenizer, model_name: str, *, plain_text: bool = False, variables: Variables | None = None
    ) -> None:
        self._tokenizer = tokenizer
        self.model_name = model_name
        self.is_plain_text = plain_text or not tokenizer.chat_template
        self.source = _PLAIN_TEXT if self.is_plain_text else str(tokenizer.chat_template)
        self.start_tokens = _start_tokens(tokenizer)
        """What the tokenizer puts before plain text."""
        self._variables = dict(variables or {})
        self.switch = USUAL_SWITCH
        self._needs_parts = False
        """Whether it takes a turn's content only as a list of typed parts."""
        if not self._shows(PROBE, [{"role": "user", "content": PROBE}]):
            self._needs_parts = True
            if not self._shows(PROBE, [{"role": "user", "content": PROBE}]):
                self._needs_parts = False
                self.render([QUESTION], open_reply=True)  # its own error, if it has one, says more
                raise InputError(f"the chat template of {model_name} leaves the user's text out of the prompt.")
        self.switch = _find_switch(self.source, self.prompt_with)

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        *,
        open_reply: bool,
        thinking: bool = False,
        variables: Variables | None = None,
    ) -> str:
        """`variables` go over the model's own, and those over the switch for thinking."""
        has_calls = any("tool_calls" in message for message in messages)
        turns = self._turns(messages, self.call_style if has_calls else "object")
        if tools and not self.knows_tools:
            turns = _with_system_text(turns, _tools_text(tools))
            tools = ()
        if turns[0]["role"] == "system" and not self.knows_system:
            turns = _with_system_in_user_turn(turns)
        try:
            return self._apply(turns, tools, self._all_variables(thinking, variables), open_reply=open_reply)
        except Exception as error:  # a template is a program, and fails in any way
            reason = first_line(error)
            raise InputError(f"the chat template of {self.model_name} rejects a conversation: {reason}") from error

    def plain_call(self, messages: Sequence[Message], *, thinking: bool) -> tuple[list[Turn], dict[str, Any]]:
        """The turns and arguments with which `apply_chat_template` gives the prompt of a chat without tools."""
        turns = self._turns(messages, "object")
        if turns[0]["role"] == "system" and not self.knows_system:
            turns = _with_system_in_user_turn(turns)
        arguments = {name: value for name, value in self._all_variables(thinking, None).items() if name in self.names}
        if self.is_plain_text:
            arguments |= {"chat_template": _PLAIN_TEXT, "start_tokens": self.start_tokens}
        return self._in_parts(turns), arguments

    def prompt_with(
        self, variables: Variables, turns: Sequence[Message] = (QUESTION,), tools: Sequence[Tool] = ()
    ) -> str:
        """A prompt with just these variables, and none of the model's. Empty if the template fails."""
        try:
            return self._apply(self._turns(turns, "object"), tools, variables, open_reply=True)
        except Exception:
            return ""

    @cached_property
    def names(self) -> list[str]:
        """The names that may be its variables."""
        return _names_in(self.source)

    @cached_property
    def sample(self) -> str:
        """A prompt with a turn of each role, and so with the marks of each."""
        turns = [Message(role="system", content="."), QUESTION, Message(role="assistant", content="."), QUESTION]
        return self.render(turns, open_reply=True)

    @cached_property
    def opening(self) -> str:
        """What it writes before the user's first text."""
        return self.render([Message(role="user", content=PROBE)], open_reply=True).partition(PROBE)[0]

    @cached_property
    def reply_headers(self) -> list[ReplyHeader]:
        """With thinking off, and on."""
        return [self._reply_header(thinking=on) for on in (False, True)]

    def _reply_header(self, *, thinking: bool) -> ReplyHeader:
        asked = Message(role="user", content=_QUESTION_PROBE)
        prompt = self.render([asked], open_reply=True, thinking=thinking).rpartition(_QUESTION_PROBE)[2]
        whole = ""
        with suppress(InputError):
            whole = self.render([asked, Message(role="assistant", content=PROBE)], open_reply=False, thinking=thinking)
        exchange, has_reply, _ = whole.rpartition(_QUESTION_PROBE)[2].partition(PROBE)
        if not has_reply:
            return ReplyHeader(prompt, "", "")
        common = ""
        for in_prompt, in_exchange in zip(_PIECE.findall(prompt), _PIECE.findall(exchange), strict=False):
            if in_prompt != in_exchange:
                break
            common += in_prompt
        return ReplyHeader(common, prompt.removeprefix(common), exchange.removeprefix(common))

    @cached_property
    def knows_system(self) -> bool:
        return self._shows(PROBE, [{"role": "system", "content": PROBE}, dict(QUESTION)])

    @property
    def loses_text(self) -> bool:
        """Whether it would leave out a plain turn's text, or a system turn, without an error."""
        with_system: list[Turn] = [{"role": "system", "content": PROBE}, dict(QUESTION)]
        return self._needs_parts or (not self.knows_system and self._shows("", with_system))

    @cached_property
    def knows_tools(self) -> bool:
        return self._shows("Probedescription", [dict(QUESTION)], [TOOL])

    @cached_property
    def call_style(self) -> CallStyle:
        """The form in which the template takes a tool call and its result."""
        styles: list[CallStyle] = ["object", "json_text", "short_ids"]
        for style in styles:
            turns = [dict(QUESTION), _assistant_turn(CALLING, style), _result_turn(RESULT, style)]
            if self._shows(PROBE, turns, [TOOL]) and self._shows(PROBE, turns[:2], [TOOL], open_reply=False):
                return style
        return "plain_text"

    @cached_property
    def knows_results(self) -> bool:
        turns = [dict(QUESTION), _assistant_turn(CALLING, self.call_style), _result_turn(RESULT, self.call_style)]
        return not self.is_plain_text and self._shows(RESULT["content"], turns, [TOOL])

    def _turns(self, messages: Sequence[Message], style: CallStyle) -> list[Turn]:
        turns: list[Turn] = []
        for index, message in enumerate(messages):
            if message["role"] == "assistant":
                turns.append(_assistant_turn(message, style))
            elif message["role"] != "tool":
                turns.append({"role": message["role"], "content": message["content"]})
            elif self.knows_results:
                turns.append(_result_turn(message, style))
            elif index > 0 and messages[index - 1]["role"] == "tool":
                turns[-1]["content"] += "\n" + _result_text(message["content"])
            else:
                turns.append({"role": "user", "content": _result_text(message["content"])})
        return turns

    def _shows(self, text: str, turns: list[Turn], tools: Sequence[Tool] = (), *, open_reply: bool = True) -> bool:
        try:
            return text in self._apply(turns, tools, self._all_variables(False, None), open_reply=open_reply)
        except Exception:
            return False

    def _all_variables(self, thinking: bool, more: Variables | None) -> Variables:
        return {**USUAL_SWITCH.set_to(thinking), **self.switch.set_to(thinking), **self._variables, **(more or {})}

    def _in_parts(self, turns: list[Turn]) -> list[Turn]:
        if not self._needs_parts:
            return turns
        return [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]

    def _apply(self, turns: list[Turn], tools: Sequence[Tool], variables: Variables, *, open_reply: bool) -> str:
        text: str = self._tokenizer.apply_chat_template(
            self._in_parts(turns),
            tools=list(tools) or None,
            chat_template=_PLAIN_TEXT if self.is_plain_text else None,
            tokenize=False,
            add_generation_prompt=open_reply,
            strftime_now=TODAY.strftime,
            start_tokens=self.start_tokens,
            **variables,
        )
        return text


def _names_in(source: str) -> list[str]:
    """The names that a template's code uses, other than attributes. Its variables are among them."""
    from jinja2 import Environment

    tokens = [(kind, text) for _, kind, text in Environment().lex(source) if kind != "whitespace"]
    names = set()
    for (_, previous_text), (kind, text) in pairwise(tokens):
        if kind == "name" and previous_text != ".":
            names.add(text)
    return sorted(names - _RESERVED_NAMES)


def _find_switch(source: str, prompt_with: Callable[[Variables], str]) -> Switch:
    """The first variable about thinking that changes the prompt. `prompt_with` gives "" if the template fails."""
    for switch in _possible_switches(source):
        off = prompt_with(switch.set_to(thinking=False))
        on = prompt_with(switch.set_to(thinking=True))
        is_only_printed = off.replace(str(switch.off), "") == on.replace(str(switch.on), "")
        prints_a_bool = on.count("True") + off.count("False") > off.count("True") + on.count("False")
        if off and on and off != on and not is_only_printed and not prints_a_bool:
            return switch
    return USUAL_SWITCH


def _possible_switches(source: str) -> Iterator[Switch]:
    yield USUAL_SWITCH
    for name in filter(_ABOUT_THINKING.search, _names_in(source)):
        if "budget" in name:
            yield Switch(name, off=0, on=-1)
        elif _NEGATED.search(name):
            yield Switch(name, off=True, on=False)
        else:
            for off, on in _MODES:
                is_quoted_in_source = re.search(f"""['"]({off}|{on})['"]""", source)
                if is_quoted_in_source:
                    yield Switch(name, off, on)
            yield Switch(name)


def _start_tokens(tokenizer: Tokenizer) -> str:
    bare = tokenizer.encode("a", add_special_tokens=False)
    if not bare:
        return ""
    framed = tokenizer.encode("a")
    return str(tokenizer.decode(framed[: framed.index(bare[0])]))


def _assistant_turn(message: Message, style: CallStyle) -> Turn:
    turn: Turn = {"role": "assistant", "content": message["content"]}
    if message.get("reasoning"):
        turn |= dict.fromkeys(REASONING_KEYS, message["reasoning"])
    calls = message.get("tool_calls", [])
    if calls and style == "plain_text":
        turn["content"] = with_tool_calls(message["content"], calls)
    elif calls:
        turn["tool_calls"] = [_call(call, style) for call in calls]
    return turn


def _call(call: ToolCall, style: CallStyle) -> dict[str, Any]:
    function: dict[str, Any] = dict(call["function"])
    if style != "json_text":
        function["arguments"] = _arguments_of(call)
    return {"id": _call_id(call.get("id", ""), style), "type": "function", "function": function}


def _result_turn(message: Message, style: CallStyle) -> Turn:
    turn: Turn = dict(message)
    if "tool_call_id" in message:
        turn["tool_call_id"] = _call_id(message["tool_call_id"], style)
    return turn


def _call_id(given: str, style: CallStyle) -> str:
    """A tool call's id in a form that every template takes. Some of Mistral's need nine letters and digits."""
    if style == "short_ids" and not (len(given) == 9 and given.isalnum()):
        return digest(given)[:9]
    return given


def _with_system_text(turns: list[Turn], text: str) -> list[Turn]:
    if turns[0]["role"] == "system":
        return [{"role": "system", "content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _with_system_in_user_turn(turns: list[Turn]) -> list[Turn]:
    """The turns, with the leading system turns and any user turn after them as one user turn."""
    joined = 0
    while joined < len(turns) and turns[joined]["role"] == "system":
        joined += 1
    if joined < len(turns) and turns[joined]["role"] == "user":
        joined += 1
    content = "\n\n".join(turn["content"] for turn in turns[:joined])
    return [{"role": "user", "content": content}, *turns[joined:]]


def _tools_text(tools: Sequence[Tool]) -> str:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return f"You can call these tools:\n<tools>\n{listed}\n</tools>"


def with_tool_calls(content: str, calls: Sequence[ToolCall]) -> str:
    """A turn's content and then its calls as ordinary text, in the tags of Hermes and Qwen."""
    blocks = [content] if content else []
    for call in calls:
        written = {"name": call["function"]["name"], "arguments": _arguments_of(call)}
        blocks.append(f"<tool_call>\n{json.dumps(written, ensure_ascii=False)}\n</tool_call>")
    return "\n".join(blocks)


def _result_text(content: str) -> str:
    return f"<tool_response>\n{content}\n</tool_response>"


def _arguments_of(call: ToolCall) -> Any:
    """A call's arguments as data. Records hold them as JSON text, and transformers' parser gives data."""
    arguments = call["function"]["arguments"]
    return json.loads(arguments) if isinstance(arguments, str) else arguments
