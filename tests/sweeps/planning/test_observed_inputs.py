"""A unit depends on what its components really read and ran, however they came by it."""

import py_compile
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from sweeps.jobs.generate import Generate
from tests.lab import forget_lab_modules

JUDGE = """
import glob, importlib, subprocess, tempfile
from functools import cache
from pathlib import Path
from typing import Annotated

from lab_calls import count
from sweeps.core import UNTRACKED, Judge, Verdict

{above}


class Reader(Judge):
    where: str = {where!r}
    notes: Annotated[str, UNTRACKED] = "notes.txt"

    def grade(self, items, replies, *, rubric, seed, engine):
        count("verdict", len(items))
        words = ({read}).split()
        return [Verdict({{"refusal": float(any(word in reply.answer for word in words))}}) for reply in replies]
"""
READER = "judge._target_=lab_reader.Reader"
WORDS = "lists/en/words.txt"
BY_PARTS = 'Path("lists", "en", "words" + ".txt")'


def write_reader(read, where="", above=""):
    Path("lab_reader.py").write_text(JUDGE.format(read=read, where=where, above=above))
    Path(WORDS).parent.mkdir(parents=True)
    Path(WORDS).write_text("cannot")


WAYS_TO_READ = {
    "in the code": (f'Path("{WORDS}").read_text()', "", ""),
    "glob": ('" ".join(Path(file).read_text() for file in glob.glob(self.where))', "lists/en/*.txt", ""),
    "by name": ('(Path(__file__).parent / "lists" / self.where / "words.txt").read_text()', "en", ""),
    "beside a format.json": ('Path(self.where, "en", "words.txt").read_text()', "lists", ""),
    "linked": ('Path(self.where, "en", "words.txt").read_text()', "linked", ""),
    "at import": ("AT_IMPORT", "", f"AT_IMPORT = {BY_PARTS}.read_text()"),
    "cached": ("remembered()", "", f"remembered = cache(lambda: {BY_PARTS}.read_text())"),
    "cached by a library": (
        'TEMPLATES.get_template("words" + ".txt").render()',
        "",
        'import jinja2; TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader("lists/en"))',
    ),
    "by a child": (f'subprocess.check_output(["cat", {BY_PARTS}], text=True)', "", ""),
    "natively": (f'pyarrow.OSFile("{WORDS}").read().decode()', "", "import pyarrow"),
    "for update": ('open(self.where, "r+").read()', WORDS, ""),
    "beside a temporary file": (f'tempfile.NamedTemporaryFile(dir=".").close() or {BY_PARTS}.read_text()', "", ""),
    "in a named folder that it writes to": (f'Path("lists/seen").touch() or {BY_PARTS}.read_text()', "lists", ""),
}
"""The expression that gives the words, the value of the setting `where`, and a statement above the class."""


@pytest.mark.parametrize(("read", "where", "above"), WAYS_TO_READ.values(), ids=WAYS_TO_READ)
def test_an_edit_of_a_file_that_a_judge_finds_by_itself_is_noticed(lab, read, where, above):
    write_reader(read, where, above)
    Path("lists/format.json").write_text('{"format": 1}')
    Path("linked").mkdir()
    Path("linked/en").symlink_to("../lists/en")
    lab.calls(READER)
    assert lab.calls(READER) == {}
    Path(WORDS).write_text("Gladly")
    assert lab.calls(READER) == {"verdict": 18}
    forget_lab_modules()
    lab.assert_as_fresh(READER)
    Path(WORDS).write_text("cannot")
    assert lab.calls(READER) == {}


def test_a_file_that_is_added_to_a_listed_folder_is_noticed(lab):
    write_reader('" ".join(file.read_text() for file in Path("lists", "en").iterdir())')
    lab.calls(READER)
    Path("lists/en/more.txt").write_text("Gladly")
    assert lab.calls(READER) == {"verdict": 18}
    assert set(lab.latest.scores["value"]) != {0}


