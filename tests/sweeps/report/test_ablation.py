"""The table that a report opens with."""

import re

import numpy as np
import pandas as pd

from sweeps.report import report_of_panel
from sweeps.stats import Question, panel_of_frame
from tests.commands import sweeps


def scores(rates, metrics):
    draw = np.random.default_rng(0).random
    rows = [
        (name, metric, seed, item, float(draw() < rate))
        for name, rate in rates.items()
        for metric in metrics
        for seed in range(1 if name == "base" else 3)
        for item in range(60)
    ]
    return pd.DataFrame(rows, columns=["candidate", "metric", "seed", "item", "value"])


def report_of(frame):
    return report_of_panel("mine", panel_of_frame(frame, Question(), better={"asr": "lower"}))


def test_it_has_intervals_and_verdicts_and_is_the_same_in_every_format(tmp_path):
    frame = scores({"base": 0.5, "lr=1,rank=4": 0.02, "lr=1,rank=8": 0.5, "lr=2,rank=4": 0.98}, ["asr", "score"])
    table = report_of(frame).tables[0]
    assert table.header == ["candidate", "asr ↓", "", "score ↑", ""]
    assert [row[2::2] for row in table.rows] == [["", ""], ["better", "worse"], ["", ""], ["worse", "better"]]
    assert [table.tone_of(2, verdict) for verdict in ("worse", "better")] == ["bad", "good"]
    frame.to_csv(file := tmp_path / "scores.csv", index=False)
    figures = re.findall(r"[\d.]+", " ".join(cell for row in table.rows for cell in row))
    for form in ("terminal", "md", "tex"):
        printed = sweeps("analyze", str(file), "--lower-is-better", "asr", "--format", form).stdout
        first_row = printed.index("\nbase " if form != "md" else "| base ")
        assert printed.index("Ablation table") < first_row
        assert re.findall(r"[\d.]+", printed[first_row:])[: len(figures)] == figures


def test_a_large_one_is_sorted_and_its_parts_keep_names_and_marks():
    rates = {"base": 0.1} | {f"run{n}": 0.2 + n * 7 % 30 / 40 for n in range(30)}
    table = report_of(scores(rates, ["asr", *(f"metric_{n}" for n in range(11))])).tables[0]
    means = [float(row[1].partition("%")[0]) for row in table.rows]
    assert (table.rows[0][0], means[1:]) == ("base", sorted(means[1:]))
    parts = table.within(120)
    assert len(parts) > 1
    assert [(part.header[0], bool(part.header[1])) for part in parts] == [("candidate", True)] * len(parts)


def test_a_setting_has_a_column_only_if_the_names_leave_it_unsaid():
    frame = scores({"base": 0.5, "a,rank=4": 0.1, "b,rank=8": 0.5}, ["asr"])
    table = report_of(frame.assign(lr=frame["candidate"].str[:2].map({"a,": 0.001, "b,": 0.01}))).tables[0]
    assert table.header[:3] == ["candidate", "lr", "asr ↓"]
    assert [row[1] for row in table.rows] == ["", "1e-3", "1e-2"]


def test_a_named_candidate_shows_the_settings_that_it_leaves_alone_and_warnings_come_first(lab):
    lab.edit("lab_models.py", '"stop", 3, 2', '"length" if s.random() < 0.2 else "stop", 3, 2')
    lab.calls("+candidates={plain:{},eager:{trainer.lr:0.6}}")
    printed = sweeps("report", "out").stdout
    assert re.search(r"plain +0.2 .*\neager +0.6 ", printed)
    assert printed.index("replies were cut off") < printed.index("Ablation table")
    [command] = re.findall(r"sweeps (diff .*)", printed)
    assert re.search(r"Of \d items", sweeps(*command.split()).stdout)
