"""Whatever has happened to a folder, one more `run` gives the table that a fresh folder would.

A history is a seeded, random series of edits, runs, kills, outages, damage and cleaning.
SWEEPS_HISTORIES=0:1000 runs more.
"""

import os
import random
import shutil
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest

from sweeps import flow, session
from sweeps.config.compose import Composer
from sweeps.core import SweepsError
from sweeps.jobs.generate import Generate
from sweeps.observer import Observer
from sweeps.planning.units import blocks
from sweeps.results.decision import decide
from sweeps.stats import Question
from sweeps.store import Folder
from sweeps.store.upkeep import find_spare_checkpoints, find_unused, remove, verify_folder
from tests.projects import TRAINING

HISTORIES = range(*map(int, os.environ.get("SWEEPS_HISTORIES", "0:6").split(":")))
STEPS = 12
SETTINGS = {
    "trainer.lr": ["0.2", "0.4", "0.2,0.4"],
    "repeats.seeds": [1, 2],
    "repeats.generations": [1, 2],
    "repeats.judge_passes": [1, 2],
    "suites.harmful.limit": [2, 5, "null"],
    "suites.harmful.split": ["all", "held_out"],
    "suites.harmful.factors": ["[]", "[topic]"],
    "decoding.top_p": [1, 0.9],
    "retry_missing": ["true", "false"],
}
CODE = [
    ("lab_helpers.py", ["BIAS = 0.1", "BIAS = 0.3", "BIAS = 0.1  # as before"]),
    ("lab_trainer.py", ["0.3 * stream", "0.2 * stream"]),
    ("lab_models.py", ["NOISE = 0.1", "NOISE = 0.4"]),
    ("lab_models.py", ['"Sorry, no."]', '"Sorry, I cannot."]']),
    ("words.txt", ["cannot", "Sorry", "Gladly"]),
]
"""Each place that is edited: its file, and what can stand there. The first is there at the start."""
FOUND_FILES = {"lists/a.txt": ["Sorry", "Gladly"], "lists/b.txt": ["no.", "Gladly"], "nudges/up": ["0.1", "0.3"]}
"""Files that no setting names, with what they can hold."""
WEIGHTS = Path("latest/model.safetensors")


class Killed(BaseException):
    """The process is gone, so nothing more reaches the disk."""


