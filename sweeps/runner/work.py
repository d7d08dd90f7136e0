"""Computing one unit, in whichever process: fetch its inputs, run its job, commit its outputs."""

import ctypes
import gc
import os
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from sweeps.core import EngineLostError, RunningEngine, RunStoppedError, SweepsError, UnitError
from sweeps.core.errors import first_line
from sweeps.plan.jobs import Context, Generate, Grade, Job, Train
from sweeps.plan.meter import Meter
from sweeps.runner.events import Failed, Finished
from sweeps.store import Attempt, DamagedError, Folder, Manifest, Unit, commit, fetch
from sweeps.store.attempts import digest_outputs

Served = tuple[Attempt, str]
"""A unit's outputs, and the folder in them."""
OnStep = Callable[[str, Mapping[str, float]], None]
"""Is given a unit's key, and what it has logged."""


@dataclass(frozen=True)
class Task:
    unit: Unit
    settings: dict[str, Any]
    job: Job
    inputs: dict[str, Attempt]

    @property
    def served(self) -> Served | None:
        """The weights that its engine must hold in place of the model's."""
        if isinstance(self.job, Generate) and "model" in self.inputs:
            return self.inputs["model"], self.job.weights.folder("model")
        return None


class Workbench:
    """One process's access to the store. Each input is fetched and verified once."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._scratch = tempfile.TemporaryDirectory(prefix="sweeps-")
        self._fetched: dict[Attempt, Path] = {}

    def close(self) -> None:
        self._scratch.cleanup()

    def fetch(self, attempt: Attempt) -> Path:
        if attempt not in self._fetched:
            self._fetched[attempt] = fetch(self._folder, attempt, Path(tempfile.mkdtemp(dir=self._scratch.name)))
        return self._fetched[attempt]

    def compute(self, task: Task, engine: RunningEngine | None = None) -> Finished | Failed:
        return self.compute_together([task], engine)[0]

    def compute_together(
        self, tasks: Sequence[Task], engine: RunningEngine | None = None, on_step: OnStep = lambda *_: None
    ) -> list[Finished | Failed]:
        """One task, or a stack of training runs. Never raises for a unit's own errors, so the process can go on."""
        started_at, meter = time.time(), Meter(engine) if engine else None
        try:
            inputs = {}
            for role, attempt in tasks[0].inputs.items():  # the members of a stack have the same
                try:
                    inputs[role] = self.fetch(attempt)
                except DamagedError as error:
                    return [Failed(task.unit.key, str(error), damaged_input=attempt) for task in tasks]
            with tempfile.TemporaryDirectory(dir=self._scratch.name) as outputs:
                contexts = [
                    Context(inputs, Path(tempfile.mkdtemp(dir=outputs)), meter, partial(on_step, task.unit.key))
                    for task in tasks
                ]
                outcomes: Sequence[list[str] | UnitError]
                if len(tasks) == 1:
                    outcomes = [tasks[0].job.run(contexts[0])]
                else:
                    outcomes = Train.run_stack([(cast(Train, a.job), b) for a, b in zip(tasks, contexts, strict=True)])
                # Each member gets an equal part of the stack's time, so that times add up to what was spent.
                each_s = (time.time() - started_at) / len(tasks)
                spans = [(started_at + n * each_s, started_at + (n + 1) * each_s) for n in range(len(tasks))]
                return [self._commit(*member) for member in zip(tasks, contexts, outcomes, spans, strict=True)]
        except Exception as error:
            return [failure(task.unit.key, error) for task in tasks]

    def _commit(
        self, task: Task, context: Context, outcome: list[str] | UnitError, span: tuple[float, float]
    ) -> Finished | Failed:
        unit, job, meter = task.unit, task.job, context.engine
        if isinstance(outcome, UnitError):
            return failure(unit.key, outcome)
        metered = isinstance(meter, Meter) and isinstance(job, Generate | Grade) and meter.usage(job.service.engine)
        manifest = Manifest(
            kind=unit.kind,
            key=unit.key,
            name=unit.name,
            settings=task.settings,
            inputs={role: attempt.outputs for role, attempt in task.inputs.items()},
            files=digest_outputs(context.outputs),
            notes=outcome,
            worker=f"{socket.gethostname()}:{os.getpid()}",
            started_at=span[0],
            finished_at=span[1],
            usage=metered or {},
            missing=dict(context.missing),
        )
        return Finished(unit.key, commit(self._folder, unit, context.outputs, manifest), outcome)


def failure(key: str, error: BaseException) -> Failed:
    message = str(error) if isinstance(error, SweepsError) else f"{type(error).__name__}: {first_line(error)}"
    trace = "".join(traceback.format_exception(error))
    return Failed(key, message, trace, isinstance(error, EngineLostError), stops_run=isinstance(error, RunStoppedError))


def hide_gpus() -> None:
    """For a worker that holds no GPU, which Ray would still let see them all."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def release_memory() -> None:
    """Tune gives each trial a new thread, and glibc keeps what each thread has freed: gigabytes after ten trials."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
