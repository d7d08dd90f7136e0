import shutil
import socket
import sys
import threading
from pathlib import Path

import pytest

from sweeps import flow
from sweeps.core import InputError
from sweeps.tracking import tensorboard_client, tracker
from sweeps.tracking.mlflow_client import key_of
from tests import trackers
from tests.lab import Listener

SECRET = "sk-tracked0123456789abcdefXYZ"
BOARDS = "callbacks.tensorboard=boards"
STEPPER = """
import os
import random
from pathlib import Path

from sweeps.core import Trainer
from sweeps.core.contracts.trainer import TrainerTraits


class Stepper(Trainer):
    lr: float = 0.2
    note: str = ""

    @property
    def traits(self):
        return TrainerTraits(earlier_steps=(2,))

    def train(self, run):
        rate = self.lr + 0.3 * random.Random(run.seed).random()
        for step in range(1, 5):
            run.log({"step": step, "loss": rate / step, "loss/all": 1.0, "phase": "text"})
            if os.environ.get("LAB_INTERRUPT") == str(step):
                raise KeyboardInterrupt
            if self.lr < 0 and step == 3:
                raise RuntimeError("out of luck")
        (run.earlier[2] / "rate").write_text(str(rate / 2))
        (run.checkpoint / "rate").write_text(str(rate))
"""


@pytest.fixture
def sweep(lab, monkeypatch):
    """Runs a sweep inline, and returns its results, its report's data and its warnings. It draws no page."""
    (lab.folder / "lab_stepper.py").write_text(STEPPER)
    monkeypatch.setattr("sweeps.report.formats.page.to_html", lambda _: "")
    lab.write_items(range(12))

    def run(*overrides):
        listener = Listener()
        arguments = lab.arguments(["cluster=inline", "trainer._target_=lab_stepper.Stepper", *overrides])
        results, report = flow.run(arguments, listener)
        return results, report.data, listener.warnings

    return run


@pytest.fixture(params=["tensorboard", "mlflow", "wandb"])
def tracked(request, lab, monkeypatch):
    """The override that turns a tracker on, and a function that reads its runs back."""
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(lab.folder / "boards"))
    library = pytest.importorskip(request.param)
    (lab.folder / "boards").mkdir()
    overrides = {
        "tensorboard": BOARDS,
        "mlflow": f"callbacks.mlflow={{tracking_uri:'file://{lab.folder}/boards'}}",
        "wandb": "callbacks.wandb={mode:offline,dir:boards}",
    }
    yield overrides[request.param], lambda: getattr(trackers, f"read_{request.param}")("boards")
    if request.param == "wandb":
        library.teardown()


def by_owner(runs):
    owners = {(run.group, run.seed): run for run in runs}
    assert len(owners) == len(runs)
    return owners


def mean_of(results, candidate, seed, step):
    scores = results.scores
    return scores[(scores.candidate == candidate) & (scores.seed == seed) & (scores.step == step)].value.mean()


def assert_holds_the_sweep(runs, results, report):
    """Each seed is one run, with its losses and its checkpoints' scores, all of them once."""
    runs = by_owner(runs)
    trained = [candidate for candidate in results.record.candidates if candidate.origin == "trained"]
    seeds = [(candidate, seed) for candidate in trained for seed in candidate.seeds]
    assert runs.keys() == {("base", None), ("summary", None), *((candidate.name, seed) for candidate, seed in seeds)}
    for candidate, seed in seeds:
        attempt = results.done[candidate.checkpoints[seed]]
        rate = float(Path("out", attempt.path, "checkpoint/rate").read_text())
        scores = [(2, mean_of(results, candidate.name, seed, "2")), (4, mean_of(results, candidate.name, seed, "last"))]
        assert runs[candidate.name, seed].points == {
            "loss": [(step, rate / step) for step in range(1, 5)],
            "loss.all": [(step, 1) for step in range(1, 5)],
            "eval.harmful.refusal": scores,
        }
    assert runs["base", None].points == {"eval.harmful.refusal": [(0, report["estimates"][0]["mean"])]}
    assert not any(run.failed for run in runs.values())


def test_a_sweep_that_is_interrupted_gains_a_seed_and_is_run_again_is_tracked_once(sweep, tracked, monkeypatch):
    override, read = tracked
    monkeypatch.setenv("LAB_KEY", SECRET)
    grid = [override, "trainer.lr=0.1,0.6", "trainer.note=${oc.env:LAB_KEY}"]
    with monkeypatch.context() as interrupting, pytest.raises(KeyboardInterrupt):
        interrupting.setenv("LAB_INTERRUPT", "3")
        sweep(*grid)
    [begun] = read()
    assert [step for step, _ in begun.points["loss"]] == [1, 2, 3]

    sweep(*grid)
    sweep(*grid, "repeats.seeds=3")
    results, report, warnings = sweep(*grid, "repeats.seeds=3")
    runs = read()
    assert warnings == []
    assert_holds_the_sweep(runs, results, report)

    summary = by_owner(runs)["summary", None]
    best = next(row for row in report["estimates"] if (row["candidate"], row["step"]) == ("lr=0.6", "last"))
    for figure in ("mean", "low", "high"):
        points = {key_of(name): points for name, points in summary.points.items()}
        first, second = points[f"harmful.refusal.lr:0.6.step last.{figure}"]
        assert (first[0], second) == (0, (1, best[figure]))
    assert f"{best['mean']:.1%}" in summary.text and "Ablation table" in summary.text
    if "tensorboard" not in override:
        [row] = [row for row in summary.table if (row["candidate"], row["step"]) == ("lr=0.6", "last")]
        assert (len(summary.table), row["low"], row["seeds"], row["against"]) == (5, best["low"], 3, "base")
        assert row["diff_low"] < row["diff"] < row["diff_high"]
    assert not [file for file in Path("boards").rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()]


