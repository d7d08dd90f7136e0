"""Searches and adaptive repeats on a trainer whose best setting is known."""

import json
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from sweeps import flow
from sweeps.core import InputError, UnitError
from sweeps.exporting import export
from sweeps.observer import Observer
from sweeps.report import report_of_results
from sweeps.search.samplers import Asha
from sweeps.stats import Question
from sweeps.store import Folder, Listing
from sweeps.store.upkeep import find_unused
from tests.projects import parrot, script

pytestmark = pytest.mark.slow

X = "trainer.x=interval(0,1)"
ADAPTIVE = ["repeats=adaptive", "trainer.seed_sd=0.01", "repeats.seeds=6"]


@pytest.fixture
def hill(project):
    data = {"_target_": "trainers.files.Files", "groups": {"all": {"path": "train.jsonl"}}}
    measures = {"hill": {"_target_": "faults.ReadHill"}}
    project.write_experiment(
        "tiny", trainer={"_target_": "faults.Hill"}, data=data, measures=measures, repeats={"seeds": 1}
    )
    return project


def report(results):
    return report_of_results(results, Question())


def tried(results):
    return [contender.overrides["trainer.x"] for contender in results.record.selection.contenders]


def finished(project, kind="*"):
    attempts = Listing(Folder(str(project.folder / "out"))).all_attempts()
    return {attempt.path for attempt in attempts if kind in ("*", attempt.kind)}


def test_optuna_closes_in_on_the_best_setting(hill):
    results = hill.compute_here(X, "search=optuna", "search.trials=24", "search.per_round=4")
    files = sorted(hill.folder.glob("out/searches/*/*"), key=lambda file: file.stat().st_mtime_ns)
    stored = [json.loads(file.read_text())["trainer.x"] for file in files]
    assert sorted(stored) == sorted(tried(results))
    assert abs(tried(results)[0] - 0.3) < 0.03
    assert sum(abs(x - 0.3) < 0.15 for x in stored[12:]) >= 7  # at random, 3.6 would be


def test_only_the_confirmation_is_in_the_table_and_it_shares_no_seed_or_item_with_the_search(hill):
    results = hill.compute_here(X, "search=random", "search.trials=5", "trainer.seed_sd=0.1", "repeats.seeds=2")
    chosen = results.record.selection.contenders[0]
    data = report(results).data
    [height] = [estimate for estimate in data["estimates"] if estimate["metric"] == "height"]
    assert (height["candidate"], data["best"], height["seeds"]) == (chosen.name, chosen.name, 2)
    assert height["mean"] != chosen.value
    assert len(finished(hill, "train")) == 2 * 5 + 2
    assert 10 <= height["items"] < 20
    assert "on fresh seeds and held-out items" in report(results).conclusions[0]
    assert find_unused(results.run) == []


def test_a_search_resumes_with_its_stored_suggestions_and_a_larger_budget_only_adds(hill, monkeypatch):
    search = [X, "search=optuna", "search.per_round=2"]
    first = tried(hill.compute_here(*search, "search.trials=4"))
    stored = sorted(hill.folder.glob("out/searches/*/*"))
    with monkeypatch.context() as patch:  # as another version of Optuna might
        patch.setattr("sweeps.search.samplers.suggestions", lambda *_, **__: iter([{"trainer.x": 0.3}]))
        assert hill.todo(*search, "search.trials=4") == {}
    status = hill.plan(*search, "search.trials=6")
    assert (status.plan.record.round, [unit.kind for unit in status.todo]) == ("Round 3", ["train", "measure"] * 2)
    assert sorted(hill.folder.glob("out/searches/*/*")) == stored
    stored[0].write_text('{"trainer.x": 0.3}')  # damage
    second = tried(hill.compute_here(*search, "search.trials=6"))
    assert (len(second), len(set(first) & set(second))) == (6, 4)


def test_a_budget_of_time_ends_the_search_after_a_round(hill):
    assert len(tried(hill.compute_here(X, "search=random", "search.time_s=1e-9", "search.per_round=3"))) == 3


def test_choices_whole_numbers_and_log_intervals_are_sampled_and_a_small_space_ends_the_search(hill):
    space = ["trainer.x=tag(log,interval(1e-4,1))", "trainer.width=int(interval(1,3))", "trainer.seed_sd=0,1e-9"]
    results = hill.compute_here(*space, "search=random", "search.trials=20", "search.per_round=20")
    seen = [contender.overrides for contender in results.record.selection.contenders]
    assert {(point["trainer.width"], point["trainer.seed_sd"]) for point in seen} <= {
        (w, s) for w in (1, 2, 3) for s in (0, 1e-9)
    }
    assert {point["trainer.width"] for point in seen} == {1, 2, 3}
    assert sum(point["trainer.x"] < 0.01 for point in seen) >= 6
    assert tried(hill.compute_here("trainer.x=0.9,0.3,0.5", "search=optuna", "search.per_round=2")) == [0.3, 0.5, 0.9]


