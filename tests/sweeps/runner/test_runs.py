"""Whole sweeps on real Ray, through the command."""

import ipaddress
import json
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import psutil
import pytest

from tests.projects import manifests, means, parrot, script, wait_for

pytestmark = pytest.mark.slow


def test_a_sweep_trains_in_stages_and_a_second_run_starts_no_ray(project):
    first, messages = project.run("trainer.lr=2e-2,1e-6", "cluster.cpus=2")
    assert "Running on a local Ray, in stages." in messages
    assert means(first) == {"base": 0, "lr=2e-2": 1, "lr=1e-6": 0}
    assert (first["engine"], first["incomplete"]) == ("transformers", False)
    trained = manifests(project, "train")
    generated = manifests(project, "generate")
    assert max(manifest.finished_at for manifest in trained) < min(manifest.started_at for manifest in generated)
    assert len({manifest.worker for manifest in trained}) <= 2 < len(trained)

    second, messages = project.run("trainer.lr=2e-2,1e-6", python=["-X", "importtime"])
    # A next step repeats its own run's command.
    assert json.dumps(second) == json.dumps(first).replace(" cluster.cpus=2", "")
    assert "nothing to compute" in messages
    assert "sweeps.flow" in messages
    assert not re.search(r"\| +(ray|torch)$", messages, re.MULTILINE)


@pytest.mark.long
def test_regrading_never_loads_the_policy_model(project, tiny):
    shutil.copytree(tiny.name, "judge")
    (project.folder / "judge" / "generation_config.json").write_text("{}")  # so that it is another model
    project.compute_here()
    judge = [
        "judge=llm",
        "judge.model.name=judge",
        "judge.examples=[]",
        "judge.opening_chars=8",
        "repeats.judge_passes=2",
    ]
    regraded = project.sweeps("regrade", "out", *judge, "cluster.schedule=auto")
    messages = regraded.stderr
    assert regraded.returncode == 0, messages
    assert "(6 judge)" in messages
    assert re.findall("Starting .*", messages) == [
        f"Starting the judge's transformers engine for {project.folder}/judge."
    ]


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
@pytest.mark.long
def test_a_local_run_listens_on_and_connects_to_loopback_only(project):
    log = project.folder / "calls.log"
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-o",
        str(log),
        "-e",
        "trace=bind,connect,sendto,sendmsg,sendmmsg",
    ]
    project.run("trainer.epochs=1", "repeats.seeds=1", under=strace, HF_HUB_OFFLINE="0")
    calls = re.findall(r'(\w+)\(.*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', log.read_text())
    assert {"bind", "connect"} <= {call for call, _ in calls}
    outside = {pair for pair in calls if not ipaddress.ip_address(pair[1].removeprefix("::ffff:")).is_loopback}
    assert outside == set()


@pytest.mark.long
def test_streaming_on_a_given_cluster_evaluates_while_training_goes_on(project, cluster):
    marker = str(project.folder / "generated")
    script(project, {"quick": {}, "waits": {"wait_for": marker}}, **parrot(leaves=marker))
    report, messages = project.run("cluster=streaming", "engine.resources.cpus=0.25", **cluster)
    assert f"Running on the Ray cluster at {cluster['RAY_ADDRESS']}, streaming." in messages
    assert means(report) == {"base": 1, "quick": 1, "waits": 1}
    assert cluster["RAY_AUTH_TOKEN"] not in messages
    stored = (path.read_bytes() for path in (project.folder / "out").rglob("*") if path.is_file())
    assert not any(cluster["RAY_AUTH_TOKEN"].encode() in content for content in stored)


def test_a_failed_trial_is_shown_at_once_and_the_others_finish(project, cluster):
    go_on = project.folder / "go_on"
    faults = {name: {"fault": name} for name in ("nan", "raises", "dies")}
    revived = {"fault": "dies_once", "marker": str(project.folder / "died"), "value": 0.25}
    script(project, faults | {"revived": revived, "sound": {"wait_for": str(go_on), "value": 0.75}})
    with project.start("run", *project.arguments([]), "--format", "json", **cluster) as process:
        assert any(line == "failed: train nan seed 0: the loss became nan at step 1.\n" for line in process.stderr)
        assert process.poll() is None
        go_on.touch()
        report = json.loads(process.communicate()[0])
    assert process.returncode == 1
    assert means(report, "value") == {"base": 0, "nan": None, "revived": 0.25, "sound": 0.75}
    assert report["incomplete"]
    assert [lack.partition(". Its log")[0] for lack in report["lacking"]] == [
        "nan lacks seed 0: the loss became nan at step 1.",
        "raises lacks seed 0: RuntimeError: the script says so",
        "dies lacks seed 0: the trial's process died",
    ]
    assert "train raises seed 0 failed: RuntimeError" in project.sweeps("status", "out").stdout


def test_an_engine_that_dies_is_replaced_and_one_that_cannot_start_says_why(project, cluster):
    script(
        project,
        {},
        **parrot(dies_once=str(project.folder / "died"), lost_once=str(project.folder / "lost")),
        trainer=None,
    )
    report, messages = project.run("cluster.retries=2", **cluster)
    assert means(report) == {"base": 1}
    assert (messages.count("Trying again."), messages.count("Starting the custom engine")) == (2, 3)
    report, _ = project.run("engine.cannot_start=true", status=1, **cluster)
    assert "did not start: RuntimeError: no perch." in report["lacking"][0]


