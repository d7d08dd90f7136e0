"""The training of one stack of SAEs, a step at a time."""

import json
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file, save_file
from torch import Tensor

from sweeps.core import Dictionary, HookPoint, TrainingRun, UnitError, derive_seed, row_chunks, torch_device
from sweeps.core.weights import passes_self_check, self_check_notes, to_device
from trainers.sae.planting import draw_amounts
from trainers.sae.row_batches import Batches
from trainers.sae.settings import SaeTrainer
from trainers.sae.sparsity import L1, TopK, per_member
from trainers.sae.stacked_saes import Output, SparseStack, Stack, is_sparse

_TENSORS, _PROGRESS = "state.safetensors", "progress.json"


@dataclass
class Member:
    """The settings and progress of one SAE in a stack."""

    settings: SaeTrainer
    run: TrainingRun
    taken: int = 0
    """The number of steps taken before this trial resumed."""
    revived: int = 0
    """The number of dead latents resampled so far."""
    refitted: bool = False
    notes: list[str] = field(default_factory=list)
    failure: UnitError | None = None

    @classmethod
    def from_run(cls, settings: SaeTrainer, run: TrainingRun) -> "Member":
        """A new member, with its saved progress if the run resumes."""
        progress = json.loads((run.resumes / _PROGRESS).read_bytes()) if run.resumes else {}
        return cls(settings, run, **progress)

    @property
    def last_step(self) -> int:
        return self.run.pause.step(self.settings.steps) if self.run.pause else self.settings.steps

    @property
    def decay_start(self) -> int:
        """The last step before the learning rate decays."""
        return self.settings.steps - int(self.settings.settle_share * self.settings.steps)

    def lr(self, step: int) -> float:
        """The learning rate at `step`: constant, then a linear decay."""
        steps = self.settings.steps
        return self.settings.lr * min(1, (steps + 1 - step) / (steps + 1 - self.decay_start))

    def save(self, folder: Path, step: int, state: Sequence[Tensor], index: int) -> None:
        """Write a resume checkpoint. `state` is the whole stack's, in which this member is at `index`."""
        save_file({str(n): tensor[index].contiguous().cpu() for n, tensor in enumerate(state)}, folder / _TENSORS)
        progress = {"taken": step, "revived": self.revived, "refitted": self.refitted, "notes": self.notes}
        (folder / _PROGRESS).write_text(json.dumps(progress))

    def restore(self, state: Sequence[Tensor], index: int) -> None:
        """Load this member's slice of the stack's `state`, if the run resumes."""
        if self.run.resumes:
            for n, saved in load_file(self.run.resumes / _TENSORS).items():
                state[int(n)][index] = saved


def revive(stack: Stack, member: int, dead: Tensor, errors: Tensor, seed: int) -> int:
    """Resample dead latents towards a batch's residuals, favouring larger errors. Returns the number resampled."""
    weights = errors.double().square().sum(1).square().cpu().numpy()
    count = min(int(dead.sum()), int(np.count_nonzero(weights))) if np.isfinite(weights.sum()) else 0
    if count:
        rows = np.random.default_rng(seed).choice(len(weights), count, replace=False, p=weights / weights.sum())
        stack.reinitialize(member, dead.nonzero()[:count, 0], -errors[rows])
    return count


def refit(atoms: Tensor, rows: Tensor, share: float) -> None:
    """Replace each atom by the mean of the rows that project on it most. Rows that project negatively are flipped."""
    for chunk in row_chunks(atoms.shape[1], len(rows)):
        projections = atoms[:, chunk].T @ rows.T
        top_rows = projections.abs().topk(math.ceil(share * len(rows)), sorted=False).indices
        means = torch.zeros_like(projections).scatter_(1, top_rows, projections.gather(1, top_rows).sign()) @ rows
        norms = means.norm(dim=1)
        atoms[:, chunk] = torch.where(norms > 0, means.T / norms, atoms[:, chunk])


_CHECKED_ROWS, _CHECKED_WIDTH, _CHECKED_ATOMS = 128, 32, 1024
_BFLOAT16_SLACK = 50
"""bfloat16 rounds to 0.4%, and a few latents at the edge of firing then fall on its other side."""


