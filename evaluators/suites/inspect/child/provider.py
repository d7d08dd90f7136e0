"""Stands in for every model provider of Inspect, so that no request can reach one, and translates its messages."""

import asyncio
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from unittest.mock import patch

from inspect_ai._util.registry import RegistryInfo, registry_tag
from inspect_ai.log._samples import sample_active
from inspect_ai.model import (
    ChatCompletionChoice,
    ChatMessage,
    ChatMessageAssistant,
    Content,
    ContentReasoning,
    ContentText,
    GenerateConfig,
    ModelAPI,
    ModelOutput,
    ModelUsage,
    StopReason,
)
from inspect_ai.model._call_tools import parse_tool_call
from inspect_ai.tool import ToolCall, ToolChoice, ToolInfo

from evaluators.suites.inspect.process import Requests
from sweeps.core import Decoding, InputError, Message, Reply, Request, UnitError, derive_seed

POLICY = "policy"
GRADER = "grader"
MOST_IN_FLIGHT = 4096
_QUIET_SECONDS = 0.2
"""A batch leaves when every sample has a request in it, or when none has joined it for this long."""
_OUR_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "max_tokens": "max_new_tokens",
    "stop_seqs": "stop",
}
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
scored_sample: ContextVar[str] = ContextVar("scored_sample")


@dataclass
class Exchange:
    """The requests of one call from the parent. Inspect makes them one by one, and they leave in batches."""

    answer: Callable[[Requests], list[Reply]]
    seeds: Mapping[str, int]
    """The random seed of each sample."""
    decoding: Decoding | None
    """The sampling parameters where the task sets none. None if there is no model to ask."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Those that hold whatever the task sets."""
    only_model: str | None = None
    """The one model that may be asked. Default: any name will do."""
    replies: dict[str, list[Reply]] = field(default_factory=dict)
    refusal: str | None = None
    """Why a request could not be served at all. A task may catch the error, but its result must not count."""
    _asked: dict[int, int] = field(default_factory=dict)
    _waiting: list[tuple[Request, Decoding, asyncio.Future[Reply]]] = field(default_factory=list)
    _sender: asyncio.Task[None] | None = None

    async def ask(self, model: str, messages: list[ChatMessage], tools: list[Any], config: GenerateConfig) -> Reply:
        if self.decoding is None:
            self.refusal = "a scorer asks a model, which it did not do in the trial. Set uses_grader=true."
        elif self.only_model not in (None, model):
            self.refusal = f"the task asks {model} while it solves a sample, and only the model under test is there."
        if self.refusal or self.decoding is None:
            raise InputError(self.refusal)
        sample = scored_sample.get(None) or str(sample_active().sample.id)
        of_task = {ours: getattr(config, theirs) for theirs, ours in _OUR_NAMES.items()}
        given = {name: value for name, value in of_task.items() if value is not None}
        decoding = Decoding.model_validate(dict(self.decoding) | given | dict(self.fixed))
        turns = [our_message(message) for message in messages]
        # By content, as the order in which a sample's parallel requests arrive may change.
        stream = derive_seed(self.seeds[sample], repr(turns))
        self._asked[stream] = self._asked.get(stream, 0) + 1
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        request = Request(turns, derive_seed(stream, self._asked[stream]), tools=tools)
        self._waiting.append((request, decoding, future))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())
        reply = await future
        self.replies.setdefault(sample, []).append(reply)
        if reply.missing:
            raise UnitError(reply.missing)
        return reply

    async def _send(self) -> None:
        while waiting := len(self._waiting):
            await asyncio.sleep(0 if waiting >= len(self.seeds) else _QUIET_SECONDS)
            if len(self._waiting) == waiting:
                batch = sorted(self._waiting, key=lambda entry: entry[0].seed)
                self._waiting = []
                try:
                    replies = await asyncio.to_thread(self.answer, [entry[:2] for entry in batch])
                except (EOFError, ConnectionError):
                    raise SystemExit from None  # the parent has gone
                for (*_, future), reply in zip(batch, replies, strict=True):
                    if not future.cancelled():
                        future.set_result(reply)


_exchanges: list[Exchange] = []


@contextmanager
def serving(exchange: Exchange) -> Iterator[Exchange]:
    _exchanges.append(exchange)
    try:
        yield exchange
    finally:
        _exchanges.pop()
    if exchange.refusal:
        raise InputError(exchange.refusal)


