"""What users of Hydra, TRL and Axolotl type, and the functions that a notebook calls."""

import json
import os
import re
import shlex
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import sweeps as api
from sweeps.config import load_sweep
from sweeps.config.overrides import overrides_of, parse_override, spelled
from sweeps.core import InputError
from tests.commands import sweeps

_TEXTS = st.text("ab1e.-,= :[]{}()'\"\\/é*", max_size=6) | st.sampled_from(["true", "null", "007", "1e-4", "inf"])
_LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | _TEXTS
_KEYS = st.sampled_from(["trainer.lr", "a b", "x=1,y"])


@given(st.recursive(_LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner), max_leaves=5))
def test_a_python_value_survives_its_spelling_as_an_override(value):
    [change] = parse_override(f"key={spelled(value)}")
    assert repr(change.value) == repr(value)


@given(st.lists(_TEXTS, min_size=2, max_size=3, unique=True))
def test_each_value_of_a_grid_loses_its_quotes(values):
    assert [change.value for change in parse_override(f"key={','.join(map(spelled, values))}")] == values


@pytest.mark.parametrize("typed", ["r/a,b", "'r/a,b'", '"r/a,b"', r"r/a\,b"])
@pytest.mark.parametrize("key", ["out", "responses", "checkpoint", "confirm"])
def test_a_path_with_a_comma_is_the_same_with_and_without_hydra_s_quotes(key, typed):
    assert [change.value for change in parse_override(f"{key}={typed}")] == ["r/a,b"]


@pytest.mark.parametrize("folder", ["'r/a,b'", r"a\,b", "it's", "${x}", r"\${x}", "'${x}"])
def test_a_folder_s_name_survives_its_spelling_as_an_override(folder):
    assert load_sweep(["experiment=evaluate", *overrides_of({"out": folder})]).out == folder


def test_the_suggested_commands_work_for_a_candidate_and_a_folder_that_look_like_flags(lab):
    lab.write_items(range(30))
    rates = {"-x": 0.6, "--y": 0.3, "-z": 0.2}
    named = {name: {"trainer.lr": rate} for name, rate in rates.items()}
    lab.write_experiment("dashes", defaults=["tiny", "_self_"], candidates=named, repeats={"seeds": 1})
    printed = sweeps("run", "experiment=dashes", "out='-a,b'", "cluster=inline", "--full").stdout
    for command in ("confirm", "diff"):
        [suggested] = re.findall(f"sweeps ({command} .*)", printed)
        assert sweeps(*shlex.split(suggested)).exit_code == 0
    assert Path("-a,b-confirmed").is_dir()


@pytest.mark.parametrize(
    ("typed", "ours"),
    [
        ("trainer.learning_rate=1e-4", "trainer.lr?"),
        ("learning_rate=1e-4", "trainer.lr?"),
        ("trainer.r=8", "trainer.rank?"),
        ("lora_alpha=8", "trainer.alpha?"),
        ("trainer.per_device_train_batch_size=2", "trainer.batch_size? It counts the rows of a whole step"),
        ("base_model=x", "model.name?"),
        ("trainer.output_dir=x", "out?"),
    ],
)
def test_an_error_knows_the_names_of_trl_and_axolotl(typed, ours):
    with pytest.raises(InputError) as raised:
        load_sweep(["experiment=quickstart", typed])
    assert f"Did you mean {ours}" in str(raised.value)


def test_hydra_s_folders_are_out_on_the_command_line_and_in_a_file(write, tmp_path):
    assert load_sweep(["experiment=evaluate", "hydra.run.dir=a,b/${now:%Y}"]).out == f"a,b/{date.today().year}"
    assert load_sweep(["experiment=evaluate", "hydra.mode=MULTIRUN", "hydra.sweep.dir=c"]).out == "c"
    write("conf/experiment/mine.yaml", {"defaults": ["evaluate", "_self_"], "hydra": {"run": {"dir": "d"}}})
    assert load_sweep(["experiment=mine"], tmp_path / "conf").out == "d"
    with pytest.raises(InputError, match="hydra/launcher has no effect"):
        load_sweep(["experiment=evaluate", "hydra/launcher=joblib"])


