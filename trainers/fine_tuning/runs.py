"""Trains one run: in this process, or in one for each of its GPUs."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from sweeps.core import Examples, TrainingRun
from sweeps.primitives.runtime import scratch_folder
from trainers.fine_tuning.parallel.launching import train_in_processes
from trainers.fine_tuning.passes import Passes
from trainers.fine_tuning.reference import is_of_other_data, write_reference
from trainers.fine_tuning.step import Work, fit_one
from trainers.loop_trainer import LoopTrainer


def train_run(trainer: LoopTrainer, run: TrainingRun, work: Work = fit_one) -> list[str]:
    """Fill `run.checkpoint`, and return the run's notes."""
    if is_of_other_data(run):  # a subclass has changed the rows, so the shared reference does not fit them
        with scratch_folder() as folder:
            compute_reference(
                trainer, TrainingRun(run.model, run.data, 0, Path(folder), lambda _: None, adapter=run.adapter)
            )
            return train_run(trainer, replace(run, reference=Path(folder)), work)
    if trainer.processes > 1:
        return train_in_processes(trainer, run, work)
    rows, notes = trainer.training_rows(Examples.stream(run.data), run.model)
    network = trainer.trainable_network(run)
    work(trainer, run, rows, Passes(network, trainer, run.model), partial(trainer.save_checkpoint, network, run))
    return trainer.notes_of_run(run.model, rows, notes)


def compute_reference(trainer: LoopTrainer, run: TrainingRun) -> None:
    train_run(trainer, run, write_reference)
