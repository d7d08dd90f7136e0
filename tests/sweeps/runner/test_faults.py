"""What dies, hangs or fills up, on real Ray."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.clusters import PRIVILEGED
from tests.projects import manifests, means, parrot, script, wait_for

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_a_hung_trial_and_a_hung_engine_are_killed_and_tried_again(project, cluster):
    hangs = {"fault": "hangs_once", "marker": str(project.folder / "trial")}
    script(project, {"hangs": hangs}, **parrot(hangs_once=str(project.folder / "engine")))
    report, messages = project.run("cluster.hang_s=3", "cluster=streaming", "engine.resources.cpus=0.25", **cluster)
    assert means(report) == {"base": 1, "hangs": 1}
    assert "the trial's process hung" in messages
    assert "engine for" in messages and messages.count("made no progress for 3 s") >= 2


SLOW_WORK = """
import time
from faults import Parrot, Scripted
from sweeps.core import Measure, Metric, Score

def pause(seconds, each_second):
    for second in range(seconds):
        each_second(second)
        time.sleep(1)

def forward(_):
    import torch
    torch.nn.Identity()(0)

class Slow(Measure):
    manner: str
    seconds: int

    def metrics(self):
        return [Metric("value")]

    def measure(self, run):
        if self.manner == "hangs after a step":
            run.log({"step": 1})
        logs = lambda second: run.log({"step": second, "steps": self.seconds})
        pause(self.seconds, {"logs": logs, "forward": forward}.get(self.manner, bool))
        return [Score("value", 1.0)]

class SlowParrot(Parrot):
    def generate(self, requests, decoding, adapter=None):
        pause(35, forward)
        return super().generate(requests, decoding, adapter)