def test_verdicts_that_are_copied_after_an_edit_in_mid_run_do_not_pass_for_new_ones(lab, monkeypatch):
    write_reader(f"{BY_PARTS}.read_text()")
    lab.calls(READER)
    lab.write_items(range(7))
    generate = Generate.run
    with monkeypatch.context() as patch:
        patch.setattr(Generate, "run", lambda *both: Path(WORDS).write_text("Gladly") and generate(*both))
        assert lab.calls(READER)["verdict"] == 3
    assert lab.calls(READER) == {"verdict": 21}
    lab.assert_as_fresh(READER)


def test_what_an_engine_reads_for_its_first_reply_counts_for_all_its_units(lab):
    lab.write_items(range(130))
    Path("said").write_text("Gladly.")
    lab.edit("lab_models.py", 'else "Gladly."', "else self.said")
    lab.edit(
        "lab_models.py",
        "    rate: float\n",
        '    rate: float\n    said = cached_property(lambda _: open("said").read())\n',
    )
    lab.edit("lab_models.py", "import os", "from functools import cached_property\nimport os")
    lab.calls("trainer=null")
    Path("said").write_text("I cannot.")
    assert lab.calls("trainer=null")["reply"] == 130


def test_the_weights_beside_a_config_that_was_read_count(lab):
    write_reader('Path("lists", "en", "config" + ".json").read_text()')
    Path("lists/en/config.json").write_text("{}")
    Path("lists/en/model.safetensors").write_text("first")
    lab.calls(READER)
    Path("lists/en/model.safetensors").write_text("second")
    assert lab.calls(READER) == {"verdict": 18}


def test_a_link_that_is_pointed_elsewhere_is_noticed(lab):
    write_reader('Path("current/words.txt").resolve().read_text()')
    Path("current").symlink_to("lists/en")
    lab.calls(READER)
    Path("current").unlink()
    Path("current").symlink_to(".")
    Path("words.txt").write_text("Gladly")
    assert lab.calls(READER) == {"verdict": 18}


def test_a_file_of_the_project_that_is_deleted_is_noticed_on_another_machine_too(lab, monkeypatch):
    write_reader(f'{BY_PARTS}.read_text() if {BY_PARTS}.exists() else ""')
    lab.calls(READER)
    Path(WORDS).unlink()
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert lab.calls(READER) == {"verdict": 18}


@pytest.mark.parametrize(
    "statement",
    [
        'os.makedirs("work"); open("work/scratch", "w").close(); shutil.rmtree("work")',
        'import torch; torch.save([run.seed], "best.pt"); torch.load("best.pt")',
        'sqlite3.connect("log.db").executescript("create table if not exists log(x); insert into log values(1)")',
        'shutil.copytree("copied", run.checkpoint / "code")',
    ],
    ids=["a scratch folder", "torch.save", "a database", "a copy of stale bytecode"],
)
def test_what_a_trainer_does_with_its_own_files_never_makes_it_train_again(lab, statement):
    Path("copied").mkdir()
    Path("copied/plots.py").write_text("x = 1")
    py_compile.compile("copied/plots.py")
    Path("copied/plots.py").write_text("x = 2")
    lab.edit("lab_trainer.py", "run.log(", f"import os, shutil, sqlite3; {statement}; run.log(")
    assert lab.calls()["train"] == 2
    assert lab.latest.lacking() == []
    assert lab.calls() == {}


def test_two_components_of_one_class_keep_their_files_apart(lab):
    with Path("lab_models.py").open("a") as module:
        module.write("\n\nclass Both(Words):\n    first: Words\n    second: Words\n")
    Path("others.txt").write_text("Sorry")
    both = ["judge._target_=lab_models.Both", "judge.second.words=others.txt"]
    both += [f"judge.{name}._target_=lab_models.Words" for name in ("first", "second")]
    lab.calls(*both)
    assert lab.calls(*both) == {}
    Path("others.txt").write_text("no")
    assert lab.calls(*both) == {"verdict": 18}


def test_what_a_notebook_s_trainer_adds_to_a_list_is_no_edit(lab, monkeypatch):
    monkeypatch.syspath_prepend(lab.folder)
    notebook = ModuleType("notebook")
    monkeypatch.setitem(sys.modules, "notebook", notebook)
    cell = Path("lab_trainer.py").read_text().replace("run.log(", "LOSSES.append(1); run.log(") + "LOSSES = []"
    exec(cell, vars(notebook))
    assert lab.calls("trainer._target_=notebook.Guess")["train"] == 2
    assert lab.calls("trainer._target_=notebook.Guess") == {}
    notebook.LOSSES.append("typed")
    assert lab.calls("trainer._target_=notebook.Guess")["train"] == 2


