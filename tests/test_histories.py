"""Whatever has happened to a folder, one more `run` gives the table that a fresh folder would.

A history is a seeded, random series of edits, runs, kills, damage and cleaning. SWEEPS_HISTORIES=0:1000 runs more.
"""

import os
import random
import shutil
from contextlib import suppress
from unittest import mock

import pytest

from sweeps import flow
from sweeps.core import SweepsError
from sweeps.observer import Observer
from sweeps.planning.units import blocks
from sweeps.results.export import decide
from sweeps.stats import Question
from sweeps.store import Folder
from sweeps.store.upkeep import find_spare_checkpoints, find_unused, remove, verify_folder
from tests.projects import TRAINING

HISTORIES = range(*map(int, os.environ.get("SWEEPS_HISTORIES", "0:6").split(":")))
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
CODE = {
    "lab_helpers.py": ["BIAS = 0.1", "BIAS = 0.3", "BIAS = 0.1  # as before"],
    "lab_trainer.py": ["0.3 * stream", "0.2 * stream"],
    "lab_models.py": ["NOISE = 0.1", "NOISE = 0.4"],
    "./lab_models.py": ['"Sorry, no."]', '"Sorry, I cannot."]'],
    "words.txt": ["cannot", "Sorry", "Gladly"],
}


class Killed(BaseException):
    """The process is gone, so nothing more reaches the disk."""


class History:
    def __init__(self, lab, seed):
        self.lab, self.random = lab, random.Random(seed)
        self.settings, self.code = {"repeats.seeds": 1}, {name: versions[0] for name, versions in CODE.items()}
        self.items = {n: f"Lift purse {n}." for n in range(8)}
        self.out = lab.folder / "out"
        self._write_items()

    @property
    def overrides(self):
        return [f"{key}={value}" for key, value in self.settings.items()]

    def step(self):
        edits = [self.edit_config, self.edit_items, self.edit_training_data, self.edit_code, self.keep_harmless_edit]
        upkeep = [self.damage_a_file, self.damage_a_file, self.delete_a_folder, self.clean, self.verify]
        action = self.random.choice([*edits, self.edit_items, *upkeep, self.run, self.run, self.run, self.kill_a_run])
        print(action.__name__, self.overrides, action() or "")

    def run(self):
        self.lab.calls(*self.overrides)

    def kill_a_run(self):
        self._until_killed(self.run, after=self.random.randrange(40))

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

    def edit_code(self):
        name = self.random.choice(list(CODE))
        self.lab.edit(name, self.code[name], new := self.random.choice(CODE[name]))
        self.code[name] = new
        return name, new

    def keep_harmless_edit(self):
        self.run()
        self.lab.edit("lab_calls.py", "def count", f"UNUSED = {self.random.random()}\n\n\ndef count")
        flow.keep(str(self.out), ["lab_calls.py"], Observer())

    def damage_a_file(self):
        if not (files := sorted(file for file in self.out.glob("*/**/*") if file.is_file())):
            return None
        file, how = self.random.choice(files), self.random.choice(["delete", "empty", "cut", "flip", "rot"])
        content, times = file.read_bytes(), file.stat()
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
        if folders := sorted(path for path in self.out.glob(pattern) if path.is_dir()):
            shutil.rmtree(folder := self.random.choice(folders))
            return folder.relative_to(self.out)
        return None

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

    def _until_killed(self, work, after):
        left = [after]

        def mortal(method):
            def change(*arguments):
                left[0] -= 1
                if left[0] < 0:
                    raise Killed
                return method(*arguments)

            return change

        changes = {name: mortal(getattr(Folder, name)) for name in ("write", "upload", "delete")}
        with mock.patch.multiple(Folder, **changes), suppress(Killed):
            work()
        shutil.rmtree(self.out / "drivers", ignore_errors=True)  # its process would no longer exist


@pytest.mark.parametrize("seed", HISTORIES)
def test_after_any_history_a_run_gives_the_table_of_a_fresh_folder(seed, lab, monkeypatch):
    monkeypatch.setattr(blocks, "CLUSTERS_PER_BLOCK", 4)
    history = History(lab, seed)
    history.run()
    for _ in range(10):
        history.step()
    history.run()
    assert lab.calls(*history.overrides) == {}
    lab.assert_as_fresh(*history.overrides)
