"""Tools, calls and results as ordinary text, for templates that know none. The tags are those of Hermes and Qwen."""

import json
from collections.abc import Sequence
from typing import Any

from sweeps.primitives.records import Tool, ToolCall


def tools_text(tools: Sequence[Tool]) -> str:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    return f"You can call these tools:\n<tools>\n{listed}\n</tools>"


def with_tool_calls(content: str, calls: Sequence[ToolCall]) -> str:
    blocks = [content] if content else []
    for call in calls:
        written = {"name": call["function"]["name"], "arguments": arguments_of(call)}
        blocks.append(f"<tool_call>\n{json.dumps(written, ensure_ascii=False)}\n</tool_call>")
    return "\n".join(blocks)


def result_text(content: str) -> str:
    return f"<tool_response>\n{content}\n</tool_response>"


def arguments_of(call: ToolCall) -> Any:
    """A call's arguments as data. Records hold them as JSON text, and transformers' parser gives data."""
    arguments = call["function"]["arguments"]
    return json.loads(arguments) if isinstance(arguments, str) else arguments
