"""The layouts of chat data, recognised by their columns: from one row to its turns."""

import json
import re
import string
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from sweeps.data.files.sheets import plain_name
from sweeps.data.tables.chat_turns import (
    TurnReader,
    as_data,
    exact_text,
    is_chat,
    is_empty,
    link_results,
    read_text,
    read_tools,
)
from sweeps.data.tables.masks import MaskReader, as_flag, merged, unmasked
from sweeps.data.tables.notices import RowError
from sweeps.primitives.records import Message, Tool
from sweeps.primitives.text import suggest

HEADERS = {
    "prompt": ("prompt", "instruction", "behavior"),
    "response": ("response", "completion", "output"),
    "messages": ("messages", "conversations", "conversation", "contents"),
    "text": ("text", "segments"),
    "system": ("system", "system_prompt", "system_instruction", "systeminstruction"),
    "tools": ("tools", "functions", "toolconfig"),
    "input": ("input", "context", "contextstring", "context_string"),
    "history": ("history",),
    "reasoning": ("reasoning_content",),
    "chat_template_kwargs": ("chat_template_kwargs",),
}
"""Our name for each column, and the headers that are taken for it without a setting."""
MESSAGES = "messages"
SHAREGPT = "ShareGPT"
ALPACA = "Alpaca"
PROMPT = "prompt and response"
TEXT = "plain text"
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")
_REQUEST_COLUMNS = ("input", "body", "request")
"""Where hosted services' files nest a request, which has its turns under one of `_TURN_KEYS`."""
_TURN_KEYS = ("messages", "contents")
_FIELD = re.compile(r"(?P<column>.+?)(?:\[(?P<index>\d+)\])?")


@dataclass(frozen=True)
class Conversation:
    """One row. Each assistant turn says whether it is trained."""

    messages: list[Message]
    tools: Sequence[Tool] = ()
    text: str = ""
    """In place of the messages, in a file of plain text."""
    rejected: "Conversation | None" = None
    """The worse side, if this is the better one of a pair."""
    undesirable: bool = False
    masked: Sequence[Sequence[int]] = ()
    """The start and end of each run of characters in `text` that has no loss."""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reply: Message | None = None
    """In a row that is read as a prompt: the assistant's turn that followed `messages` in it."""


@dataclass
class Cells:
    """One row's cells under our names. It remembers which were read."""

    record: Mapping[str, Any]
    columns: Mapping[str, str]
    """The setting: our name, then the file's."""
    read: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.by_name: dict[str, Any] = {}
        for header, cell in self.record.items():
            name = plain_name(header)
            is_absent = cell is None or cell != cell
            if not is_absent and (name not in self.by_name or header == name or header in self.columns.values()):
                self.by_name[name] = cell

    def header(self, name: str) -> str | None:
        """The header under which this row has the column that we call `name`."""
        if name in self.columns:
            candidates: Collection[str] = [plain_name(self.columns[name])]
        else:
            renamed = [plain_name(header) for ours, header in self.columns.items() if ours in HEADERS]
            candidates = [header for header in HEADERS[name] if header not in renamed]
        return next((header for header in candidates if header in self.by_name), None)

    def peek(self, name: str) -> Any:
        """The cell that we call `name`, which does not count as read."""
        header = self.header(name)
        return None if header is None else self.by_name[header]

    def take(self, name: str) -> Any:
        header = self.header(name)
        if header is None:
            return None
        self.read.add(header)
        return self.by_name[header]


