"""The training loop of chat fine-tunes: of one run, of a stack of runs, or of one process of a parallel run."""

import gc
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from sweeps.core import TokenizedRows, TrainingRun, UnitError
from sweeps.core.weights import to_device
from trainers.fine_tuning.lean.rotation import lean_rotation
from trainers.fine_tuning.learner import Learner, StepSequence
from trainers.fine_tuning.memory_use import Memory
from trainers.fine_tuning.micro_batches import Budget, bundles_of
from trainers.fine_tuning.passes import Passes, trained_parameters
from trainers.fine_tuning.resume_state import TrainedWeights
from trainers.loop_trainer import LoopTrainer

Work = Callable[[LoopTrainer, TrainingRun, TokenizedRows, Passes, Callable[[Path], None]], None]
"""What one process does with a run's network. The last argument saves a checkpoint."""


class MicroBatchTooLargeError(Exception):
    """A micro-batch of several sequences has run out of memory. Its argument is the budget of tokens to try next."""


def fit_one(
    trainer: LoopTrainer, run: TrainingRun, rows: TokenizedRows, passes: Passes, save: Callable[[Path], None]
) -> None:
    """Take this process through all steps of one run. Raises UnitError if the run fails."""
    tokens = micro_batch_tokens(trainer, run, rows, passes)
    learner = Learner(trainer, run, rows, TrainedWeights(trained_parameters(passes.network)), save)
    fit([learner], passes, tokens)
    if learner.error:
        raise learner.error


def micro_batch_tokens(trainer: LoopTrainer, run: TrainingRun, rows: TokenizedRows, passes: Passes) -> int:
    memory = Memory.of(trainer, run.model, rows.longest_sequence, on_gpu=passes.device.type == "cuda")
    return trainer.micro_batch_tokens or memory.tokens_now(3 * memory.trained)


def fit(learners: Sequence[Learner], passes: Passes, tokens: int) -> None:
    """Step the runs together until each is over. One that fails gets an `error`, and the others go on."""
    budget = passes.budget(tokens, learners[0].settings.micro_batch_size)
    with lean_rotation(passes.network, passes.device):
        while going := [learner for learner in learners if not learner.is_over]:
            sequences = [each for learner in going for each in learner.next_batch()]
            if probes := [StepSequence(learner, part) for learner in going for part in learner.objective.probes()]:
                probed = list(zip(probes, entropies_of(probes, passes, budget), strict=True))
                for learner in {each.learner for each in probes}:
                    learner.objective.observe([(each.part, value) for each, value in probed if each.owner is learner])
            budget = _take_step(sequences, passes, budget)


@torch.no_grad()
def entropies_of(sequences: Sequence[StepSequence], passes: Passes, budget: Budget) -> list[float]:
    """Each sequence's mean cross-entropy, with no gradient."""
    places = {each: place for place, each in enumerate(sequences)}
    entropies = torch.zeros(len(sequences) + 1, device=passes.device)  # the last takes those of stand-ins
    for micro_batch in passes.micro_batches(sequences, budget):
        at = to_device([places.get(each, len(sequences)) for each in micro_batch], passes.device)
        entropies.index_add_(0, at, passes.losses(micro_batch))
    return list(passes.gathered(entropies[:-1]).tolist())


def _take_step(sequences: list[StepSequence], passes: Passes, budget: Budget) -> Budget:
    """Take one step, again with smaller micro-batches for as long as memory runs out. Returns the budget that held."""
    while sequences:
        outcome = _backpropagate(sequences, passes, budget)
        if isinstance(outcome, Tensor):
            passes.complete_gradients()
            _update(sequences, passes.gathered(outcome))
            break
        for learner in {each.learner for each in sequences}:
            learner.drop_gradients()
        gc.collect()
        torch.cuda.empty_cache()
        if len(bundles_of(outcome)) > 1:
            budget = replace(budget, tokens=budget.cost(outcome) // 2)
            if not passes.can_repeat_step:
                raise MicroBatchTooLargeError(budget.tokens)
        else:
            outcome[0].learner.error = UnitError(
                f"it ran out of memory on a single row of {budget.cost(outcome):,} tokens. Set "
                "trainer.gradient_checkpointing=true, lower trainer.max_tokens, or raise trainer.resources.gpus."
            )
            sequences = [each for each in sequences if not each.learner.error]
    return budget


def _backpropagate(sequences: list[StepSequence], passes: Passes, budget: Budget) -> Tensor | list[StepSequence]:
    """Accumulate the step's gradients. Returns each sequence's loss, or the micro-batch that ran out of memory."""
    passes.begin_step(sequences[0].learner)
    places = {each: place for place, each in enumerate(sequences)}
    losses = torch.zeros(len(sequences) + 1, device=passes.device)  # the last takes the losses of stand-ins
    for micro_batch in passes.micro_batches(sequences, budget):
        try:
            found = passes.losses(micro_batch)
            _loss_of(micro_batch, found).backward()
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
                return micro_batch
            raise
        at = to_device([places.get(each, len(sequences)) for each in micro_batch], passes.device)
        losses.index_add_(0, at, found.detach())
    return losses[:-1]


def _loss_of(micro_batch: Sequence[StepSequence], entropies: Tensor) -> Tensor:
    """The sum of what a micro-batch adds to each of its runs' losses."""
    runs = [(learner, [each.part for each in own]) for learner, own in groupby(micro_batch, lambda each: each.learner)]
    of_run = entropies.split([len(parts) for _, parts in runs])
    return torch.stack(
        [learner.objective.loss(parts, own) for (learner, parts), own in zip(runs, of_run, strict=True)]
    ).sum()


def _update(sequences: Sequence[StepSequence], losses: Tensor) -> None:
    """Step each run's optimizer, and log. Reading the losses and norms is the step's only wait for the device."""
    learners = list(dict.fromkeys(each.learner for each in sequences))
    norms = torch.stack([learner.update() for learner in learners])
    values = torch.cat([losses, norms]).tolist()
    by_learner = defaultdict(list)
    for each, loss in zip(sequences, values, strict=False):
        by_learner[each.learner].append((each, loss))
    for learner, norm in zip(learners, values[len(sequences) :], strict=True):
        try:
            learner.record(by_learner[learner], norm)
        except UnitError as error:
            learner.error = error
