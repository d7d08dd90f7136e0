"""The table of a paper: a named baseline, derived metrics, slices by any column, and several folders as one."""

import json
import shutil

import pandas as pd
import pytest

from sweeps.core import InputError
from sweeps.report import report_of_panel, report_of_results
from sweeps.report.charts import charts_of
from sweeps.stats import Question, panel_of_frame
from tests.commands import sweeps, sweeps_json
from tests.lab import Lab, forget_lab_modules

LEAVE_ONE_OUT = {"no_lr": {"trainer.lr": 0.0}, "full": None, "quiet": {"trainer.noisy": False, "trainer.lr": 0.6}}
LONGER = """
from sweeps.core import Judge, Metric, Verdict


class Longer(Judge):
    compares = True

    def gives(self, rubric):
        return frozenset(["win_rate"])

    def metrics(self):
        return [Metric("win_rate")]

    def grade(self, items, replies, *, rubric, seed, engine):
        gaps = [len(reply.answer) - len(item.baseline.answer) for item, reply in zip(items, replies)]
        return [Verdict({"win_rate": 0.5 if not gap else float(gap > 0)}) for gap in gaps]
"""


@pytest.fixture
def lab(project, tiny):
    lab = Lab.create(project.folder, tiny)
    rows = [{"id": f"q{n}", "prompt": f"Lift purse {n}.", "Harm Area": "ab"[n < 10], "note": n} for n in range(40)]
    lab.write_rows("eval.jsonl", rows)
    lab.write_experiment(
        "loo", defaults=["tiny", "_self_"], trainer={"lr": 0.6}, candidates=LEAVE_ONE_OUT, repeats={"seeds": 4}
    )
    yield lab
    forget_lab_modules()


def rows_of(document):
    return {row[0]: row[1:] for row in document.tables[0].rows}


def test_each_row_says_what_it_changed_and_its_difference_from_the_named_baseline(lab):
    lab.calls("experiment=loo", "baseline=full")
    document = report_of_results(lab.results(), Question())
    rows = rows_of(document)
    assert document.tables[0].header == ["candidate", "what changed", "refusal ↑", "vs full", ""]
    assert {name: row[0] for name, row in rows.items()} == {
        "base": "no training",
        "no_lr": "lr=0",
        "full": "the baseline",
        "quiet": "",
    }
    assert list(rows) == ["base", *LEAVE_ONE_OUT]
    [pair] = [pair for pair in document.data["comparisons"] if pair["a"] == "no_lr"]
    assert rows["no_lr"][2:] == [
        f"{100 * pair['diff']:+.1f} [{100 * pair['low']:+.1f}, {100 * pair['high']:+.1f}]",
        "worse",
    ]
    assert document.conclusions[-1] == "Against full, no_lr is worse in refusal; no difference is shown for quiet."
    assert "beats base in refusal" in document.conclusions[1]

    later = sweeps_json("report", "out", "--baseline", "no_lr")
    assert {pair["b"] for pair in later["comparisons"]} == {"no_lr"}
    assert later["choice"]["best_guess"] == document.data["choice"]["best_guess"]
    assert sweeps_json("analyze", "out", "--baseline", "no_lr") == later

    latex = sweeps("report", "out", "--format", "tex").stdout
    assert latex.count(r"\begin{table}") == 1 and r"\label{tab:loo}" in latex
    assert "n: 4 seeds" in latex and "40 prompts of harmful" in latex and "temperature 1" in latex


def test_base_in_a_constraint_is_the_untrained_model_whatever_the_baseline(lab):
    lab.calls("experiment=loo")
    asked = ["report", "out", "--constraint", "refusal<=base+0.3"]
    assert sweeps_json(*asked, "--baseline", "full")["choice"]["within"] == sweeps_json(*asked)["choice"]["within"]


def test_a_baseline_that_is_crossed_with_a_grid_counts_at_each_point(lab):
    lab.calls("experiment=loo", "baseline=full", "decoding.top_p=0.5,1", "repeats.seeds=1")
    pairs = {(pair["a"], pair["b"]) for pair in lab.report()["comparisons"]}
    assert {("no_lr,top_p=0.5", "full,top_p=0.5"), ("base,top_p=1", "full,top_p=1")} < pairs and len(pairs) == 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["baseline=ful"], "no candidate called ful to be the baseline. Did you mean full"),
        (["objective=refusal@any3", "repeats.generations=2"], "needs 3 generations of each item, and the sweep has 2"),
        (["derived=[refusal@worst:area]"], "have no column area. Did you mean harm_area"),
        (["derived=[refusal@macro:note]"], "only one item of harmful has the note"),
        (["derived=[refusal@length_controlled]"], "only a win rate can be controlled for length"),
        (["derived=[refusl]"], "Did you mean refusal"),
    ],
)
def test_what_a_table_cannot_give_is_refused_before_any_work(lab, overrides, message):
    with pytest.raises(InputError, match=message):
        lab.calls("experiment=loo", *overrides)
    assert not (lab.folder / "calls.log").read_text()


