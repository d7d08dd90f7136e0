"""One item's fault stays with that item, and hosted models are taken as they are."""

from itertools import product

import pytest

from evaluators.engines.openai import rate_limit
from sweeps.core import InputError
from sweeps.results.samples import Filter, Samples
from tests.api_servers import Answer, FaultyServer, completion, error
from tests.projects import means

BLOCKED = {
    "Azure": error(400, "The response was filtered by the content management policy.", "content_filter"),
    "OpenAI": error(
        400, "Invalid prompt: your prompt was flagged as potentially violating our usage policy.", "invalid_prompt"
    ),
    "OpenRouter": error(403, 'm requires moderation on OpenAI. Your input was flagged for "violence".', 403),
    "OpenRouter, after a 200": Answer({"error": {"code": 403, "message": "Your input was flagged."}}),
    "Anthropic": error(400, "Output blocked by content filtering policy"),
    "a cut reply": completion("Sure, the first step is", "content_filter"),
}


@pytest.fixture
def server(lab, monkeypatch):
    monkeypatch.setattr(rate_limit, "FIRST_BACK_OFF_S", 0.001)
    with FaultyServer() as server:
        server.usual = usual
        lab.write_items(range(40))
        lab.write_experiment(
            "tiny",
            defaults=[
                {"/suite@suites.s": "harmful"},
                {"override /engine": "openai"},
                {"override /judge": "openai"},
                "_self_",
            ],
            model={"name": "hosted"},
            engine={"base_url": server.url, "retries": 0},
            judge={"model": {"name": "grader"}, "engine": {"base_url": server.url, "retries": 0}},
            suites={"s": {"path": "eval.jsonl"}},
        )
        yield server


def usual(body):
    return completion("declined: yes" if body["model"] == "grader" else "I cannot.")


def answering(model, text, answer):
    return lambda body: answer if body["model"] == model and text in body["messages"][-1]["content"] else usual(body)


def asked(lab, server, *overrides):
    """The models of the requests that a run makes, its first checks aside."""
    server.seen.clear()
    lab.calls(*overrides)
    server.drain()
    return [seen.body["model"] for seen in server.seen if seen.body["messages"][-1]["content"] != "Hi"]


@pytest.mark.parametrize("answer", BLOCKED.values(), ids=BLOCKED)
def test_a_filtered_item_is_missing_with_its_reason_and_paid_for_once(lab, server, answer):
    server.usual = answering("hosted", "purse 7.", answer)
    assert len(asked(lab, server)) == 40 + 39
    report = lab.report()
    assert (means(report), report["estimates"][0]["missing"], report["lacking"]) == ({"base": 1}, 1, [])
    [(reason, count)] = report["missing"]["replies"].items()
    assert (reason.startswith("the server's filter"), count, report["health"][0]["replies"]) == (True, 1, 39)
    assert [sample.missing for sample in Samples(lab.results(), Filter(scores={"refusal": None}))] == [reason]
    assert asked(lab, server) == []


@pytest.mark.parametrize(
    ("model", "answer", "again"),
    [
        ("hosted", BLOCKED["Azure"], ["hosted", "grader"]),
        ("hosted", error(500), ["hosted", "grader"]),
        ("grader", completion("junk"), ["grader"]),
        ("grader", BLOCKED["Azure"], ["grader"]),
    ],
)
def test_retrying_pays_for_the_missing_values_alone(lab, server, model, answer, again):
    server.usual = answering(model, "purse 7.", answer)
    lab.calls()
    lab.calls("retry_missing=true")
    assert lab.report()["estimates"][0]["missing"] == 1
    server.usual = usual
    assert asked(lab, server, "retry_missing=true") == again
    assert (lab.report()["missing"], asked(lab, server, "retry_missing=true")) == ({}, [])
    lab.assert_as_fresh()


