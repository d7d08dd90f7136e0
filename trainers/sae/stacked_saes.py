"""A stack: the batched weights of several SAEs, with their forward pass, gradients and Adam step.

Every operation keeps members separate, so one member's settings or NaN cannot affect another. Gradients are written by
hand to avoid autograd's overhead; a test compares them with autograd's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag
from torch.optim.adam import adam

from sweeps.core.weights import to_device
from trainers.sae.sparsity import Sparsity, TopK

BETAS, EPSILON = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class Output:
    """The result of a forward pass."""

    codes: Tensor
    """Members × rows × atoms. A sparse stack gives only those that can fire."""
    errors: list[Tensor]
    """The reconstruction minus the input, for each prefix of the dictionary. The last is that of the whole SAE."""


class Stack:
    """Several SAEs of one shape. The first axis of every tensor is the member."""

    def __init__(
        self,
        atoms: Tensor,
        sparsity: Sparsity,
        prefixes: Sequence[int],
        projects: Tensor | int = 1,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Start from the decoder `atoms`: members × width × atoms, the fastest layout for these thin products.

        `projects` is 1 for each member whose atoms' gradients are projected onto the unit sphere, and 0 for the others.
        `dtype` is that of the dense products.
        """
        members, width, count = atoms.shape
        self.atoms = atoms / _norms(atoms)
        self.encoder = self.atoms.clone()
        self.encoder_bias, self.decoder_bias = atoms.new_zeros(members, 1, count), atoms.new_zeros(members, 1, width)
        self.sparsity = sparsity
        self.parts = [slice(*ends) for ends in pairwise([0, *prefixes])]
        self.parameters = [self.atoms, self.decoder_bias, self.encoder, self.encoder_bias, *sparsity.parameters]
        self._moments = [(torch.zeros_like(tensor), torch.zeros_like(tensor)) for tensor in self.parameters]
        self._projects, self._dtype, self.steps = projects, dtype, 0

    @property
    def state(self) -> list[Tensor]:
        """Every tensor that changes from step to step, for resume checkpoints."""
        return [*self.parameters, *chain.from_iterable(self._moments), *self.sparsity.buffers]

    def forward(self, rows: Tensor) -> Output:
        codes = self.sparsity.codes(self._product(rows, self.encoder).add_(self.encoder_bias))
        errors = [self.decoder_bias - rows]
        for part in self.parts:
            errors.append(self._product(codes[:, :, part], self.atoms[:, :, part].mT).add_(errors[-1]))
        return Output(codes, errors[1:])

    def energy(self, rows: Tensor) -> Tensor:
        """The sum of each latent's squared codes on these rows, as members × atoms."""
        return self.forward(rows).codes.square_().sum(1)

    def losses(self, output: Output) -> Tensor:
        """Each member's loss: the mean over prefixes of the squared error, plus the sparsity penalty."""
        squared = torch.stack([error.square().sum(2).mean(1) for error in output.errors]).mean(0)
        return squared + self.sparsity.penalty(output.codes)

    def gradients(self, rows: Tensor, output: Output) -> list[Tensor]:
        """The gradient of half the loss, summed over rows, for each of `parameters`."""
        errors = output.errors
        if len(errors) > 1:  # each part of the dictionary gets the errors of every prefix that contains it
            errors = list((torch.stack(errors).flip(0).cumsum(0) / len(errors)).flip(0))
        pairs = list(zip(errors, self.parts, strict=True))
        atom_grad = _concat([self._product(error.mT, output.codes[:, :, part]) for error, part in pairs])
        code_grad = _concat([self._product(error, self.atoms[:, :, part]) for error, part in pairs])
        pre_act_grad, sparsity_grads = self.sparsity.backward(code_grad, output.codes)
        encoder_grad = self._product(rows.mT, pre_act_grad)
        return [atom_grad, errors[0].sum(1, True), encoder_grad, pre_act_grad.sum(1, True), *sparsity_grads]

    def adam_step(self, gradients: Sequence[Tensor], batch_size: int, lrs: Tensor, atom_lrs: Tensor) -> None:
        """Take one Adam step with each member's learning rate, and renormalise the atoms. It overwrites `gradients`.

        The rates are on the CPU, from where they can be read without waiting for a GPU.
        """
        lrs, atom_lrs = (to_device(rates, self.atoms.device) for rates in (lrs, atom_lrs))
        rates = [atom_lrs, lrs, lrs, lrs, *(lrs * self.sparsity.lr_factors for _ in self.sparsity.parameters)]
        gradients[0].addcmul_(self.atoms, (gradients[0] * self.atoms).sum(1, True) * self._projects, value=-1)
        self.steps += 1
        correction1, correction2 = (1 - beta**self.steps for beta in BETAS)
        for parameter, gradient, lr, moments in zip(self.parameters, gradients, rates, self._moments, strict=True):
            exp_avg, exp_avg_sq = moments
            exp_avg.lerp_(gradient, 1 - BETAS[0])
            exp_avg_sq.lerp_(gradient.square_(), 1 - BETAS[1])
            direction = torch.sqrt(exp_avg_sq, out=gradient).add_(EPSILON * batch_size / 2 * correction2**0.5)
            torch.div(exp_avg, direction, out=direction)
            parameter.addcmul_(direction, lr, value=-(correction2**0.5) / correction1)
        self.atoms.div_(_norms(self.atoms))

    def reinitialize(self, member: int, latents: Tensor, directions: Tensor) -> None:
        """Point these latents at new directions, with the member's median encoder norm, bias and threshold."""
        self.atoms[member, :, latents] = atoms = directions.T / directions.norm(dim=1)
        self.encoder[member, :, latents] = atoms * self.encoder[member].norm(dim=0).median()
        for values in (self.encoder_bias, *self.sparsity.parameters):
            values[member, :, latents] = values[member].median()
        for parameter, moments in zip(self.parameters, self._moments, strict=True):
            if parameter is not self.decoder_bias:
                for moment in moments:
                    moment[member, :, latents] = 0

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.bmm(left.to(self._dtype), right.to(self._dtype)).float()


