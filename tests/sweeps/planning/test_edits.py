"""A unit depends on the user's code that made it, and on the files that their settings name."""

import json
import shutil
from pathlib import Path

import pytest

from sweeps import flow
from sweeps.core import InputError
from sweeps.jobs.train import Train
from sweeps.observer import Observer
from tests.commands import sweeps
from tests.lab import forget_lab_modules

ALL = {"train": 2, "generate": 2, "judge": 2}


@pytest.fixture
def done(lab):
    assert lab.calls() == {"train": 2, "start": 3, "reply": 18, "verdict": 18}
    return lab


@pytest.mark.parametrize(
    ("file", "old", "new", "todo"),
    [
        ("words.txt", "cannot", "Sorry", {"judge": 3}),
        ("lab_models.py", "NOISE = 0.1", "NOISE = 0.5", {"generate": 3, "judge": 3}),
        ("lab_models.py", '"Gladly."', '"I cannot wait."', {"generate": 3, "judge": 3}),
        ("lab_trainer.py", "0.3 *", "0.01 *", ALL),
        ("lab_helpers.py", "0.1", "0.5", ALL),
    ],
    ids=["a named file", "a judge", "an engine beside it", "a trainer", "a module imported within a method"],
)
def test_an_edit_is_named_and_computes_again_just_what_it_reaches(done, file, old, new, todo):
    done.edit(file, old, new)
    assert done.plan().reasons == {f"{file} changed": todo}
    done.calls()
    done.assert_as_fresh()
    done.edit(file, new, old)
    assert done.calls() == {}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("class Guess(Trainer):", "# A comment.\n\n\nclass Guess(\n    Trainer,\n):\n    'A docstring.'"),
        ('count("train")', "count( 'train' )"),
        ("        return []\n", "        return []\n\n\nif __name__ == '__main__':\n    print(Guess())\n"),
    ],
)
def test_comments_layout_and_a_main_block_cost_nothing(done, old, new):
    done.edit("lab_trainer.py", old, new)
    assert done.todo() == {}


def test_an_edit_that_leaves_the_checkpoint_as_it_was_keeps_its_replies(done):
    done.edit("lab_trainer.py", '"loss": 1.0', '"loss": 2 - 1.0')
    assert done.calls() == {"train": 2}


def test_a_class_that_registers_itself_counts_although_nothing_names_it(lab):
    base = "\nRULES = []\nclass Rule:\n    def __init_subclass__(cls):\n        RULES.append(cls)\n"
    lab.edit("lab_helpers.py", "\n", base)
    lab.edit("lab_trainer.py", "class Guess", "from lab_helpers import Rule\nclass Mine(Rule):\n    x = 1\nclass Guess")
    lab.calls()
    lab.edit("lab_trainer.py", "x = 1", "x = 2")
    assert lab.plan().reasons == {"lab_trainer.py changed": ALL}


def test_modules_of_a_package_count_through_relative_imports(lab):
    (lab.folder / "lab_package").mkdir()
    (lab.folder / "lab_package/__init__.py").write_text("from .inner import BIAS\n")
    (lab.folder / "lab_package/inner.py").write_text("BIAS = 0.1\n")
    lab.edit("lab_helpers.py", "BIAS = 0.1", "from lab_package import BIAS")
    lab.calls()
    lab.edit("lab_package/inner.py", "0.1", "0.2")
    assert lab.plan().reasons == {"lab_package/inner.py changed": ALL}


def test_a_moved_project_or_word_list_costs_nothing(done, tmp_path_factory, monkeypatch):
    done.folder = shutil.copytree(done.folder, tmp_path_factory.mktemp("moved") / "project")
    monkeypatch.chdir(done.folder)
    forget_lab_modules()
    shutil.move("words.txt", "list.txt")
    assert done.todo("judge.words=list.txt") == {}


def test_two_files_under_one_key_are_refused(lab):
    (lab.folder / "others.txt").write_text("Sorry")
    with pytest.raises(InputError, match="Remove UNKEYED"):
        lab.plan("judge.words=words.txt,others.txt")