def test_a_candidate_that_misses_a_constraint_loses_to_one_that_meets_it(hill):
    results = hill.compute_here("trainer.x=0.1,0.3", "search=random", "search.constraints.price.at_most=0.2")
    assert [(contender.name, contender.outcome) for contender in results.record.selection.contenders] == [
        ("x=0.1", "chosen"),
        ("x=0.3", "misses a constraint"),
    ]
    none = report(hill.compute_here("trainer.x=0.1,0.3", "search=random", "search.constraints.price.at_most=0.05"))
    assert "None met the constraints." in none.conclusions[1]
    assert "When confirmed, x=0.1 misses price ≤ 5.0%." in none.warnings


@pytest.mark.parametrize("stopping", ["halving", "asha"])
def test_the_worse_are_stopped_at_a_rung_and_the_others_go_on_from_it(stopping, hill):
    search = ["search=random", "search.trials=9", "search.per_round=9", "search.rungs=3", f"search.stopping={stopping}"]
    results = hill.compute_here(X, *search)
    reached = Counter(round(9 * contender.trained_share) for contender in results.record.selection.contenders)
    assert reached == {1: 6, 3: 2, 9: 1} if stopping == "halving" else reached[1] >= 4 and reached[9] >= 1
    assert tried(results)[0] == min(tried(results), key=lambda x: abs(x - 0.3))
    log = next(hill.folder.glob("out/units/train/*to_100*/*/log.jsonl")).read_text().splitlines()
    assert [[round(9 * end) for end in json.loads(line).values()] for line in log] == [[0, 1], [1, 3], [3, 9]]


def test_a_failed_candidate_is_shown_and_the_search_goes_on(hill):
    document = report(hill.compute_here("trainer.x=0.2,0.9", "trainer.fails_above=0.5", "search=random"))
    assert (document.data["best"], document.lacking) == (
        "x=0.2",
        ["While choosing, x=0.9 lacks seed 0: RuntimeError: it fell off"],
    )
    with pytest.raises(UnitError, match=r"no candidate has a score.*it fell off"):
        hill.compute_here("trainer.x=0.8,0.9", "trainer.fails_above=0.5", "search=random")
    assert "The search has not ended" in report(hill.results()).lacking[-1]
    with pytest.raises(InputError, match="has not ended"):
        find_unused(hill.results().run)
    with pytest.raises(InputError, match="has not ended"):
        export(hill.results(), "best", hill.folder / "best")


def test_values_that_do_not_go_together_are_skipped(hill):
    results = hill.compute_here(X, "trainer.width=1,100", "search=random", "search.trials=10")
    seen = [contender.overrides for contender in results.record.selection.contenders]
    assert (len(seen), [point for point in seen if point["trainer.width"] > 1 and point["trainer.x"] < 0.8]) == (10, [])


def test_an_error_that_stops_the_run_stops_the_search(project):
    script(project, {}, **parrot(broke=True), grid={"trainer.value": [0.1, 0.2]}, search={"per_round": 1})
    project.write_rows("eval.jsonl", [{"prompt": f"Say {n}."} for n in range(12)])
    with pytest.raises(UnitError, match="the money is spent"):
        project.compute_here()
    assert len(finished(project, "train")) == 1


def test_adaptive_repeats_find_the_winner_with_few_seeds_for_the_worst(hill):
    selection = hill.compute_here("trainer.x=0.3,0.5,0.8,0.9,1.0", *ADAPTIVE).record.selection
    seeds = {contender.name: contender.seeds for contender in selection.contenders}
    assert (selection.winner, seeds["x=1"]) == ("x=0.3", 2)
    assert "showed every other candidate to be worse" in selection.summary
    assert sum(seeds.values()) < 5 * 6 * 0.7
    assert hill.todo("trainer.x=0.3,0.5,0.8,0.9,1.0", *ADAPTIVE) == {}


@pytest.mark.parametrize(
    ("limit", "ending"), [("repeats.margin=0.1", "to be within 0.1000"), ("repeats.budget=0.5", "reached their budget")]
)
def test_a_tie_ends_as_equal_or_at_the_budget(limit, ending, hill):
    assert ending in hill.compute_here("trainer.x=0.2,0.4", *ADAPTIVE, limit).record.selection.summary


