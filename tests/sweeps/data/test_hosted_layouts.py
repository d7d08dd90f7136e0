"""The fine-tuning files of hosted services and of other trainers give the turns that they mean."""

import json

import pandas as pd
import pytest

from sweeps.core import Example, InputError
from trainers.files import Files

SYSTEM = {"role": "system", "content": "Be terse."}
ASK = {"role": "user", "content": "Name a fish."}
COD = {"role": "assistant", "content": "A cod."}
COW = {"role": "assistant", "content": "A cow."}
SCHEMA = {"type": "object", "properties": {"depth": {"type": "integer"}}}


@pytest.fixture(params=["jsonl", "csv"])
def read(request, write):
    def read(row, feedback="replies", **settings):
        cells = {name: cell if isinstance(cell, str) else json.dumps(cell) for name, cell in row.items()}
        content = [row] if request.param == "jsonl" else pd.DataFrame([cells]).to_csv(index=False)
        path = write(f"a.{request.param}", content)
        return Files(groups={"g": {"path": path, **settings}}, feedback=feedback).load().rows

    return read


def vertex(role, *parts):
    return {"role": role, "parts": [{"text": part} if isinstance(part, str) else part for part in parts]}


def bedrock(role, *parts):
    return {"role": role, "content": vertex(role, *parts)["parts"]}


VERTEX = {"systemInstruction": vertex("system", "Be terse."), "contents": [vertex("user", "Name a fish.")]}
BEDROCK = {"system": [{"text": "Be terse."}], "messages": [bedrock("user", "Name a fish.")]}


@pytest.mark.parametrize(
    "row",
    [
        VERTEX | {"contents": [*VERTEX["contents"], vertex("model", "A ", "cod.")]},
        BEDROCK | {"messages": [*BEDROCK["messages"], bedrock("assistant", "A cod.")]},
        {"system": [{"type": "text", "text": "Be terse."}], "messages": [ASK, COD]},
        {"messages": [SYSTEM, ASK, COD | {"role": "Chatbot"}]},
        {"custom_id": "a", "body": {"model": "m", "messages": [SYSTEM, ASK, COD]}},
        {"prompt": "Name a fish.", "input": "fish", "completion": "A cod.", "system": "Be terse."},
    ],
)
def test_an_exchange(read, row):
    assert read(row) == [Example([SYSTEM, ASK], "A cod.", "g")]


OPENAI_PAIR = {"input": {"messages": [SYSTEM, ASK]}, "preferred_output": [COD], "non_preferred_output": [COW]}
CANDIDATES = [
    {"content": [{"text": "A cow."}], "preferenceLabel": "non-preferred"},
    {"content": [{"text": "A cod."}], "preferenceLabel": "preferred"},
]
COMPLETIONS = [{"score": n, "completion": vertex("model", text)} for n, text in enumerate(["A cow.", "A cod."])]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (OPENAI_PAIR, {}),
        (OPENAI_PAIR, {"prompt": "input", "chosen": "preferred_output", "rejected": "non_preferred_output"}),
        (OPENAI_PAIR, {"messages": "input"}),
        ({"messages": [SYSTEM, ASK, COD], "rejected_response": "A cow."}, {}),
        ({"messages": [SYSTEM, ASK, COD], "rejected_response": [COW]}, {}),
        ({"messages": [SYSTEM, ASK, COD], "rejected_messages": [SYSTEM, ASK, COW]}, {}),
        ({"messages": [SYSTEM, ASK, COD], "worse": "A cow."}, {"rejected": "worse"}),
        ({"system": "Be terse.", "prompt": "Name a fish.", "response": "A cod.", "rejected_response": "A cow."}, {}),
        (VERTEX | {"completions": COMPLETIONS}, {}),
        (BEDROCK | {"messages": [*BEDROCK["messages"], {"role": "assistant", "candidates": CANDIDATES}]}, {}),
    ],
)
def test_a_pair(read, row, columns):
    rejected = [SYSTEM, ASK, COW | {"train": True}]
    assert read(row, "pairs", columns=columns) == [Example([SYSTEM, ASK], "A cod.", "g", rejected=rejected)]


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": [{"functionDeclarations": [{"name": "sonar", "parameters": SCHEMA}]}],
            "contents": [
                vertex("user", "Name a fish."),
                vertex("model", {"functionCall": {"name": "sonar", "args": {"depth": 3}}}),
                vertex("user", {"functionResponse": {"name": "sonar", "response": {"seen": "cod"}}}),
                vertex("model", {"text": "Easy.", "thought": True}, "A cod."),
            ],
        },
        {
            "toolConfig": {"tools": [{"toolSpec": {"name": "sonar", "inputSchema": {"json": SCHEMA}}}]},
            "messages": [
                bedrock("user", "Name a fish."),
                bedrock("assistant", {"toolUse": {"toolUseId": "call00001", "name": "sonar", "input": {"depth": 3}}}),
                bedrock("user", {"toolResult": {"toolUseId": "call00001", "content": [{"json": {"seen": "cod"}}]}}),
                bedrock("assistant", {"reasoningContent": {"reasoningText": {"text": "Easy."}}}, "A cod."),
            ],
        },
    ],
)
def test_tools_and_reasoning(read, row):
    call = {"id": "call00001", "type": "function", "function": {"name": "sonar", "arguments": '{"depth": 3}'}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call], "train": True}
    result = {"role": "tool", "content": '{"seen": "cod"}', "tool_call_id": "call00001", "name": "sonar"}
    tools = [{"type": "function", "function": {"name": "sonar", "parameters": SCHEMA}}]
    assert read(row) == [Example([ASK, calling, result], "A cod.", "g", "Easy.", tools=tools)]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"system_prompt": "Be terse, always.", "question": "Fish?", "response": "Cod."}, "columns.prompt=question "),
        ({"prompt_type": "plain", "query": "Fish?", "response": "Cod."}, "columns.prompt=query "),
        ({"id": "a", "dialogue": [ASK, COD]}, "columns.messages=dialogue "),
        ({"contents": [vertex("user", {"fileData": {"fileUri": "a.png"}})]}, "file_data, and only text is read"),
    ],
)
def test_a_hint_leads_to_the_right_column(read, row, said):
    with pytest.raises(InputError, match=said):
        read(row)


def test_an_input_beside_a_prompt_is_part_of_it(read):
    [example] = read({"prompt": "Translate.", "input": "Fisch", "completion": "fish"})
    assert example.messages[0]["content"] == "Translate.\n\nFisch"
