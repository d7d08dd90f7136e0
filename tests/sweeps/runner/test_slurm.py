"""scripts/slurm_job.sh on a real Slurm of two nodes."""

import time
from collections import Counter
from pathlib import Path

import pytest

from tests import slurm
from tests.lab import table_of

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not slurm.POSSIBLE, reason="needs root, iproute2, slurmctld, slurmd, slurm-client and munge"),
]

SCRIPT = Path(__file__).parents[3] / "scripts" / "slurm_job.sh"
_HELD_TRAINER = """
import os, socket, time
from pathlib import Path
from typing import Annotated
from lab_trainer import Guess
from sweeps.core import UNKEYED, UNTRACKED

class Held(Guess):
    "Trials wait until both nodes have one. Before the job's first restart, a node's second trial never ends."
    marks: Annotated[str, UNKEYED, UNTRACKED] = ""

    def train(self, run):
        if self.marks:
            marks, node = Path(self.marks), socket.gethostname()
            restarts = os.environ.get("SLURM_RESTART_COUNT", "0")
            (marks / f"{restarts} {node} {run.seed}").touch()
            while not all(any(marks.glob(f"{restarts} {name} *")) for name in ("node1", "node2")):
                time.sleep(0.1)
            while restarts == "0" and len(list(marks.glob(f"0 {node} *"))) > 1:
                time.sleep(0.1)
        return super().train(run)
"""
ONE_CORE = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'}  # so a node has one trial at a time, on any machine
_ENDS = ("COMPLETED", "FAILED", "CANCELLED", "PREEMPTED", "NODE_FAIL")


class Job:
    def __init__(self, cluster, arguments):
        self._cluster = cluster
        self.id = cluster.submit(SCRIPT, *arguments, **ONE_CORE)

    def __getitem__(self, field):
        return self._cluster.job(self.id)[field]

    @property
    def log(self):
        return Path(self["StdOut"]).read_text()

    def wait_for(self, is_so):
        """While the job lives."""
        deadline = time.monotonic() + 600
        while not is_so():
            assert self["JobState"] not in _ENDS or is_so(), self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(1)

    def end(self):
        self.wait_for(lambda: self["JobState"] in _ENDS)
        return self["JobState"], self["ExitCode"]

    def preempt(self):
        """Returns when the urgent job has come and gone. This one is held, so that the nodes stay empty."""
        urgent = self._cluster.submit("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
        self.wait_for(lambda: self["Restarts"] == "1")
        self._cluster.command("scontrol", "hold", self.id)
        self.wait_for(lambda: self._cluster.job(urgent)["JobState"] == "COMPLETED")

    def release(self):
        self._cluster.command("scontrol", "release", self.id)


def assert_nodes_are_empty(cluster):
    deadline = time.monotonic() + 10  # a scratch folder is deleted by a shell that outlives its process
    while cluster.leftovers() and time.monotonic() < deadline:
        time.sleep(0.5)
    assert cluster.leftovers() == []


def trials(marks, restarts):
    """How many trials each node began after so many restarts of the job."""
    return Counter(mark.name.split()[1] for mark in marks.glob(f"{restarts} *"))


@pytest.fixture
def marks(tmp_path_factory):
    return tmp_path_factory.mktemp("marks")


@pytest.fixture
def sweep(lab):
    (lab.folder / "lab_held.py").write_text(_HELD_TRAINER)
    return ["trainer._target_=lab_held.Held", "repeats.seeds=4", f"judge.words={lab.folder / 'words.txt'}"]


def test_a_preempted_job_is_requeued_computes_what_is_missing_and_gives_the_clean_run_s_table(lab, sweep, marks):
    lab.calls(*sweep, f"out={lab.folder / 'clean'}")
    clean = table_of(lab.latest)
    with slurm.Slurm() as cluster:
        job = Job(cluster, lab.arguments([*sweep, f"trainer.marks={marks}"]))
        job.wait_for(lambda: trials(marks, 0).total() == 4)
        job.preempt()
        assert_nodes_are_empty(cluster)
        finished = dict(lab.results().manifests)

        job.release()
        assert job.end() == ("COMPLETED", "0:0"), job.log
        assert_nodes_are_empty(cluster)
        assert job.log.count("Running on the Ray cluster at 10.77.0.1") == 2

    assert table_of(lab.results()) == clean
    assert trials(marks, 0) == {"node1": 2, "node2": 2}
    assert trials(marks, 1) == {"node1": 1, "node2": 1}
    assert sum(manifest.kind == "train" for manifest in finished.values()) == 2
    assert finished.items() <= lab.results().manifests.items()


def test_a_job_whose_sweep_dies_in_the_grace_time_is_requeued_and_ends_with_the_sweep_s_status(lab, sweep, marks):
    with slurm.Slurm() as cluster:
        cluster.command("scontrol", "update", "PartitionName=usual", "GraceTime=100")
        job = Job(cluster, lab.arguments([*sweep, f"trainer.marks={marks}"]))
        job.wait_for(lambda: trials(marks, 0).total() == 4)
        job.preempt()
        assert "waits for Slurm to end it" in job.log
        assert_nodes_are_empty(cluster)

        (lab.folder / "eval.jsonl").unlink()
        job.release()
        assert job.end() == ("FAILED", "2:0"), job.log
        assert_nodes_are_empty(cluster)