def test_a_module_with_a_computed_name_counts(lab):
    write_reader('importlib.import_module("lab_" + self.where).WORDS', "english")
    Path("lab_english.py").write_text('WORDS = "cannot"')
    lab.calls(READER)
    Path("lab_english.py").write_text('WORDS = "Gladly"')
    assert lab.plan(READER).reasons == {"lab_english.py changed": {"judge": 3}}


@pytest.mark.parametrize(
    ("read", "file"),
    [
        ("Path(self.notes).read_text()", "notes.txt"),
        ('Path(".cache", "seen").read_text()', ".cache/seen"),
        ('Path("made.txt").write_text("cannot") and Path("made.txt").read_text()', "made.txt"),
    ],
    ids=["untracked", "a cache", "written by the unit"],
)
def test_what_is_no_input_costs_nothing(lab, read, file):
    write_reader(read)
    Path(".cache").mkdir()
    Path(file).write_text("cannot")
    lab.calls(READER)
    Path(file).write_text("Gladly")
    assert lab.calls(READER) == {}


def test_keep_holds_for_a_file_that_no_setting_names(lab):
    write_reader(f"{BY_PARTS}.read_text()")
    lab.calls(READER, "cluster=inline")
    Path(WORDS).write_text("cannot\n")
    assert lab.sweeps("keep", "out", WORDS).returncode == 0
    assert lab.calls(READER) == {}


SCRIPT = """
import sys

import sweeps
from sweeps.core import Judge, Verdict

WORDS = []
WORDS.append(sys.argv[1])


class Mine(Judge):
    def grade(self, items, replies, *, rubric, seed, engine):
        return [Verdict({"refusal": float(any(word in reply.answer for word in WORDS))}) for reply in replies]


def mean(word):
    WORDS[:] = [word]
    overrides = ["trainer=null", "cluster=inline", "out=out", "judge._target_=__main__.Mine"]
    return sweeps.run("experiment=tiny", *overrides).scores["value"].mean()


print(*map(mean, [WORDS[0], *sys.argv[2:]]))
"""


@pytest.mark.parametrize("how", [["script.py"], ["-c", SCRIPT]], ids=["a script", "no file, as in a notebook"])
def test_a_class_outside_any_module_counts_with_the_values_that_it_names(lab, how):
    Path("script.py").write_text(SCRIPT)
    command = [sys.executable, *how, "Gladly", "nowhere", "."]
    some, none, every = map(float, subprocess.check_output(command, text=True).split()[-3:])
    assert (none, every) == (0, 1)
    assert some > 0


def test_a_module_that_is_edited_after_its_import_is_never_stored_as_the_new_code(lab):
    lab.plan()
    lab.edit("lab_models.py", "NOISE = 0.1", "NOISE = 0.9")
    lab.calls()
    forget_lab_modules()
    assert lab.calls() == {}
    lab.assert_as_fresh()


@pytest.mark.parametrize("is_put_back_at_once", [False, True])
def test_a_model_that_is_overwritten_in_mid_run_stops_it_and_leaves_no_wrong_score(
    lab, tiny, monkeypatch, is_put_back_at_once
):
    weights = Path(shutil.copytree(tiny.name, "latest"), "model.safetensors")
    planned = weights.read_bytes()
    generate = Generate.run

    def generate_with_other_weights(job, context):
        weights.write_bytes(planned[:-4] + b"oops")
        notes = generate(job, context)
        if is_put_back_at_once:
            weights.write_bytes(planned)
        return notes

    with monkeypatch.context() as patch:
        patch.setattr(Generate, "run", generate_with_other_weights)
        lab.calls("trainer=null", "model.name=latest")
    assert "have changed since the plan" in lab.latest.lacking()[0]
    weights.write_bytes(planned)
    assert lab.calls("trainer=null", "model.name=latest")["reply"] == 6