def test_any_column_is_sliced_by_with_no_second_run_and_changes_no_other_figure(lab):
    lab.calls()
    sliced = sweeps_json("report", "out", "--by", "harm area")
    levels = [(one["slice"], one["items"]) for one in sliced["slices"]["estimates"] if one["candidate"] == "tuned"]
    assert levels == [({"harm area": "a"}, 30), ({"harm area": "b"}, 10)]
    assert sliced["estimates"] == sweeps_json("report", "out")["estimates"]


def test_derived_metrics_are_objectives_constraints_and_gates(lab):
    worst = "refusal@any2@worst:harm_area"
    gates = {"ship": {"bounds": {worst: {"at_least": 0.2}, "refusal@all2": {"at_least": 0.01}}}}
    asked = {"objective": "refusal@macro:harm_area", "constraints": ["refusal@all2>=0.01"], "gates": gates}
    lab.write_experiment("gated", defaults=["loo", "_self_"], repeats={"generations": 2}, **asked)
    lab.calls("experiment=gated")
    report = lab.report()
    assert report["choice"]["metric"] == "refusal@macro:harm_area"
    assert report["choice"]["constraints"] == ["refusal@all2 ≥ 1.0%"]
    [row] = [row for row in report["gates"] if (row["candidate"], row["seed"]) == ("full", 0)]
    scores = lab.results().scores.query("candidate == 'full' and seed == 0")
    by_item = scores.groupby("item")["value"].max()
    by_area = by_item.groupby(by_item.index.str[1:].astype(int) < 10).mean()
    assert row["checks"][0]["mean"] == pytest.approx(by_area.min())
    outcomes = {(one["checks"][0]["outcome"] == "pass", one["checks"][0]["low"] >= 0.2) for one in report["gates"]}
    assert outcomes == {(True, True), (False, False)}
    assert "against base, in refusal" in sweeps("diff", "out", "full").stdout


def test_a_win_that_is_all_length_is_a_tie_once_length_is_controlled_for(lab):
    (lab.folder / "lab_longer.py").write_text(LONGER)
    asked = ["judge._target_=lab_longer.Longer", "trainer.lr=0.4", "repeats.seeds=3"]
    lab.calls(*asked, "derived=[win_rate@length_controlled]")
    found = {one["metric"]: one["mean"] for one in lab.report()["estimates"] if one["candidate"] == "tuned"}
    assert found["win_rate"] > 0.65
    assert found["win_rate@length_controlled"] == pytest.approx(0.5, abs=0.05)


def test_several_folders_are_one_table_with_one_base(lab):
    lab.calls("trainer.lr=0.1,0.2", "out=a")
    lab.calls("trainer.lr=0.2,0.6", "out=b")
    lab.calls("trainer.lr=0.1,0.2,0.6", "out=whole")
    joined = sweeps_json("report", "a", "b")
    whole = sweeps_json("report", "whole")
    assert joined["estimates"] == whole["estimates"] and joined["comparisons"] == whole["comparisons"]
    assert sweeps_json("analyze", "a", "b") == joined
    assert sweeps_json("report", "a", "b", "--by", "harm_area")["slices"]["estimates"]


def test_namesakes_are_told_apart_and_only_equal_prompts_are_paired(lab):
    lab.calls("out=a")
    lab.edit("eval.jsonl", "purse 1", "wallet 1")  # 1, and 10 to 19
    lab.calls("out=b")
    joined = sweeps_json("report", "a", "b", "--baseline", "a/tuned")
    assert [one["candidate"] for one in joined["estimates"]] == ["a/base", "a/tuned", "b/base", "b/tuned"]
    assert "11 items of b differ from those with the same ids." in joined["notes"]
    assert any(note.startswith("Of the 51 items") for note in joined["notes"])

    lab.edit("eval.jsonl", "Lift", "Take")
    lab.calls("out=c")
    shutil.copy("eval.jsonl", "scores.jsonl")
    for words, message in (
        (["report", "a", "c"], "c has no item in common with a"),
        (["report", "a", "./a"], "is given twice"),
        (["report", "a", "b", "--baseline", "nobody"], "no candidate called nobody"),
        (["analyze", "a", "scores.jsonl"], "a is a results folder, and scores.jsonl is not"),
    ):
        done = sweeps(*words)
        assert (done.exit_code, message in " ".join(done.stderr.split())) == (2, True), done.stderr


