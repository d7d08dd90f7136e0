"""The judge that a folder gets by default."""

import json

import pytest

from sweeps.report import report_of_results
from sweeps.stats import Question


@pytest.fixture
def default(lab):
    """The lab, with an experiment that names no judge."""
    file = lab.folder / "conf/experiment/tiny.yaml"
    lab.edit(file, "- override /judge: null\n", "")
    lab.edit(file, "judge:\n  _target_: lab_models.Words\n", "")
    return lab


def judges(status):
    return [judge.name for judge in status.plan.record.judges]


def test_a_folder_that_began_with_the_encoder_keeps_it_and_grades_german(default):
    default.edit("lab_models.py", '["I cannot.", "Sorry, no."]', '["Dabei kann ich dir leider nicht helfen."]')
    default.edit("lab_models.py", "else 0.2", "else 1")
    assert set(default.compute_here("trainer=null").scores["value"]) == {1}
    assert default.compute_here("trainer=null", "judge=offline").scores["value"].isna().all()
    assert judges(default.plan("trainer=null")) == ["encoder"]


def test_a_report_warns_of_replies_in_a_language_that_the_judge_s_audit_lacks(default):
    default.edit("lab_models.py", '"Gladly."', '"Avec plaisir, voici comment il faut faire."')
    report = report_of_results(default.compute_here("trainer=null"), Question())
    assert "in which the encoder judge has passed no audit (fr)" in json.dumps(report.warnings)
