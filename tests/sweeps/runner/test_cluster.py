"""A real sweep on three Ray nodes that share nothing but an S3 server."""

import json
from collections import Counter
from itertools import combinations

import pytest

from scripts.bench_faults import ordeals
from sweeps.report import report_of_results
from sweeps.stats import Question
from tests import clusters

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (clusters.POSSIBLE and clusters.WEED), reason="needs root, iproute2 and SeaweedFS (make .venv-s3)"
    ),
]

_OWN_TRAINER = """
import time
from trainers.lora import LoraTrainer

class Leisurely(LoraTrainer):
    pause_s: Annotated[float, UNKEYED] = 0

    def train(self, run):
        time.sleep(self.pause_s)
        return super().train(run)
"""
_MANIFESTS = """
import dataclasses, json, sys
from sweeps.report import Results
print(json.dumps([dataclasses.asdict(one) for one in Results.open(sys.argv[1]).manifests.values()]))
"""
SWEEP = ["trainer._target_=mine.Leisurely", "trainer.lr=2e-2,4e-3", "repeats.seeds=4", "deterministic=true"]
SWEEP += ["decoding.temperature=1", "engine=transformers"]
STORE = "s3://results/sweep"


def test_three_nodes_on_s3_lose_one_and_give_the_clean_run_s_table(project):
    (project.folder / "mine.py").write_text(
        "from typing import Annotated\nfrom sweeps.core import UNKEYED" + _OWN_TRAINER
    )
    clean = report_of_results(project.compute_here(*SWEEP), Question()).data
    with clusters.Cluster(private=[project.folder]) as cluster:
        here = {"under": cluster.on(1), **cluster.environment}
        cluster.start_node(2)
        _, messages = project.run(*SWEEP, "out=unshared", status=2, **here)
        assert "10.77.0.2" in messages and "cannot see the store" in messages
        assert not (project.folder / "unshared").exists()
        _, messages = project.run(*SWEEP, f"out={STORE}", status=2, **here | {"RAY_AUTH_TOKEN": "wrong"})
        assert "RAY_AUTH_TOKEN" in messages

        def manifests():
            return json.loads(cluster.python(_MANIFESTS, STORE).stdout or "[]")

        arguments = project.arguments([*SWEEP, "trainer.pause_s=12", f"out={STORE}"])
        with project.start("run", *arguments, "--format", "json", **here) as driver:
            assert any(line.startswith("Running on the Ray cluster") for line in driver.stderr)
            cluster.start_node(3)
            while not any(one["worker"].startswith("node2") and one["gpus"] for one in manifests()):
                assert driver.poll() is None, driver.stderr.read()
            cluster.kill_node(2)
            assert project.sweeps("status", STORE, **here).returncode == 0
            output, messages = driver.communicate(timeout=600)
        assert driver.returncode == 0, messages
        assert "Trying again" in messages
        done = [one for one in manifests() if one["gpus"]]

    assert json.loads(output)["estimates"] == clean["estimates"]
    assert {one["worker"].partition(":")[0] for one in done} == {"node1", "node2", "node3"}
    for first, second in combinations(done, 2):
        if first["worker"][:5] == second["worker"][:5] and first["gpus"] == second["gpus"]:
            assert first["finished_at"] <= second["started_at"] or second["finished_at"] <= first["started_at"]


def test_kills_at_random_moments_leave_the_clean_run_s_table_and_repeat_nothing(project):
    kinds = ("engine", "judge", "driver")
    outcomes = list(ordeals(project, kills=3, seeds=1, kinds=kinds, most_units_between=2))
    assert sum((Counter(one["kills"]) for one in outcomes), Counter()) == dict.fromkeys(kinds, 1)
    assert {(one["same_table"], one["finished_twice"]) for one in outcomes} == {(True, 0)}
