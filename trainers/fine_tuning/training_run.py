"""One run from start to end: training it, or scoring its reference, in this process or in one for each of its GPUs."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from sweeps.core import Examples, TokenizedRows, TrainingRun
from sweeps.primitives.runtime import scratch_folder
from trainers.fine_tuning.lora_stack import strategy_for
from trainers.fine_tuning.memory_use import Memory
from trainers.fine_tuning.objectives import REFERENCE_FILE, SIDES, mismatched_sequence, sides_of
from trainers.fine_tuning.parallel.launching import run_in_processes
from trainers.fine_tuning.resume_state import is_first_process
from trainers.fine_tuning.step import Strategy, Work, fit, score_sequences
from trainers.preference_settings import PreferenceTune

_REFERENCE_ROWS_AT_ONCE = 256
_DATA_DIGEST_FILE = "data_digest.txt"


def train_run(trainer: PreferenceTune, run: TrainingRun) -> list[str]:
    """Fill `run.checkpoint`, and return the run's notes."""
    if not _has_reference_of_other_rows(run):
        return _do(_train, trainer, run)
    with scratch_folder() as folder:
        scoring = TrainingRun(run.model, run.data, 0, Path(folder), lambda _: None, adapter=run.adapter)
        write_reference(trainer, scoring)
        return _do(_train, trainer, replace(run, reference=Path(folder)))


def write_reference(trainer: PreferenceTune, run: TrainingRun) -> None:
    """Fill `run.checkpoint` with the log-probabilities that every seed and candidate of a preference loss shares."""
    _do(_score_reference, trainer, run)


def _has_reference_of_other_rows(run: TrainingRun) -> bool:
    """Whether a subclass has changed the rows, so that the shared reference does not fit them."""
    if run.reference is None or not (run.reference / _DATA_DIGEST_FILE).exists():
        return False
    return (run.reference / _DATA_DIGEST_FILE).read_text() != Examples.stream(run.data).digest


def _do(work: Work, trainer: PreferenceTune, run: TrainingRun) -> list[str]:
    """Do the work in each of the run's processes, and return the run's notes."""
    if trainer.processes > 1:
        return run_in_processes(work, trainer, run)
    rows, row_notes = trainer.training_rows(Examples.stream(run.data), run.model)
    work(trainer, run, rows, strategy_for(trainer, run))
    return trainer.notes_of_run(run.model, rows, row_notes)


def _train(trainer: PreferenceTune, run: TrainingRun, rows: TokenizedRows, strategy: Strategy) -> None:
    """Take this process through all steps of the run. Raises UnitError if the run fails."""
    tokens = _micro_batch_tokens(trainer, run, rows, strategy)
    learner = strategy.learner(run, rows)
    fit([learner], strategy, tokens)
    if learner.error:
        raise learner.error


def _score_reference(trainer: PreferenceTune, run: TrainingRun, rows: TokenizedRows, strategy: Strategy) -> None:
    """The reference is the run's own network at step 0, so the two agree in every rounding and fast path."""
    strategy.network.eval()
    budget = strategy.budget(_micro_batch_tokens(trainer, run, rows, strategy))
    log_probabilities = np.zeros((len(rows), len(SIDES)))
    starts = range(0, len(rows), _REFERENCE_ROWS_AT_ONCE)
    for step, start in enumerate(starts, 1):
        indices = range(start, min(start + _REFERENCE_ROWS_AT_ONCE, len(rows)))
        sequences = []
        for index in indices:
            sequences += sides_of(rows, index, example=index)
        if trainer.learns_from == "labels":
            sequences += [mismatched_sequence(rows, index, example=index) for index in indices]
        for sequence, cross_entropy in zip(sequences, score_sequences(sequences, strategy, budget), strict=True):
            log_probabilities[sequence.example, sequence.side] -= cross_entropy * sequence.trained_tokens
        run.log({"step": step, "steps": len(starts)})
    if is_first_process():
        np.save(run.checkpoint / REFERENCE_FILE, log_probabilities)
        (run.checkpoint / _DATA_DIGEST_FILE).write_text(Examples.stream(run.data).digest)


def _micro_batch_tokens(trainer: PreferenceTune, run: TrainingRun, rows: TokenizedRows, strategy: Strategy) -> int:
    memory = Memory.of(trainer, run.model, rows.longest_sequence, on_gpu=strategy.device.type == "cuda")
    gradient_and_moment_bytes = 3 * memory.trained
    return trainer.micro_batch_tokens or memory.tokens_now(gradient_and_moment_bytes)
