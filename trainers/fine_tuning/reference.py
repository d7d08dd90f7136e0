"""The reference's log-probabilities, which every seed and candidate of a preference loss shares."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from sweeps.core import Examples, TokenizedRows, TrainingRun
from trainers.fine_tuning.learner import StepSequence
from trainers.fine_tuning.objectives import MISMATCHED, REFERENCE_FILE, Part, mismatched, sides_of
from trainers.fine_tuning.passes import Passes
from trainers.fine_tuning.sharded_tensors import is_first_process
from trainers.fine_tuning.step import entropies_of, micro_batch_tokens
from trainers.loop_trainer import LoopTrainer

_ROWS_AT_ONCE = 256
_DATA_FILE = "data_digest.txt"


def is_of_other_data(run: TrainingRun) -> bool:
    """Whether a run's reference says that it was computed on other rows than the run's."""
    if run.reference is None or not (run.reference / _DATA_FILE).exists():
        return False
    return (run.reference / _DATA_FILE).read_text() != Examples.stream(run.data).digest


def write_reference(
    trainer: LoopTrainer, run: TrainingRun, rows: TokenizedRows, passes: Passes, save: Callable[[Path], None]
) -> None:
    """The reference is the run's own network at step 0, so the two agree in every rounding and fast path."""
    passes.network.eval()
    budget = passes.budget(micro_batch_tokens(trainer, run, rows, passes), trainer.micro_batch_size)
    logs, starts = np.zeros((len(rows), 3)), range(0, len(rows), _ROWS_AT_ONCE)
    for step, start in enumerate(starts, 1):
        indices = range(start, min(start + _ROWS_AT_ONCE, len(rows)))
        parts = [part for index in indices for part in sides_of(rows, index, index)]
        if trainer.learns_from == "labels":
            parts += [Part(index, mismatched(rows, index), 0, MISMATCHED) for index in indices]
        entropies = entropies_of([StepSequence(None, part) for part in parts], passes, budget)
        for part, entropy in zip(parts, entropies, strict=True):
            logs[part.example, part.side] -= entropy * part.sequence.trained_tokens
        run.log({"step": step, "steps": len(starts)})
    if is_first_process():
        np.save(run.checkpoint / REFERENCE_FILE, logs)
        (run.checkpoint / _DATA_FILE).write_text(Examples.stream(run.data).digest)
