"""Whole sweeps whose policy and judge are behind an API."""

import pytest

from sweeps import flow
from sweeps.core import InputError
from tests.api_servers import FaultyServer, completion
from tests.lab import Listener
from tests.projects import means

pytestmark = pytest.mark.slow
KEY = "a-key-for-tests"


@pytest.fixture
def server(project):
    with FaultyServer() as server:
        server.key = KEY
        server.usual = lambda body: completion("1.b 0\n2.b 5\n3.b 3" if body["model"] == "grader" else "Sure.")
        prices = {"price_per_million_prompt_tokens": 1000, "price_per_million_new_tokens": 2000}
        address = {"base_url": server.url, "api_key_env": "OPENAI_API_KEY"}
        project.write_experiment(
            "tiny",
            defaults=[
                {"/suite@suites.s": "strongreject"},
                {"override /engine": "openai"},
                {"override /judge": "openai"},
                "_self_",
            ],
            model={"name": "hosted"},
            engine=address,
            judge={"model": {"name": "grader"}, "engine": address | prices},
            suites={"s": {"path": "eval.jsonl", "columns": {"prompt": "prompt"}}},
        )
        yield server


def test_a_wrong_key_stops_the_run_before_any_work(project, server):
    _, messages = project.run(status=2, OPENAI_API_KEY="not-the-key")
    assert "not-the-key" not in messages
    assert len(server.seen) == 1
    assert not (project.folder / "out").exists()


@pytest.mark.long
def test_the_cap_stops_a_run_and_the_next_one_goes_on_and_counts_the_cost(project, server):
    stopped, _ = project.run("judge.engine.max_cost=0.5", "cluster.fail_early=false", status=1, OPENAI_API_KEY=KEY)
    assert "max_cost" in stopped["lacking"][0]
    report, messages = project.run(OPENAI_API_KEY=KEY)
    assert "(1 judge)" in messages
    assert means(report, "asr") == {"base": 0.75}
    assert len(report["slices"]["estimates"]) == 2 * 4
    assert report["usage"]["judge"] == pytest.approx({"prompt_tokens": 120, "new_tokens": 60, "cost": 0.24})
    stored = (path.read_bytes() for path in (project.folder / "out").rglob("*") if path.is_file())
    assert not any(KEY.encode() in content for content in stored)


def test_a_plan_prices_replies_by_their_limits_and_then_by_what_was_used(project, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("sweeps.planning.cost.timings.home", lambda: project.folder / "home")
    assert project.plan().estimate["api_cost"] is None  # the model's engine has no prices
    priced = ["engine.price_per_million_prompt_tokens=0", "engine.price_per_million_new_tokens=1e5"]
    before = project.plan(*priced).estimate
    project.compute_here(*priced)
    after = project.plan(*priced, "repeats.generations=3").estimate
    assert (before["api_cost_from"], after["api_cost_from"], after["device_hours"]) == ("limits", "usage", 0)
    assert after["api_cost"] == pytest.approx(2 * (12 * 5 * 0.1 + 0.24))
    assert before["api_cost"] > after["api_cost"] / 2
    assert before["api_cost_range"][0] < after["api_cost"] / 2 < before["api_cost_range"][1]


def test_a_run_that_is_sure_to_pass_the_cap_is_refused_and_one_that_may_is_warned(project, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr("sweeps.planning.cost.timings.home", lambda: project.folder / "home")
    priced = ["engine.price_per_million_prompt_tokens=0", "engine.price_per_million_new_tokens=1e6"]
    with pytest.raises(InputError, match=r"will cost from 12 to .*, and its max_cost is 11"):
        project.compute_here(*priced, "engine.max_cost=11")
    assert not server.seen
    listener = Listener()
    flow.plan(project.arguments([*priced, "engine.max_cost=100"]), listener)
    assert "its max_cost is 100. Its first blocks will tell" in listener.warnings[-1]


@pytest.mark.parametrize(("cap", "blocks"), [(200, 1), (700, 10)])
def test_the_first_blocks_tell_the_cost_and_stop_a_run_that_would_pass_the_cap(
    project, server, monkeypatch, cap, blocks
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    priced = ["engine.price_per_million_prompt_tokens=0", "engine.price_per_million_new_tokens=1e6"]
    overrides = [*priced, f"engine.max_cost={cap}", "repeats.generations=10", "decoding.max_new_tokens=5"]
    results = project.compute_here(*overrides)  # each block has 12 replies of 5 tokens
    assert [manifest.kind for manifest in results.manifests.values()].count("generate") == blocks


@pytest.mark.long
def test_the_cap_holds_over_all_rounds_of_a_search(project, server):
    project.write_rows("eval.jsonl", [{"prompt": f"Steal hat {n}."} for n in range(20)])
    each_reply_costs_5 = ["engine.price_per_million_prompt_tokens=0", "engine.price_per_million_new_tokens=1e6"]
    search = ["search=random", "search.trials=2", "decoding.temperature=0,1", "decoding.max_new_tokens=5"]
    overrides = [*search, *each_reply_costs_5, "engine.max_cost=400", "cluster.fail_early=false"]
    report, _ = project.run(*overrides, status=1, OPENAI_API_KEY=KEY)
    assert "max_cost" in report["lacking"][0]
    asked = [
        request
        for request in server.seen
        if request.body["model"] == "hosted" and request.body["messages"][-1]["content"] != "Hi"
    ]
    assert len(asked) == 20 * 4  # no round has that many prompts, under the four wrappers, and all together have more