"""


def slow_measures(project, manners, **config):
    """`manners` gives the seconds that the measure of each manner takes."""
    (project.folder / "slow_work.py").write_text(SLOW_WORK)
    data = {"_target_": "trainers.files.Files", "groups": {"all": {"path": "train.jsonl"}}}
    slow = {"_target_": "slow_work.Slow", "data": data}
    measures = {f"m{n}": slow | {"manner": manner, "seconds": manners[manner]} for n, manner in enumerate(manners)}
    script(project, {}, **config | {"trainer": None, "measures": measures})


@pytest.mark.long
def test_work_that_takes_longer_than_hang_s_is_not_killed(project, cluster):
    engine = parrot(_target_="slow_work.SlowParrot", resources={"cpus": 0.25})
    slow_measures(project, {"silent": 8, "logs": 35, "forward": 35}, **engine)
    report, messages = project.run("cluster.hang_s=3", "cluster=streaming", **cluster)
    assert "hung" not in messages
    assert [estimate["mean"] for estimate in report["estimates"]] == [1, 1, 1, 1]


@pytest.mark.long
def test_a_measure_that_hangs_is_killed_sooner_if_it_has_logged_and_a_silent_one_is_tried_only_twice(project, cluster):
    slow_measures(project, {"hangs after a step": 600, "silent": 600})
    _, messages = project.run("cluster.hang_s=1", "cluster.retries=2", status=1, **cluster)
    retried = [line for line in messages.splitlines() if line.endswith("Trying again.")]
    assert sum("hung: it made no progress for 1 s" in line for line in retried) == 2
    assert sum("the 10 s that work gets which has never reported any" in line for line in retried) == 1


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.long
def test_a_killed_driver_leaves_no_process_and_no_scratch_folder(project, ending):
    generating = project.folder / "generating"
    script(project, {"waits": {"wait_for": str(project.folder / "never")}}, **parrot(hangs_once=str(generating)))
    arguments = project.arguments(["cluster=streaming", "cluster.cpus=3"])
    with tempfile.TemporaryDirectory() as temporary, project.start("run", *arguments, TMPDIR=temporary) as driver:
        scratch = partial(Path(temporary).glob, "sweeps-*")
        wait_for(lambda: generating.exists() and len(list(scratch())) >= 4, driver)
        children = psutil.Process(driver.pid).children(recursive=True)
        driver.send_signal(ending)
        driver.wait()
        alive = psutil.wait_procs(children, timeout=20)[1]
        assert [child.cmdline() for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
        time.sleep(2)
        assert list(scratch()) == []


@pytest.mark.long
def test_an_engine_s_children_do_not_outlive_it(project, cluster):
    child = project.folder / "child"
    script(project, {}, **parrot(dies_once=str(project.folder / "died"), child=str(child)), trainer=None)
    project.run(**cluster)
    children = [psutil.Process(int(pid)) for pid in child.read_text().split() if psutil.pid_exists(int(pid))]
    assert len(child.read_text().split()) == 2
    _, alive = psutil.wait_procs(children, timeout=10)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.long
def test_after_a_killed_driver_two_at_once_finish_the_folder_and_repeat_nothing_that_was_done(project, cluster):
    go_on = project.folder / "go_on"
    script(project, {"quick": {"value": 0.25}, "waits": {"wait_for": str(go_on)}})
    with project.start("run", *project.arguments([]), **cluster) as first:
        wait_for(lambda: list(project.folder.glob("out/units/train/quick*/*/manifest-*.json")), first)
        assert project.sweeps("report", "out").returncode == 0
        os.kill(first.pid, signal.SIGKILL)
    both = [project.start("run", *project.arguments([]), "--format", "json", **cluster) for _ in range(2)]
    wait_for(lambda: len(list(project.folder.glob("out/drivers/*.txt"))) == 3, both[0])
    go_on.touch()
    for driver in both:
        output, messages = driver.communicate()
        assert driver.returncode == 0, messages
        assert means(json.loads(output), "value") == {"base": 0, "quick": 0.25, "waits": 0.5}
    assert len(list(project.folder.glob("out/units/train/quick*/*"))) == 1


@pytest.mark.skipif(not PRIVILEGED, reason="mounts a small disk")
@pytest.mark.long
def test_a_full_disk_stops_the_run_with_its_cause_and_more_room_finishes_it(project, cluster):
    script(project, {"large": {"padding_bytes": 2_000_000}})
    (out := project.folder / "out").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", out], check=True)
    try:
        _, messages = project.run(status=1, **cluster)
        assert "a disk is full" in messages and "Traceback" not in messages
        subprocess.run(["mount", "-o", "remount,size=8m", out], check=True)
        assert means(project.run(**cluster)[0], "value")["large"] == 0.5
    finally:
        subprocess.run(["umount", "--lazy", out], check=True)


@pytest.mark.parametrize(("gpus", "share"), [(1, 1), (8, 0.5)])
@pytest.mark.long
def test_any_number_of_gpus_finishes_a_sweep_with_two_engines(gpus, share, project):
    script(project, {name: {"value": 0.1 * n} for n, name in enumerate("abc")}, **parrot())
    report, messages = project.run(f"cluster.gpus={gpus}", "cluster.cpus=8", f"trainer.resources.gpus={share}")
    assert means(report) == dict.fromkeys(["base", *"abc"], 1)
    assert ("streaming" in messages) == (gpus == 8)
    assert all(manifest.gpus for kind in ("train", "generate") for manifest in manifests(project, kind))


@pytest.mark.long
def test_two_base_models_each_get_an_engine(project, tiny, cluster):
    for name in ("first", "second"):
        (shutil.copytree(tiny.name, project.folder / name) / "generation_config.json").write_text(
            f'{{"name": "{name}"}}'
        )
    script(project, {}, **parrot(), trainer=None)
    report, messages = project.run("model.name=first,second", **cluster)
    assert means(report) == {"name=first": 1, "name=second": 1}
    assert re.findall(r"Starting the custom engine for .*/(\w+)\.", messages) == ["first", "second"]


@pytest.mark.long
def test_a_request_for_an_autoscaler_waits_visibly_and_not_for_ever(project, cluster):
    script(project, {"one": {}})
    _, messages = project.run(
        "trainer.resources.gpus=2", "cluster.autoscaling=true", "cluster.wait_s=2", status=2, **cluster
    )
    assert "Waiting up to 2 s for a node with 2 GPUs" in messages
    assert "the trainer needs 2 GPUs" in messages


@pytest.mark.long
def test_the_doctor_names_what_is_wrong_and_its_fix(project, cluster):
    well = project.sweeps("doctor", *project.arguments([]), **cluster)
    assert (well.returncode, well.stdout.count("ok ")) == (0, 7), well.stdout + well.stderr
    assert not list(project.folder.glob("out*"))
    ill = project.sweeps(
        "doctor", *project.arguments(["model.name=./gone", "judge=openai", "out=conf"]), "--format", "json", **cluster
    )
    bad = {check["name"]: check["detail"] for check in json.loads(ill.stdout)["checks"] if not check["ok"]}
    assert (ill.returncode, list(bad)[:2], len(bad)) == (2, ["store", "model"], 3)
    assert "Name an empty one" in bad["store"] and "OPENAI_API_KEY" in list(bad.values())[-1]
