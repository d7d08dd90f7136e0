"""Chat turns as people store them (OpenAI, ShareGPT, Anthropic, Vertex, Bedrock, TRL), read into our one form."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sweeps.data.files import size_limits
from sweeps.data.tables.masks import MaskReader, merged, snake_case, unmasked
from sweeps.data.tables.notices import RowError
from sweeps.primitives.records import Message, Tool, ToolCall
from sweeps.primitives.text import clipped

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", "ai"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "function_call"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
"""Our role for each spelling."""
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PART_KINDS = ("text", "function_call", "function_response", "tool_use", "tool_result", "reasoning_content")
"""Vertex and Bedrock give a part no type, and put it under one of these keys."""
_MEDIA_KEYS = ("images", "image", "audio", "video")
_LOOKS_LIKE_CHAT = re.compile(r"""\s*\[\s*\{\s*['"](role|content|parts|from|value)['"]\s*:""", re.IGNORECASE)
_LOOKS_LIKE_PARTS = re.compile(r"""\s*(\[\s*)?\{\s*['"](role|parts|text|type)['"]\s*:.*[\]}]\s*\Z""", re.DOTALL)


def is_empty(value: Any) -> bool:
    """Whether a cell is empty. NaN counts, since that is how pandas writes an empty cell."""
    return value is None or value != value or (isinstance(value, str | list | dict) and not value)


def exact_text(value: Any, name: str) -> str:
    """A cell or a turn's content, with its whitespace."""
    if isinstance(value, list | dict):
        raise RowError(f"the {name} must be text, not a list or an object.")
    if is_empty(value):
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RowError(f"the {name} holds half of a Unicode surrogate pair.") from None
    return text


def as_data(value: Any, name: str) -> Any:
    """A list or an object, which a spreadsheet holds as JSON or as pandas prints it."""
    if not isinstance(value, str):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            data = parse(value.strip())
            size_limits.check_nesting(data)
            return data
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise RowError(f"the {name} is not valid JSON: it begins {clipped(value, 40)!r}.")


def is_chat(cell: Any) -> bool:
    return isinstance(cell, list | dict) or (isinstance(cell, str) and bool(_LOOKS_LIKE_CHAT.match(cell)))


@dataclass
class _Content:
    """What the parts of a turn add up to."""

    text: str = ""
    masked: list[list[int]] = field(default_factory=list)
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    is_rest_trained: set[bool] = field(default_factory=set)
    """What the masks of its reasoning and calls say."""


class TurnReader:
    """Reads a row's turns. An assistant's turn gets `train` only where the file gives it a mask."""

    def __init__(self, roles: Mapping[str, str], masks: MaskReader | None = None) -> None:
        """Without `masks`, as for a prompt that is only asked, no mask is read."""
        self._roles = _ROLES | {theirs.lower(): _ROLES.get(ours, ours) for theirs, ours in roles.items()}
        self._masks = masks
        self.unused_keys: dict[str, None] = {}
        self.trains_other_roles = False
        """Whether a mask has asked for a loss on a turn that is not the assistant's."""

    def turns(self, cell: Any, name: str, row_masks: Sequence[Sequence[bool]] = ()) -> list[Message]:
        """Each of `row_masks` says of every turn, or of every assistant turn, whether it is trained."""
        given = as_data(cell, name)
        if isinstance(given, dict):
            given = [given]
        if not isinstance(given, list) or not all(isinstance(turn, dict) for turn in given):
            raise RowError(f"the {name} must be a list of turns, each with a role and a content.")
        turns = [_fields_of(turn) for turn in given]
        masked: set[int] = set()
        for mask in row_masks:
            masked.update(self._masked_places(turns, mask))
        messages: list[Message] = []
        for place, fields in enumerate(turns):
            for message in self._messages(fields, f"turn {place + 1}", messages):
                if place in masked and message["role"] == "assistant":
                    message["train"] = False
                _append(messages, message)
            self.unused_keys |= dict.fromkeys(f"{name}.{key}" for key in fields)
        return messages

    def _masked_places(self, turns: Sequence[Mapping[str, Any]], mask: Sequence[bool]) -> list[int]:
        spellings = [str(_pop(dict(turn), "role", "from")) for turn in turns]
        roles = [self._roles.get(spelling.strip().lower()) for spelling in spellings]
        replies = [place for place, role in enumerate(roles) if role in ("assistant", "function_call")]
        if len(mask) not in (len(turns), len(replies)):
            raise RowError(
                f"its mask has {len(mask):,} entries, for {len(turns)} turns of which {len(replies)} are the "
                "assistant's. If it is a mask of tokens, mask the turns, and name it in ignore_columns."
            )
        places = range(len(turns)) if len(mask) == len(turns) else replies
        trained = {place for place, is_trained in zip(places, mask, strict=True) if is_trained}
        self.trains_other_roles |= bool(trained.difference(replies))
        return [place for place in replies if place not in trained]

    def _messages(self, fields: dict[str, Any], turn: str, before: Sequence[Message]) -> list[Message]:
        """Takes what it reads out of `fields`."""
        role = self._role(_pop(fields, "role", "from"), turn, before)
        given = _pop(fields, "content", "value", "parts", "refusal")
        for key in _MEDIA_KEYS:
            if key in fields:
                raise RowError(f"{turn} has {key}, and only text is read.")
        if role == "function_call":
            fields["tool_calls"] = given
            return self._reply(None, fields, turn)
        if role != "assistant" and self._masks:
            self.trains_other_roles |= bool(self._masks.take(fields, turn))
        if role == "tool" and not _holds_results(given):
            return [_result(given, _pop(fields, "tool_call_id"), _pop(fields, "name"), turn)]
        if role == "assistant":
            return self._reply(given, fields, turn)
        content = _read_parts(given, turn)
        if content.text.strip():
            return [*content.results, Message(role=role, content=content.text)]
        if not content.results and role != "system":
            raise RowError(f"{turn}, the {role}'s, is empty.")
        return content.results

    def _reply(self, given: Any, fields: dict[str, Any], turn: str) -> list[Message]:
        content = _read_parts(given, turn, self._masks)
        message = Message(role="assistant", content=content.text)
        if given_calls := _pop(fields, "tool_calls", "function_call"):
            for call in _listed(as_data(given_calls, f"tool call of {turn}")):
                content.calls += _calls(call, turn)
                is_masked = self._masks and self._masks.take(_fields_of(call), f"a tool call of {turn}") is False
                content.is_rest_trained.add(not is_masked)
        reasoning = exact_text(_pop(fields, *_REASONING_KEYS), f"reasoning of {turn}") or content.reasoning
        if reasoning.strip():
            message["reasoning"] = reasoning
        if content.calls:
            message["tool_calls"] = content.calls
        if self._masks:
            _apply_masks(message, content, _flattened(fields), self._masks, turn)
        if content.text.strip() or content.calls:
            return [*content.results, message]
        if not content.results:
            raise RowError(f"{turn}, the assistant's, is empty.")
        return content.results

    def _role(self, given: Any, turn: str, before: Sequence[Message]) -> str:
        if given is None:
            raise RowError(f"{turn} has no role. Each needs a role and a content, or from and value.")
        name = str(given).strip()
        if name.lower() in self._roles:
            return self._roles[name.lower()]
        likely = "assistant" if before and before[-1]["role"] in ("user", "tool") else "user"
        problem = f'{turn} has the role "{clipped(name, 40)}", which is none of system, user, assistant and tool.'
        if not re.fullmatch(r"[A-Za-z_][\w-]*", name, re.ASCII):  # a command line cannot hold it as a key
            raise RowError(problem)
        raise RowError(problem, f"roles.{name}", likely)


def link_results(messages: Sequence[Message]) -> None:
    """Give every call an id, and every result the id and name of the call that it answers."""
    waiting: list[ToolCall] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for call in waiting:
                count += 1
                call["id"] = call["id"] or f"call{count:05}"
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def order_problem(messages: Sequence[Message]) -> str | None:
    """What is wrong with the order of the turns, if anything. Roles that the user declared may stand anywhere."""
    may_follow = {
        "system": (None, "system"),
        "user": (None, "system", "assistant", "tool"),
        "assistant": ("user", "tool"),
        "tool": ("assistant", "tool"),
    }
    previous = None
    for message in messages:
        role = message["role"]
        if role in may_follow and previous in (None, *may_follow) and previous not in may_follow[role]:
            where = f"follows one of the {previous}" if previous else "comes first"
            return f"the turns are out of order: a turn of the {role} {where}."
        previous = role
    return None


def read_text(cell: Any, name: str) -> str:
    """A cell that holds text, parts of text, or a turn of them."""
    if isinstance(cell, str) and _LOOKS_LIKE_PARTS.match(cell):
        cell = as_data(cell, name)
    if isinstance(cell, dict):
        cell = _pop(dict(cell), "parts", "content") or cell
    return _read_parts(cell, f"the {name}").text if isinstance(cell, list | dict) else exact_text(cell, name)


def read_tools(cell: Any) -> list[Tool]:
    tools = []
    for member in _unwrapped_tools(as_data(cell, "list of tools")):
        tool = as_data(member, "tool")
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError('each tool must be an object with a name, as in {"name": ..., "parameters": ...}.')
        if function is tool:  # ShareGPT's and Anthropic's have no wrapper
            renamed = {"input_schema": "parameters"}
            tool = {"function": {renamed.get(key, key): value for key, value in tool.items() if key != "type"}}
        tools.append({"type": "function"} | tool)
    return tools


def _unwrapped_tools(given: Any) -> list[Any]:
    """The tools in a list, without what Vertex and Bedrock put around them."""
    if isinstance(given, list):
        tools = []
        for member in given:
            tools += _unwrapped_tools(member)
        return tools
    fields = _fields_of(given) if isinstance(given, dict) else {}
    if inner := _pop(fields, "function_declarations", "tools"):
        return _unwrapped_tools(inner)
    if isinstance(fields.get("tool_spec"), dict):
        spec = dict(fields["tool_spec"])
        schema = spec.pop("inputSchema", None)
        if isinstance(schema, dict):
            spec["parameters"] = schema.get("json", schema)
        return [spec]
    return [] if "function_calling_config" in fields else [given]


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


def _fields_of(given: Mapping[Any, Any]) -> dict[str, Any]:
    return {snake_case(str(key)): value for key, value in given.items() if not is_empty(value)}


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    """The same `fields`, in which the keys of an object stand by themselves: `meta_train` for `meta: {train}`."""
    nested_keys = [key for key, value in fields.items() if isinstance(value, dict)]
    for key in nested_keys:
        fields |= {f"{key}_{inner}": value for inner, value in _fields_of(fields.pop(key)).items()}
    return fields


def _apply_masks(message: Message, content: _Content, fields: dict[str, Any], masks: MaskReader, turn: str) -> None:
    """Set a reply's `train` and `masked`, by its own keys and by those of its parts."""
    is_trained = masks.take(fields, turn)
    masked = merged([*content.masked, *masks.take_detail(fields, content.text, turn)])
    masks.watch(fields, "turn")
    has_trained_part = bool(unmasked(content.text, masked).strip()) or True in content.is_rest_trained
    if is_trained is False or not has_trained_part:
        message["train"] = False
        return
    if False in content.is_rest_trained:
        raise RowError(f"{turn} masks its reasoning or a tool call, and not the rest. Only text can be masked alone.")
    if masked:
        message["masked"] = masked
    if is_trained or masked:
        message["train"] = True


def _pop(fields: dict[str, Any], *keys: str) -> Any:
    """The value of the first key that is there."""
    return next((fields.pop(key) for key in keys if key in fields), None)


def _append(messages: list[Message], message: Message) -> None:
    """Add a turn, or merge it into the last: ShareGPT gives a turn's text and calls as turns of their own."""
    last = messages[-1] if messages else None
    is_bare_call = message.keys() - {"train"} == {"role", "content", "tool_calls"} and not message["content"]
    if last and last["role"] == "assistant" and is_bare_call:
        is_reply_trained = last.get("train", True)
        if message.get("train", is_reply_trained) != is_reply_trained:
            raise RowError("a reply and the tool call that follows it have different masks, and they are one turn.")
        last["tool_calls"] = [*last.get("tool_calls", []), *message["tool_calls"]]
    else:
        messages.append(message)


def _read_parts(given: Any, turn: str, masks: MaskReader | None = None) -> _Content:
    if not isinstance(given, list | dict):
        return _Content(exact_text(given, f"content of {turn}"))
    content = _Content()
    for member in _listed(given):
        part = _fields_of(member) if isinstance(member, dict) else {"text": member}
        is_trained = not masks or masks.take(part, f"a part of {turn}") is not False
        kind = _kind_of(part)
        start = len(content.text)
        if kind in ("text", "input_text", "output_text", "refusal"):
            content.text += exact_text(_pop(part, "text", "refusal", "value", "content"), f"text of {turn}")
            if masks:
                masks.watch(_flattened(part), "part")
            if not is_trained:
                content.masked.append([start, len(content.text)])
        elif kind in ("thinking", "reasoning", "reasoning_content"):
            content.reasoning += _reasoning_in(_pop(part, kind, "text"), turn)
            content.is_rest_trained.add(is_trained)
        elif kind in ("tool_use", "function_call"):
            content.calls += _calls(part.get(kind, part), turn)
            content.is_rest_trained.add(is_trained)
        elif kind in ("tool_result", "function_response"):
            content.results.append(_result_in(part.get(kind, part), turn))
        else:
            raise RowError(f"{turn} has a part of the type {kind}, and only text is read.")
    return content


def _kind_of(part: dict[str, Any]) -> str:
    """A part's type, which is taken out of it."""
    if part.pop("thought", None) is True:
        return "thinking"
    if declared := part.pop("type", None):
        return str(declared)
    for kind in _PART_KINDS:
        if kind in part:
            return kind
    return next(iter(part), "text")


def _holds_results(given: Any) -> bool:
    return isinstance(given, list) and all(
        isinstance(part, dict) and "function_response" in _fields_of(part) for part in given
    )


def _reasoning_in(given: Any, turn: str) -> str:
    if isinstance(given, dict):
        given = given.get("reasoningText", given)
    return _read_parts(given, turn).text


def _result_in(part: Any, turn: str) -> Message:
    if not isinstance(part, dict):
        raise RowError(f"a tool's result in {turn} must be an object.")
    fields = _fields_of(part)
    content = _pop(fields, "content", "response")
    if isinstance(content, list) and len(content) == 1 and isinstance(content[0], dict) and len(content[0]) == 1:
        content = _pop(dict(content[0]), "text", "json") or content  # as Bedrock wraps it
    return _result(content, _pop(fields, "tool_use_id"), _pop(fields, "name"), turn)


def _calls(given: Any, turn: str) -> list[ToolCall]:
    calls = []
    for call in _listed(given):
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise RowError(f"a tool call of {turn} has no name.")
        given_arguments = _pop(dict(function), "arguments", "args", "input", "parameters")
        arguments = as_data(given_arguments or {}, f"tool call of {turn}")
        if not isinstance(arguments, dict):
            raise RowError(f"the arguments of the call to {function['name']} in {turn} must be an object.")
        written = exact_text(json.dumps(arguments, ensure_ascii=False, default=str), f"tool call of {turn}")
        named = {"name": function["name"], "arguments": written}
        call_id = call.get("id") or call.get("toolUseId") or ""
        calls.append(ToolCall(id=str(call_id), type="function", function=named))
    return calls


def _result(content: Any, call_id: Any, name: Any, turn: str) -> Message:
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if is_parts and all(part["type"] in ("text", "image", "image_url") for part in content):
        content = _read_parts(content, turn).text
    elif isinstance(content, list | dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    message = Message(role="tool", content=exact_text(content, f"content of {turn}"))
    if call_id:
        message["tool_call_id"] = str(call_id)
    if name:
        message["name"] = str(name)
    return message
