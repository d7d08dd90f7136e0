"""The jobs of one training run, and of the reference that several share."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from inspect import getattr_static
from typing import ClassVar, cast

from sweeps.core import Model, Pause, StackTrainer, Trainer, TrainingRun, UnitError
from sweeps.jobs.base import Needs
from sweeps.jobs.context import JobContext, Weights
from sweeps.store.layout import CHECKPOINT, DATA, PAUSED, REFERENCE, STATE, STREAM, TRAINING_LOG, checkpoint_at


@dataclass(frozen=True)
class Train:
    kind: ClassVar[str] = "train"

    trainer: Trainer
    model: Model
    base: Weights
    seed: int
    deterministic: bool
    rung: float | None = None
    """For one part of a run in a search: the fraction of all steps at which it stops. It resumes the input `paused`."""
    streams: bool = False

    @property
    def needs(self) -> Needs:
        trainer = self.trainer
        needs = Needs("trainer", trainer.resources, model=self.model, trains=True)
        needs = replace(needs, loads_weights=trainer.traits.needs_weights)
        # A deterministic run trains alone, since on a GPU a stack's size can change its rounding.
        if not isinstance(trainer, StackTrainer) or self.deterministic or trainer.shape is None:
            return needs
        if self.streams:
            loop = getattr_static(trainer, "train_stack").__func__
            return replace(needs, stack_key=(loop, self.model, self.rung), own_inputs=(PAUSED, "data"))
        own_inputs = (PAUSED,) if trainer.shares_data else (PAUSED, "data", "adapter", REFERENCE)
        return replace(needs, stack_key=(type(trainer), trainer.shape, self.model, self.rung), own_inputs=own_inputs)

    def run(self, context: JobContext) -> list[str]:
        run = self._training_run(context)
        is_on_gpu = os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        with _deterministic_kernels() if self.deterministic and is_on_gpu else nullcontext():
            return self._check_outputs(run, self.trainer.train(run))

    @classmethod
    def run_stack(cls, members: Sequence[tuple["Train", JobContext]]) -> list[list[str] | UnitError]:
        runs = [job._training_run(context) for job, context in members]
        trainers = cast(list[StackTrainer], [job.trainer for job, _ in members])
        outcomes = trainers[0].train_stack(list(zip(trainers, runs, strict=True)))
        return [
            outcome if isinstance(outcome, UnitError) else job._check_outputs(run, outcome)
            for (job, _), run, outcome in zip(members, runs, outcomes, strict=True)
        ]

    def _training_run(self, context: JobContext) -> TrainingRun:
        steps = () if self.rung else self.trainer.traits.earlier_steps
        earlier = {step: context.outputs / checkpoint_at(step) for step in steps}
        pause = Pause(self.rung, context.outputs / PAUSED) if self.rung and self.rung < 1 else None
        checkpoint = context.outputs / CHECKPOINT
        for folder in (checkpoint, *earlier.values()):
            folder.mkdir(exist_ok=True)
        if pause:
            pause.state.mkdir(exist_ok=True)
        start, reference = context.checkpoint(self.model, self.base), context.inputs.get(REFERENCE)
        data, state = context.inputs["data"] / DATA, context.outputs / STATE
        if not state.is_dir() and (before := context.inputs.get(PAUSED)):
            state = before / PAUSED
            if (before / TRAINING_LOG).exists():
                shutil.copy(before / TRAINING_LOG, context.outputs)
        resumes = state if state.is_dir() else None
        log, offer_state = context.log, context.offer_state
        run = TrainingRun(start.model, data, self.seed, checkpoint, log, earlier, resumes, offer_state, pause)
        stream = context.inputs[STREAM] / DATA if self.streams else None
        return replace(run, adapter=start.adapter, reference=reference and reference / DATA, stream=stream)

    def _check_outputs(self, run: TrainingRun, notes: list[str] | None) -> list[str]:
        folders = {"checkpoint": run.checkpoint} | {f"earlier[{step}]": path for step, path in run.earlier.items()}
        for name, folder in folders.items():
            if not any(folder.iterdir()):
                raise UnitError(f"{type(self.trainer).__name__} wrote nothing to run.{name}.")
        return notes or []


@dataclass(frozen=True)
class ComputeReference:
    """What the runs of a preference loss need to know of their starting weights."""

    kind: ClassVar[str] = "prepare"

    trainer: Trainer
    model: Model
    base: Weights

    @property
    def needs(self) -> Needs:
        return Needs("trainer", self.trainer.resources, model=self.model)

    def run(self, context: JobContext) -> list[str]:
        start, folder = context.checkpoint(self.model, self.base), context.outputs / DATA
        folder.mkdir()
        data = context.inputs["data"] / DATA
        run = TrainingRun(start.model, data, 0, folder, context.log, adapter=start.adapter)
        self.trainer.traits.compute_reference(run)
        return []


@contextmanager
def _deterministic_kernels() -> Iterator[None]:
    """Make torch use deterministic kernels. A GPU's fastest kernels add numbers up in any order."""
    import torch

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
