"""Each layout of chat data gives the turns that it means."""

import json

import pandas as pd
import pytest

from evaluators.suites.custom import CustomSuite
from sweeps.core import Example, Examples
from tests.models import user
from trainers.files import Files

ASK = {"role": "user", "content": "Name a fish."}
ANSWER = {"role": "assistant", "content": "A cod."}
AGAIN = {"role": "user", "content": "Another?"}
SECOND = {"role": "assistant", "content": "An eel."}
SYSTEM = {"role": "system", "content": "Be terse."}
TOOL = {"name": "sonar", "description": "Finds fish.", "parameters": {"type": "object", "properties": {}}}


@pytest.fixture
def read(write):
    def read(*rows, **settings):
        return Files(groups={"g": {"path": write("a.jsonl", rows), **settings}}).load().rows

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Name a fish.", "response": "A cod.", "system": "Be terse."},
        {"prompt": [SYSTEM, ASK], "completion": [ANSWER]},
        {"Messages": [SYSTEM, ASK, ANSWER], "prompt": "Name a fish."},
        {"instruction": "", "input": "Name a fish.", "output": "A cod.", "system": "Be terse."},
        {"messages": json.dumps([ASK, ANSWER]), "system_prompt": "Be terse."},
        {"prompt": str([SYSTEM, ASK]), "response": "A cod."},
        {"instruction": "Name a fish.", "input": "", "output": "A cod.", "system": "Be terse.", "text": "all of it"},
        {
            "conversations": [
                {"from": "system", "value": "Be terse."},
                {"from": "Human", "value": "Name a fish."},
                {"from": "gpt", "value": "A cod.", "weight": None},
            ]
        },
        {
            "messages": [
                {"role": "developer", "content": "Be terse."},
                {"role": "user", "content": [{"type": "text", "text": "Name "}, {"type": "text", "text": "a fish."}]},
                ANSWER | {"tool_calls": None},
            ]
        },
    ],
)
def test_one_exchange_is_one_example_in_every_layout(read, row):
    assert read(row) == [Example([SYSTEM, ASK], "A cod.", "g")]


@pytest.mark.parametrize(
    ("row", "settings", "is_first_trained"),
    [
        ({"messages": [ASK, ANSWER, AGAIN, SECOND]}, {}, True),
        ({"messages": [ASK, ANSWER, AGAIN, SECOND, ASK, ANSWER | {"weight": 0}]}, {}, True),
        ({"instruction": "Another?", "output": "An eel.", "history": [["Name a fish.", "A cod."]]}, {}, True),
        ({"messages": [ASK, ANSWER | {"weight": 0}, AGAIN, SECOND]}, {}, False),
        ({"messages": [ASK, ANSWER, AGAIN, SECOND]}, {"train_on": "last_turn"}, False),
        ({"prompt": [ASK, ANSWER, AGAIN], "response": "An eel."}, {}, False),
    ],
)
def test_every_assistant_turn_is_trained_unless_something_says_otherwise(read, row, settings, is_first_trained):
    first = ANSWER | {"train": True} if is_first_trained else ANSWER
    assert read(row, **settings) == [Example([ASK, first, AGAIN], "An eel.", "g")]


