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

from sweeps.core import Decoding, Estimate, Message, Model, ReloadingEngine, Request, RunningEngine, UnitError, Workload
from sweeps.jobs.context import JobContext, Service, with_weights
from sweeps.jobs.events import Failed, Finished
from sweeps.jobs.failures import failed_start, failure
from sweeps.jobs.job import BlockJob, Job, Needs, StackJob
from sweeps.jobs.metering import ModelVersion, UsageMeter
from sweeps.jobs.observed import Observation, watched
from sweeps.jobs.reuse import stored_rows, with_copied
from sweeps.models.model import ModelChangedError, unchanged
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
from sweeps.store.environment import SERVED, made_with
from sweeps.store.layout import PACKED_KINDS, STATE
from sweeps.store.ledger import first_rival
from sweeps.store.snapshots import Snapshots
from sweeps.user_code.plug_ins import PlugIn
from sweeps.user_code.watching import Accesses, Watch

_WORK_PER_SAVE = 10
"""A run trains for at least so many times as long as its last state took to save."""
_QUICK_SAVE_S = 5
_GUESSED_SAVE_BYTES_PER_S = 3e8
"""A state is written, hashed and copied."""
_NEEDS_NEW_PROCESS = Failed("", "", needs_new_process=True)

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
        self._folder = folder
        self._save_every_s = save_every_s
        self._scratch = scratch_folder()
        self._fetched: dict[Attempt, Path] = {}
        self._lock = threading.Lock()
        self._engine: RunningEngine | None = None
        self._version: ModelVersion | None = None
        self._accessed_at_start = Watch(Accesses)

    def close(self) -> None:
        self._stop_engine()
        self._scratch.cleanup()

    def start_engine(
        self, service: Service, workload: Workload, weights: Served | None, version: ModelVersion
    ) -> Failed | None:
        """Serve these weights, with the running engine if it can reload. Returns the failure, if it fails."""
        self._version = version
        if not (service.engine and service.model):
            return None
        try:
            refusal = None
            if isinstance(self._engine, ReloadingEngine):
                refusal = self._reload(self._engine, service.model, workload, weights)
                if refusal is None:
                    return None
            if self._engine:
                self._stop_engine()
                if not service.engine.restarts_in_place:
                    return refusal or _NEEDS_NEW_PROCESS
            model = self._served_model(service.model, weights)
            with watched([service.model]) as self._accessed_at_start:
                self._engine = service.engine.start(model, workload)
            if workload.adapted_layers:
                self._try_blank_adapter(model, workload)
        except Exception as error:
            damaged = weights[0] if weights and isinstance(error, DamagedError) else None
            return replace(failed_start(error), damaged_input=damaged)
        return None

    def fetch(self, attempt: Attempt) -> Path:
        with self._lock:
            if attempt not in self._fetched:
                self._fetched[attempt] = fetch(self._folder, attempt, Path(self._scratch.name))
            return self._fetched[attempt]

    def keep_only(self, attempts: Collection[Attempt]) -> None:
        """Delete every download but those of these attempts."""
        for attempt in self._fetched.keys() - attempts:
            local = self._fetched.pop(attempt)
            if local.is_relative_to(self._scratch.name):
                shutil.rmtree(local, ignore_errors=True)

    def compute(self, tasks: Sequence[Task], on_step: OnStep = lambda *_: None) -> list[Finished | Failed]:
        """Compute one task, or a stack of tasks. A unit's error is returned as its outcome, and never raised."""
        for secret, variable in tasks[0].known_secrets.items():
            secrets.remember(secret, variable)
        started_at = time.time()
        try:
            with tempfile.TemporaryDirectory(dir=self._scratch.name) as scratch:
                inputs = {}
                for attempt in dict.fromkeys(attempt for task in tasks for attempt in task.read_inputs.values()):
                    try:
                        inputs[attempt] = self._fetch_input(attempt, Path(scratch))
                    except DamagedError as error:
                        return [Failed(task.unit.key, str(error), damaged_input=attempt) for task in tasks]
                members = [self._begin(task, inputs, Path(scratch), on_step) for task in tasks]
                outcomes = _run(members)
                # Each member gets an equal part of the stack's time, so that times add up to what was spent.
                part_s = (time.time() - started_at) / len(tasks)
                ends: list[Finished | Failed] = []
                for place, (member, outcome) in enumerate(zip(members, outcomes, strict=True)):
                    if isinstance(outcome, UnitError):
                        ends.append(failure(member.task.unit.key, outcome))
                    else:
                        ends.append(self._commit(member, outcome, started_at + place * part_s, part_s))
                return ends
        except Exception as error:
            return [failure(task.unit.key, error) for task in tasks]

    def _try_blank_adapter(self, model: Model, workload: Workload) -> None:
        """Have the engine write one token under an adapter of the shape that training will give it."""
        from sweeps.models.adapter_names import write_blank_adapter

        assert self._engine is not None
        folder = Path(tempfile.mkdtemp(dir=self._scratch.name))  # it stays, as an engine may read an adapter again
        adapter = write_blank_adapter(folder, model, workload.adapted_layers, workload.max_rank)
        self._engine.generate([Request([Message(role="user", content="Hi")], 0)], Decoding(max_new_tokens=1), adapter)

    def _reload(
        self, engine: ReloadingEngine, named: Model, workload: Workload, weights: Served | None
    ) -> Failed | None:
        """Returns None if the engine now serves these weights."""
        model = self._served_model(named, weights)
        try:
            with watched([named]) as accessed:
                accessed.update(self._accessed_at_start)  # it may still hold what it read then
                self._accessed_at_start = accessed
                return None if engine.reload(model, workload) else _NEEDS_NEW_PROCESS
        except Exception as error:
            return replace(_NEEDS_NEW_PROCESS, message=failure("", error).message)

    def _served_model(self, named: Model, weights: Served | None) -> Model:
        """The model with these weights. Earlier downloads are deleted, or a long-lived engine would fill its disk."""
        if weights is None:
            return named
        attempt, subfolder = weights
        self.keep_only({attempt})
        return with_weights(named, self.fetch(attempt) / subfolder)

    def _stop_engine(self) -> None:
        if self._engine:
            self._engine.close()
            self._engine = None

    def _fetch_input(self, attempt: Attempt, scratch: Path) -> Path:
        """Checkpoints and data are kept for later units. The many small inputs are not."""
        return fetch(self._folder, attempt, scratch) if attempt.kind in PACKED_KINDS else self.fetch(attempt)

    def _begin(self, task: Task, inputs: Mapping[Attempt, Path], scratch: Path, on_step: OnStep) -> "_Member":
        meter = UsageMeter(self._engine, self._version) if self._engine else None
        outputs = Path(tempfile.mkdtemp(dir=scratch))
        ours = [self._scratch.name, self._folder.absolute]
        observation = Observation(task.plug_ins, task.job.needs.models, ours, self._accessed_at_start)
        snapshots = Snapshots(self._folder, task.unit, task.inputs)
        if task.job.needs.trains:
            observation.resumed = snapshots.restore(outputs, observation.are_current)
        state_bytes = task.estimate.state_bytes if task.estimate else 0
        context = JobContext(
            inputs={role: inputs[attempt] for role, attempt in task.read_inputs.items()},
            outputs=outputs,
            scratch=scratch,
            engine=meter,
            on_step=partial(on_step, task.unit.key),
            offer_state=_SnapshotSaver(snapshots, outputs, observation, self._save_every_s, state_bytes),
            inputs_digest=inputs_digest(task.unit, task.inputs),
            stored_rows=partial(stored_rows, self._folder),
        )
        return _Member(task, context, observation, snapshots, meter)

    def _commit(self, member: "_Member", notes: list[str], started_at: float, seconds: float) -> Finished:
        task = member.task
        context = member.context
        needs = task.job.needs
        has_snapshots = (context.outputs / STATE).exists()
        shutil.rmtree(context.outputs / STATE, ignore_errors=True)
        if task.unit.kind != "prepare":  # training data is stored as it is
            secrets.redact_files(context.outputs)
        files = digest_outputs(context.outputs)
        manifest = Manifest(
            kind=task.unit.kind,
            key=task.unit.key,
            name=task.unit.name,
            settings=task.settings,
            inputs={role: attempt.outputs for role, attempt in task.inputs.items()},
            files=files,
            notes=secrets.redacted_message(list(notes)),
            worker=f"{socket.gethostname()}:{os.getpid()}",
            started_at=started_at,
            finished_at=started_at + seconds,
            usage=member.meter.usage(needs.service.engine) if needs.service and member.meter else {},
            gpus=os.environ.get("CUDA_VISIBLE_DEVICES", ""),
            missing=dict(+context.missing),
            sizes={name: (context.outputs / name).stat().st_size for name in files},
            made_with=secrets.redacted(_made_with(needs, member.meter)),
            unparsed=len(context.unparsed),
            reads=member.observation.reads(),
        )
        if context.copied:
            manifest = with_copied(manifest, context.copied, cast(BlockJob, task.job).reuse, self._folder)
        attempt = commit(self._folder, task.unit, context.outputs, manifest)
        if task.replaces:
            reject(self._folder, task.replaces, f"It was replaced by {attempt.name}.")
        if has_snapshots:
            member.snapshots.discard()
        return Finished(task.unit.key, attempt, manifest, first_rival(self._folder, task.unit, attempt, manifest))


