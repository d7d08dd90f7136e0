"""Kills at seeded random moments, in real sweeps on two Ray nodes. Prints a JSON line for each sweep.

python -m scripts.bench_faults [KILLS]

It needs what tests/clusters.py needs, but no S3. The exit status is 1 if any table differs from the clean run's, or any
unit was finished twice.
"""

import contextlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sweeps.core import Model
from sweeps.report import report_of_results
from sweeps.stats import Question
from sweeps.store import Attempt, Folder
from tests.clusters import Cluster
from tests.models import write_tiny_llama
from tests.projects import Project

KINDS = ("trial", "engine", "judge", "node", "driver")
_TITLES = {"trial": "ray::ImplicitFunc", "engine": "ray::EngineActor", "judge": "ray::JudgeActor"}
_SWEEP = [
    *("deterministic=true", "engine=transformers", "decoding.temperature=1", "decoding.max_new_tokens=48"),
    *("trainer.lr=2e-2,4e-3", "trainer.epochs=40", "repeats.generations=2", "repeats.judge_passes=2"),
    *("judge=llm", "judge.engine=transformers", "judge.model.name=judge", "judge.model.precision=float32"),
    *("judge.examples=[]", "judge.temperature=2", "judge.engine.resources.gpus=0.5", "engine.resources.gpus=0.5"),
    *("judge.engine.resources.cpus=0.5", "engine.resources.cpus=0.5", "cluster.retries=20", "cluster.save_every_s=0.3"),
]


class Ordeal:
    """One sweep, and the kills that it suffers."""

    def __init__(self, project: Project, cluster: Cluster, arguments: list[str], out: Path) -> None:
        self._project = project
        self._cluster = cluster
        self._out = out
        self._command = ["run", *project.arguments([*arguments, f"out={out}"]), "--format", "json"]
        self._driver = self._start()
        self.messages = ""

    def wait_for_units(self, more: int) -> bool:
        """False if the sweep has ended."""
        goal = len(self.finished()) + more
        while len(self.finished()) < goal and self._driver.poll() is None:
            time.sleep(0.1)
        return self._driver.poll() is None

    def kill(self, kind: str, chance: random.Random) -> bool:
        """False if no process of this kind is there."""
        if kind == "driver":
            self._driver.kill()
            self.messages += self._driver.communicate()[1]
            self._driver = self._start()
        elif kind == "node":
            self._cluster.kill_node(2)
            self._cluster.start_node(2)
        else:
            pids = [*self._cluster.pids(1), *self._cluster.pids(2)]
            of_this_kind = [pid for pid in pids if _TITLES[kind] in _title(pid)]
            if not of_this_kind:
                return False
            with contextlib.suppress(ProcessLookupError):
                os.kill(chance.choice(of_this_kind), signal.SIGKILL)
        return True

    def finished(self) -> list[Path]:
        """A unit's folder, once for each time that it was finished."""
        files = Folder(str(self._out)).files_below("units")
        return [Path(file).parents[1] for file in files if Attempt.at(file)]

    def report(self) -> dict[str, Any]:
        output, messages = self._driver.communicate(timeout=900)
        self.messages += messages
        if self._driver.returncode:
            raise RuntimeError(f"the sweep ended with status {self._driver.returncode}:\n{self.messages}")
        return dict(json.loads(output))

    def _start(self) -> "subprocess.Popen[str]":
        return self._project.start(*self._command, under=self._cluster.on(1), **self._cluster.environment)


def _title(pid: int) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text()
    return ""


def ordeals(
    project: Project, kills: int, seeds: int, kinds: Sequence[str] = KINDS, most_units_between: int = 5
) -> Iterator[dict[str, Any]]:
    """Sweeps in the working folder until so many kills are made. The kind with the fewest so far is next."""
    write_tiny_llama(project.folder / "judge", width=32)
    arguments = [*_SWEEP, f"repeats.seeds={seeds}"]
    chance = random.Random(0)
    made: Counter[str] = Counter()
    most_of_a_kind = math.ceil(kills / len(kinds))
    clean = report_of_results(project.compute_here(*arguments), Question()).data
    with Cluster(s3=False) as cluster:
        cluster.start_node(2)
        while made.total() < kills:
            before = made.copy()
            ordeal = Ordeal(project, cluster, arguments, Path(tempfile.mkdtemp(dir=project.folder)))
            while made.total() < kills and ordeal.wait_for_units(chance.randint(1, most_units_between)):
                time.sleep(chance.uniform(0, 0.5))
                in_turn = sorted(chance.sample(kinds, len(kinds)), key=made.__getitem__)
                for kind in in_turn:
                    if made[kind] < most_of_a_kind and ordeal.kill(kind, chance):
                        made[kind] += 1
                        break
            report = ordeal.report()
            finished = ordeal.finished()
            yield {
                "kills": dict(made - before),
                "retries": ordeal.messages.count("Trying again"),
                "same_table": all(report[part] == clean[part] for part in ("estimates", "comparisons", "health")),
                "units": len(set(finished)),
                "finished_twice": len(finished) - len(set(finished)),
            }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        project = Project.create(Path(folder), Model(name=str(write_tiny_llama(Path(folder, "tiny")))))
        sound = True
        for outcome in ordeals(project, int(sys.argv[1]) if sys.argv[1:] else 50, seeds=5):
            print(json.dumps(outcome), flush=True)
            sound &= outcome["same_table"] and not outcome["finished_twice"]
    sys.exit(not sound)


if __name__ == "__main__":
    main()
