"""A real sweep on three Ray nodes that share nothing but an S3 server."""

import json
from collections import Counter
from itertools import combinations

import pytest

from scripts.bench_faults import ordeals
from sweeps.report import report_of_results
from sweeps.stats import Question
from tests import clusters
from tests.projects import wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (clusters.POSSIBLE and clusters.WEED), reason="needs root, iproute2 and SeaweedFS (make .venv-s3)"
    ),
]

_OWN_TRAINER = """
import socket, time
from pathlib import Path
from typing import Annotated
from sweeps.core import UNKEYED
from trainers.lora import LoraTrainer

class Held(LoraTrainer):
    "Node 2 finishes one trial. Every other trial leaves its node's name, and waits to be let go."
    marks: Annotated[str, UNKEYED] = ""

    def train(self, run):
        marks, node = Path(self.marks), socket.gethostname()
        if self.marks and node == "node2" and not (marks / "first").exists():
            (marks / "first").touch()
        elif self.marks:
            (marks / node).touch()
            while not (marks / "go_on").exists():
                time.sleep(0.1)
        return super().train(run)
"""
_MANIFESTS = """
import dataclasses, json, sys
from sweeps.results import Results
print(json.dumps([dataclasses.asdict(one) for one in Results.open(sys.argv[1]).manifests.values()]))
"""
SWEEP = ["trainer._target_=mine.Held", "trainer.lr=2e-2,4e-3", "repeats.seeds=4", "deterministic=true"]
SWEEP += ["decoding.temperature=1", "engine=transformers", "cluster.schedule=staged"]
STORE = "s3://results/sweep"


@pytest.mark.long
def test_three_nodes_on_s3_lose_one_and_give_the_clean_run_s_table(project, tmp_path_factory):
    (project.folder / "mine.py").write_text(_OWN_TRAINER)
    marks = tmp_path_factory.mktemp("marks")
    clean = report_of_results(project.compute_here(*SWEEP), Question()).data
    with clusters.Cluster(private=[project.folder]) as cluster:
        here = {"under": cluster.on(1), **cluster.environment}
        cluster.start_node(2)
        _, messages = project.run(*SWEEP, "out=unshared", status=2, **here)
        assert "10.77.0.2" in messages and "cannot see the store" in messages
        assert not (project.folder / "unshared").exists()
        _, messages = project.run(*SWEEP, f"out={STORE}", status=2, **here | {"RAY_AUTH_TOKEN": "wrong"})
        assert "RAY_AUTH_TOKEN" in messages

        whole_gpu = "trainer.resources.gpus=1"  # runs this small would otherwise share one
        arguments = project.arguments([*SWEEP, whole_gpu, f"trainer.marks={marks}", f"out={STORE}"])
        with project.start("run", *arguments, "--format", "json", **here) as driver:
            assert any(line.startswith("Running on the Ray cluster") for line in driver.stderr)
            cluster.start_node(3)
            wait_for(lambda: len(list(marks.glob("node?"))) == 3, driver)
            cluster.kill_node(2)
            (marks / "go_on").touch()
            assert project.sweeps("status", STORE, **here).returncode == 0
            output, messages = driver.communicate(timeout=600)
        assert driver.returncode == 0, messages
        assert "Trying again" in messages
        done = [manifest for manifest in json.loads(cluster.python(_MANIFESTS, STORE).stdout) if manifest["gpus"]]

    assert json.loads(output)["estimates"] == clean["estimates"]
    assert {manifest["worker"].partition(":")[0] for manifest in done} >= {"node1", "node3"}  # node2 died in its run
    for first, second in combinations(done, 2):
        if first["worker"][:5] == second["worker"][:5] and first["gpus"] == second["gpus"]:
            assert first["finished_at"] <= second["started_at"] or second["finished_at"] <= first["started_at"]


@pytest.mark.long
def test_kills_at_random_moments_leave_the_clean_run_s_table_and_repeat_nothing(project):
    kinds = ("engine", "judge", "driver")
    outcomes = list(ordeals(project, kills=3, seeds=1, kinds=kinds, most_units_between=2))
    assert sum((Counter(outcome["kills"]) for outcome in outcomes), Counter()) == dict.fromkeys(kinds, 1)
    assert {(outcome["same_table"], outcome["finished_twice"]) for outcome in outcomes} == {(True, 0)}


_OBJECTS = """
import sys, pyarrow.fs as fs
s3, root = fs.FileSystem.from_uri(sys.argv[1])
print(len(s3.get_file_info(fs.FileSelector(root, recursive=True))))
"""


@pytest.mark.long
def test_on_s3_a_finished_sweep_is_packed_and_an_added_row_costs_that_row(lab):
    lab.write_items(range(640))
    lab.calls("repeats.seeds=4")
    calls = lab.folder / "calls.log"
    with clusters.Cluster() as cluster:
        here = {"under": cluster.on(1), **cluster.environment, "RAY_ADDRESS": ""}
        lab.run("repeats.seeds=4", "cluster=inline", f"out={STORE}", **here)
        assert int(cluster.python(_OBJECTS, STORE).stdout) < 80  # where there are 100 blocks, of 5 files each
        lab.write_items(range(641))
        calls.write_text("")
        report, _ = lab.run("repeats.seeds=4", "cluster=inline", f"out={STORE}", **here)
        assert Counter(calls.read_text().split()) == {"start": 5, "reply": 5, "verdict": 5}
        assert lab.sweeps("clean", STORE, "--yes", **here).returncode == 0
        assert lab.sweeps("verify", STORE, **here).returncode == 0
    lab.calls("repeats.seeds=4")
    assert report["estimates"] == lab.report()["estimates"]
