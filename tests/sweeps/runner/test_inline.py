"""`cluster=inline`: a sweep with no Ray."""

import re
import subprocess
import sys

import pytest

from tests.projects import means, parrot, script

PAUSES = """
from faults import Scripted

class Pauses(Scripted):
    def train(self, run):
        answer = 6 * 7
        breakpoint()
        return super().train(run)
"""


def outputs(project):
    return {key: attempt.outputs for key, attempt in project.results().done.items()}


@pytest.mark.slow
@pytest.mark.long
def test_it_gives_the_keys_and_outputs_that_ray_gives_and_never_imports_ray(project):
    overrides = ["repeats.seeds=1", "trainer.epochs=2", "decoding.temperature=1"]
    on_ray, _ = project.run(*overrides, OMP_NUM_THREADS="1")
    outputs_on_ray = outputs(project)
    (project.folder / "out").rename(project.folder / "on_ray")
    inline, messages = project.run(*overrides, "cluster=inline", python=["-X", "importtime"], OMP_NUM_THREADS="1")
    assert "Running in this process, with no Ray." in messages
    assert not re.search(r"\| +ray$", messages, re.MULTILINE)
    assert outputs(project) == outputs_on_ray
    assert inline["estimates"] == on_ray["estimates"]


@pytest.mark.slow
def test_a_plug_in_s_traceback_is_printed_and_the_other_candidates_finish(project):
    script(project, {"sound": {"value": 0.75}, "raises": {"fault": "raises"}})
    report, messages = project.run("cluster=inline", status=1)
    assert re.search(r'faults.py", line \d+, in train\n +raise RuntimeError\("the script says so"\)', messages)
    assert means(report, "value") == {"base": 0, "sound": 0.75}


@pytest.mark.slow
def test_a_breakpoint_stops_in_the_plug_in_and_quitting_the_debugger_stops_the_run(project):
    (project.folder / "pauses.py").write_text(PAUSES)
    script(project, {"first": {"value": 0.1}, "second": {"value": 0.2}, "third": {"value": 0.3}})
    command = [sys.executable, "-m", "sweeps", "run", *project.arguments(["trainer._target_=pauses.Pauses"])]
    typed = "p answer\ncontinue\nquit\ny\n"
    done = subprocess.run([*command, "cluster=inline"], input=typed, capture_output=True, text=True, timeout=300)
    assert "(Pdb) 42" in done.stderr
    assert "train second seed 0: the debugger quit." in done.stderr
    assert done.stderr.count("train()") == 2
    assert done.returncode == 1


def test_a_lost_engine_is_started_again_and_one_that_cannot_start_is_named(project):
    script(project, {"tuned": {}}, **parrot(lost_once=str(project.folder / "lost")))
    assert project.compute_here().lacking() == []
    assert (project.folder / "lost").exists()
    lacking = project.compute_here("engine.cannot_start=true").lacking()
    assert len(lacking) == 2
    assert all(lack.endswith("did not start: RuntimeError: no perch") for lack in lacking)
