"""Trains several LoRA runs of one base at once. They share its weights and every pass, and nothing else."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor, nn

from sweeps.core import Examples, Model, SweepsError, TokenizedRows, TrainingRun, UnitError
from sweeps.core.weights import Network, TokenBatch, can_pack, load_network
from trainers.fine_tuning.lean.stacked import AdapterStack, StackedLayer, can_stack
from trainers.fine_tuning.learner import Learner, StepSequence
from trainers.fine_tuning.memory_use import Memory
from trainers.fine_tuning.passes import Passes, trained_parameters
from trainers.fine_tuning.resume_state import TrainedWeights
from trainers.fine_tuning.step import fit
from trainers.loop_trainer import LoopTrainer

Outcome = list[str] | UnitError


def train_together(members: Sequence[tuple[LoopTrainer, TrainingRun]]) -> list[Outcome]:
    """Each run's notes, or why it failed. Where the model or the device allows no stack, they take turns."""
    first, model = members[0][0], members[0][1].model
    network, names = load_network(model), first.adapted_layers(model)
    if len(members) == 1 or not (first.can_stack(model) and _allows_stack(network, names)):
        return [_train_alone(*member) for member in members]
    layers = [StackedLayer(network.get_submodule(name)) for name in names]
    widest = max((trainer for trainer, _ in members), key=_rank_of)
    stack = AdapterStack(layers, _rank_of(widest))
    for name, layer in zip(names, layers, strict=True):
        network.set_submodule(name, layer)

    outcomes: dict[int, Outcome] = {}
    joined: dict[int, tuple[Learner, TokenizedRows, list[str]]] = {}
    scales: dict[Learner, float] = {}
    for place, (trainer, run) in enumerate(members):
        try:
            rows, notes = trainer.training_rows(Examples.stream(run.data), model)
            learner, scale = _member(trainer, run, rows, stack)
            joined[place], scales[learner] = (learner, rows, notes), scale
        except SweepsError as error:
            outcomes[place] = UnitError(str(error))
    if joined:
        passes = _StackedPasses(network, first, model, stack, scales)
        longest = max(rows.longest_sequence for _, rows, _ in joined.values())
        memory = Memory.of(widest, model, longest, on_gpu=passes.device.type == "cuda")
        # Each run has yet to get its gradient and moments, and a pass makes copies of its adapter.
        tokens = first.micro_batch_tokens or memory.tokens_now(6 * memory.trained * len(joined))
        fit([learner for learner, _, _ in joined.values()], passes, tokens)
    for place, (learner, rows, notes) in joined.items():
        outcomes[place] = learner.error or members[place][0].notes_of_run(model, rows, notes)
    return [outcomes[place] for place in range(len(members))]


class _StackedPasses(Passes):
    def __init__(
        self, network: Network, settings: LoopTrainer, model: Model, stack: AdapterStack, scales: dict[Learner, float]
    ) -> None:
        super().__init__(network, settings, model)
        self._stack, self._scales = stack, scales

    def losses(self, micro_batch: Sequence[StepSequence]) -> Tensor:
        runs = {
            learner: [each.sequence for each in own] for learner, own in groupby(micro_batch, lambda each: each.learner)
        }
        batch = TokenBatch(self.network, list(runs.values()))
        flats, scales = [learner.weights.parameters[0] for learner in runs], [self._scales[learner] for learner in runs]
        self._stack.select(flats, scales, batch.ends, self.network.dtype)
        with self.autocast():
            return batch.losses()


def _allows_stack(network: Network, names: Sequence[str]) -> bool:
    layers = [network.get_submodule(name) for name in names]
    if not (all(type(layer) is nn.Linear for layer in layers) and can_pack(network)):
        return False
    widths = frozenset((layer.in_features, layer.out_features) for layer in layers)
    return can_stack(widths, network.device, network.dtype)


def _member(trainer: LoopTrainer, run: TrainingRun, rows: TokenizedRows, stack: AdapterStack) -> tuple[Learner, float]:
    """A run and the scale of its update. Its own peft network draws its first weights and writes its checkpoints."""
    own = trainer.trainable_network(run)
    flat = stack.flat(trained_parameters(own))
    weights = TrainedWeights([flat], partial(stack.views, rank=_rank_of(trainer)))

    @torch.no_grad()
    def save(folder: Path) -> None:
        for parameter, view in zip(trained_parameters(own), weights.by_layer([flat]), strict=True):
            parameter.copy_(view)
        trainer.save_checkpoint(own, run, folder)

    config = own.active_peft_config
    return Learner(trainer, run, rows, weights, save), config.lora_alpha / config.r


def _train_alone(trainer: LoopTrainer, run: TrainingRun) -> Outcome:
    try:
        return trainer.train(run)
    except SweepsError as error:
        return UnitError(str(error))


def _rank_of(trainer: LoopTrainer) -> int:
    return trainer.adapter_rank or 0
