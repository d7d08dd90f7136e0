"""A new kind of unit is one job class and a line in the plan. The runner, the store and the report need no change."""

from dataclasses import dataclass
from typing import ClassVar

import pytest

from sweeps.core import Resources
from sweeps.jobs.job import Needs
from sweeps.jobs.outputs import write_scores
from sweeps.planning.units import candidates as build
from sweeps.report import report_of_results
from sweeps.report.views.progress import Progress
from sweeps.stats import Question
from tests.projects import means, script


@dataclass(frozen=True)
class Weigh:
    """Scores a checkpoint by the number of its files."""

    kind: ClassVar[str] = "weigh"
    needs: Needs

    def run(self, context):
        files = [file for folder in context.inputs.values() for file in folder.glob("checkpoint/*")]
        write_scores([{"item": "all", "cluster": "all", "metric": "value", "value": len(files)}], context.outputs)
        return []


@pytest.mark.parametrize("needs", [Needs("driver"), Needs("scale", Resources())], ids=["driver", "pool"])
def test_a_new_kind_of_unit_is_computed_reused_listed_and_reported(needs, project, monkeypatch):
    def add_units(builder, setup, seeds, slot):
        builder.add(slot, builder.graph.keyed(), seeds[0].inputs, Weigh(needs))

    script(project, {"tuned": {}})
    monkeypatch.setattr(build, "add_measure_units", add_units)
    assert project.todo() == {"prepare": 1, "train": 1, "weigh": 2}
    project.compute_here()
    assert project.todo() == {}

    results = project.results()
    report = report_of_results(results, Question())
    assert means(report.data, "value") == {"base": 0, "tuned": 1}
    assert Progress(results.record, results.done).to_dict()["units"]["weigh"] == {"done": 2, "todo": 0}
    assert [row[0] for table in report.tables if table.title == "Cost" for row in table.rows][-1] == "weigh"
