import json
import re

import pytest

from sweeps.core import Adapter
from tests.commands import sweeps


@pytest.fixture
def done(project):
    project.compute_here("trainer.lr=2e-2,1e-6")
    return project


def test_plan_prints_the_fixed_shape(project):
    units = json.loads(sweeps("plan", "experiment=tiny", "repeats.seeds=6", "out=a b,c", "--format", "json").stdout)
    assert {kind: units["units"][kind] for kind in ("train", "generate", "judge")} == {
        "train": {"done": 0, "todo": 6},
        "generate": {"done": 0, "todo": 7},
        "judge": {"done": 0, "todo": 7},
    }


@pytest.mark.slow
def test_plan_names_the_setting_that_causes_a_rerun(done):
    shown = sweeps("plan", *done.arguments(["trainer.lr=2e-2,1e-6", "trainer.rank=4"])).stdout
    assert "trainer.rank: 8 → 4  (4 train, 4 generate, 4 judge)" in shown


def test_status_and_report_read_a_finished_folder(done):
    assert "Everything is done." in sweeps("status", "out").stdout
    report = json.loads(sweeps("report", "out", "--format", "json").stdout)
    assert [(estimate["candidate"], estimate["mean"]) for estimate in report["estimates"]] == [
        ("base", 0),
        ("lr=2e-2", 1),
        ("lr=1e-6", 0),
    ]
    assert [(pair["a"], pair["b"], pair["diff"]) for pair in report["comparisons"]] == [
        ("lr=2e-2", "base", 1),
        ("lr=1e-6", "base", 0),
    ]
    assert re.search(r"lr=2e-2 +100\.0% +\[.* yes +\+100\.0", sweeps("report", "out").stdout)
    assert re.search(r"\| lr=2e-2 .*\| 100\.0% \|", sweeps("report", "out", "--format", "md").stdout)


@pytest.mark.slow
def test_export_copies_the_best_adapter_and_overwrites_nothing(done, tiny):
    assert "Exported lr=2e-2, seed 0 of 2 seeds" in sweeps("export", "out", "best", "mine").stderr
    first = Adapter(done.folder / "mine")
    first.check_fits(tiny)
    digest = first.digest
    again = sweeps("export", "out", "lr=1e-6", "mine")
    assert (again.exit_code, Adapter(done.folder / "mine").digest) == (2, digest)
    assert "nothing to export" in sweeps("export", "out", "base", "other").stderr
    assert "no finished seed 7" in sweeps("export", "out", "lr=1e-6", "other", "--seed", "7").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "name an experiment"),
        (["run", "experiment=tiny", "trainer.rnak=1"], "Did you mean trainer.rank?"),
        (["report", "nowhere"], "nowhere holds no results"),
        (["status", "train.jsonl"], "is a file, not a results folder"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(project, arguments, message):
    result = sweeps(*arguments)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert result.stderr.startswith("error: ")
    assert message in result.stderr


def test_a_name_stays_text_in_markdown_and_in_the_terminal(project):
    name = "[red]a|b<i>\x1b[2J"
    project.write_experiment("odd", defaults=["tiny", "_self_"], candidates={name: {"trainer.epochs": 1}})
    project.compute_here("experiment=odd")
    assert r"[red]a|b<i>\x1b[2J" in sweeps("report", "out").stdout
    assert r"| \[red\]a\|b\<i\>\\x1b\[2J" in sweeps("report", "out", "--format", "md").stdout


@pytest.mark.slow
def test_a_damaged_score_file_is_left_out_and_named(done):
    next(done.folder.glob("out/units/judge/base*/*/scores.parquet")).write_bytes(b"cut")
    report = json.loads(sweeps("report", "out", "--format", "json").stdout)
    assert re.match(r"base lacks its scores: .*scores\.parquet is missing or does not match", report["lacking"][0])


@pytest.mark.parametrize("arguments", [["--help"], ["status", "out"], ["report", "out"]])
@pytest.mark.slow
def test_reading_results_loads_no_heavy_library_and_no_plug_in(done, arguments):
    result = done.sweeps(*arguments, python=["-X", "importtime"])
    loaded = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert (result.returncode, "typer" in loaded) == (0, True)
    assert not loaded & {"torch", "ray", "transformers", "hydra", "trainers", "evaluators"}


@pytest.mark.slow
def test_an_export_reads_the_tokenizer_with_no_torch_and_no_plug_in(done):
    result = done.sweeps("export", "out", "best", "mine", python=["-X", "importtime"])
    loaded = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert json.loads((done.folder / "mine/inference.json").read_text())["stop_token_ids"]
    assert loaded & {"tokenizers", "torch", "ray", "hydra", "trainers", "evaluators"} == {"tokenizers"}
