"""What goes wrong on a new GPU node costs a retry, and never the sweep. The GPUs are Ray's logical ones."""

import subprocess
import sys

import pytest

from sweeps.core import InputError
from sweeps.runner import ray_cluster
from sweeps.runner.devices import Amount
from tests.projects import manifests, means, parrot, script

pytestmark = pytest.mark.slow


def crowd(project, gpus, **settings):
    (project.folder / "occupied").mkdir()
    for gpu in gpus:
        (project.folder / "occupied" / str(gpu)).touch()
    engine = parrot(_target_="faults.Crowded", occupied=str(project.folder / "occupied"), **settings)
    script(project, {}, **engine, trainer=None)


@pytest.mark.long
def test_an_engine_passes_over_occupied_gpus_and_a_start_that_fails_once(project):
    crowd(project, [0, 1], fails_once=str(project.folder / "failed"))
    report, messages = project.run("cluster.gpus=3", "cluster.cpus=4", "cluster.wait_s=120")
    assert means(report) == {"base": 1}
    assert [manifest.gpus for manifest in manifests(project, "generate")] == ["2"]
    assert messages.count("It waits for that GPU") == 2
    assert "the port was taken" in messages


@pytest.mark.long
@pytest.mark.parametrize(("starts_until_free", "status"), [(1, 0), (1000, 1)])
def test_an_engine_waits_for_the_only_gpu_and_not_for_ever(project, starts_until_free, status):
    crowd(project, [0], starts_until_free=starts_until_free)
    report, _ = project.run("cluster.gpus=1", "cluster.wait_s=40", status=status)
    assert ["Free memory on device" in lack for lack in report["lacking"]] == [True] * status


@pytest.mark.long
def test_a_cuda_error_fails_its_own_run_and_no_later_one(project):
    candidates = {"asserts": {"asserts": True}, "first": {"value": 0.25}, "second": {"value": 0.75}}
    script(project, candidates, trainer={"_target_": "faults.Poisoning"})
    report, _ = project.run("cluster.gpus=1", status=1)
    assert means(report, "value") == {"base": 0, "first": 0.25, "second": 0.75}
    assert ["device-side assert" in lack for lack in report["lacking"]] == [True]


def test_a_node_that_does_not_come_is_an_error_so_that_no_choice_is_made_for_the_head(monkeypatch):
    monkeypatch.setattr(ray_cluster, "nodes", lambda: [Amount(4, 0)])
    monkeypatch.setattr(ray_cluster, "ask_autoscaler", lambda _: None)
    with pytest.raises(InputError, match=r"no such node came within 0\.1 s"):
        ray_cluster.wait_for_room([("the sweep", Amount(0, 1))], 0.1, print)


_SLOW_START = """
import psutil, ray
from sweeps.config.cluster import Cluster
from sweeps.runner.ray_cluster import connected, nodes

start = ray._private.node.Node.start_ray_processes

def time_out(node):
    ray._private.node.Node.start_ray_processes = start
    start(node)
    raise Exception("The current node timed out during startup.")

ray._private.node.Node.start_ray_processes = time_out
with connected(Cluster(cpus=1), None):
    living = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    print(len(nodes()), [child.name() for child in living].count("raylet"))
"""


def test_a_local_ray_is_started_again_after_a_timeout_and_under_a_long_tmpdir(tmp_path):
    scratch = tmp_path / ("scratch" * 10)
    scratch.mkdir()
    command = ["env", f"TMPDIR={scratch}", sys.executable, "-c", _SLOW_START]
    assert subprocess.check_output(command, text=True).split() == ["1", "1"]
