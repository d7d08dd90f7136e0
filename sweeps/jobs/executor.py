"""Computing one unit, in whichever process: fetch its inputs, run its job, commit its outputs."""

import math
import os
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

from sweeps.core import Estimate, RunningEngine, UnitError, Workload, short_list
from sweeps.jobs.base import Job, StackJob
from sweeps.jobs.context import JobContext, Service, with_weights
from sweeps.jobs.events import Failed, Finished
from sweeps.jobs.failures import failure
from sweeps.jobs.provenance import facts_of, with_copied
from sweeps.jobs.reuse import stored_rows
from sweeps.jobs.usage import ModelVersion, UsageMeter
from sweeps.primitives import secrets
from sweeps.primitives.runtime import scratch_folder
from sweeps.store import (
    Attempt,
    DamagedError,
    Folder,
    Manifest,
    Unit,
    commit,
    digest_outputs,
    fetch,
    inputs_digest,
    reject,
)
from sweeps.store.layout import STATE
from sweeps.store.ledger import first_rival
from sweeps.store.snapshots import Snapshots
from sweeps.user_code import PlugIn

Served = tuple[Attempt, str]
"""A full checkpoint for an engine to load: the attempt that holds it, and its subfolder there."""
OnStep = Callable[[str, Mapping[str, float]], None]
"""A callback that is given a unit's key and one logged step."""


@dataclass(frozen=True)
class Task:
    """A unit whose inputs are done, with all that a worker needs to compute it."""

    unit: Unit
    settings: dict[str, Any]
    job: Job
    inputs: dict[str, Attempt]
    replaces: Attempt | None = None
    """The unit's earlier attempt, which is rejected once the new one is there."""
    plug_ins: Sequence[PlugIn] = ()
    """The user's components, as they were when the unit was planned."""
    estimate: Estimate | None = None
    seed: int = 0
    """The first seed that needs it."""
    known_secrets: dict[str, str] = field(default_factory=secrets.remembered, repr=False)
    """The driver's secrets, which the worker must keep out of what it stores."""

    @property
    def read_inputs(self) -> dict[str, Attempt]:
        return self.inputs if self.job.needs.reads_inputs else {}

    @cached_property
    def served(self) -> Served | None:
        """The full checkpoint that the job's engine must load in place of the model's weights."""
        weights = self.job.needs.weights
        return (self.inputs["model"], weights.folder("model")) if weights.model else None