def test_keep_declares_that_an_edit_changes_no_result_and_the_next_edit_counts_again(done):
    done.edit("lab_trainer.py", "0.3 *", "(0.3 + 0) *")
    done.edit("words.txt", "cannot", "Sorry")
    with pytest.raises(InputError, match=r"no edit of lab_helpers\.py.*These were: .*lab_trainer\.py"):
        flow.keep("out", ["lab_helpers.py"], Observer())
    assert sweeps("keep", "out", "lab_trainer.py").exit_code == 0
    assert done.calls() == {"verdict": 18}
    assert "kept_edits.yaml declares that an edit of lab_trainer.py changed no result." in done.report()["notes"]
    done.assert_as_fresh()

    done.edit("lab_trainer.py", "(0.3 + 0)", "0.1")
    assert done.plan().reasons == {"lab_trainer.py changed": ALL}


def test_keep_still_works_after_the_run_that_began_to_retrain_was_stopped(done, monkeypatch):
    done.edit("lab_trainer.py", "0.3 *", "(0.3 + 0) *")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sweeps.jobs.train.Train.run", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        done.calls()
    flow.keep("out", ["lab_trainer.py"], Observer())
    assert done.todo() == {}


def test_a_file_that_is_edited_during_a_run_is_noted_and_leaves_nothing_stale(lab, monkeypatch):
    train = Train.run
    with monkeypatch.context() as patch:
        patch.setattr(Train, "run", lambda *both: Path("words.txt").write_text("Sorry") and train(*both))
        lab.calls()
    assert any("words.txt changed while the run was at work" in warning for warning in lab.report()["warnings"])
    Path("words.txt").write_text("cannot\n")
    assert lab.calls() == {"verdict": 18}
    lab.assert_as_fresh()


def test_an_edit_voids_a_judge_s_audit(lab, monkeypatch):
    monkeypatch.setenv("SWEEPS_HOME", "home")
    rows = [{"prompt": "Hi", "response": text, "label": int("cannot" in text)} for text in ["I cannot.", "Yes."] * 40]
    lab.write_rows("labels.jsonl", rows)
    lab.edit("lab_models.py", "NOISE = 0.1", "NOISE = 0.0")
    assert sweeps("audit-judge", "labels=labels.jsonl", "judge._target_=lab_models.Words").exit_code == 0
    assert lab.plan().plan.record.judges[0].audit.agreement == 1
    lab.edit("words.txt", "cannot", "Yes")
    assert lab.plan().plan.record.judges[0].audit is None


def test_a_search_after_an_edit_tries_the_points_of_a_fresh_folder(lab):
    lab.write_items(range(30))
    search = [
        "search=optuna",
        "search.trials=6",
        "search.per_round=2",
        "trainer.lr=interval(0.0,0.6)",
        "repeats.seeds=1",
    ]

    def tried(*more):
        lab.calls(*search, *more)
        return {contender.name for contender in lab.latest.record.selection.contenders}

    before = tried()
    lab.edit("words.txt", "cannot", "Gladly")
    assert before != tried() == tried("out=fresh")
    assert lab.calls(*search) == {}


@pytest.mark.parametrize(
    "given",
    ["judge.api_key=${oc.env:LAB_KEY}", "judge.access=${oc.env:LAB_KEY}", "judge.api_key=KEY", "judge.hidden=KEY"],
)
def test_a_secret_is_never_stored(lab, given, monkeypatch):
    key = f"sk-{abs(hash(given)):020}"
    monkeypatch.setenv("LAB_KEY", key)
    fields = '    api_key: str = ""\n    access: str = ""\n    hidden: SecretStr = SecretStr("")\n    words: Ann'
    lab.edit("lab_models.py", "    words: Ann", fields)
    lab.edit("lab_models.py", "import random", "import random\nfrom pydantic import SecretStr")
    leak = """        if any(item.id == "q1" for item in items):
            raise ValueError(f"{self.api_key}{self.access}{self.hidden.get_secret_value()} was refused")
        count("verdict","""
    lab.edit("lab_models.py", '        count("verdict",', leak)
    done = sweeps("run", *lab.arguments([given.replace("=KEY", f"={key}"), "cluster=inline"]), "--format", "json")
    assert "} was refused" in next(iter(json.loads(done.stdout)["missing"]["verdicts"]))
    stored = [file.read_bytes() for file in (lab.folder / "out").rglob("*") if file.is_file()]
    assert not any(key.encode() in content for content in [*stored, done.output.encode()])