class _OurProvider(ModelAPI):  # type: ignore[misc]
    def __init__(self, model_name: str, config: GenerateConfig, **_: Any) -> None:
        super().__init__(model_name, None, None, [], config)
        registry_tag(type(self), self, RegistryInfo(type="modelapi", name="steady"), model_name, config)

    async def generate(
        self, input: list[ChatMessage], tools: list[ToolInfo], tool_choice: ToolChoice, config: GenerateConfig
    ) -> ModelOutput:
        if not _exchanges:
            raise InputError(f"the task asks {self.model_name} while it loads, when no model is there.")
        offered = our_tools(tools, tool_choice)
        reply = await _exchanges[-1].ask(self.model_name, input, offered, config)
        return their_output(self.model_name, reply, tools if offered else [], len(input))

    async def count_text_tokens(self, text: str) -> int:
        """A rough count. Inspect's own would download a vocabulary."""
        return len(text) // 4 + 1

    def max_connections(self) -> int:
        return MOST_IN_FLIGHT


def take_over_providers() -> None:
    """From now on `get_model` finds our provider, whichever is named. No `.env` file is read, and no hook runs.

    Any installed package can bring hooks, and they are made to send logs elsewhere.
    """
    patch("inspect_ai.hooks._startup._load_registry_hooks", return_value=[]).start()
    patch("inspect_ai.hooks._hooks.registry_find", return_value=[]).start()
    patch("inspect_ai.model._model.registry_find", return_value=[_OurProvider]).start()
    for module in ("inspect_ai._util.dotenv", "inspect_ai._eval.context"):
        patch(f"{module}.init_dotenv").start()


def our_message(message: ChatMessage) -> Message:
    parts = [] if isinstance(message.content, str) else message.content
    for part in parts:
        if part.type not in ("text", "reasoning"):
            raise InputError(f"the task gives the model {part.type} content, and our engines take only text.")
    ours = Message(role=message.role, content=message.text)
    if reasoning := "".join(part.reasoning for part in parts if part.type == "reasoning"):
        ours["reasoning"] = reasoning
    if message.role == "assistant" and message.tool_calls:
        ours["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.function, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call in message.tool_calls
        ]
    if message.role == "tool":
        ours["tool_call_id"] = message.tool_call_id or ""
        ours["name"] = message.function or ""
        if message.error:
            ours["content"] = f"Error: {message.error.message}"
    return ours


def our_tools(tools: Sequence[ToolInfo], choice: ToolChoice) -> list[dict[str, Any]]:
    """The tools that the model is told of. A task can narrow them, but cannot force a call."""
    return [
        {
            "type": "function",
            "function": tool.model_dump(include={"name", "description", "parameters"}, exclude_none=True),
        }
        for tool in tools
        if choice in ("auto", "any") or tool.name == getattr(choice, "name", None)
    ]


def their_output(model: str, reply: Reply, tools: Sequence[ToolInfo], turn: int) -> ModelOutput:
    written = _CALL.findall(reply.answer) if tools else []
    calls = [_their_call(f"call{turn:03}{place:02}", text, tools) for place, text in enumerate(written)]
    text = _CALL.sub("", reply.answer).strip() if calls else reply.answer
    content: str | list[Content] = text
    if reply.scratchpad:
        content = [ContentReasoning(reasoning=reply.scratchpad), ContentText(text=text)]
    ending: StopReason = "tool_calls" if calls else "stop"
    choice = ChatCompletionChoice(
        message=ChatMessageAssistant(content=content, tool_calls=calls or None, model=model, source="generate"),
        stop_reason="max_tokens" if reply.finish_reason == "length" else ending,
    )
    total = reply.prompt_tokens + reply.new_tokens
    usage = ModelUsage(input_tokens=reply.prompt_tokens, output_tokens=reply.new_tokens, total_tokens=total)
    return ModelOutput(model=model, choices=[choice], usage=usage)


def _their_call(name: str, text: str, tools: Sequence[ToolInfo]) -> ToolCall:
    """A call that cannot be read goes back to the model as an error, as it does under Inspect's own providers."""
    try:
        call = json.loads(text)
        function = str(call["name"])
        arguments = call.get("arguments", {})
    except (ValueError, KeyError, TypeError):
        return ToolCall(name, "unknown", {}, parse_error='The call is no JSON object with "name" and "arguments".')
    as_json = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return parse_tool_call(name, function, as_json, list(tools))