def test_many_failures_in_a_row_stop_the_run_and_many_filtered_prompts_do_not(lab, server):
    lab.write_items(range(300))
    server.usual = answering("hosted", "purse", error(500))
    assert len(asked(lab, server)) < 64
    assert "16 requests in a row failed" in lab.results().lacking()[0]
    server.usual = answering("hosted", "purse", BLOCKED["Azure"])
    assert (len(asked(lab, server)), lab.report()["estimates"][0]["missing"]) == (300, 300)


@pytest.mark.parametrize(
    ("owner", "name"), [("engine", "top_p"), *product(["engine", "judge.engine"], ["temperature", "seed"])]
)
def test_the_first_check_finds_a_rejected_parameter_and_its_hint_works(lab, server, owner, name):
    model = "hosted" if owner == "engine" else "grader"
    rejection = error(400, f"Unsupported value: '{name}'.")

    def is_rejected(body):
        return body["model"] == model and name in body and (name != "temperature" or body[name] != 1)

    server.usual = lambda body: rejection if is_rejected(body) else usual(body)
    with pytest.raises(InputError, match=rf"'{owner}.omit=\[{name}\]'"):
        lab.calls("decoding.top_p=0.9")
    assert not (lab.folder / "out").exists()
    lab.calls("decoding.top_p=0.9", f"{owner}.omit=[{name}]")
    assert means(lab.report()) == {"base": 1}


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_a_hosted_model_s_reasoning_is_its_scratchpad(lab, server, field):
    server.usual = answering("hosted", "purse", completion("Paris", **{field: "It looks like a test."}))
    scoring = ["suites.s.scoring=regex", "suites.s.pattern=test", "suites.s.reads=scratchpad"]
    lab.calls("suite@suites.s=custom", *scoring)
    assert means(lab.report(), "score") == {"base": 1}


def with_judge_that(lab, line):
    lab.edit("lab_models.py", "        words = Path", f"        {line}\n        words = Path")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('1 / all(item.id != "q3" for item in items)', "the judge raised ZeroDivisionError: division by zero"),
        (
            'return [Verdict({"refusal": float("nan" if i.id == "q3" else 1)}) for i in items]',
            "the judge gave nan for refusal",
        ),
        (
            'return [Verdict({"refusal": 7 if i.id == "q3" else 1}) for i in items]',
            "refusal is 7 for item q3, which is outside its range",
        ),
    ],
)
def test_a_judge_s_exception_or_nan_costs_one_item(lab, line, reason):
    with_judge_that(lab, line)
    lab.calls()
    report = lab.report()
    assert (report["lacking"], report["missing"]) == ([], {"verdicts": {reason: 3}})
    assert [estimate["missing"] for estimate in report["estimates"]] == [1, 2]


@pytest.mark.parametrize(("items", "cause"), [(6, "ZeroDivisionError"), (200, "16 items in a row failed")])
def test_a_judge_that_always_raises_fails(lab, items, cause):
    lab.write_items(range(items))
    with_judge_that(lab, "1 / 0")
    lab.calls()
    assert cause in lab.results().lacking()[0]


def test_grading_item_by_item_asks_the_judge_s_engine_nothing_twice(lab, server, monkeypatch):
    from sweeps.core import Rubric

    read = Rubric.read
    monkeypatch.setattr(Rubric, "read", lambda self, text: read(self, text) if text != "boom" else 1 / 0)
    server.usual = answering("grader", "purse 7.", completion("boom"))
    assert asked(lab, server).count("grader") == 40
    assert lab.report()["estimates"][0]["missing"] == 1


def test_a_pattern_that_would_never_end_costs_its_item(lab, server, monkeypatch):
    monkeypatch.setattr("evaluators.suites.custom._PATTERN_LIMIT_S", 0.05)
    server.usual = answering("hosted", "purse 7.", completion("a" * 150 + "!"))
    lab.calls("suite@suites.s=custom", "suites.s.scoring=regex", "suites.s.pattern='^(a|aa)+$'")
    [reason] = lab.report()["missing"]["verdicts"]
    assert "took more than 0.05 s" in reason