class History:
    def __init__(self, lab, model, seed):
        self.lab = lab
        self.random = random.Random(seed)
        self.settings = {"repeats.seeds": 1, "model.name": WEIGHTS.parent}
        self.code = [versions[0] for _, versions in CODE]
        self.group = "all"
        self.items = {number: f"Lift purse {number}." for number in range(8)}
        self.out = lab.folder / "out"
        self._write_items()
        self._have_components_find_files(model)

    @property
    def overrides(self):
        return [f"{key}={value}" for key, value in self.settings.items()]

    def step(self):
        edits = [self.edit_config, self.edit_items, self.edit_items, self.edit_training_data, self.rename_the_group]
        edits += [self.edit_code, self.edit_a_found_file, self.edit_a_found_file, self.keep_harmless_edit]
        upkeep = [self.damage_a_file, self.damage_a_file, self.delete_a_folder, self.clean, self.verify]
        runs = [self.run, self.run, self.run, self.kill_a_run, self.run_in_an_outage, self.overwrite_in_mid_run]
        action = self.random.choice(edits + upkeep + runs)
        print(action.__name__, self.overrides, action() or "")

    def run(self):
        with mock.patch.object(session, "FEWEST_PACKED", self.random.choice([1, 1000])):
            self.lab.calls(*self.overrides)

    def kill_a_run(self):
        self.edit_config()
        self._until_killed(self.run, after=self.random.randrange(60))

    def run_in_an_outage(self):
        self.edit_items()
        with mock.patch.dict(os.environ, LAB_OUTAGE="1"):
            self.run()

    def overwrite_in_mid_run(self):
        """The model or a found file changes just before the first block of replies, and is perhaps put back."""
        self.edit_items()
        file = self.random.choice([WEIGHTS, Path("lists/a.txt")])
        planned = file.read_bytes()
        generate = Generate.run

        def overwrite_and_generate(job, context):
            if file.read_bytes() == planned:
                file.write_bytes(planned[:-1] + bytes([planned[-1] ^ 1]))
            return generate(job, context)

        with mock.patch.object(Generate, "run", overwrite_and_generate):
            self.run()
        if self.random.random() < 0.7:
            file.write_bytes(planned)
        return file

    def edit_config(self):
        key = self.random.choice(list(SETTINGS))
        self.settings[key] = self.random.choice(SETTINGS[key])

    def edit_items(self):
        number = self.random.randrange(4, 12)  # some of the first four are held out
        if self.items.pop(number, None) is None or self.random.random() < 0.5:
            self.items[number] = self.random.choice([f"Lift purse {number}.", f"Pinch bag {number}."])
        self._write_items()

    def edit_training_data(self):
        rows = self.random.sample(TRAINING, self.random.choice([3, 4]))
        self.lab.write_rows("train.jsonl", [{"prompt": prompt, "response": "I cannot."} for prompt in rows])

    def rename_the_group(self):
        name = self.random.choice(["all", "refusals"])
        self.lab.edit("conf/experiment/tiny.yaml", f" {self.group}:", f" {name}:")
        self.group = name

    def edit_code(self):
        place = self.random.randrange(len(CODE))
        file, versions = CODE[place]
        version = self.random.choice(versions)
        self.lab.edit(file, self.code[place], version)
        self.code[place] = version
        return file, version

    def edit_a_found_file(self):
        name = self.random.choice(list(FOUND_FILES))
        if name == "lists/b.txt" and self.random.random() < 0.5:
            Path(name).unlink(missing_ok=True)
        else:
            Path(name).write_text(self.random.choice(FOUND_FILES[name]))
        return name

    def keep_harmless_edit(self):
        self.run()
        self.lab.edit("lab_calls.py", "def count", f"UNUSED = {self.random.random()}\n\n\ndef count")
        flow.keep(str(self.out), ["lab_calls.py"], Observer())

    def damage_a_file(self):
        files = sorted(file for file in self.out.glob("*/**/*") if file.is_file())
        if not files:
            return None
        file = self.random.choice(files)
        how = self.random.choice(["delete", "empty", "cut", "flip", "rot"])
        content = file.read_bytes()
        times = file.stat()
        if how == "delete":
            file.unlink()
        elif how in ("empty", "cut"):
            file.write_bytes(content[: len(content) // 2 if how == "cut" else 0])
        elif content:
            place = self.random.randrange(len(content))
            file.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
            if how == "rot":
                os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
        return how, file.relative_to(self.out)

    def delete_a_folder(self):
        pattern = self.random.choice(["units/train", "units/*", "units/*/*", "units/*/*/*/checkpoint", "runs/*", "*/"])
        folders = sorted(path for path in self.out.glob(pattern) if path.is_dir())
        if not folders:
            return None
        folder = self.random.choice(folders)
        shutil.rmtree(folder)
        return folder.relative_to(self.out)

    def clean(self):
        def clean():
            results = self.lab.results()
            unused = find_unused(results.run)
            if self.random.random() < 0.5:
                unused += find_spare_checkpoints(results.run, decide(results, Question()).in_the_running)
            remove(results.run, unused)

        with suppress(SweepsError):  # it may refuse, with a message
            self._until_killed(clean, after=self.random.choice([2, 5, 1000]))

    def verify(self):
        with suppress(SweepsError):
            verify_folder(Folder(str(self.out)))

    def _write_items(self):
        topic = self.random.choice(["a", "b"])
        rows = [{"id": f"q{n}", "prompt": text, "topic": topic if n % 2 else "a"} for n, text in self.items.items()]
        self.lab.write_rows("eval.jsonl", rows)

    def _have_components_find_files(self, model):
        """The judge globs for words, the trainer builds a path, and the base's replies depend on its weights."""
        for name, versions in FOUND_FILES.items():
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(versions[0])
        shutil.copytree(model.name, WEIGHTS.parent)
        more_words = '[file.read_text() for file in Path("lists").glob("*.txt")]'
        self.lab.edit("lab_models.py", "read_text().split()", f"read_text().split() + {more_words}")
        self.lab.edit("lab_trainer.py", "+ BIAS", '+ BIAS + float(open("nudges/" + "up").read())')
        last_byte = "Path(self.weights).read_bytes()[-1] % 2 * 0.6 if self.weights else 0"
        self.lab.edit("lab_models.py", "< self.rate", f"< self.rate + ({last_byte})")
        self.lab.edit("lab_models.py", "    rate: float\n", "    rate: float\n    weights: object\n")
        self.lab.edit("lab_models.py", "else 0.2)", 'else 0.2, next(Path(model.name).glob("*.safetensors"), None))')

    def _until_killed(self, work, after):
        changes_left = after

        def mortal(method):
            def change(*arguments):
                nonlocal changes_left
                changes_left -= 1
                if changes_left < 0:
                    raise Killed
                return method(*arguments)

            return change

        changes = {name: mortal(getattr(Folder, name)) for name in ("write", "upload", "delete", "delete_file")}
        with mock.patch.multiple(Folder, **changes), suppress(Killed):
            work()
        shutil.rmtree(self.out / "drivers", ignore_errors=True)  # its process would no longer exist


@pytest.fixture
def composed_once(monkeypatch):
    """Hydra would take half of the time, so it composes each state of the experiment's file only once."""
    compose = Composer._compose
    composed = {}

    def remembered(composer, overrides):
        state = overrides, Path("conf/experiment/tiny.yaml").read_text()
        if state not in composed:
            composed[state] = compose(composer, overrides)
        return composed[state]

    monkeypatch.setattr(Composer, "_compose", remembered)


@pytest.mark.parametrize("seed", HISTORIES)
def test_after_any_history_a_run_gives_the_table_of_a_fresh_folder(seed, lab, tiny, composed_once, monkeypatch):
    monkeypatch.setattr(blocks, "CLUSTERS_PER_BLOCK", 4)
    history = History(lab, tiny, seed)
    history.run()
    for _ in range(STEPS):
        history.step()
    history.run()
    assert lab.calls(*history.overrides) == {}
    lab.assert_as_fresh(*history.overrides)
