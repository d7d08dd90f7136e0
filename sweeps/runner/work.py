"""Computing one unit, in whichever process: fetch its inputs, run its job, commit its outputs."""

import ctypes
import gc
import os
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sweeps.core import EngineLostError, RunningEngine, RunStoppedError, SweepsError
from sweeps.core.errors import first_line
from sweeps.plan.jobs import Context, Generate, Grade, Job
from sweeps.plan.meter import Meter
from sweeps.runner.events import Failed, Finished
from sweeps.store import Attempt, DamagedError, Folder, Manifest, Unit, commit, fetch
from sweeps.store.attempts import digest_outputs


@dataclass(frozen=True)
class Task:
    unit: Unit
    settings: dict[str, Any]
    job: Job
    inputs: dict[str, Attempt]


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

    def compute(
        self,
        task: Task,
        engine: RunningEngine | None = None,
        on_step: Callable[[Mapping[str, float]], None] = lambda _: None,
    ) -> Finished | Failed:
        """Never raises for the unit's own errors, so that the process can go on to the next."""
        unit, started_at = task.unit, time.time()
        inputs = {}
        try:
            for role, attempt in task.inputs.items():
                try:
                    inputs[role] = self.fetch(attempt)
                except DamagedError as error:
                    return Failed(unit.key, str(error), damaged_input=attempt)
            with tempfile.TemporaryDirectory(dir=self._scratch.name) as outputs:
                meter = Meter(engine) if engine else None
                context = Context(inputs, Path(outputs), meter, on_step)
                notes = task.job.run(context)
                manifest = Manifest(
                    kind=unit.kind,
                    key=unit.key,
                    name=unit.name,
                    settings=task.settings,
                    inputs={role: attempt.outputs for role, attempt in task.inputs.items()},
                    files=digest_outputs(Path(outputs)),
                    notes=notes,
                    worker=f"{socket.gethostname()}:{os.getpid()}",
                    started_at=started_at,
                    finished_at=time.time(),
                    usage=meter.usage(task.job.service.engine)
                    if meter and isinstance(task.job, Generate | Grade)
                    else {},
                    missing=dict(context.missing),
                )
                return Finished(unit.key, commit(self._folder, unit, Path(outputs), manifest), notes)
        except Exception as error:
            return failure(unit.key, error)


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