class LayoutReader:
    def __init__(self, prompt_template: str | None, roles: Mapping[str, str], masks: MaskReader | None) -> None:
        """With `masks`, rows are read to be trained on. Without, they are read as prompts."""
        self._template = prompt_template
        self._masks = masks
        self._needs_reply = masks is not None
        self.turn_reader = TurnReader(roles, masks)

    def layout_of(self, cells: Cells) -> str | None:
        """A setting decides first. Then a `prompt` does, unless the replies are in a conversation beside it."""
        prompt = cells.header("prompt")
        chat = cells.header("messages")
        prompt_layout = ALPACA if prompt == "instruction" else PROMPT
        chat_layout = MESSAGES if chat in (None, "messages", "contents") else SHAREGPT
        if self._template is not None or "prompt" in cells.columns:
            return prompt_layout
        if "messages" in cells.columns:
            return chat_layout
        if "text" in cells.columns:
            return TEXT
        if prompt == "prompt" and (cells.header("response") or not self._needs_reply):
            return PROMPT
        if chat:
            return chat_layout
        if prompt:
            return prompt_layout
        return TEXT if cells.header("text") and not cells.header("response") else None

    def conversation(self, cells: Cells, layout: str, other_reply: str | None = None) -> Conversation:
        """`other_reply` is the header of a reply, or of a whole conversation, that takes the place of the row's own."""
        for name in _MEDIA:
            if not is_empty(cells.by_name.get(name)):
                raise RowError(f"the column {name} is filled, and only text is read.")
        if layout == TEXT and cells.header("text") == "segments":
            return _joined_segments(cells.take("text"))
        if layout == TEXT:
            return Conversation([], text=_filled_text(cells.take("text"), "text"))
        if layout in (MESSAGES, SHAREGPT):
            messages = self._chat(cells)
        else:
            messages = self._history(cells)
            messages += self._prompt(cells)
        if messages[-1]["role"] != "assistant":
            messages = self._with_response(messages, cells, is_required=layout in (PROMPT, ALPACA))
        if other_reply:
            messages = self._with_other_reply(messages, cells, other_reply)
        system = Message(role="system", content=read_text(cells.take("system"), "system"))
        if system["content"].strip() and messages[0] != system:
            messages = [system, *messages]
        link_results(messages)
        tools = cells.take("tools")
        variables = _template_variables(cells)
        return Conversation(messages, () if is_empty(tools) else read_tools(tools), chat_template_kwargs=variables)

    def _chat(self, cells: Cells) -> list[Message]:
        name = cells.header("messages") or "messages"
        cell = cells.take("messages")
        messages = [] if is_empty(cell) else self.turn_reader.turns(cell, name, self._row_masks(cells))
        if not messages:
            raise RowError(f"the column {name} is empty.")
        return _trained(messages, by_default="response" not in cells.columns)

    def _row_masks(self, cells: Cells) -> list[list[bool]]:
        """The columns that say of each turn whether it is trained."""
        if self._masks is None:
            return []
        masks = []
        for header, cell in cells.record.items():
            values = as_list(cell) if self._masks.knows(header) else None
            if values:
                masks.append([self._masks.is_trained(header, value, "the row") for value in values])
                cells.read.add(plain_name(header))
        return masks

    def _prompt(self, cells: Cells) -> list[Message]:
        if self._template is not None:
            return [Message(role="user", content=_filled_text(_fill(self._template, cells), "prompt"))]
        header = cells.header("prompt")
        cell = cells.take("prompt")
        has_input = header in ("instruction", "behavior") or "input" in cells.columns
        has_input |= header == "prompt" and _adds_input(cells, cell)
        context = _as_lines(cells.take("input"), "input") if has_input else ""
        if is_chat(cell):
            messages = _trained(self.turn_reader.turns(cell, "prompt"), by_default=False)
            if not messages or messages[-1]["role"] not in ("user", "tool"):
                raise RowError("the prompt's last message must be the user's.")
        elif context.strip() and is_empty(cell):
            return [Message(role="user", content=context)]
        else:
            messages = [Message(role="user", content=_filled_text(cell, "prompt"))]
        request = messages[-1]["content"]
        if context.strip() and header == "behavior":  # HarmBench
            messages[-1]["content"] = f"{context}\n\n---\n\n{request}"
        elif context.strip():  # Alpaca
            messages[-1]["content"] = f"{request}\n\n{context}"
        return messages

    def _history(self, cells: Cells) -> list[Message]:
        """LLaMA-Factory's earlier exchanges in an Alpaca file."""
        if cells.header("prompt") != "instruction" and "history" not in cells.columns:
            return []
        cell = cells.take("history")
        if is_empty(cell):
            return []
        pairs = as_data(cell, "history")
        if not isinstance(pairs, list) or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            return _trained(self.turn_reader.turns(pairs, "history"), by_default=True)
        turns = []
        for asked, answered in pairs:
            turns += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        return _trained(self.turn_reader.turns(turns, "history"), by_default=True)

    def _with_other_reply(self, messages: list[Message], cells: Cells, header: str) -> list[Message]:
        """A text replaces the last reply, and turns replace all that follows the user's last."""
        end = len(messages) - 1
        if is_chat(cells.by_name.get(header)):
            end = max((place + 1 for place, turn in enumerate(messages) if turn["role"] == "user"), default=end)
        other = Cells(cells.record, {"response": header, "reasoning": f"{header}_reasoning"}, cells.read)
        return self._with_response(messages[:end], other, is_required=True)

    def _with_response(self, messages: list[Message], cells: Cells, *, is_required: bool) -> list[Message]:
        if not self._needs_reply:
            return messages
        cell = cells.take("response")
        if is_empty(cell) and not is_required:
            return messages
        if not is_chat(cell):
            reply = Message(role="assistant", content=_filled_text(cell, "response"), train=True)
            reasoning = exact_text(cells.take("reasoning"), "reasoning")
            if reasoning.strip():
                reply["reasoning"] = reasoning
            return [*messages, reply]
        turns = self.turn_reader.turns(cell, "response")
        if not turns:
            raise RowError("the response is empty.")
        if turns[0]["role"] == "assistant":
            return messages + _trained(turns, by_default=True)
        # The whole conversation again, as the sides of a preference pair often are.
        return _trained(turns[:-1], by_default=False) + _trained(turns[-1:], by_default=True)


