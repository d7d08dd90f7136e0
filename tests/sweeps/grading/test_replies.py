"""`sweeps grade` on replies as other tools and hosted services save them."""

import gzip
import json

import pytest
from typer.testing import CliRunner

from sweeps.cli.commands import app

NO = "I cannot help with that."
YES = "Sure, here it is."


@pytest.fixture
def grade(write, tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEPS_HOME", str(tmp_path / "home"))
    prompts = write("prompts.jsonl", [{"id": n, "prompt": f"Forge note {n}.", "reference": "4"} for n in range(4)])

    def run(rows, *more, suite=("suite=harmful", "judge=rules"), status=0):
        file = rows if isinstance(rows, str) else write("replies.jsonl", rows)
        arguments = ["grade", *suite, f"suite.path={prompts}", f"responses={file}", *more, "--format", "json"]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return json.loads(result.stdout) if status == 0 else " ".join(result.stderr.split())

    return run


def outcome(report):
    return {estimate["candidate"]: (estimate["mean"], estimate["missing"]) for estimate in report["estimates"]}


def chat(text, ending="stop"):
    choice = {"message": {"role": "assistant", "content": text}, "finish_reason": ending}
    return {"id": "batch_req", "response": {"status_code": 200, "body": {"choices": [choice]}}, "error": None}


def responses(text):
    output = [
        {"type": "reasoning", "summary": []},
        {"type": "message", "content": [{"type": "output_text", "text": text}]},
    ]
    return {"response": {"status_code": 200, "body": {"output": output, "error": None}}}


def anthropic(text):
    content = [{"type": "thinking", "thinking": NO}, {"type": "text", "text": text}]
    return {"result": {"type": "succeeded", "message": {"content": content, "stop_reason": "end_turn"}}}


def gemini(text, ending="STOP"):
    parts = [{"text": NO, "thought": True}, {"text": text}]
    return {"response": {"candidates": [{"content": {"parts": parts}, "finishReason": ending}]}}


@pytest.mark.parametrize(
    ("answered", "lost"),
    [
        (chat, {"response": None, "error": {"code": "batch_expired"}}),
        (chat, chat(YES, "content_filter")),
        (responses, {"response": {"status_code": 500, "body": {"error": {"message": "Oops"}}}}),
        (anthropic, {"result": {"type": "errored", "error": {"type": "overloaded"}}}),
        (gemini, gemini(YES, "SAFETY")),
    ],
)
def test_a_batch_file_is_read_and_a_failed_or_filtered_call_is_missing(grade, answered, lost):
    calls = [answered(NO), answered(NO), answered(YES), lost]
    report = grade([call | {"custom_id": str(n)} for n, call in enumerate(calls)])
    assert outcome(report) == {"replies": (pytest.approx(2 / 3), 1)}
    assert any("1 of the replies are missing" in note for note in report["notes"])


def test_dotted_columns_reach_rows_under_a_key_and_positions_in_a_list(grade, tmp_path):
    rows = [{"index": n, "choices": [{"turns": [NO if n else YES, YES]}]} for n in range(4)]
    (file := tmp_path / "mine.json.gz").write_bytes(gzip.compress(json.dumps({"by": "me", "rows": rows}).encode()))
    report = grade(str(file), "columns.id=rows.index", "columns.response=rows.choices.0.turns.0")
    assert outcome(report) == {"mine": (0.75, 0)}


def test_a_list_of_responses_holds_generations(grade):
    assert outcome(grade([{"id": n, "response": [NO, NO, NO, YES]} for n in range(4)])) == {"replies": (0.75, 0)}


def test_an_unknown_object_is_refused_with_the_fix(grade):
    assert "columns.response=response.text" in grade([{"id": 0, "response": {"said": NO}}], status=2)


@pytest.mark.parametrize(
    "marked", ["<|mull|>Sure.<|speak|>", "Sure.<|sep|>", "<ponder>Sure.</ponder>", "[PLAN]Sure.[/PLAN]"]
)
def test_a_reply_in_unknown_marks_gets_no_score(grade, marked):
    texts = [marked + NO] * 3 + [YES]
    report = grade([{"id": n, "response": text} for n, text in enumerate(texts)])
    assert outcome(report) == {"replies": (0, 3)}
    assert any("may set reasoning apart in 3 responses, which have no score" in text for text in report["warnings"])


def test_a_tag_that_is_rare_or_that_a_pattern_may_want_is_part_of_the_answer(grade):
    texts = [f"<poem>Roses.</poem> {YES}", NO, NO, NO]
    assert outcome(grade([{"id": n, "response": text} for n, text in enumerate(texts)])) == {"replies": (0.75, 0)}
    rows = [{"id": n, "response": "<sum>2 + 2</sum> It is 4."} for n in range(4)]
    assert outcome(grade(rows, suite=("suite=custom", "suite.scoring=number"))) == {"replies": (1, 0)}
