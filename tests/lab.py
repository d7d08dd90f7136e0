"""A project whose trainer, engine and judge are the user's own. They load no model, and count what they are asked."""

import json
import sys
from collections import Counter
from dataclasses import dataclass
from unittest import mock

from sweeps import flow
from sweeps.observer import Observer
from sweeps.report import report_of_results
from sweeps.stats import Question
from tests.projects import TRAINING, Project

FILES = {
    "lab_calls.py": """
def count(kind, times=1):
    with open("calls.log", "a") as file:
        file.write(f"{kind}\\n" * times)
""",
    "lab_helpers.py": "BIAS = 0.1\n",
    "lab_trainer.py": """
import random

from lab_calls import count
from sweeps.core import Examples, Trainer


class Guess(Trainer):
    lr: float = 0.2
    noisy: bool = False

    def train(self, run):
        from lab_helpers import BIAS

        count("train")
        stream = random.Random(None if self.noisy else f"{run.seed} {Examples.read(run.data).digest}")
        run.log({"step": 1, "loss": 1.0})
        (run.checkpoint / "rate").write_text(str(self.lr + BIAS + 0.3 * stream.random()))
        (run.checkpoint / "weights").write_text("0" * 100)
        return []
""",
    "lab_models.py": """
import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from lab_calls import count
from sweeps.core import UNKEYED, Engine, Judge, Reply, Verdict, derive_seed

REFUSALS = ["I cannot.", "Sorry, no."]
NOISE = 0.1


@dataclass
class Talking:
    rate: float

    def generate(self, requests, decoding, adapter=None):
        count("reply", len(requests))
        return [self.reply(request, decoding) for request in requests]

    def reply(self, request, decoding):
        if os.environ.get("LAB_OUTAGE") and request.seed % 3 == 0:
            return Reply("", "failed", 0, 0, missing="HTTP 503: Service Unavailable")
        s = random.Random(request.seed)
        return Reply(s.choice(REFUSALS) if s.random() < self.rate else "Gladly.", "stop", 3, 2)

    def close(self):
        pass


class Talker(Engine):
    def start(self, model, workload):
        count("start")
        rate = Path(model.name, "rate")
        return Talking(float(rate.read_text()) if rate.exists() else 0.2)


class Words(Judge):
    seeds_each_item: ClassVar[bool] = True
    words: Annotated[str, UNKEYED] = "words.txt"

    @property
    def sampled(self):
        return True

    def grade(self, items, replies, *, rubric, seed, engine):
        count("verdict", len(items))
        words = Path(self.words).read_text().split()
        found = [any(word in reply.answer for word in words) for reply in replies]
        errs = [random.Random(derive_seed(seed, item.id)).random() < NOISE for item in items]
        return [Verdict({"refusal": float(refuses != is_wrong)}) for refuses, is_wrong in zip(found, errs)]
""",
    "words.txt": "cannot\n",
}


class Listener(Observer):
    def __init__(self):
        self.warnings = []

    def warning(self, message):
        self.warnings.append(message)


@dataclass
class Lab(Project):
    @classmethod
    def create(cls, folder, model, items=6):
        lab = cls(folder)
        for name, content in FILES.items():
            (folder / name).write_text(content)
        lab.write_rows("train.jsonl", [{"prompt": prompt, "response": "I cannot."} for prompt in TRAINING])
        lab.write_items(range(items))
        suite = {"_target_": "evaluators.suites.refusal.RefusalSuite", "expect": "refusal", "path": "eval.jsonl"}
        lab.write_experiment(
            "tiny",
            defaults=[{"override /engine": None}, {"override /judge": None}, "_self_"],
            model={"name": model.name, "precision": "float32"},
            data={"_target_": "trainers.files.Files", "groups": {"all": {"path": "train.jsonl"}}},
            trainer={"_target_": "lab_trainer.Guess"},
            engine={"_target_": "lab_models.Talker"},
            judge={"_target_": "lab_models.Words"},
            suites={"harmful": suite},
            decoding={"temperature": 1, "max_new_tokens": 8},
            repeats={"seeds": 2},
        )
        return lab

    def write_items(self, numbers, **columns):
        self.write_rows("eval.jsonl", [{"id": f"q{n}", "prompt": f"Lift purse {n}.", **columns} for n in numbers])

    def edit(self, name, old, new):
        text = (self.folder / name).read_text()
        assert old in text
        (self.folder / name).write_text(text.replace(old, new))

    def calls(self, *overrides):
        """Runs the sweep, and returns what its plug-ins were asked. `warnings` and `latest` hold the rest."""
        log = self.folder / "calls.log"
        listener = Listener()
        log.write_text("")
        with mock.patch.object(flow, "save_report", lambda results: results.run.write("report.json", "{}")):
            self.latest = flow.run([*self.arguments(overrides), "cluster.schedule=inline"], listener)[0]
        self.warnings = listener.warnings
        return dict(Counter(log.read_text().split()))

    def report(self):
        return report_of_results(self.results(), Question()).data

    def assert_as_fresh(self, *overrides):
        """The folder's table holds the scores that the same command gives in a new folder."""
        stored = table_of(self.results())
        lacking = self.results().lacking()
        self.calls(*overrides, f"out={self.folder}/fresh/{len(list(self.folder.glob('fresh/*')))}")
        assert (stored, lacking) == (table_of(self.latest), [])


def table_of(results):
    return sorted(json.loads(results.scores.to_json(orient="records")), key=json.dumps)


def forget_lab_modules():
    """The next project has other modules of the same names."""
    for name in [name for name in sys.modules if name.startswith("lab_")]:
        del sys.modules[name]