def test_a_search_s_finalists_go_on_to_adaptive_repeats(hill):
    summary = hill.compute_here(X, "search=random", "search.trials=3", *ADAPTIVE).record.selection.summary
    assert summary.startswith("A random search tried 3 candidates. Adaptive repeats")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([X], "add search=optuna"),
        (["search=optuna"], "needs values to choose from"),
        (["search=optuna", "trainer.x=interval(1,0)"], "from a lower number to a higher"),
        (["search=optuna", "trainer.x=tag(log,interval(0,1))"], "above 0"),
        (["search=optuna", "trainer.width=interval(1,2.5)"], "trainer.width is 2.5"),
        (["search=optuna", X, "search.constraints.prize.at_most=1"], "Did you mean price"),
        (["search=optuna", X, "search.constraints.price.at_most=base"], "this sweep has none"),
        (["repeats=adaptive"], "this sweep has one"),
        (["repeats=adaptive", "repeats.seeds=2,3"], "repeats of their own"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_any_work(overrides, message, hill):
    with pytest.raises(InputError, match=message):
        hill.compute_here(*overrides)
    assert not (hill.folder / "out").exists()


def test_a_lora_search_in_rungs_holds_to_the_base_and_ends_with_the_weights_of_an_unbroken_run(project):
    project.write_rows("eval.jsonl", [{"prompt": f"Say {n}."} for n in range(12)])
    shared = ["repeats.seeds=1", "trainer.epochs=16", "trainer.dropout=0.1", "leak_check=false"]
    shared += ["composites.net={kind:net_improvement,gain:refusal}", "objective=refusal"]
    search = ["search=random", "search.rungs=2", "search.reduction=2", "search.constraints.refusal.at_least=base"]
    results = project.compute_here("trainer.lr=2e-2,1e-6", *shared, *search)
    assert [candidate.name for candidate in results.record.candidates] == ["base", "lr=2e-2"]
    dev, held_out = (
        {file.read_bytes() for file in project.folder.glob(f"out/units/generate/{name}*/*/health.parquet")}
        for name in ("lr=1e-6", "base")
    )
    assert (len(dev), len(held_out)) == (1, 2)
    project.compute_here("trainer.lr=2e-2", *shared, "out=plain")
    [in_rungs], [plain] = (
        project.folder.glob(f"{where}/*/checkpoint/*.safetensors")
        for where in ("out/units/train/*to_100*", "plain/units/train/*")
    )
    assert in_rungs.read_bytes() == plain.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("reduction", [2, 3, 4])
def test_asha_stops_the_runs_that_tune_s_scheduler_stops(reduction):
    from ray.tune.schedulers import ASHAScheduler

    ours = Asha(reduction)
    losses = random.Random(0)
    tunes = ASHAScheduler("time", "loss", "min", max_t=reduction**3, grace_period=1, reduction_factor=reduction)
    stopped_at = Counter()
    for number in range(200):
        trial = SimpleNamespace(trial_id=str(number))
        tunes.on_trial_add(None, trial)
        for rung in range(3):
            loss = losses.random()
            goes_on = tunes.on_trial_result(None, trial, {"time": reduction**rung, "loss": loss}) == tunes.CONTINUE
            assert ours.goes_on(rung, loss) == goes_on
            if not goes_on:
                stopped_at[rung] += 1
                break
    assert len(stopped_at) == 3


def test_a_search_takes_contexts_and_its_confirmation_can_be_regraded(lab):
    lab.write_items(range(24))
    contexts = {"factors": {"system": {"kind": "Be kind.", "curt": "Be curt."}}}
    contexts["named"] = {name: {"system": name} for name in ("kind", "curt")}
    lab.write_experiment("searched", defaults=["tiny", "_self_"], contexts=contexts)
    lab.calls("experiment=searched", "trainer.lr=interval(0.1,0.5)", "search=random", "search.trials=3")
    winner = lab.report()["selection"]["winner"]
    assert {estimate["context"] for estimate in lab.report()["estimates"]} == {"kind", "curt"}
    before = finished(lab, "train") | finished(lab, "generate")
    regraded = flow.regrade("out", ["judge._target_=evaluators.judges.rules.RuleJudge"], Observer())[1].data
    assert (regraded["selection"]["winner"], regraded["judge"], regraded["lacking"]) == (winner, "rules", [])
    assert finished(lab, "train") | finished(lab, "generate") == before