@dataclass(frozen=True)
class _Member:
    """One task of a stack, or a lone task, while it is computed."""

    task: Task
    context: JobContext
    observation: Observation
    snapshots: Snapshots
    meter: UsageMeter | None


def _run(members: Sequence[_Member]) -> Sequence[list[str] | UnitError]:
    """Each member's notes, or its error."""
    try:
        with watched({model for member in members for model in member.observation.models}) as watch:
            for member in members:
                member.observation.follow(watch)
            if len(members) == 1:
                return [members[0].task.job.run(members[0].context)]
            stack = [(cast(StackJob, member.task.job), member.context) for member in members]
            return stack[0][0].run_stack(stack)
    except ModelChangedError:
        for member in members:
            member.snapshots.discard()
        raise


def _made_with(needs: Needs, meter: UsageMeter | None) -> dict[str, list[str]]:
    """The versions, the device and the hosted model with which this process has just computed a unit."""
    facts = {name: [value] for name, value in made_with(on_device=bool(needs.model or needs.resources)).items()}
    if meter and meter.served_by and needs.service and needs.service.model:
        facts[f"{SERVED}{needs.service.model.revision}"] = sorted(meter.served_by)
    return facts


class _SnapshotSaver:
    """A run's `offer_state`: saves a resume checkpoint when the last one is `every_s` old.

    The state of a large model takes minutes to save, so the wait grows with the time that a save takes.
    """

    def __init__(
        self, snapshots: Snapshots, outputs: Path, observation: Observation, every_s: float, state_bytes: int
    ) -> None:
        self._snapshots = snapshots
        self._outputs = outputs
        self._observation = observation
        self._every_s = every_s
        self._wait_for(state_bytes / _GUESSED_SAVE_BYTES_PER_S)

    def __call__(self, write: Callable[[Path], None]) -> None:
        began_at = time.monotonic()
        if began_at >= self._due_at:
            (self._outputs / STATE).mkdir(exist_ok=True)
            with unchanged(self._observation.models):
                write(self._outputs / STATE)
            self._snapshots.save(self._outputs, self._observation.reads())
            self._wait_for(time.monotonic() - began_at)

    def _wait_for(self, saving_s: float) -> None:
        """Put off the next save, which should take so long."""
        wait_s = _WORK_PER_SAVE * saving_s if saving_s > _QUICK_SAVE_S else 0
        self._due_at = time.monotonic() + max(self._every_s, wait_s)
