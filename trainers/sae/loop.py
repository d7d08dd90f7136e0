"""The training loops of sparse autoencoders: on stored activations, and on a stream."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sweeps.core import HookPoint, TrainingRun, UnitError, derive_seed
from sweeps.core.weights import self_check_notes, to_device
from trainers.sae.members import Member
from trainers.sae.settings import SaeTrainer
from trainers.sae.training import StackTraining


@torch.inference_mode()
def fit(pairs: Sequence[tuple[SaeTrainer, TrainingRun]]) -> list[list[str] | UnitError]:
    """Train the SAEs and write their checkpoints. Returns each run's notes, or its error."""
    members = [Member.from_run(settings, run) for settings, run in pairs]
    stacks: dict[Hashable, list[Member]] = {}
    for member in members:
        alike = type(member.settings), member.settings.shape, member.run.data, member.taken, member.last_step
        stacks.setdefault(alike, []).append(member)
    if members[0].run.stream:
        _fit_on_stream([StackTraining(stack) for stack in stacks.values()], members[0].run)
    else:
        for stack in stacks.values():
            _fit_on_stored_rows(StackTraining(stack))
    return [member.failure or member.notes + self_check_notes() for member in members]


def _fit_on_stored_rows(training: StackTraining) -> None:
    batches = training.stored_batches()
    while not training.is_done:
        training.step(next(batches))
    training.finish(batches)


def _fit_on_stream(trainings: Sequence[StackTraining], run: TrainingRun) -> None:
    """Give each block of the stream to every stack that has reached it."""
    from trainers.activations.buffers import ShuffleBuffers

    assert run.stream is not None
    with torch.inference_mode(False):  # the process keeps the model, for jobs that need gradients too
        buffers = ShuffleBuffers(run.stream, run.model)
    readers = [_StreamReader(training) for training in trainings]
    while readers := [reader for reader in readers if not reader.training.is_done]:
        block = min(reader.position for reader in readers) // buffers.size
        reached = [reader for reader in readers if reader.position // buffers.size == block]
        filled = buffers.fill(block, {reader.module: reader.training.batches.width for reader in reached})
        for reader in reached:
            reader.train_on(filled[reader.module])
    for training in trainings:
        training.finish(training.stored_batches())


class _StreamReader:
    """One stack's place in a stream."""

    def __init__(self, training: StackTraining) -> None:
        site = HookPoint.read(training.members[0].run.data)
        assert site is not None
        self.training, self.module = training, site.module
        self.position = training.stack.steps * training.batch_size
        """The number of rows that it has read."""
        self._begun: list[Tensor] = []
        """The rows of a batch that the last block ended within."""

    def train_on(self, rows: Tensor) -> None:
        """Train on what is left of the block that it has reached. Each member takes the rows in its own order."""
        training = self.training
        block, start = divmod(self.position, len(rows))
        orders = np.stack([_order_of_block(member.run.seed, block, len(rows)) for member in training.members])
        while start < len(rows) and not training.is_done:
            missing = training.batch_size - self.position % training.batch_size
            indices = orders[:, start : start + missing]
            gathered = rows.index_select(0, to_device(indices.flatten(), rows.device))
            self._begun.append(gathered.unflatten(0, indices.shape))
            start += indices.shape[1]
            self.position += indices.shape[1]
            if self.position % training.batch_size == 0:
                training.step(training.batches.normalized(torch.cat(self._begun, dim=1)))
                self._begun.clear()


def _order_of_block(seed: int, block: int, size: int) -> NDArray[np.int32]:
    return np.random.default_rng(derive_seed(seed, "rows", block)).permutation(size).astype(np.int32)