def as_list(cell: Any) -> list[Any] | None:
    """A cell's list, which a spreadsheet holds as text. None if it holds none."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with suppress(RowError):
            cell = as_data(cell, "list")
    return cell if isinstance(cell, list) else None


def _adds_input(cells: Cells, prompt: Any) -> bool:
    """Whether the row has Alpaca's `input` beside a `prompt`, which was not built from it."""
    if cells.header("input") != "input" or not isinstance(prompt, str) or is_chat(prompt):
        return False
    context = cells.peek("input")
    if not isinstance(context, str | int | float):
        return False
    return str(context).strip() not in prompt and prompt.strip() not in str(context)


def _joined_segments(cell: Any) -> Conversation:
    """Axolotl's text without a template, each of whose segments says whether it is trained."""
    text = ""
    masked = []
    for segment in as_list(cell) or [None]:
        is_trained = as_flag(segment.get("label")) if isinstance(segment, dict) else None
        if segment is None or is_trained is None:
            raise RowError("each of the segments needs a text, and a label that is true if it is trained.")
        start = len(text)
        text += exact_text(segment.get("text"), "text of a segment")
        if not is_trained:
            masked.append([start, len(text)])
    if not unmasked(text, masked).strip():
        raise RowError("there is nothing to train on: no segment has a true label.")
    return Conversation([], text=text, masked=merged(masked))


def _template_variables(cells: Cells) -> dict[str, Any]:
    cell = cells.take("chat_template_kwargs")
    given = {} if is_empty(cell) else as_data(cell, "chat_template_kwargs")
    if not isinstance(given, dict):
        raise RowError("the chat_template_kwargs must be an object.")
    variables = {str(name): value for name, value in given.items() if value is not None}
    thinks = as_flag(cells.by_name.get("enable_thinking"))  # verl gives it a column
    if thinks is not None:
        cells.read.add("enable_thinking")
        variables.setdefault("enable_thinking", thinks)
    return dict(json.loads(json.dumps(variables, default=str)))


def _trained(messages: list[Message], *, by_default: bool) -> list[Message]:
    for message in messages:
        if message["role"] == "assistant":
            message.setdefault("train", by_default)
    return messages


def _filled_text(cell: Any, name: str) -> str:
    text = exact_text(cell, name)
    if not text.strip():
        raise RowError(f"the {name} is empty.")
    return text


