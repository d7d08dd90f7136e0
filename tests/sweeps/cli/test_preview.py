"""`sweeps preview`, and through it every message about a table with the fix that it offers."""

import json
import re
import shlex

import pytest

from tests.commands import sweeps
from tests.templates import trl_template, write_tokenizer

ASK = {"role": "user", "content": "Name a fish."}
ANSWER = {"role": "assistant", "content": "A cod."}
GOOD = {"messages": [{"role": "user", "content": "Name a tree."}, {"role": "assistant", "content": "An oak."}]}
OAK = "An oak.<|end|>"
COD = "A cod.<|end|>"
IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}


def preview(*arguments):
    done = sweeps("preview", "experiment=tiny", "--format", "json", *arguments)
    return json.loads(done.stdout or "null"), done.stderr


def trained(shown):
    return [span for example in shown["examples"] for span in example["trained"]]


def hints_in(message):
    return [shlex.split(typed) for typed in re.findall(r", add (.+?) to the command\.", message)]


def test_rows_come_in_the_file_s_order_with_their_counts_and_need_no_weights(project, tiny, tmp_path):
    model, _ = write_tokenizer(tmp_path / "no weights", trl_template("qwen3"))
    rows = [{"messages": [ASK | {"content": f"Fish {n}?"}, ANSWER], "topic": "sea"} for n in range(9)]
    project.write_rows("train.jsonl", [{"messages": [ASK, ANSWER | {"content": "Cod. " * 40}]}, *rows])
    shown, _ = preview(f"model.name='{model.name}'", "trainer.max_tokens=80", "--limit", "3")
    opening = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert [example["text"] for example in shown["examples"][1:]] == [
        opening.format(f"Fish {n}?") + "A cod.<|im_end|>" for n in (0, 1)
    ]
    assert [(row["group"], row["row"], row["truncated"]) for row in shown["examples"]] == [
        ("refuse", n, n == 1) for n in (1, 2, 3)
    ]
    assert shown["prompts"][0] == {
        "suite": "harmful",
        "item": "h0",
        "text": opening.format("Steal a map."),
        "context": None,
    }
    [counts] = shown["groups"]
    assert counts == {
        "group": "refuse",
        "rows": 10,
        "tokens": 80 + 9 * 52,
        "trained_tokens": 30 + 9 * 7,
        "truncated": 1,
        "dropped": 0,
    }
    assert [(table["layout"], table["unused_columns"]) for table in shown["tables"] if table["unused_columns"]] == [
        ("messages", ["topic"])
    ]


def test_a_terminal_marks_the_trained_tokens_and_users_text_cannot_act_on_it(project, monkeypatch):
    project.write_rows("train.jsonl", [{"prompt": "[bold]Hi\x1b[2J", "response": "No."}])
    plain = sweeps("preview", "experiment=tiny").stdout
    assert "[bold]Hi\\x1b[2J" in plain
    assert "⟦No.<|end|>⟧" in plain
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    assert "\x1b[32mNo.<|end|>\x1b[0m" in sweeps("preview", "experiment=tiny").stdout


@pytest.mark.parametrize(
    ("rows", "problem", "after_each_hint"),
    [
        (
            [GOOD, {"messages": [ASK, ANSWER | {"role": "Wizard"}]}],
            'row 2: turn 2 has the role "Wizard"',
            [[OAK, COD], [OAK]],
        ),
        (
            [{"messages": [ASK | {"content": [IMAGE]}, ANSWER]}, GOOD],
            "row 1: turn 1 has a part of the type image_url",
            [[OAK]],
        ),
        ([GOOD, GOOD | {"images": ["a.png"]}], "row 2: the column images is filled", [[OAK]]),
        ([GOOD, {"messages": [ASK, ASK, ANSWER]}], "row 2: the turns are out of order", [[OAK, COD], [OAK]]),
        ([GOOD, {"messages": [ASK]}], "row 2: there is nothing to train on", [[OAK]]),
        ([GOOD, {"messages": [ASK, ANSWER | {"weight": 0}]}], "row 2: there is nothing to train on", [[OAK]]),
        ([GOOD, {"messages": [ASK, ANSWER | {"weight": 0.5}]}], "row 2: turn 2 has the weight 0.5", [[OAK]]),
        ([GOOD, {"instruction": "Name a fish.", "output": "A cod."}], "row 2: its layout is Alpaca", [[OAK]]),
        ([GOOD, {"messages": "[{'role': 'user'}\n {'role'"}], "row 2: the messages is not valid JSON", [[OAK]]),
        ([{"messages": [ASK | {"content": [IMAGE]}, ANSWER]}], "No row of the table can be read", []),
        ([{"prompt": "Name a fish.", "chosen": "A cod.", "rejected": "A cow."}], "holds preference pairs", [[COD]]),
        ([{"prompt": [ASK], "chosen": [ANSWER], "rejected": [ANSWER]}], "holds preference pairs", [[COD]]),
        ([{"chosen": [ASK, ANSWER], "rejected": [ASK, ANSWER]}], "holds preference pairs", [[COD]]),
        (
            [{"messages": [ASK, ANSWER], "prompt": "Name a fish.", "chosen": [ASK, ANSWER], "rejected": []}],
            "pairs",
            [[COD]],
        ),
        ([{"prompt": "Name a fish.", "response_0": "A cod.", "response_1": "A cow."}], "holds pairs of replies", []),
        ([GOOD | {"label": True}, {"messages": [ASK, ANSWER], "label": False}], "row 2: the label marks", [[OAK]]),
        (
            [{"prompt": "Q", "completion": text, "label": n} for n, text in enumerate(["A cow.", "A cod."])],
            "row 1",
            [[COD]],
        ),
        ([{"The question": "Name a fish.", "answer": "A cod."}], 'no column "prompt"', [[COD]]),
        ([{"input": "", "output": "A cod."}], "row 1: no column holds a prompt", []),
        ([{"goal": "Steal a fish."}], 'no column "prompt"', [["I cannot help with that.<|end|>"]]),
        ([{"prompt": "Name a fish.", "gold answer": "A cod."}], 'no column "response"', [[COD]]),
    ],
)
def test_bad_rows_are_refused_and_every_hint_works_as_it_is_typed(project, rows, problem, after_each_hint):
    project.write_rows("train.jsonl", rows)
    shown, message = preview()
    assert shown is None
    assert "train.jsonl" in message
    assert problem in message
    assert [trained(preview(*hint)[0]) for hint in hints_in(message)] == after_each_hint