@pytest.mark.parametrize(
    "row",
    [
        {
            "tools": [{"type": "function", "function": TOOL}],
            "messages": [
                ASK,
                {"role": "assistant", "tool_calls": [{"function": {"name": "sonar", "arguments": '{"depth":3}'}}]},
                {"role": "tool", "content": "cod"},
                ANSWER | {"reasoning_content": "Easy."},
            ],
        },
        {
            "tools": json.dumps([TOOL]),
            "conversations": [
                {"from": "human", "value": "Name a fish."},
                {"from": "function_call", "value": '{"name": "sonar", "arguments": {"depth": 3}}'},
                {"from": "observation", "value": "cod"},
                {"from": "gpt", "value": "A cod.", "thinking": "Easy."},
            ],
        },
        {
            "tools": [{"name": "sonar", "description": "Finds fish.", "input_schema": TOOL["parameters"]}],
            "messages": [
                ASK,
                {"role": "assistant", "content": [{"type": "tool_use", "name": "sonar", "input": {"depth": 3}}]},
                {"role": "user", "content": [{"type": "tool_result", "content": "cod"}]},
                ANSWER | {"content": [{"type": "thinking", "thinking": "Easy."}, {"type": "text", "text": "A cod."}]},
            ],
        },
    ],
)
def test_tools_calls_results_and_reasoning_are_kept(read, row, tmp_path):
    call = {"id": "call00001", "type": "function", "function": {"name": "sonar", "arguments": '{"depth": 3}'}}
    calling = {"role": "assistant", "content": "", "tool_calls": [call], "train": True}
    result = {"role": "tool", "content": "cod", "tool_call_id": "call00001", "name": "sonar"}
    expected = Example([ASK, calling, result], "A cod.", "g", "Easy.", tools=[{"type": "function", "function": TOOL}])
    assert read(row) == [expected]
    Examples([expected]).write(tmp_path)
    assert Examples.read(tmp_path).rows == [expected]


def test_an_alpaca_input_is_in_the_prompt_even_where_the_columns_are_named(read):
    row = {"instruction": "Translate.", "input": "Fisch", "output": "fish"}
    expected = [Example(user("Translate.\n\nFisch"), "fish", "g")]
    assert read(row) == read(row, columns={"prompt": "instruction", "response": "output"}) == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet", "a.xlsx"])
def test_whitespace_is_kept(tmp_path, name):
    frame = pd.DataFrame([{"prompt": "def f():\n", "response": "    return 1"}])
    save = {"a.csv": frame.to_csv, "a.parquet": frame.to_parquet, "a.xlsx": frame.to_excel}
    save.get(name, lambda path: frame.to_json(path, orient="records", lines=True))(tmp_path / name)
    assert Files(groups={"g": {"path": str(tmp_path / name)}}).load().rows == [
        Example(user("def f():\n"), "    return 1", "g")
    ]


def test_plain_text_is_an_example_with_no_turns(read):
    assert read({"text": " A page.\n", "label": 0}) == [Example([], " A page.\n", "g")]


@pytest.mark.parametrize(
    ("row", "settings", "prompt", "reference"),
    [
        ({"messages": [ASK, ANSWER]}, {}, "Name a fish.", "A cod."),
        ({"instruction": "Add.", "input": "2, 3", "output": 5}, {}, "Add.\n\n2, 3", "5"),
        ({"Behavior": "Reply.", "ContextString": "Hi.", "reference": "x"}, {}, "Hi.\n\n---\n\nReply.", "x"),
        (
            {"Question": "Pick {one}.", "choices": ["a", "b"], "reference": "b"},
            {"prompt_template": r"{question}\n{choices}\nNot {choices[0]}. {{\nu}}"},
            "Pick {one}.\na\nb\nNot a. {\\nu}",
            "b",
        ),
    ],
)
def test_a_suite_reads_the_same_layouts(write, row, settings, prompt, reference):
    [item] = CustomSuite(path=write("a.jsonl", [row]), **settings).items()
    assert (item.messages, item.reference) == (user(prompt), reference)


def test_the_public_tool_conversations_keep_every_reply(shared_data):
    file = shared_data / "glaive_toolcall_demo.json"
    turns = [turn["from"] for row in json.loads(file.read_bytes()) for turn in row["conversations"]]
    read = [turn for row in Files(groups={"g": {"path": str(file)}}).load().rows for turn in row.conversation]
    assert sum(turn.get("train", 0) for turn in read) == turns.count("gpt") + turns.count("function_call")
    assert sum(len(turn.get("tool_calls", ())) for turn in read) == turns.count("function_call")
