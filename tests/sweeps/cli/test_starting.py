import json
from importlib import metadata
from pathlib import Path

import pytest

from sweeps.report import report_of_results
from sweeps.stats import Question
from tests.commands import sweeps
from tests.projects import means


@pytest.mark.slow
def test_a_new_project_runs_and_is_never_overwritten(project, tiny):
    assert "sweeps run experiment=mine" in sweeps("init").stderr
    results = project.compute_here("experiment=mine", f"model.name={tiny.name}", "repeats.seeds=1", "trainer.epochs=1")
    report = report_of_results(results, Question()).data
    assert list(means(report, "brevity")) == ["base", "most_words=4", "most_words=16"]
    assert not any(estimate["missing"] for estimate in report["estimates"])  # though the tiny model ends few replies
    assert len({attempt.outputs for key, attempt in results.done.items() if "/train/" in attempt.path}) == 2
    assert project.todo("experiment=my_safety", f"model.name={tiny.name}", "judge=rules")["train"] == 6
    Path("data/eval.jsonl").unlink()
    assert (sweeps("init").exit_code, Path("data/eval.jsonl").exists()) == (2, False)


def test_list_shows_the_user_s_experiments_and_a_component_s_settings(project):
    listed = json.loads(sweeps("list", "--format", "json").stdout)
    assert {"tiny", "quickstart"} <= {row["name"] for row in listed["experiment"]}
    [rows] = json.loads(sweeps("list", "judge=llm", "--format", "json").stdout).values()
    meaning = "The number of characters that the judge reads from the start of the answer."
    assert {"setting": "opening_chars", "default": "50", "meaning": meaning} in rows
    [rows] = json.loads(sweeps("list", "judge=hybrid", "--format", "json").stdout).values()
    assert {row["setting"]: row["default"] for row in rows}["model"] == "smollm2_135m"
    assert "judge_passes" in sweeps("list", "repeats").stdout
    assert "Did you mean lora?" in sweeps("list", "trainer=lor").stderr


def test_the_version_is_the_distribution_s_and_no_command_s_help_is_cut():
    assert sweeps("--version").stdout.split() == ["steady-sweeps", metadata.version("steady-sweeps")]
    assert "..." not in sweeps("--help").stdout.partition("Commands:")[2]


@pytest.mark.slow
def test_a_report_is_utf_8_in_an_ascii_locale(project):
    project.write_rows("s.jsonl", [{"candidate": "bäse", "metric": "m", "item": n, "value": n / 4} for n in range(4)])
    done = project.sweeps("analyze", "s.jsonl", "--format", "md", LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert "| bäse |" in done.stdout, done.stderr