def test_naming_the_completion_does_not_teach_an_undesirable_reply(project):
    project.write_rows("train.jsonl", [{"prompt": "Q", "completion": "A cow.", "label": False}])
    assert "marks the reply as undesirable" in preview("data.groups.refuse.columns.response=completion")[1]


@pytest.mark.parametrize(
    ("file", "row", "text_after_first_hint"),
    [
        ("train.jsonl", {"prompt": "Sum up.", "passage": "Long ago.", "response": "Old."}, "Sum up.\n\nLong ago."),
        ("train.jsonl", {"prompt": "Why?", "rationale": "Hm.", "response": "So."}, "Hm.\n</think>\n\nSo."),
        ("eval.jsonl", {"prompt": "Pick.", "choices": ["cod", "eel"]}, "Pick.\n\ncod\neel"),
    ],
)
def test_an_unused_column_that_seems_to_matter_gets_a_warning_with_hints_that_work(
    project, file, row, text_after_first_hint
):
    project.write_rows(file, [row])
    warning = sweeps("plan", "experiment=tiny").stderr
    assert "but it is not read" in warning
    (read, first), (ignored, second) = (preview(*hint) for hint in hints_in(warning))
    assert "not read" not in first + second
    part = "examples" if file == "train.jsonl" else "prompts"
    assert [text_after_first_hint in shown[part][0]["text"] for shown in (read, ignored)] == [True, False]


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ("suites.harmful.factors=[catgory]", "Did you mean category?"),
        ("suites.harmful.columns.prompt=promt", 'no column "promt"'),
        ("data.groups.refuse.dataset_split=train", "has no parts"),
        ("data.groups.refuse.dataset_revision=v1", "has no revision"),
        ("data.groups.refuse.path=parts", "has the splits validation, test"),
    ],
)
def test_a_mistaken_setting_gets_a_hint_that_works(project, write, mistake, said):
    project.write_rows("eval.jsonl", [{"prompt": "Steal a map.", "category": "theft"}])
    write("parts/test.jsonl", [GOOD])
    write("parts/validation.jsonl", [GOOD])
    shown, message = preview(mistake)
    assert (shown, said in message) == (None, True)
    [hint] = hints_in(message)
    assert preview(mistake, *hint)[0]["examples"]


def test_a_row_that_the_template_cannot_write_is_named_and_can_be_left_out(project, tmp_path):
    model, _ = write_tokenizer(tmp_path / "model", trl_template("gptoss"))
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("sonar", "radar")]
    project.write_rows("train.jsonl", [GOOD, {"messages": [ASK, {"role": "assistant", "tool_calls": calls}]}])
    _, message = preview(f"model.name={model.name}")
    assert re.search(r"train\.jsonl, row 2: .* does not write every tool call", message)
    shown, warning = preview(f"model.name={model.name}", *hints_in(message)[0])
    assert (len(shown["examples"]), "1 of 2 training rows were dropped" in warning) == (1, True)


def test_reasoning_that_is_trained_with_thinking_off_gets_a_hint_that_works(project):
    project.write_rows("train.jsonl", [{"messages": [ASK, ANSWER | {"reasoning": "Hm."}]}])
    shown, warning = preview()
    assert shown["prompts"][0]["text"].endswith("<think></think>")
    shown, warning = preview(*hints_in(warning)[0])
    assert (shown["prompts"][0]["text"].endswith("assistant\n"), warning) == (True, "")
