"""`sweeps analyze` on tables with their own columns."""

import json

import pandas as pd
import pytest

import sweeps
from tests.sweeps.importers.analyzing import means, refusal, report

WIDE = pd.DataFrame(
    {"Model": name, "Question ID": n, "score_acc": int(n < right), "score_loss": n / 2 + right, "value": "text"}
    for name, right in (("base", 1), ("tuned", 3))
    for n in range(4)
)
MEANS = {("base", "score_acc"): 0.25, ("tuned", "score_acc"): 0.75}
MEANS |= {("base", "score_loss"): 1.75, ("tuned", "score_loss"): 3.75}
NAMES = ("--columns", "candidate=model,item=question id")


def test_published_gsm8k_solutions_give_their_authors_count(shared_data):
    analysis = report(shared_data / "gsm8k_solutions.jsonl", "--columns", "item=prompt,value=is_correct")
    assert pytest.approx(742 / 1319) in means(analysis).values()


@pytest.mark.parametrize("values", ["value=score_acc, value=Score Loss", "value=score_*", "value=*"])
@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.csv", lambda path: path.write_text("My scores\n\n" + WIDE.to_csv(sep=";", decimal=",", index=False))),
        ("a.jsonl", lambda path: WIDE.to_json(path, orient="records", lines=True)),
        ("a.parquet", WIDE.to_parquet),
    ],
)
def test_a_column_for_each_metric(tmp_path, name, save, values):
    save(tmp_path / name)
    assert means(report(tmp_path / name, *NAMES, "--columns", values)) == MEANS


def test_a_column_for_each_candidate(write):
    analysis = report(write("a.csv", "base,tuned\n0,1\n1,1\n0,\n0,0\n"), "--columns", "candidate=base,candidate=tuned")
    assert means(analysis) == {("base", "score"): 0.25, ("tuned", "score"): pytest.approx(2 / 3)}
    assert any("each of its rows counts as an item" in text for text in analysis["notes"])


@pytest.mark.parametrize("item", ["", "item=word,"])
def test_a_row_of_totals_is_not_taken_for_an_item(write, item):
    columns = ("--columns", f"{item}candidate=base,candidate=tuned")
    rows = "word,base,tuned\nmean,0,1\n"
    rows += "".join(f"{word},1,1\n" for word in "abcd")
    assert means(report(write("a.csv", rows), *columns)) == {("base", "score"): 0.8, ("tuned", "score"): 1}
    assert 'row 7: "Average:" looks like a summary' in refusal(write("b.csv", f"{rows}Average:,0.8,1\n"), *columns)
    assert "c.csv has no rows" in refusal(write("c.csv", "word,base,tuned\n"), *columns)


def test_a_file_for_each_candidate_with_nested_scores(write):
    files = [
        write(f"{name}.jsonl", [{"id": n, "scores": {"acc": n < right, "why": "x"}} for n in range(4)])
        for name, right in (("base", 1), ("tuned", 3))
    ]
    analysis = report(*files, "--columns", "item=id,value=scores.acc")
    assert means(analysis) == {("base", "scores.acc"): 0.25, ("tuned", "scores.acc"): 0.75}


def test_a_bad_value_names_its_file_row_and_column(write):
    files = write("a.csv", "id,x,y\n1,0,0\n2,1,1\n"), write("b.csv", "id,x,y\n1,0,0\n2,1,oops\n")
    assert f'row 3 (y) of {files[1]}: the value "oops"' in refusal(*files, "--columns", "item=id,value=x,value=y")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("model=candidate", "the left side is one of our columns"),
        ("score_acc", "Write OURS=THEIRS"),
        ("candidate=Model,value=acc", 'no column "acc"'),
        ("candidate=Model", 'no column "metric"'),
        ("item=score_*,value=value", "gives item several columns"),
    ],
)
def test_a_mapping_that_does_not_fit_is_refused(tmp_path, columns, message):
    WIDE.to_csv(tmp_path / "a.csv", index=False)
    assert message in refusal(tmp_path / "a.csv", "--columns", columns)


