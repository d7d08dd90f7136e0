"""Snapshots of unfinished training, cleaning, and limits."""

import pytest
import torch

from sweeps.core import InputError
from sweeps.jobs.events import Finished
from sweeps.jobs.executor import JobExecutor, Task
from sweeps.jobs.failures import failure
from sweeps.store import Folder
from sweeps.store.live import heartbeat
from sweeps.store.upkeep import find_unused, remove


def attempt(project, overrides, stop_at=None):
    """One try at the training run. Returns its outcome and the steps that it took."""
    status = project.plan(*overrides)
    taken = []
    graph = status.plan.graph
    ledger = status.ledger
    executor = JobExecutor(Folder(status.sweep.out), save_every_s=0)
    Folder(status.sweep.out).create()

    def on_step(_, values):
        taken.append(values["step"])
        if values["step"] == stop_at:
            raise RuntimeError("the machine is taken away")

    for unit in (unit for unit in status.todo if unit.kind in ("prepare", "train")):
        task = Task(unit, {}, graph.jobs[unit.key], ledger.inputs_of(unit))
        [outcome] = executor.compute([task], on_step)
        if isinstance(outcome, Finished):
            ledger.add(outcome.attempt)
            ledger.settle(unit)
    return outcome, taken


@pytest.mark.parametrize("trainer", [["trainer.dropout=0.2"], ["trainer=full"]])
def test_training_resumes_from_its_snapshot_and_ends_byte_for_byte_as_without_a_break(trainer, project):
    overrides = [*trainer, "trainer.epochs=3", "trainer.batch_size=2", "trainer.checkpoints=[2]", "repeats.seeds=1"]
    unbroken, _ = attempt(project, [*overrides, "out=unbroken"])
    attempt(project, overrides, stop_at=4)
    resumed, taken = attempt(project, overrides)
    assert taken == [4, 5, 6]
    assert resumed.attempt.outputs == unbroken.attempt.outputs
    assert list(project.folder.glob("out/unfinished/*")) == []


def test_a_state_that_is_slow_to_save_is_saved_less_often(project, monkeypatch):
    saves = []
    monkeypatch.setattr("sweeps.jobs.executor._QUICK_SAVE_S", 0)
    monkeypatch.setattr("sweeps.jobs.executor._WORK_PER_SAVE", 1e6)
    monkeypatch.setattr("sweeps.store.snapshots.Snapshots.save", lambda *arguments: saves.append(arguments))
    _, steps = attempt(project, ["trainer.epochs=4", "repeats.seeds=1"])
    assert (len(steps), len(saves)) == (4, 1)


def test_a_unit_that_a_worker_committed_before_it_died_is_found_by_looking_again(project):
    overrides = ["trainer.epochs=1", "repeats.seeds=1"]
    before = project.plan(*overrides)
    attempt(project, overrides)
    assert [unit.kind for unit in before.todo if before.ledger.look_again(unit)] == ["prepare", "train"]


def test_a_damaged_snapshot_is_not_resumed_from(project):
    overrides = ["trainer.epochs=3", "repeats.seeds=1"]
    attempt(project, overrides, stop_at=3)
    [state] = project.folder.glob("out/unfinished/*/*/state/*")
    state.write_bytes(state.read_bytes()[:-4] + b"oops")
    assert attempt(project, overrides)[1] == [1, 2, 3]


@pytest.mark.slow
def test_cleaning_lists_first_removes_only_what_is_unused_and_waits_for_a_live_run(project):
    quick = ["trainer.epochs=1", "repeats.seeds=1"]
    project.compute_here(*quick, "trainer.lr=1e-3")
    run = project.compute_here(*quick).run
    unused = find_unused(run)
    assert [entry.path.split("/")[1] for entry in unused] == ["generate", "judge", "train"]
    listed = project.sweeps("clean", "out")
    assert all(entry.path in listed.stdout for entry in unused)
    with heartbeat(run.folder), pytest.raises(InputError, match="a run is at work"):
        remove(run, unused)
    assert project.todo(*quick, "trainer.lr=1e-3") == {}

    remove(run, unused)
    assert (project.todo(*quick), find_unused(run)) == ({}, [])
    assert project.todo(*quick, "trainer.lr=1e-3") == {"train": 1, "generate": 1, "judge": 1}


@pytest.mark.parametrize(
    ("overrides", "yaml", "message"),
    [
        (["repeats.seeds=1000", "repeats.generations=1000", "repeats.judge_passes=9"], "", "units, and the limit is"),
        (["seed=" + "[" * 999 + "]" * 999], "", "nested more than 32"),
        ([], "a: " + "[" * 999 + "]" * 999, "levels of nesting"),
        (
            [],
            "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 10}]\n" for n in range(12)),
            "1,000,000 values",
        ),
        ([], "a: &a [*a]", "1,000,000 values"),
    ],
    ids=["units", "override", "nesting", "aliases", "a loop"],
)
def test_past_the_limits_a_config_is_refused_before_it_is_expanded(overrides, yaml, message, project):
    with (project.folder / "conf/experiment/tiny.yaml").open("a") as file:
        file.write(yaml)
    with pytest.raises(InputError, match=message):
        project.plan(*overrides)


def test_running_out_of_memory_is_named_with_its_remedy():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(2**60, dtype=torch.uint8)
    assert "ran out of memory" in failure("", raised.value).message