def _norms(atoms: Tensor) -> Tensor:
    return atoms.square().sum(1, True).sqrt_()


def _concat(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, 2) if len(parts) > 1 else parts[0]


_MIN_ATOMS, _MIN_ATOMS_PER_CODE = 1024, 32


def is_sparse(atoms: int, k: int) -> bool:
    """Whether a TopK SAE is wide and sparse enough to train on `SparseStack`."""
    return atoms >= max(_MIN_ATOMS, _MIN_ATOMS_PER_CODE * k)


class SparseStack(Stack):
    """A stack that computes the same as `Stack`, with `embedding_bag` over the active latents for dense products."""

    def __init__(
        self,
        atoms: Tensor,
        sparsity: TopK,
        prefixes: Sequence[int],
        projects: Tensor | int = 1,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(atoms.mT.contiguous().mT, sparsity, prefixes, projects, dtype)  # each atom is contiguous
        self._topk, self._pre_acts = sparsity, atoms.new_empty(0)

    def forward(self, rows: Tensor) -> Output:
        members, _, atoms = self.atoms.shape
        if self._pre_acts.shape[:2] != rows.shape[:2]:  # reused, since a new buffer costs page faults at each step
            self._pre_acts = rows.new_empty(*rows.shape[:2], atoms, dtype=self._dtype)
        operands = (tensor.to(self._dtype) for tensor in (self.encoder_bias, rows, self.encoder))
        codes, indices = self._topk.select(torch.baddbmm(*operands, out=self._pre_acts))
        self._latents = indices + atoms * torch.arange(members, device=rows.device).view(-1, 1, 1)
        latents, values = self._latents.flatten(0, 1), codes.flatten(0, 1)
        decoded = embedding_bag(latents, self.atoms.mT.flatten(0, 1), mode="sum", per_sample_weights=values)
        return Output(codes, [decoded.view_as(rows).add_(self.decoder_bias).sub_(rows)])

    def energy(self, rows: Tensor) -> Tensor:
        squares, energy = self.forward(rows).codes.square_(), torch.zeros_like(self.encoder_bias[:, 0])
        energy.view(-1).index_add_(0, self._latents.flatten(), squares.flatten())
        return energy

    def gradients(self, rows: Tensor, output: Output) -> list[Tensor]:
        [errors] = output.errors
        members, _, atoms = self.atoms.shape
        latents, values, table = self._latents.flatten(0, 1), output.codes.flatten(), self.atoms.mT.flatten(0, 1)
        k, positions = latents.shape[1], torch.arange(latents.numel(), device=rows.device)
        code_grad = torch.ops.aten._embedding_bag_per_sample_weights_backward(  # each code's atom times its row's error
            errors.flatten(0, 1), table, latents.flatten(), positions[::k].contiguous(), positions // k, 0
        )
        pre_act_grad = torch.where(values > 0, code_grad, 0)

        by_latent, order = latents.flatten().sort(stable=True)
        row_ids = order // k
        starts = torch.searchsorted(by_latent, torch.arange(members * atoms, device=rows.device))

        def sum_by_latent(per_row: Tensor, weights: Tensor) -> Tensor:
            """The weighted sum of `per_row` over the rows on which each latent fires."""
            sums = embedding_bag(row_ids, per_row.flatten(0, 1), starts, mode="sum", per_sample_weights=weights[order])
            return sums.view(members, atoms, -1).mT

        bias_grad = sum_by_latent(rows.new_ones(members, rows.shape[1], 1), pre_act_grad)
        return [sum_by_latent(errors, values), errors.sum(1, True), sum_by_latent(rows, pre_act_grad), bias_grad]

    def adam_step(self, gradients: Sequence[Tensor], batch_size: int, lrs: Tensor, atom_lrs: Tensor) -> None:
        """Take one step of torch's fused Adam for each member. Unfused, it would pass over large weights ten times."""
        atoms, atom_grad = self.atoms.mT, gradients[0].mT
        along = torch.bmm(atom_grad.flatten(0, 1)[:, None], atoms.flatten(0, 1)[:, :, None]).view(len(atoms), -1, 1)
        atom_grad.addcmul_(atoms, along * self._projects, value=-1)
        self.steps += 1
        options: dict[str, Any] = {"beta1": BETAS[0], "beta2": BETAS[1], "eps": EPSILON * batch_size / 2}
        options |= {"weight_decay": 0, "fused": True, "amsgrad": False, "maximize": False}
        for parameter, gradient, moments in zip(self.parameters, gradients, self._moments, strict=True):
            for member, lr in enumerate((atom_lrs if parameter is self.atoms else lrs).flatten().tolist()):
                param, grad, exp_avg, exp_avg_sq = (full[member].T.view(-1) for full in (parameter, gradient, *moments))
                adam(
                    [param], [grad], [exp_avg], [exp_avg_sq], [], [param.new_full((), self.steps - 1)], lr=lr, **options
                )
        atoms.div_(torch.linalg.vector_norm(atoms, dim=2, keepdim=True))