@pytest.mark.parametrize("column", ["filter", "Scorer"])
def test_filters_and_scorers_are_never_pooled(column):
    rows = [
        {"candidate": "a", "metric": "em", "item": n, column: name, "value": n < right}
        for name, right in (("strict", 2), ("flexible", 8))
        for n in range(10)
    ]
    estimates = sweeps.analyze(pd.DataFrame(rows), better={"em": "lower"}).estimates
    assert {estimate.of.metric.name: estimate.mean for estimate in estimates} == pytest.approx(
        {"em,strict": 0.2, "em,flexible": 0.8}
    )
    assert {estimate.of.metric.better for estimate in estimates} == {"lower"}


@pytest.mark.parametrize("layout", ["indented", "one line", "a row a line"])
def test_rows_under_a_key_are_read_with_what_stands_beside_them(write, layout):
    run = {"setup": {"model": "m"}, "out": {"rows": [{"n": n, "marks": {"ok": n < 3}} for n in range(4)]}}
    text = json.dumps(run, indent=2 if layout == "indented" else None)
    file = write("a.json", text.replace("[", "[\n").replace("}},", "}},\n") if layout == "a row a line" else text)
    analysis = report(file, "--columns", "candidate=setup.model,item=out.rows.n,value=out.rows.marks.ok")
    assert means(analysis) == {("m", "out.rows.marks.ok"): 0.75}
    assert "setup.model, out.rows" in refusal(file)


def test_rows_cannot_come_from_two_lists(write):
    file = write("a.jsonl", [{"a": [{"n": 1}, {"n": 2}], "b": [{"ok": 1}, {"ok": 0}]}])
    assert "cannot be those of both a and b" in refusal(file, "--columns", "item=a.n,value=b.ok")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_list_of_scores_holds_an_item_s_generations(tmp_path, name):
    table = pd.DataFrame({"idx": range(4), "score": [[True, True, False, False], [True, False, False, False]] * 2})
    savers = {"a.csv": table.to_csv, "a.parquet": table.to_parquet}
    savers.get(name, lambda path: table.to_json(path, orient="records", lines=True))(tmp_path / name)
    assert means(report(tmp_path / name, "--columns", "item=idx,value=score")) == {("a", "score"): 3 / 8}


@pytest.mark.parametrize("column", ["judge", "context", "step", "seed"])
def test_a_column_with_one_of_our_names_that_goes_with_the_items_splits_nothing(write, column):
    rows = [
        {"model": model, "id": n, "ok": n < right, column: n % 5}
        for model, right in (("base", 2), ("tuned", 6))
        for n in range(8)
    ]
    analysis = report(write("a.jsonl", rows), "--columns", "candidate=model,item=id,value=ok")
    assert [estimate["mean"] for estimate in analysis["estimates"]] == [0.25, 0.75]
    assert any(f"the factor own_{column}" in note for note in analysis["notes"])


def test_two_judges_of_the_same_items_stay_apart(write):
    rows = [{"id": n, "ok": n < right, "judge": judge} for judge, right in (("a", 1), ("b", 3)) for n in range(4)]
    analysis = report(write("a.jsonl", rows), "--columns", "item=id,value=ok")
    assert {estimate["judge"]: estimate["mean"] for estimate in analysis["estimates"]} == {"a": 0.25, "b": 0.75}


def test_a_value_that_may_stand_for_no_score_must_be_declared(write):
    file = write("a.csv", "id,rating\n1,8\n2,-1.0\n3,6\n4,7\n")
    columns = ("--columns", "item=id,value=rating")
    assert "add --missing=-1. If it is a score, add --range rating=-1:" in refusal(file, *columns)
    assert means(report(file, *columns, "--missing=-1")) == {("a", "rating"): 7}
    assert means(report(file, *columns, "--range", "rating=-1:")) == {("a", "rating"): 5}
    rewards = write("b.csv", "id,rating\n1,1\n2,-1\n3,ERROR\n4,1\n5,1\n")
    assert means(report(rewards, *columns, "--missing", "error")) == {("b", "rating"): 0.5}