def new_stack(members: Sequence[Member], width: int, device: str) -> Stack:
    shared = members[0].settings
    atoms = shared.atoms(width)
    rngs = [np.random.default_rng(derive_seed(member.run.seed, "weights")) for member in members]
    initial = torch.from_numpy(np.stack([rng.standard_normal((width, atoms), np.float32) for rng in rngs])).to(device)
    sparsity = shared.sparsity([member.settings for member in members], width, device)
    projects = per_member([not member.settings.raw_gradients for member in members], device)
    dtype = torch.bfloat16 if shared.precision == "bfloat16" and _mixed_precision_works(device) else torch.float32
    if isinstance(sparsity, TopK) and is_sparse(atoms, sparsity.largest_k) and _sparse_decoder_works(device):
        return SparseStack(initial, sparsity, shared.prefixes(atoms), projects, dtype)
    return Stack(initial, sparsity, shared.prefixes(atoms), projects, dtype)


def _mixed_precision_works(device: str) -> bool:
    def step(dtype: torch.dtype) -> list[Tensor]:
        return _step(Stack(_random_atoms(device), L1([0.1, 0.01], device), [_CHECKED_ATOMS], 1, dtype))[:-1]

    fast, plain = (lambda: step(torch.bfloat16)), (lambda: step(torch.float32))
    return passes_self_check("SAE products in bfloat16", device, fast, plain, slack=_BFLOAT16_SLACK)


def _sparse_decoder_works(device: str) -> bool:
    def step(kind: type[Stack]) -> list[Tensor]:
        return _step(kind(_random_atoms(device), TopK([4, 8], device), [_CHECKED_ATOMS]))

    return passes_self_check("the sparse SAE decoder", device, lambda: step(SparseStack), lambda: step(Stack))


def _random_atoms(device: str) -> Tensor:
    return torch.randn(2, _CHECKED_WIDTH, _CHECKED_ATOMS).to(device)


def _step(stack: Stack) -> list[Tensor]:
    """The errors and gradients of one step on random rows, and the atoms after it."""
    rows, rates = torch.randn(2, _CHECKED_ROWS, _CHECKED_WIDTH).to(stack.atoms.device), per_member([1e-2] * 2, "cpu")
    output = stack.forward(rows)
    gradients = stack.gradients(rows, output)
    results = [tensor.clone() for tensor in (*output.errors, *gradients)]
    stack.adam_step(gradients, _CHECKED_ROWS, rates, rates)
    return [*results, stack.atoms]


_LOGGED_STEPS, _MOST_STEPS_BETWEEN_LOGS = 50, 200
_RANKING_BATCHES, _RANKING_ROWS = 16, 8192
_OFFER_EVERY_STEPS = 16