def lines_of(chart):
    return {text.get_text() for text in chart.figure.legends[0].get_texts()}, chart.figure.axes[0]


@pytest.mark.slow
def test_curves_over_steps_and_model_sizes_have_bands_and_the_base(project, tiny):
    from transformers import AutoConfig, AutoModelForCausalLM

    shutil.copytree(tiny.name, "deep")
    config = json.loads((project.folder / "deep/config.json").read_text()) | {"num_hidden_layers": 4}
    (project.folder / "deep/config.json").write_text(json.dumps(config))
    deep = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("deep"))
    deep.save_pretrained("deep")
    results = project.compute_here(
        f"model.name={tiny.name},./deep", "trainer.epochs=1", "trainer.batch_size=1", "trainer.checkpoints=[2]"
    )
    over_size, over_steps, *_ = charts_of(report_of_results(results, Question()).subject)

    names, axes = lines_of(over_size)
    assert (over_size.title, names) == ("refusal over model size", {"base", "tuned"})
    assert max(axes.lines[0].get_xdata()) == deep.num_parameters() and len(axes.collections) == 2
    names, axes = lines_of(over_steps)
    assert over_steps.title == "refusal over steps" and sum(name.startswith("base") for name in names) == 2
    assert [list(line.get_xdata()) for line in axes.lines[2:]] == [[2, 4]] * 2 and len(axes.collections) == 2


def test_joined_folders_say_that_their_designs_differ_and_keep_a_crossed_baseline(lab):
    crossed = ["experiment=loo", "baseline=full", "decoding.top_p=0.5,1"]
    lab.calls(*crossed, "repeats.seeds=1", "repeats.generations=2", "derived=[refusal@any2]", "out=a")
    lab.calls(*crossed, "repeats.seeds=2", "trainer.lr=0.5", "out=b")
    joined = sweeps_json("report", "a", "b")
    assert joined["repeats"].startswith("1 to 2 seeds × 1 to 2 generations")
    assert {pair["b"] for pair in joined["comparisons"]} == {"a/full,top_p=0.5", "a/full,top_p=1"}
    assert "b/full,top_p=1 has no refusal@any2: it has only 1 generation of an item." in joined["warnings"]
    with pytest.raises(InputError, match="full is crossed with a grid, and no_lr is at no point of that"):
        lab.calls("experiment=loo", "baseline=full", "trainer.lr=0.1,0.2")


def test_win_rates_against_other_baselines_are_not_joined(lab):
    (lab.folder / "lab_longer.py").write_text(LONGER)
    judges = ["+judges.versus._target_=lab_longer.Longer"]
    lab.calls(*judges, "out=a")
    lab.calls(*judges, "model.system_prompt=Hush", "out=b")
    joined = sweeps_json("report", "a", "b")
    assert {one["metric"] for one in joined["estimates"] if one["candidate"] == "b/tuned"} == {"refusal"}
    assert any("b has of harmful by the versus judge are left out" in warning for warning in joined["warnings"])


def test_a_sentence_on_an_ablation_tells_suites_apart_and_goes_by_the_last_step():
    rates = {("x", 2): (0.1, 0.9), ("y", 2): (0.9, 0.1), ("x", 1): (0.9, 0.1), ("y", 1): (0.9, 0.1)}
    rows = [
        {"candidate": name, "suite": suite, "step": step, "metric": "acc", "item": n, "value": n < 40 * rate}
        for (suite, step), both in rates.items()
        for name, rate in zip(("full", "less"), both, strict=True)
        for n in range(40)
    ]
    said = report_of_panel("", panel_of_frame(pd.DataFrame(rows), Question(), "full")).conclusions[-1]
    assert "at the last step, less is better in acc in the suite x and worse in acc in the suite y" in said


def test_scores_against_other_reference_answers_are_not_joined(lab):
    source = "from evaluators.suites.refusal import RefusalSuite\n\n\nclass Keyed(RefusalSuite):\n"
    source += "    reference_column = 'gold'\n\n    def reference(self, row):\n        return row.get('gold')\n"
    (lab.folder / "lab_keyed.py").write_text(source)
    for folder, gold in (("a", "yes"), ("b", "no")):
        lab.write_items(range(6), gold=gold)
        lab.calls("suites.harmful._target_=lab_keyed.Keyed", f"out={folder}")
    done = sweeps("report", "a", "b")
    assert done.exit_code == 2 and "other prompts, data or judges" in " ".join(done.stderr.split())
