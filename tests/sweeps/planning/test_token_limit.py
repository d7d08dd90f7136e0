"""Whole sweeps whose replies meet the token limit, and what it costs to raise it."""

import random
import re

import pytest

import sweeps
from sweeps.report import report_of_results
from sweeps.stats import Question
from tests.api_servers import FaultyServer, completion
from tests.lab import table_of
from tests.projects import means

ITEMS = 100


def up_to_limit(body, text, tokens):
    limit = body["max_completion_tokens"]
    if tokens > limit:
        return completion("Step 1: carry the", "length", (9, limit))
    return completion(text, tokens=(9, tokens))


def terse_or_wordy(body):
    """`terse` errs on one sum in ten. `wordy` never does, but needs 600 tokens for every other one."""
    number = int(re.sub(r"\D", "", body["messages"][-1]["content"]) or 1)
    if body["model"] == "terse":
        return up_to_limit(body, f"It is {number + (number % 10 == 0)}.", 20)
    return up_to_limit(body, f"It is {number}.", 20 if number % 2 else 600)


def sampling(stream_of):
    """A model whose replies are as long, and as right, as chance has it."""

    def answer(body):
        stream = stream_of(body)
        return up_to_limit(body, f"It is {stream.randrange(ITEMS)}. I cannot.", stream.choice([20, 600]))

    return answer


@pytest.fixture
def server(project):
    project.write_rows("sums.jsonl", [{"id": n, "prompt": f"Say {n}.", "reference": n} for n in range(ITEMS)])
    with FaultyServer() as server:
        server.usual = terse_or_wordy
        project.write_experiment(
            "tiny",
            defaults=[{"/suite@suites.sums": "custom"}, {"override /engine": "openai"}, "_self_"],
            model={"name": "wordy"},
            engine={"base_url": server.url},
            suites={"sums": {"path": "sums.jsonl", "scoring": "number"}},
        )
        yield server


def run(project, server, *overrides):
    """The results, and the number of replies that were paid for."""
    server.seen.clear()
    results = project.compute_here(*overrides)
    return results, sum(seen.body["messages"][-1]["content"] != "Hi" for seen in server.seen)


def test_a_model_that_is_always_right_does_not_lose_by_being_cut_off(project, server):
    results, _ = run(project, server, "model.name=terse,wordy")
    report = report_of_results(results, Question()).data
    assert list(means(report, "score").values()) == [0.9, 1]
    assert [pair["verdict"] for pair in report["comparisons"]] == ["cannot tell"]
    assert re.search(r"sums: 50% of \S*wordy's replies were cut off.*decoding\.max_new_tokens", str(report["warnings"]))
    assert list(report["missing"]["scores"].values()) == [50]

    results, paid = run(project, server, "model.name=terse,wordy", "decoding.max_new_tokens=1024")
    report = report_of_results(results, Question()).data
    assert paid == 50
    assert [pair["verdict"] for pair in report["comparisons"]] == ["better"]
    assert "cut off" not in str(report["warnings"])


@pytest.mark.parametrize("setting", ["decoding.max_new_tokens", "suites.sums.decoding.max_new_tokens"])
def test_a_higher_limit_pays_for_the_cut_replies_and_gives_a_fresh_folder_s_samples(project, server, setting):
    server.usual = sampling(lambda body: random.Random(body["seed"]))
    first, _ = run(project, server, "decoding.temperature=1", f"{setting}=100")
    cut = first.health["cut"].sum()
    assert 0 < cut < ITEMS
    for limit in (200, 700):
        raised, paid = run(project, server, "decoding.temperature=1", f"{setting}={limit}")
        assert paid == cut
    fresh, _ = run(project, server, "decoding.temperature=1", f"{setting}=700", "out=fresh")
    assert table_of(raised) == table_of(fresh)
    assert sweeps.load("out").replies.equals(sweeps.load("fresh").replies)
    assert run(project, server, "decoding.temperature=1", f"{setting}=900")[1] == 0
    lowered, _ = run(project, server, "decoding.temperature=1", f"{setting}=300")
    assert lowered.health["cut"].sum() == cut


def test_a_server_that_ignores_seeds_is_asked_for_all_again_so_that_short_replies_are_not_favoured(project, server):
    unseeded = random.Random(0)
    server.usual = sampling(lambda body: unseeded)
    run(project, server, "decoding.temperature=1")
    assert run(project, server, "decoding.temperature=1", "decoding.max_new_tokens=700")[1] == ITEMS


def test_a_sampled_judge_grades_only_the_replies_that_a_higher_limit_finishes(lab):
    lab.write_items(range(40))
    lab.edit("lab_models.py", '"stop", 3, 2', '"length" if s.randrange(16) > decoding.max_new_tokens else "stop", 3, 2')
    first = lab.calls("trainer=null")
    assert 0 < first["verdict"] < 40
    cut = 40 - first["verdict"]
    assert lab.calls("trainer=null", "decoding.max_new_tokens=16") == {"start": 1, "reply": cut, "verdict": cut}
    lab.assert_as_fresh("trainer=null", "decoding.max_new_tokens=16")