class StackTraining:
    """Members of one class and shape, on one data set, that start and stop at the same steps."""

    def __init__(self, members: Sequence[Member]) -> None:
        first, device = members[0], torch_device()
        self.members, self.batch_size, self._steps = members, first.settings.batch_size, first.settings.steps
        self.batches = Batches(first.run.data, [member.settings.scale_inputs for member in members], device)
        self.stack = new_stack(members, self.batches.width, device)
        self._fired = torch.zeros_like(self.stack.encoder_bias, dtype=torch.bool)
        self._state, self.stack.steps = [*self.stack.state, self._fired], first.taken
        self._planted = {}
        for index, member in enumerate(members):
            member.restore(self._state, index)
            if member.settings.planted:
                features = member.settings.planted.features(self.batches.width)
                directions = torch.from_numpy(self.batches.median_norm(index) * features.directions).to(device)
                self._planted[index] = features, directions

    @property
    def is_done(self) -> bool:
        return self.stack.steps >= self.members[0].last_step or all(member.failure for member in self.members)

    def stored_batches(self) -> Iterator[Tensor]:
        """Random batches of the stored rows, from the next step on."""
        return self.batches.stream([member.run.seed for member in self.members], self.batch_size, self.stack.steps)

    def step(self, rows: Tensor) -> None:
        """Train on one batch of members × rows × width."""
        members, stack, step = self.members, self.stack, self.stack.steps + 1
        rows = self._with_planted(rows, step)
        output = stack.forward(rows)
        log_every = min(math.ceil(self._steps / _LOGGED_STEPS), _MOST_STEPS_BETWEEN_LOGS)
        if step == self._steps or (step - 1) % log_every == 0:
            self._log(output, step)
        gradients = stack.gradients(rows, output)
        self._fired.logical_or_(gradients[3])  # a latent's bias has a gradient only where it fires
        for index, member in enumerate(members):
            if step == member.decay_start + 1 and member.settings.refit != "never":
                self._refit(index)
        lrs = per_member([member.lr(step) for member in members], "cpu")
        atom_lrs = per_member([0 if member.refitted else member.lr(step) for member in members], "cpu")
        stack.adam_step(gradients, self.batch_size, lrs, atom_lrs)
        for index, member in enumerate(members):
            interval = member.settings.revive_after_steps
            if interval and step % interval == 0 and step < member.decay_start:
                seed = derive_seed(member.run.seed, "revive", step)
                member.revived += revive(stack, index, ~self._fired[index, 0], output.errors[-1][index], seed)
                self._fired[index] = False
            if step % _OFFER_EVERY_STEPS == 0 and not member.failure:
                member.run.offer_state(partial(member.save, step=step, state=self._state, index=index))

    def finish(self, batches: Iterator[Tensor]) -> None:
        """Write each member's checkpoint, with its atoms in the order of their use on `batches`."""
        for index, member in enumerate(self.members):
            if member.run.pause:
                member.save(member.run.pause.state, member.last_step, self._state, index)
        for index, (member, order) in enumerate(zip(self.members, self._rank_atoms(batches), strict=True)):
            dictionary = self._dictionary(index, order)
            if not member.failure and not all(np.isfinite(values).all() for values in dictionary.weights.values()):
                member.failure = UnitError("the weights overflowed in the last step. Try a lower trainer.lr.")
            if not member.failure:
                dictionary.write(member.run.checkpoint)
                if index in self._planted:
                    self._planted[index][0].write(member.run.checkpoint)

    def _with_planted(self, rows: Tensor, step: int) -> Tensor:
        for index, (features, directions) in self._planted.items():
            amounts = draw_amounts(
                features, self.batch_size, derive_seed(self.members[index].run.seed, "planted", step)
            )
            rows[index].addmm_(to_device(amounts, rows.device), directions)
        return rows

    def _log(self, output: Output, step: int) -> None:
        losses, l0s = self.stack.losses(output), output.codes.count_nonzero((1, 2)) / self.batch_size
        for member, loss, l0 in zip(self.members, losses.tolist(), l0s.tolist(), strict=True):
            entry = {"step": step, "steps": self._steps, "lr": member.lr(step), "loss": loss, "l0": l0}
            try:
                if not member.failure:
                    member.run.log(entry | {"revived": member.revived, "tokens": step * self.batch_size})
            except UnitError as error:
                member.failure = error

    def _refit(self, index: int) -> None:
        member, batches = self.members[index], self.batches
        member.refitted = member.settings.refit == "always" or batches.noise_floor > member.settings.noisy_above
        if member.refitted:
            refit(self.stack.atoms[index], batches.sample, member.settings.refit_share)
        if member.settings.refit == "noisy":
            outcome = "refitted" if member.refitted else "not refitted"
            member.notes.append(f"the noise floor is {batches.noise_floor:.2f}, so the atoms were {outcome}.")

    def _rank_atoms(self, batches: Iterator[Tensor]) -> Tensor:
        """Order each member's atoms by the sum of their squared codes, within each prefix so that nesting is kept."""
        count = min(_RANKING_BATCHES, math.ceil(_RANKING_ROWS / self.batch_size))
        energy = torch.stack([self.stack.energy(rows) for rows in islice(batches, count)]).sum(0)
        orders = [
            part.start + energy[:, part].argsort(dim=1, descending=True, stable=True) for part in self.stack.parts
        ]
        return torch.cat(orders, 1)

    def _dictionary(self, index: int, order: Tensor) -> Dictionary:
        """One member's SAE, in the activations' units. Unlike the stack, it takes the decoder bias off its input."""
        member, stack = self.members[index], self.stack
        scale, encoder, offset = (
            self.batches.scales[index],
            stack.encoder[index][:, order],
            stack.decoder_bias[index, 0],
        )
        weights = {
            "W_enc": encoder,
            "b_enc": scale * (stack.encoder_bias[index, 0, order] + offset @ encoder),
            "W_dec": stack.atoms[index].T[order],
            "b_dec": scale * offset + offset.new_tensor(self.batches.mean),
        }
        threshold = stack.sparsity.threshold(index)
        if threshold is not None:
            weights["threshold"] = scale * threshold.expand(len(order))[order]
        arrays = {name: tensor.cpu().numpy() for name, tensor in weights.items()}
        return Dictionary(arrays, stack.sparsity.k(index), member.settings.metadata(member.run.data))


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