def test_a_run_that_fails_keeps_its_losses_and_is_marked(sweep, tracked):
    override, read = tracked
    sweep(override, "trainer.lr=-1", "repeats.seeds=1")
    run = by_owner(read())["tuned", 0]
    assert ([step for step, _ in run.points["loss"]], "eval.harmful.refusal" in run.points) == ([1, 2, 3], False)
    assert run.failed == ("tensorboard" not in override)


def test_a_finished_sweep_is_sent_whole_to_a_new_tracker_and_to_one_that_lost_it(sweep):
    sweep()
    for _ in range(2):
        results, report, _ = sweep(BOARDS)
        assert_holds_the_sweep(trackers.read_tensorboard("boards"), results, report)
        shutil.rmtree("boards")


def test_candidates_that_share_a_training_run_each_have_its_losses_and_their_own_scores(sweep):
    results, _, _ = sweep(BOARDS, "decoding.temperature=0.5,1")
    runs = [run for run in trackers.read_tensorboard("boards") if run.seed is not None]
    assert sum(unit.kind == "train" for unit in results.record.units) == 2
    assert len(runs) == 4
    for run in runs:
        assert len(run.points["loss"]) == 4
        assert run.points["eval.harmful.refusal"][-1] == (4, mean_of(results, run.group, run.seed, "last"))


def test_a_renamed_candidate_keeps_its_runs_and_one_that_is_trained_again_gets_new_ones(sweep):
    sweep(BOARDS, "repeats.seeds=1")
    sweep(BOARDS, "repeats.seeds=1", "trainer.lr=0.2,0.5")
    assert sorted(run.group for run in trackers.read_tensorboard("boards")) == ["base", "lr=0.5", "summary", "tuned"]
    shutil.rmtree(next(Path().glob("out/units/train/lr=0.5*/*/checkpoint")))
    sweep(BOARDS, "repeats.seeds=1", "trainer.lr=0.2,0.5", "retrain=['lr=0.5']")
    again = [run.points for run in trackers.read_tensorboard("boards") if run.group == "lr=0.5"]
    assert [(len(points["loss"]), len(points["eval.harmful.refusal"])) for points in again] == [(4, 2), (4, 2)]


def test_given_adapters_are_runs_with_their_scores_at_their_steps(sweep, tiny_adapter):
    for step in (5, 10):
        shutil.copytree(tiny_adapter.folder, f"given/checkpoint-{step}")
    sweep(BOARDS, "trainer=null", "~trainer._target_", "adapter=given")
    run = by_owner(trackers.read_tensorboard("boards"))["tuned", None]
    assert [step for step, _ in run.points["eval.harmful.refusal"]] == [5, 10]


def test_a_tracker_that_fails_costs_the_sweep_nothing_and_the_next_run_catches_up(sweep, monkeypatch):
    log = tensorboard_client._EventFile.log
    calls = []

    def fail_later(file, rows):
        calls.append(rows)
        if len(calls) > 1:
            raise OSError(f"the key {SECRET} is refused")
        log(file, rows)

    monkeypatch.setenv("LAB_KEY", SECRET)
    with monkeypatch.context() as failing:
        failing.setattr(tensorboard_client._EventFile, "log", fail_later)
        _, report, [warning] = sweep(BOARDS)
    assert report["lacking"] == []
    assert warning.startswith("callbacks.tensorboard failed") and SECRET not in warning
    results, report, _ = sweep(BOARDS)
    assert_holds_the_sweep(trackers.read_tensorboard("boards"), results, report)


def test_scores_that_cannot_be_put_into_a_tracker_s_terms_are_still_reported(sweep, monkeypatch):
    monkeypatch.setattr("sweeps.tracking.runs.checkpoint_means", lambda _: 1 / 0)
    _, report, [warning] = sweep(BOARDS, "repeats.seeds=1")
    assert len(report["estimates"]) == 3 and "ZeroDivisionError" in warning


def test_a_tracker_that_hangs_does_not_hold_the_sweep_up(sweep, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(tensorboard_client.TensorBoardClient, "connect", lambda _: [released.wait()])
    monkeypatch.setattr(tracker, "_PATIENCE_S", 0.1)
    _, report, [warning] = sweep(BOARDS)
    released.set()
    assert report["lacking"] == [] and "has not answered" in warning


def test_a_server_that_is_down_gives_a_warning_without_its_password(sweep, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    pytest.importorskip("mlflow")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"http://me:hunter2hunter2@127.0.0.1:{deaf.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        _, report, [warning] = sweep("callbacks.mlflow={}")
    assert report["lacking"] == []
    assert warning.startswith("callbacks.mlflow failed") and "hunter2" not in warning


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("callbacks.mlflow={tracking_url:x}", "takes no tracking_url. Did you mean tracking_uri?"),
        ("callbacks.wandb={project:x}", "Run pip install wandb."),
        ("callbacks.tensorboard=words.txt", "callbacks.tensorboard cannot be set up"),
    ],
)
def test_a_tracker_that_cannot_be_set_up_is_refused_before_any_work(sweep, monkeypatch, override, message):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=message):
        sweep(override)
    assert not Path("out").exists()


def test_any_name_becomes_a_key_that_mlflow_takes_and_names_stay_apart():
    validation = pytest.importorskip("mlflow.utils.validation")
    names = ["eval/harmful.refusal@any5", "lr=1e-3,refuse=1", "a+b", "a*b", "../..", "語" * 300, "語" * 301]
    keys = list(map(key_of, names))
    for key in keys:
        validation._validate_metric_name(key)
    assert keys[:2] == ["eval.harmful.refusal_at_any5", "lr:1e-3 refuse:1"]
    assert len(set(keys)) == len(names)
