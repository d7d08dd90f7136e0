"""The weights of several sparse autoencoders side by side, and one step of them all.

Every operation treats members apart, so neither a neighbour's settings nor its NaN can reach a member. Gradients are
written out, to save autograd's bookkeeping; a test holds them to autograd's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from trainers.sae.sparsity import Sparsity

BETAS, EPSILON = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class Pass:
    codes: Tensor
    errors: list[Tensor]
    """The reconstruction minus the row, for each prefix of the dictionary. The last is the whole's."""


class Stack:
    def __init__(self, atoms: Tensor, sparsity: Sparsity, prefixes: Sequence[int], projects: Tensor | int = 1) -> None:
        """`atoms` is members × width × atoms, the layout in which these thin products are quickest.

        `projects` is 1 for each member whose atoms' gradients are projected on their sphere, and 0 for the others.
        """
        members, width, count = atoms.shape
        self.atoms = atoms / _norms(atoms)
        self.encoder = self.atoms.clone()
        self.encoder_bias, self.decoder_bias = atoms.new_zeros(members, 1, count), atoms.new_zeros(members, 1, width)
        self.sparsity = sparsity
        self.parts = [slice(*ends) for ends in pairwise([0, *prefixes])]
        self.parameters = [self.atoms, self.decoder_bias, self.encoder, self.encoder_bias, *sparsity.parameters]
        self._moments = [(torch.zeros_like(one), torch.zeros_like(one)) for one in self.parameters]
        self._projects, self.steps = projects, 0

    @property
    def state(self) -> list[Tensor]:
        """All that changes from step to step, members first."""
        return [*self.parameters, *(moment for pair in self._moments for moment in pair), *self.sparsity.memory]

    def forward(self, rows: Tensor) -> Pass:
        codes = self.sparsity.codes(torch.bmm(rows, self.encoder).add_(self.encoder_bias))
        errors = [self.decoder_bias - rows]
        for part in self.parts:
            errors.append(torch.bmm(codes[:, :, part], self.atoms[:, :, part].mT).add_(errors[-1]))
        return Pass(codes, errors[1:])

    def losses(self, last: Pass) -> Tensor:
        squared = torch.stack([error.square().sum(2).mean(1) for error in last.errors]).mean(0)
        return squared + self.sparsity.penalty(last.codes)

    def gradients(self, rows: Tensor, last: Pass) -> list[Tensor]:
        """Of half the loss summed over rows, for each of `parameters`."""
        felt = last.errors
        if len(felt) > 1:  # a part of the dictionary answers for every prefix that holds it
            felt = list((torch.stack(felt).flip(0).cumsum(0) / len(felt)).flip(0))
        pairs = list(zip(felt, self.parts, strict=True))
        of_atoms = _joined([torch.bmm(error.mT, last.codes[:, :, part]) for error, part in pairs])
        of_codes = _joined([torch.bmm(error, self.atoms[:, :, part]) for error, part in pairs])
        of_inputs, own = self.sparsity.backward(of_codes, last.codes)
        return [of_atoms, felt[0].sum(1, True), torch.bmm(rows.mT, of_inputs), of_inputs.sum(1, True), *own]

    def descend(self, gradients: Sequence[Tensor], rows: int, rates: Tensor, atom_rates: Tensor) -> None:
        """One step of Adam, with each member's own rate. Atoms keep unit norm."""
        gradients[0].addcmul_(self.atoms, (gradients[0] * self.atoms).sum(1, True) * self._projects, value=-1)
        self.steps += 1
        first_debias, second_debias = (1 - beta**self.steps for beta in BETAS)
        for parameter, gradient, (first, second) in zip(self.parameters, gradients, self._moments, strict=True):
            first.lerp_(gradient, 1 - BETAS[0])
            second.lerp_(gradient.square_(), 1 - BETAS[1])
            direction = torch.sqrt(second, out=gradient).add_(EPSILON * rows / 2 * second_debias**0.5)
            torch.div(first, direction, out=direction)
            rate = atom_rates if parameter is self.atoms else rates
            parameter.addcmul_(direction, rate, value=-(second_debias**0.5) / first_debias)
        self.atoms.div_(_norms(self.atoms))

    def restart(self, member: int, latents: Tensor, directions: Tensor) -> None:
        """Point these latents at new directions, with an encoder as strong and as choosy as the member's typical."""
        self.atoms[member, :, latents] = atoms = directions.T / directions.norm(dim=1)
        self.encoder[member, :, latents] = atoms * self.encoder[member].norm(dim=0).median()
        for values in (self.encoder_bias, *self.sparsity.parameters):
            values[member, :, latents] = values[member].median()
        for parameter, moments in zip(self.parameters, self._moments, strict=True):
            for moment in moments if parameter is not self.decoder_bias else ():
                moment[member, :, latents] = 0


def _norms(atoms: Tensor) -> Tensor:
    return atoms.square().sum(1, True).sqrt_()


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 2) if len(parts) > 1 else parts[0]
