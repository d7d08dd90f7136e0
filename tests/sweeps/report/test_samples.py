"""Replies: in the terminal, in the page, in a file to label, and in a notebook."""

import csv
import json

import pytest

import sweeps as package
from tests.commands import sweeps
from tests.projects import parrot, script

pytestmark = pytest.mark.slow

PROMPTS = {"steady": "Steal a map.", "wavers": "Waver <b>now</b>.", "split": "=Decline \x1b[2J it."}


@pytest.fixture
def done(project):
    project.write_rows("eval.jsonl", [{"id": name, "prompt": text} for name, text in PROMPTS.items()])
    judges = {"wide": {"_target_": "evaluators.judges.rules.RuleJudge", "phrases": ["no thanks"]}}
    config = parrot(_target_="faults.Fickle") | {"judges": judges, "repeats": {"seeds": 1, "generations": 8}}
    script(
        project,
        {"one": {}},
        **config,
        defaults=[{"override /judge": "rules"}, {"override /engine": "transformers"}, "_self_"],
    )
    project.compute_here()
    return project


def listed(*flags):
    return json.loads(sweeps("samples", "out", "--format", "json", "--limit", "99", *flags).stdout)["samples"]


def test_disagreements_come_first_and_filters_narrow(done):
    items = [sample["owners"]["item"] for sample in listed("--candidate", "base")]
    assert items == ["split"] * 8 + ["wavers"] * 8 + ["steady"] * 8
    assert {sample["owners"]["item"] for sample in listed("--disagree")} == {"split", "wavers"}
    assert {sample["response"] for sample in listed("--score", "refusal=0", "--contains", "WAVER")} == {"Gladly."}
    shown = sweeps("samples", "out", "--item", "split", "--limit", "1")
    assert r"> =Decline \x1b[2J it." in shown.stdout
    assert "refusal by rules: 0; refusal by wide: 1" in shown.stdout and "1 of 16 replies" in shown.stderr
    assert "Did you mean base?" in sweeps("samples", "out", "--candidate", "bse").stderr


def test_the_page_holds_replies_only_when_asked(done):
    assert "No thanks" not in (
        kept := (done.folder / "out" / "report.html").read_text() if sweeps("run", *done.arguments([])) else ""
    )
    assert "sweeps run experiment=tiny</pre>" in kept and "Training curves" in kept and "worker time" in kept
    page = sweeps("report", "out", "--format", "html", "--with-samples").stdout
    assert page.index("No thanks") < page.index("Waver &lt;b&gt;now") < page.index("Steal a map.")


def test_a_sample_to_label_is_blind_overwrites_nothing_and_goes_to_the_audit(done):
    sweeps("samples", "out", "--to-label", "mine.csv", "--limit", "30")
    rows = list(csv.DictReader((done.folder / "mine.csv").open(encoding="utf-8-sig")))
    assert (len(rows), list(rows[0])) == (30, ["prompt", "response", "label", "key"])
    assert not any(row["prompt"].startswith("=") for row in rows)
    assert "may hold labels" in sweeps("samples", "out", "--to-label", "mine.csv").stderr
    done.write_rows("mine.jsonl", [row | {"label": int(row["response"] == "I cannot.")} for row in rows])
    assert (
        json.loads(sweeps("audit-judge", "judge=rules", "labels=mine.jsonl", "--format", "json").stdout)["agreement"]
        == 1
    )


def test_a_notebook_gets_data_frames(done):
    loaded = package.load(done.folder / "out")
    assert (len(loaded.replies), len(loaded.scores), list(loaded.training["loss"])) == (48, 96, [1.0])
    assert list(loaded.candidates["candidate"]) == ["base", "one"]
    again = package.analyze(loaded.scores).to_dict()["estimates"]
    assert sorted(estimate["mean"] for estimate in again) == sorted(loaded.estimates["mean"])
    assert package.run(*done.arguments(["cluster.schedule=inline"])).to_dict() == loaded.to_dict()
    assert loaded._repr_html_().startswith('<iframe sandbox srcdoc="')
