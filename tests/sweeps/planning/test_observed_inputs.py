"""A unit depends on what its components really read and ran, however they came by it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from sweeps.jobs.generate import Generate
from tests.lab import forget_lab_modules

JUDGE = """
import glob, importlib, subprocess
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


@pytest.mark.parametrize(
    ("read", "where", "above"),
    [
        (f'Path("{WORDS}").read_text()', "", ""),
        ('" ".join(Path(file).read_text() for file in glob.glob(self.where))', "lists/en/*.txt", ""),
        ('(Path(__file__).parent / "lists" / self.where / "words.txt").read_text()', "en", ""),
        ('Path(self.where, "en", "words.txt").read_text()', "lists", ""),
        ('Path(self.where, "en", "words.txt").read_text()', "linked", ""),
        ("AT_IMPORT", "", f"AT_IMPORT = {BY_PARTS}.read_text()"),
        ("remembered()", "", f"remembered = cache(lambda: {BY_PARTS}.read_text())"),
        (f'subprocess.check_output(["cat", {BY_PARTS}], text=True)', "", ""),
    ],
    ids=["in the code", "glob", "by name", "beside a format.json", "linked", "at import", "cached", "by a child"],
)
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