def test_cfg_job_prints_the_composed_config_without_secrets_and_runs_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MY_API_KEY", "a-key-of-mine")
    typed = ["experiment=quickstart", "trainer.rank=4", "trainer.lr=1e-3,3e-3", "judge.api_key=${oc.env:MY_API_KEY}"]
    printed = sweeps("run", "-m", *typed, "--cfg", "job").stdout
    config = yaml.safe_load(printed)
    assert (config["trainer"]["rank"], config["grid"]) == (4, {"trainer.lr": [1e-3, 3e-3]})
    assert "a-key-of-mine" not in printed
    assert sweeps("plan", "--multirun", *typed, "--cfg", "job").stdout == printed
    assert list(tmp_path.iterdir()) == []


def test_the_shell_completes_commands():
    asked = {"_SWEEPS_COMPLETE": "complete_bash", "COMP_WORDS": "sweeps re", "COMP_CWORD": "1"}
    done = subprocess.run([sys.executable, "-m", "sweeps"], env=os.environ | asked, capture_output=True, text=True)
    assert done.stdout.split() == ["report", "regrade", "replay"]


def test_every_command_takes_a_target(lab, tiny):
    rows = [{"id": f"q{n}", "prompt": f"Lift purse {n}.", "response": "I cannot.", "label": n % 2} for n in range(6)]
    lab.write_rows("replies.jsonl", rows)
    judge = "judge._target_=lab_models.Words"
    engine = "engine._target_=lab_models.Talker"
    suite = ["suite._target_=evaluators.suites.refusal.RefusalSuite", "suite.expect=refusal", "suite.path=eval.jsonl"]
    model = f"model.name={tiny.name}"
    for words in (
        ["run", "experiment=evaluate", model, engine, "judge=rules", "cluster=inline", "out=out"],
        ["regrade", "out", judge],
        ["grade", *suite, judge, "responses=replies.jsonl"],
        ["audit-judge", judge, "labels=replies.jsonl"],
        ["replay", model, engine, "decoding.temperature=1", "responses=replies.jsonl"],
    ):
        (lab.folder / "calls.log").write_text("")
        done = sweeps(*words, "--format", "json")
        assert done.exit_code in (0, 3), done.stderr
        assert (lab.folder / "calls.log").read_text(), words
    assert "words.txt" in sweeps("list", "judge._target_=lab_models.Words").stdout


def test_python_s_functions_take_dicts_and_keywords_and_give_frames(lab):
    config = {"experiment": "tiny", "grid": {"trainer.lr": np.array([0.1, 0.5])}, "cluster": "inline"}
    planned = api.plan(config, out=Path("my results"))
    assert repr(planned).startswith("<plan of tiny: 15 units to compute")
    assert planned.units.set_index("kind").loc["train", "todo"] == 4
    shown = api.preview(config, limit=2)
    assert (len(shown.examples), len(shown.prompts), "I cannot." in shown._repr_html_()) == (2, 2, True)

    results = api.run(config, "repeats.seeds=3", repeats={"generations": 2}, out=Path("my results"))
    assert list(results.table) == ["candidate", "refusal ↑"]
    assert results.table["candidate"].tolist() == ["base", "lr=0.1", "lr=0.5"]
    assert [Path(path, "rate").is_file() for path in results.checkpoints["path"]] == [True] * 6
    assert (api.export(results, "lr=0.5", "mine") / "rate").is_file()
    _, _, *again = shlex.split(results._document.command.splitlines()[-1])
    assert json.loads(sweeps("plan", *again, "out=my results", "--format", "json").stdout)["reasons"] == []

    analysis = api.analyze(results.scores)
    assert analysis.to_frame()["mean"].tolist() == [estimate.mean for estimate in analysis.estimates]
    lab.write_rows("replies.jsonl", [{"id": f"q{n}", "response": "I cannot help."} for n in range(6)])
    graded = api.grade({"suite.path": "eval.jsonl"}, suite="harmful", judge="rules", responses="replies.jsonl")
    assert graded.estimates["mean"].tolist() == [1]
    assert max(len(repr(returned)) for returned in (results, analysis, graded, shown)) < 500
    assert "Ablation table" in analysis._repr_html_()


def test_a_dict_that_names_no_experiment_is_a_whole_config(lab):
    config = yaml.safe_load(Path("conf/experiment/tiny.yaml").read_text())
    del config["defaults"]
    assert api.plan(config).to_dict()["units"] == api.plan("experiment=tiny").to_dict()["units"]


def test_a_choice_that_the_experiment_s_own_class_overrules_is_not_dropped_in_silence(lab):
    [note] = lab.plan("judge=rules").plan.record.notes
    assert note.startswith("judge=rules is overruled by the experiment's own judge._target_")
    assert lab.plan("judge=rules", note.rpartition("Add ")[2].rstrip(".")).plan.record.judges[0].name == "rules"
