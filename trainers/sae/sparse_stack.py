"""A stack of wide TopK autoencoders. Of its five matrix products, four need only the latents that fire."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.optim.adam import adam

from trainers.sae.sparsity import TopK
from trainers.sae.stack import BETAS, EPSILON, Pass, Stack

_LEAST_ATOMS, _LEAST_ATOMS_PER_CODE = 1024, 32


def is_sparse(atoms: int, k: int) -> bool:
    return atoms >= max(_LEAST_ATOMS, _LEAST_ATOMS_PER_CODE * k)


class SparseStack(Stack):
    def __init__(self, atoms: Tensor, sparsity: TopK, prefixes: Sequence[int], projects: Tensor | int = 1) -> None:
        super().__init__(atoms.mT.contiguous().mT, sparsity, prefixes, projects)  # an atom's values lie together
        self._top, self._inputs = sparsity, atoms.new_empty(0)

    def forward(self, rows: Tensor) -> Pass:
        members, _, atoms = self.atoms.shape
        if self._inputs.shape[:2] != rows.shape[:2]:  # kept, since the system would hand out new pages each time
            self._inputs = rows.new_empty(*rows.shape[:2], atoms)
        codes = self._top.codes(torch.baddbmm(self.encoder_bias, rows, self.encoder, out=self._inputs))
        self._latents = self._top.places + atoms * torch.arange(members, device=rows.device).view(-1, 1, 1)
        latents, values = self._latents.flatten(0, 1), self._top.values.flatten(0, 1)
        rebuilt = embedding_bag(latents, self.atoms.mT.flatten(0, 1), mode="sum", per_sample_weights=values)
        return Pass(codes, [rebuilt.view_as(rows).add_(self.decoder_bias).sub_(rows)])

    def gradients(self, rows: Tensor, last: Pass) -> list[Tensor]:
        [errors], (members, _, atoms) = last.errors, self.atoms.shape
        latents, values, table = self._latents.flatten(0, 1), self._top.values.flatten(), self.atoms.mT.flatten(0, 1)
        k, places = latents.shape[1], torch.arange(latents.numel(), device=rows.device)
        of_codes = torch.ops.aten._embedding_bag_per_sample_weights_backward(  # each code's atom times its row's error
            errors.flatten(0, 1), table, latents.flatten(), places[::k].contiguous(), places // k, 0
        )
        of_inputs = torch.where(values > 0, of_codes, 0)

        by_latent, order = latents.flatten().sort(stable=True)
        starts = torch.searchsorted(by_latent, torch.arange(members * atoms, device=rows.device))

        def summed(per_row: Tensor, weights: Tensor) -> Tensor:
            """For each latent, the weighted sum over the rows on which it fires."""
            sums = embedding_bag(
                order // k, per_row.flatten(0, 1), starts, mode="sum", per_sample_weights=weights[order]
            )
            return sums.view(members, atoms, -1).mT

        of_bias = summed(rows.new_ones(members, rows.shape[1], 1), of_inputs)
        return [summed(errors, values), errors.sum(1, True), summed(rows, of_inputs), of_bias]

    def descend(self, gradients: Sequence[Tensor], rows: int, rates: Tensor, atom_rates: Tensor) -> None:
        """With torch's fused Adam, member by member: these weights are too large to go over ten times."""
        atoms, of_atoms = self.atoms.mT, gradients[0].mT
        along = torch.bmm(of_atoms.flatten(0, 1)[:, None], atoms.flatten(0, 1)[:, :, None]).view(len(atoms), -1, 1)
        of_atoms.addcmul_(atoms, along * self._projects, value=-1)
        self.steps += 1
        options: dict[str, Any] = {"beta1": BETAS[0], "beta2": BETAS[1], "eps": EPSILON * rows / 2, "weight_decay": 0}
        for parameter, gradient, moments in zip(self.parameters, gradients, self._moments, strict=True):
            for member, rate in enumerate((atom_rates if parameter is self.atoms else rates).flatten().tolist()):
                own, slope, first, second = ([one[member].T.view(-1)] for one in (parameter, gradient, *moments))
                taken = [rates.new_tensor(self.steps - 1)]
                adam(
                    own, slope, first, second, [], taken, fused=True, amsgrad=False, maximize=False, lr=rate, **options
                )
        atoms.div_(torch.linalg.vector_norm(atoms, dim=2, keepdim=True))