class JobExecutor:
    """Computes tasks in this process, with at most one running engine. Each input is fetched and verified once."""

    def __init__(self, folder: Folder, save_every_s: float = math.inf) -> None:
        self._folder, self._save_every_s = folder, save_every_s
        self._scratch = scratch_folder()
        self._fetched: dict[Attempt, Path] = {}
        self._lock = threading.Lock()
        self._engine: RunningEngine | None = None
        self._version: ModelVersion | None = None

    def close(self) -> None:
        self._stop_engine()
        self._scratch.cleanup()

    def start_engine(
        self, service: Service, workload: Workload, weights: Served | None, version: ModelVersion
    ) -> Failed | None:
        """Start the service's engine in place of the one that is running. Returns the failure, if it fails."""
        self._version = version
        try:
            self._stop_engine()
            if service.engine and service.model:
                model = with_weights(service.model, self.fetch(weights[0]) / weights[1]) if weights else service.model
                self._engine = service.engine.start(model, workload)
        except Exception as error:
            damaged = weights[0] if weights and isinstance(error, DamagedError) else None
            return replace(failure("", error), damaged_input=damaged)
        return None

    def fetch(self, attempt: Attempt) -> Path:
        with self._lock:
            if attempt not in self._fetched:
                self._fetched[attempt] = fetch(self._folder, attempt, Path(self._scratch.name))
            return self._fetched[attempt]

    def keep_only(self, attempts: Collection[Attempt]) -> None:
        """Delete every download but those of these attempts."""
        for attempt in self._fetched.keys() - attempts:
            if (local := self._fetched.pop(attempt)).is_relative_to(self._scratch.name):
                shutil.rmtree(local, ignore_errors=True)

    def compute(self, tasks: Sequence[Task], on_step: OnStep = lambda *_: None) -> list[Finished | Failed]:
        """Compute one task, or a stack of tasks. A unit's error is returned as its outcome, and never raised."""
        started_at = time.time()
        meter = UsageMeter(self._engine, self._version) if self._engine else None
        for secret, variable in tasks[0].known_secrets.items():
            secrets.remember(secret, variable)
        for attempt in dict.fromkeys(attempt for task in tasks for attempt in task.read_inputs.values()):
            try:
                self.fetch(attempt)
            except DamagedError as error:
                return [Failed(task.unit.key, str(error), damaged_input=attempt) for task in tasks]
            except Exception as error:
                return [failure(task.unit.key, error) for task in tasks]
        try:
            with tempfile.TemporaryDirectory(dir=self._scratch.name) as outputs:
                contexts = [self._context(task, Path(tempfile.mkdtemp(dir=outputs)), meter, on_step) for task in tasks]
                outcomes: Sequence[list[str] | UnitError]
                if len(tasks) == 1:
                    outcomes = [tasks[0].job.run(contexts[0])]
                else:
                    jobs = cast(list[StackJob], [task.job for task in tasks])
                    outcomes = jobs[0].run_stack(list(zip(jobs, contexts, strict=True)))
                # Each member gets an equal part of the stack's time, so that times add up to what was spent.
                each_s = (time.time() - started_at) / len(tasks)
                spans = [(started_at + n * each_s, started_at + (n + 1) * each_s) for n in range(len(tasks))]
                return [self._commit(*member) for member in zip(tasks, contexts, outcomes, spans, strict=True)]
        except Exception as error:
            return [failure(task.unit.key, error) for task in tasks]

    def _stop_engine(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def _context(self, task: Task, outputs: Path, meter: UsageMeter | None, on_step: OnStep) -> JobContext:
        for plug_in in task.plug_ins:
            plug_in.edited_since_planned()  # so that this process notes its code now, as it has just imported it
        snapshots = Snapshots(self._folder, task.unit, task.inputs)
        if task.job.needs.trains:
            snapshots.restore(outputs)
        return JobContext(
            inputs={role: self.fetch(attempt) for role, attempt in task.read_inputs.items()},
            outputs=outputs,
            engine=meter,
            on_step=partial(on_step, task.unit.key),
            offer_state=_SnapshotSaver(snapshots, outputs, self._save_every_s),
            inputs_digest=inputs_digest(task.unit, task.inputs),
            stored_rows=partial(stored_rows, self._folder),
        )

    def _commit(
        self, task: Task, context: JobContext, outcome: list[str] | UnitError, span: tuple[float, float]
    ) -> Finished | Failed:
        unit, needs, meter = task.unit, task.job.needs, cast(UsageMeter | None, context.engine)
        if isinstance(outcome, UnitError):
            return failure(unit.key, outcome)
        has_snapshots = (context.outputs / STATE).exists()
        shutil.rmtree(context.outputs / STATE, ignore_errors=True)
        if unit.kind != "prepare":  # training data is stored as it is
            secrets.redact_files(context.outputs)
        files, notes = digest_outputs(context.outputs), secrets.redacted_message(list(outcome))
        edited = sorted({name for plug_in in task.plug_ins for name in plug_in.edited_since_planned()})
        if edited:
            notes.append(
                f"{short_list(edited)} changed while the run was at work, so the next run computes this again. "
                "Mark a setting that names a log as UNTRACKED."
            )
        manifest = Manifest(
            kind=unit.kind,
            key=unit.key,
            name=unit.name,
            settings=task.settings,
            inputs={role: attempt.outputs for role, attempt in task.inputs.items()},
            files=files,
            notes=notes,
            worker=f"{socket.gethostname()}:{os.getpid()}",
            started_at=span[0],
            finished_at=span[1],
            usage=meter.usage(needs.service.engine) if needs.service and meter else {},
            gpus=os.environ.get("CUDA_VISIBLE_DEVICES", ""),
            missing=dict(+context.missing),
            sizes={name: (context.outputs / name).stat().st_size for name in files},
            made_with=secrets.redacted(facts_of(needs, meter)),
            edited=edited,
            unparsed=len(context.unparsed),
            minds_cut_offs=True,
        )
        attempt = commit(self._folder, unit, context.outputs, with_copied(manifest, context.copied, self._folder))
        if task.replaces:
            reject(self._folder, task.replaces, f"It was replaced by {attempt.name}.")
        if has_snapshots:
            Snapshots(self._folder, unit, task.inputs).discard()
        rival = first_rival(self._folder, unit, attempt)
        return Finished(unit.key, attempt, manifest, rival)


class _SnapshotSaver:
    """A run's `offer_state`: saves a resume checkpoint when the last one is `every_s` old."""

    def __init__(self, snapshots: Snapshots, outputs: Path, every_s: float) -> None:
        self._snapshots, self._outputs, self._every_s = snapshots, outputs, every_s
        self._saved_at = time.monotonic()

    def __call__(self, write: Callable[[Path], None]) -> None:
        if time.monotonic() - self._saved_at >= self._every_s:
            (self._outputs / STATE).mkdir(exist_ok=True)
            write(self._outputs / STATE)
            self._snapshots.save(self._outputs)
            self._saved_at = time.monotonic()
