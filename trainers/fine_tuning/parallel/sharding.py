"""What each process of a parallel run does: it holds a shard of the model, and takes a part of every batch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers.modeling_layers import GradientCheckpointingLayer

from sweeps.core import Examples, Model, TrainingRun, derive_seed, torch_device
from sweeps.core.weights import Network
from trainers.fine_tuning.learner import Learner, StepSequence
from trainers.fine_tuning.micro_batches import Budget, bundles_of
from trainers.fine_tuning.passes import Passes, trained_parameters, widen_trained_weights
from trainers.fine_tuning.sharded_tensors import is_first_process, whole
from trainers.fine_tuning.step import Work
from trainers.loop_trainer import LoopTrainer


def train_shard(trainer: LoopTrainer, run: TrainingRun, work: Work) -> list[str]:
    """Train as one process of an initialized process group, and return the run's notes."""
    rows, notes = trainer.training_rows(Examples.stream(run.data), run.model)
    # The weights are mapped from their files, and reach the device one layer at a time.
    network = trainer.trainable_network(run, torch_device() if trainer.is_quantized else "cpu")
    work(trainer, run, rows, _ShardedPasses(network, trainer, run.model), partial(_save, trainer, network, run))
    return trainer.notes_of_run(run.model, rows, notes)


class _Root(nn.Module):
    """Runs a function of the network as one forward pass, so that the output layer stays gathered for the loss."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class _ShardedPasses(Passes):
    """The model's own weights are sharded. An adapter is small, and a 4-bit base cannot be, so those are copied."""

    can_repeat_step = False

    def __init__(self, network: Network, trainer: LoopTrainer, model: Model) -> None:
        self._root, self._is_quantized = _Root(network), trainer.is_quantized
        self._copied: list[Any] = [] if trainer.trains_own_weights else trained_parameters(network)
        self._rank, self._size = distributed.get_rank(), distributed.get_world_size()
        super().__init__(network, trainer, model)

    def budget(self, tokens: int, sequences: int | None) -> Budget:
        least = torch.tensor(tokens, device=self.device)
        distributed.all_reduce(least, distributed.ReduceOp.MIN)
        found: list[Budget] = []
        own = partial(super().budget, int(least), sequences)
        with torch.no_grad():
            self._root(lambda: found.append(own()))
        packs = torch.tensor(int(found[0].packs), device=self.device)
        distributed.all_reduce(packs, distributed.ReduceOp.MIN)
        return replace(found[0], packs=bool(packs))

    def begin_step(self, learner: Learner) -> None:
        torch.manual_seed(derive_seed(learner.run.seed, "dropout", learner.step, self._rank))

    def micro_batches(self, sequences: Sequence[StepSequence], budget: Budget) -> list[list[StepSequence]]:
        """This process's part. All must make as many passes, so it may get stand-ins, which have no weight."""
        parts: list[list[StepSequence]] = [[] for _ in range(self._size)]
        longest_first = sorted(sequences, key=lambda each: -len(each.sequence.tokens))
        for bundle in bundles_of(longest_first):
            min(parts, key=budget.cost).extend(bundle)
        splits = [budget.split(part) for part in parts]
        own = splits[self._rank]
        stand_in = replace(longest_first[-1], part=longest_first[-1].part._replace(weight=0.0, side=None))
        return own + [[stand_in]] * (max(map(len, splits)) - len(own))

    def losses(self, micro_batch: Sequence[StepSequence]) -> Tensor:
        losses: Tensor = self._root(partial(super().losses, micro_batch))
        return losses

    def complete_gradients(self) -> None:
        if gradients := [parameter.grad for parameter in self._copied if parameter.grad is not None]:
            summed = torch.cat([gradient.flatten() for gradient in gradients])
            distributed.all_reduce(summed)
            for gradient, values in zip(gradients, summed.split([each.numel() for each in gradients]), strict=True):
                gradient.copy_(values.view_as(gradient))
        else:  # FSDP has taken the mean over processes, where the step's loss is their sum
            for parameter in trained_parameters(self.network):
                if parameter.grad is not None:
                    parameter.grad.mul_(self._size)

    def gathered(self, losses: Tensor) -> Tensor:
        distributed.all_reduce(losses)
        return losses

    def _place(self) -> None:
        for parameter in self._copied:
            parameter.data = parameter.data.to(self.device, torch.float32)
        if self._is_quantized:
            return
        mesh = init_device_mesh(self.device.type, (self._size,))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if self._is_bfloat16 else MixedPrecisionPolicy()
        layers = [module for module in self.network.modules() if isinstance(module, GradientCheckpointingLayer)]
        for module in [*reversed(layers), self._root]:
            widen_trained_weights(module)
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=set(self._copied))


@torch.no_grad()
def _save(trainer: LoopTrainer, network: Network, run: TrainingRun, folder: Path) -> None:
    """The first process writes the checkpoint, from a plain network in main memory where it must hold whole weights."""
    if trainer.adapter_rank is not None:
        if is_first_process():
            trainer.save_checkpoint(network, run, folder)
        return
    plain = trainer.trainable_network(run, "cpu") if is_first_process() else None
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            values = whole(parameter)
            if plain:
                plain.get_parameter(name).data = values.cpu()
    if plain:
        trainer.save_checkpoint(plain, run, folder)
