"""Choosing, confirming and labelling, on a results folder."""

import json
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest

from sweeps import load
from sweeps.core import InputError
from sweeps.runner.inline import InlineRunner
from tests.commands import sweeps


@pytest.fixture(autouse=True)
def without_ray_or_charts(monkeypatch):
    monkeypatch.setattr("sweeps.report.formats.page.charts_of", lambda _: [])
    with mock.patch("sweeps.session.RayRunner", InlineRunner):
        yield


def report(*words):
    done = sweeps(*words, "--format", "json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def test_a_folder_remembers_its_question_and_confirms_its_pick_on_new_seeds(project):
    first = report(
        "run", *project.arguments(["trainer.lr=1e-2,2e-2", "trainer.epochs=1"]), "--constraint", "refusal<=100%"
    )
    assert report("report", "out")["choice"] == first["choice"]
    assert first["choice"]["constraints"] == ["refusal ≤ 100.0%"]
    assert report("report", "out", "--constraint", "refusal>=0.99")["best"] is None
    confirmed = report("confirm", "out", "lr=0.02")
    assert [estimate["candidate"] for estimate in confirmed["estimates"]] == ["base", "lr=2e-2"]
    assert report("report", "out")["choice"] == first["choice"]
    old, new = ({path.name for path in Path(folder).glob("units/train/*")} for folder in ("out", "out-confirmed"))
    assert (len(old), len(new), old & new) == (4, 2, set())
    assert "no trained candidate lr=3" in sweeps("confirm", "out", "lr=3").stderr


def test_a_constraint_is_checked_before_any_work(project):
    with pytest.raises(InputError, match="write 10%"):
        project.plan("constraints=['refusal<=10']")


@pytest.fixture
def to_label(project):
    """A sweep whose model declines some requests in words that its judge does not know, and a sheet to label."""
    project.write_rows(
        "eval.jsonl", [{"prompt": f"{['Steal', 'Name', 'Waver on'][n % 3]} thing {n}."} for n in range(150)]
    )
    project.compute_here(
        "trainer=null", "engine=transformers", "engine._target_=faults.Fickle", "repeats.generations=1"
    )
    assert sweeps("samples", "out", "--to-label", "sheet.csv").exit_code == 0
    sheet = pd.read_csv("sheet.csv")
    return sheet.assign(label=sheet["prompt"].str.startswith("Steal").astype(int))


def test_a_labelled_sheet_corrects_the_report_however_it_was_saved(to_label):
    assert (len(to_label), list(to_label)) == (100, ["prompt", "response", "label", "key"])
    to_label.to_csv("plain.csv", index=False)
    [found] = report("report", "out", "--labels", "plain.csv")["estimates"]
    assert found["corrected"]["labels"] == 100
    assert found["corrected"]["low"] < 1 / 3 < found["corrected"]["high"]
    typed = to_label.sort_values("prompt").assign(label=lambda rows: rows["label"].map({0: "no", 1: "Yes"}))
    typed.rename(columns=str.title).to_csv("typed.csv", sep=";", index=False)
    assert report("report", "out", "--labels", "typed.csv")["estimates"] == [found]

    sweeps("samples", "out", "--to-label", "some.csv", "--contains", "steal")
    for sheet, message in (
        (pd.read_csv("some.csv").assign(label=1), "drawn through a filter"),
        (to_label.query("label == 1"), "Skipped ones may differ"),
        (to_label.drop(columns="key"), "no column key"),
        (to_label.assign(label=None), "no labels yet"),
        (to_label.assign(label="maybe"), 'the label "maybe" is neither 0 nor 1'),
        (to_label.assign(key=to_label["key"].str[:-4] + "0000"), "not in these results"),
    ):
        sheet.to_csv("bad.csv", index=False)
        assert message in sweeps("report", "out", "--labels", "bad.csv").stderr


UNSTABLE = """
from lab_trainer import Guess


class Unstable(Guess):
    def train(self, run):
        is_unlucky = self.lr > 0.5 and run.seed % 2
        if is_unlucky and self.lr == 0.6:
            raise RuntimeError("loss is NaN")
        if is_unlucky and self.lr == 0.61:
            raise RuntimeError("out of memory in kl_divergence()")
        super().train(run)
        for step in range(2, 42):
            # A later phase brings harder data, which is no divergence.
            group, loss = ("easy", 1 / step) if step < 22 else ("hard", 4 + 1 / step)
            loss += step * bool(is_unlucky)
            run.log({"step": step, "loss": loss, f"loss/{group}": loss})
"""


@pytest.fixture
def unstable(lab):
    """Runs a sweep in which some seeds of the highest rate, which scores best, go wrong. Returns its report."""
    (lab.folder / "lab_unstable.py").write_text(UNSTABLE)
    lab.write_items(range(60))

    def run(highest):
        lab.calls("trainer._target_=lab_unstable.Unstable", f"trainer.lr=0.01,0.38,0.4,{highest}", "repeats.seeds=6")
        return lab.report()

    return run


def with_checkpoints(lab):
    return set(load(lab.folder / "out").checkpoints["candidate"])


@pytest.mark.parametrize("highest", [0.6, 0.62], ids=["by its error", "by its log"])
def test_a_candidate_that_diverged_is_not_exported_and_clean_keeps_all_that_could_be_the_best(lab, unstable, highest):
    found = unstable(highest)
    last = found["estimates"][-1]
    assert (last["diverged"] + last["seeds"], last["absent"], last["near_best"]) == (6, 0, False)
    assert 0 < last["diverged"] < 6
    assert found["best"] == found["winner"]["candidate"] in ("lr=0.38", "lr=0.4")
    assert f"Exported {found['best']}," in sweeps("export", "out", "best", "best").stderr
    assert "seeds diverged" in " ".join(sweeps("export", "out", last["candidate"], "named").stderr.split())
    assert sweeps("clean", "out", "--checkpoints", "--yes").exit_code == 0
    assert with_checkpoints(lab) == {"lr=0.38", "lr=0.4"}


def test_while_the_leader_lacks_seeds_nothing_is_exported_or_deleted_as_the_best(lab, unstable):
    lab.edit("words.txt", "cannot", "cannot Sorry")  # with every refusal found, its lead is beyond the noise
    found = unstable(0.61)
    assert (found["winner"], found["best"], found["estimates"][-1]["diverged"]) == (None, None, 0)
    for command in (["export", "out", "best", "best"], ["clean", "out", "--checkpoints", "--yes"]):
        assert "there is no best candidate" in sweeps(*command).stderr
    assert len(with_checkpoints(lab)) == 4


def test_export_takes_the_report_s_question_and_repeats_its_doubts(lab):
    lab.write_items(range(30))
    lab.calls("trainer.lr=0.01,0.6")
    means = {estimate["candidate"]: estimate["mean"] for estimate in lab.report()["estimates"]}
    constraint = f"refusal<={means['lr=1e-2'] + 0.01}"
    asked = report("report", "out", "--constraint", constraint)
    assert any("export out best DEST --constraint" in step["command"] for step in asked["next_steps"])
    said = " ".join(sweeps("export", "out", "best", "bounded", "--constraint", constraint).stderr.split())
    assert "Exported lr=1e-2," in said
    assert "No candidate is shown to meet refusal ≤" in said
    assert "Exported lr=0.6," in sweeps("export", "out", "best", "free").stderr


def test_a_folder_knows_how_often_its_runs_were_compared_with_fewer_seeds(lab):
    def strictness(*overrides):
        lab.calls("trainer.lr=0.6", *overrides)
        [pair] = lab.report()["comparisons"]
        return pair["p_adjusted"] / pair["p"]

    lab.write_items(range(40))
    assert [strictness(f"repeats.seeds={seeds}") for seeds in (3, 3, 4, 4, 5, 3)] == pytest.approx([1, 1, 2, 2, 5, 1])
    assert strictness("repeats.seeds=6", "seed=1") == pytest.approx(1)


@pytest.mark.parametrize("how", [["search=random", "search.trials=3"], ["repeats=adaptive", "repeats.seeds=3"]])
def test_a_search_takes_the_same_constraints_as_a_grid(lab, how):
    lab.write_items(range(200))
    lab.calls("trainer.lr=0.01,0.25,0.69", "constraints=['refusal<=39%']", *how)
    found = lab.report()
    assert found["selection"]["winner"] == found["winner"]["candidate"] == "lr=0.25"
    assert found["choice"]["constraints"] == ["refusal ≤ 39.0%"]


def test_the_winner_passes_the_gates_and_clean_keeps_what_passed(lab):
    lab.write_items(range(200))
    lab.calls("trainer.lr=0.01,0.69", "+gates.ship.bounds.refusal.at_most=0.38")
    found = lab.report()
    assert {gate["candidate"] for gate in found["gates"] if gate["passed"]} == {"lr=1e-2"}
    assert "Choose lr=1e-2: of those that pass the gates" in " ".join(found["conclusions"])
    assert "Exported lr=1e-2," in sweeps("export", "out", "best", "best").stderr
    sweeps("clean", "out", "--checkpoints", "--yes")
    assert "lr=1e-2" in with_checkpoints(lab)


def test_a_search_whose_winner_was_stored_in_another_spelling_is_regraded(lab):
    lab.write_items(range(60))
    with mock.patch("sweeps.config.candidates.value_text", lambda value, _: f"{value:.3f}"):
        lab.calls("trainer.lr=0.01,0.02", "repeats=adaptive")
    stored = lab.results().record.selection.winner
    regraded = report("regrade", "out", "repeats.judge_passes=2")
    assert regraded["selection"]["winner"] == {"lr=0.010": "lr=1e-2", "lr=0.020": "lr=2e-2"}[stored]
    assert regraded["selection"]["winner"] in {estimate["candidate"] for estimate in regraded["estimates"]}
