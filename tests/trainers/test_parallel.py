"""One run in several real processes, on gloo, against the same run in one."""

import multiprocessing
import os
import signal
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest

from sweeps.core import Example, ProcessLostError
from tests.faults import ShortOfMemory
from tests.models import QUESTIONS, training_run, user, weights_of
from trainers.full import FullTrainer
from trainers.lora import LoraTrainer

pytestmark = pytest.mark.slow

EXAMPLES = [Example(user(question), "No, " * n + "no.", "ab"[n % 2]) for n, question in enumerate(QUESTIONS)]
SETTINGS = {"lr": 1e-3, "epochs": 2, "batch_size": 4, "weights": {"a": 3}, "max_grad_norm": 0.5}
"""Every second batch has one row, so that a process has none."""


def on_two(trainer):
    return type(trainer).model_validate(dict(trainer) | {"resources": {"gpus": 2}})


def assert_as_in_one_process(trainer, run, steps, folder, tolerance=1e-3):
    solo, expected = training_run(run.model, EXAMPLES, folder)
    trainer.train(solo)
    for ours, theirs in zip(steps, expected, strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance)
    assert {path.name for path in run.checkpoint.iterdir()} == {path.name for path in solo.checkpoint.iterdir()}
    assert (weights_of(run.checkpoint) - weights_of(solo.checkpoint)).abs().mean() < tolerance * trainer.lr
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("trainer", "precision"),
    [
        (LoraTrainer(merge=True, micro_batch_size=1, gradient_checkpointing=True, **SETTINGS), "float32"),
        (LoraTrainer(load_in_4bit=True, **SETTINGS), "float32"),
        (FullTrainer(**SETTINGS), "bfloat16"),
    ],
    ids=["merged", "4-bit", "full in bfloat16"],
)
def test_two_processes_write_the_folder_that_one_does(trainer, precision, tiny, tmp_path):
    run, steps = training_run(tiny.model_copy(update={"precision": precision}), EXAMPLES, tmp_path / "two")
    assert on_two(trainer).train(run) == ["each data group's share of the loss is: a 81.8%, b 18.2%."]
    assert_as_in_one_process(trainer, run, steps, tmp_path / "one", 1e-3 if precision == "float32" else 0.15)


@pytest.mark.long
def test_a_killed_process_ends_the_others_and_the_run_goes_on_from_its_state(tiny, tmp_path):
    trainer = FullTrainer(**SETTINGS)
    state = tmp_path / "state"
    state.mkdir()
    run, steps = training_run(tiny, EXAMPLES, tmp_path / "two")

    def save_and_kill(save):
        if len(steps) == 2:
            save(state)
            os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)

    with pytest.raises(ProcessLostError):
        on_two(trainer).train(replace(run, offer_state=save_and_kill))
    assert not multiprocessing.active_children()
    on_two(trainer).train(replace(run, resumes=state))
    assert_as_in_one_process(trainer, run, steps, tmp_path / "one")


@pytest.mark.long
def test_when_one_process_runs_out_of_memory_all_go_on_with_smaller_micro_batches(tiny, tmp_path):
    run, steps = training_run(tiny, EXAMPLES, tmp_path / "two")

    def offer(save):
        if len(steps) == 1:
            save(tmp_path)

    on_two(ShortOfMemory(**SETTINGS)).train(replace(run, offer_state=offer))
    assert_as_in_one_process(LoraTrainer(**SETTINGS), run, steps, tmp_path / "one")


_TRAIN_FOR_EVER = """
import pathlib, sys
from sweeps.core import Model, TrainingRun
from trainers.lora import LoraTrainer
model, data = Model(name=sys.argv[1], precision="float32"), pathlib.Path(sys.argv[2])
LoraTrainer(steps=10**6, resources={"gpus": 2}).train(TrainingRun(model, data, 0, data, lambda _: print(flush=True)))
"""


@pytest.mark.long
def test_the_processes_use_loopback_only_and_die_with_a_parent_that_is_killed(tiny, tmp_path):
    run, _ = training_run(tiny, EXAMPLES, tmp_path)
    with subprocess.Popen(
        [sys.executable, "-c", _TRAIN_FOR_EVER, tiny.name, run.data], stdout=subprocess.PIPE
    ) as parent:
        try:
            assert parent.stdout.readline()
            children = psutil.Process(parent.pid).children(recursive=True)
            addresses = {connection.laddr.ip for child in children for connection in child.net_connections()}
        finally:
            parent.kill()
    assert len(children) >= 2
    assert addresses == {"127.0.0.1"}
    _, survivors = psutil.wait_procs(children, timeout=10)
    assert [child for child in survivors if child.status() != psutil.STATUS_ZOMBIE] == []
