"""The training of one stack of SAEs, a step at a time."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from sweeps.core import Dictionary, UnitError, derive_seed, torch_device
from sweeps.core.weights import to_device
from trainers.sae.batches import Batches
from trainers.sae.building import new_stack
from trainers.sae.members import Member
from trainers.sae.planting import draw_amounts
from trainers.sae.repairs import refit, revive
from trainers.sae.sparsity import per_member
from trainers.sae.stack import Output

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