@pytest.mark.long
def test_a_damaged_checkpoint_is_trained_again(project, cluster):
    script(project, {"one": {"value": 0.25}})
    project.compute_here()
    [checkpoint] = project.folder.glob("out/units/train/*/*/checkpoint/value")
    checkpoint.write_text("0.99")
    shutil.rmtree(project.folder / "out" / "units" / "measure")
    report, messages = project.run(**cluster)
    assert "does not match its checksum" in messages
    assert means(report, "value")["one"] == 0.25


def test_a_request_that_cannot_fit_is_refused_before_any_work(project, cluster):
    _, messages = project.run("trainer.resources.cpus=64", status=2, **cluster)
    assert re.search("error: the trainer needs .*64 CPUs on one node, and the largest node has .*3 CPUs", messages)
    assert not (project.folder / "out").exists()


@pytest.mark.long
def test_the_cap_on_trials_holds(project, cluster):
    script(project, {name: {"value": 0.1 * n} for n, name in enumerate("abcd")})
    project.run("trainer.resources.max_workers=1", "trainer.resources.cpus=0.5", **cluster)
    assert len({manifest.worker for manifest in manifests(project, "train")}) == 1


@pytest.mark.long
def test_a_stopped_run_keeps_its_units_and_leaves_no_process(project):
    go_on = project.folder / "go_on"
    script(project, {"quick": {}, "waits": {"wait_for": str(go_on)}})
    with project.start("run", *project.arguments([])) as process:
        wait_for(lambda: list(project.folder.glob("out/units/train/*/*/manifest-*.json")), process)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGTERM)
        messages = process.communicate()[1]
    assert process.returncode == 130, messages
    assert "run the same command to go on" in messages
    _, alive = psutil.wait_procs(children, timeout=20)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert project.todo()["train"] == 1


@pytest.mark.long
def test_an_error_that_stops_the_run_does_not_wait_for_other_work(project, cluster):
    script(project, {"waits": {"wait_for": str(project.folder / "never")}}, **parrot(broke=True))
    report, _ = project.run("cluster=streaming", "engine.resources.cpus=0.25", status=1, **cluster)
    assert report["lacking"] == [
        "base lacks its scores: the money is spent.",
        "waits lacks seed 0: the money is spent.",
    ]


@pytest.mark.long
def test_a_search_of_stacked_saes_with_asha_logs_each_run_to_tensorboard(project, cluster):
    from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

    search = ["search=optuna", "search.trials=3", "search.rungs=2", "trainer.l1=tag(log,interval(0.01,1))"]
    small = ["grid=null", "trainer.steps=90", "data.rows=2000", "repeats.seeds=2", "callbacks.tensorboard=boards"]
    report, messages = project.run("experiment=sae_grid", *search, *small, **cluster)
    assert (report["incomplete"], len(report["selection"]["contenders"])) == (False, 3)
    assert "Round 1, to 33% of training" in messages and "Confirming the winner" in messages

    board = EventMultiplexer().AddRunsFromDirectory("boards").Reload()
    trained = [name for name, tags in board.Runs().items() if "loss" in tags["scalars"]]
    curves = [[(event.step, event.value) for event in board.Scalars(name, "loss")] for name in trained]
    logs = []
    for file in project.folder.glob("out/units/train/*/*/log.jsonl"):
        rows = map(json.loads, file.read_text().splitlines())
        logs.append([(row["step"], float(np.float32(row["loss"]))) for row in rows])
    longest = [log for log in logs if not any(other != log and other[: len(log)] == log for other in logs)]
    assert len(logs) > len(longest) >= 6  # the rungs of a run are one curve
    assert sorted(curves) == sorted(longest)
    for name, curve in zip(trained, curves, strict=True):
        scores = [tag for tag in board.Runs()[name]["scalars"] if tag.startswith(("search/", "eval/"))]
        assert max(event.step for tag in scores for event in board.Scalars(name, tag)) == curve[-1][0]


SCRIPT = """
import sys, sweeps
from sweeps.core import Measure, Metric, Score, Trainer

SCALE = 0.5

class Mine(Trainer):
    value: float = 0.5

    def train(self, run):
        (run.checkpoint / "value").write_text(str(SCALE * self.value))
        return []

class Reads(Measure):
    def metrics(self):
        return [Metric("value")]

    def measure(self, run):
        from pathlib import Path
        path = Path(run.checkpoints[0].model.name, "value")
        return [Score("value", float(path.read_text()) if path.exists() else 0.0)]

print(sweeps.run(*sys.argv[1:]).estimates["mean"].tolist())
"""


def test_a_trainer_and_a_measure_that_a_script_defines_run_in_trials(project):
    (project.folder / "my_sweep.py").write_text(SCRIPT)
    script(project, {"low": {"value": 0.5}, "high": {"value": 1}})
    arguments = project.arguments(["trainer._target_=__main__.Mine", "measures.stored._target_=__main__.Reads"])
    done = subprocess.run([sys.executable, "my_sweep.py", *arguments], capture_output=True, text=True, timeout=600)
    assert done.stdout.strip() == "[0.0, 0.25, 0.5]", done.stderr