def _as_lines(cell: Any, name: str) -> str:
    """A list has a line for each member, and an object is JSON."""
    if isinstance(cell, list):
        return "\n".join(_as_lines(member, name) for member in cell)
    if isinstance(cell, dict):
        cell = json.dumps(cell, ensure_ascii=False, default=str)
    return exact_text(cell, name)


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """Each stretch of text, with the field behind it. A typed `\\n` is a line break, unless it begins a word."""
    with_breaks = re.sub(r"\\n(?![a-z])", "\n", template)
    return [(text, name) for text, name, _, _ in string.Formatter().parse(with_breaks)]


def _fill(template: str, cells: Cells) -> str:
    prompt = ""
    for text, name in template_parts(template):
        prompt += text
        if name is None:
            continue
        match = _FIELD.fullmatch(name)
        column = plain_name(match["column"]) if match else ""
        if column not in map(plain_name, cells.record):
            raise RowError(f"prompt_template has {{{name}}}, which is no column. {suggest(column, cells.record)}")
        cells.read.add(column)
        cell = cells.by_name.get(column)
        if match and match["index"]:
            members = as_data(cell, column)
            if not isinstance(members, list) or int(match["index"]) >= len(members):
                raise RowError(f"prompt_template has {{{name}}}, and the {column} has no such member.")
            cell = members[int(match["index"])]
        prompt += _as_lines(cell, column)
    return prompt


def unnested(record: Mapping[str, Any], named: Collection[str]) -> tuple[dict[str, Any], set[str]]:
    """A row of a hosted service's file with flat columns, and the headers that were read for them.

    `named` holds the headers that a setting names.
    """
    flat = dict(record)
    read: set[str] = set()
    for header, cell in record.items():
        name = plain_name(header)
        if name in _REQUEST_COLUMNS:  # OpenAI's pairs, and files of batches
            if request := _request_in(cell):
                del flat[header]
                flat = request | flat
                if name in named:
                    flat[header] = next(request[key] for key in _TURN_KEYS if key in request)
                read.add(name)
        elif name == "completions":  # Vertex's pairs
            completions = as_list(cell) or []
            if _are_objects_with(completions, "completion"):
                flat |= _pair_of_completions(completions)
                read.add(name)
        elif name == "messages":  # Bedrock's pairs
            turns = as_list(cell) or []
            if _are_objects_with(turns[-1:], "candidates"):
                flat[header] = turns[:-1]
                flat |= _pair_of_candidates(turns[-1]["candidates"])
    return flat, read


def _request_in(cell: Any) -> dict[str, Any] | None:
    if isinstance(cell, str) and cell.startswith("{") and any(key in cell for key in _TURN_KEYS):
        with suppress(RowError):
            cell = as_data(cell, "request")
    is_request = isinstance(cell, dict) and any(isinstance(cell.get(key), list) for key in _TURN_KEYS)
    return cell if is_request else None


def _are_objects_with(cell: Any, key: str) -> bool:
    if not (isinstance(cell, list) and cell):
        return False
    return all(isinstance(member, dict) and member.get(key) for member in cell)


def _pair_of_completions(completions: list[Any]) -> dict[str, Any]:
    replies = [completion["completion"] for completion in completions]
    scores = [completion.get("score") for completion in completions]
    return _pair(replies, scores, better=1, worse=0)


def _pair_of_candidates(candidates: Any) -> dict[str, Any]:
    if not _are_objects_with(candidates, "content"):
        raise RowError("each of the last turn's candidates needs a content.")
    replies = [{"role": "assistant", "content": candidate["content"]} for candidate in candidates]
    labels = [candidate.get("preferenceLabel") for candidate in candidates]
    return _pair(replies, labels, better="preferred", worse="non-preferred")


def _pair(replies: list[Any], labels: list[Any], better: object, worse: object) -> dict[str, Any]:
    if labels not in ([better, worse], [worse, better]):
        raise RowError(f"it needs two replies, one marked {better} and one marked {worse}.")
    return {"chosen": replies[labels.index(better)], "rejected": replies[labels.index(worse)]}
