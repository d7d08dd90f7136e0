"""Trains several LoRA runs of one base at once. They share its weights and every pass, and nothing else.

Each run's tokens go through its own adapter, by grouped matrix products.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor, nn

from sweeps.core import Examples, Model, SweepsError, TokenizedRows, TrainingRun, UnitError
from sweeps.models.architecture import Network
from sweeps.models.device import to_device
from sweeps.models.lora_layers import AdaptedLayer, Factors
from sweeps.models.losses import TokenBatch, can_pack
from sweeps.models.networks import load_network
from sweeps.models.self_check import passes_self_check, with_gradients
from trainers.fine_tuning.learner import Learner
from trainers.fine_tuning.memory_use import STACKED_COPIES, Memory
from trainers.fine_tuning.objectives import BatchSequence
from trainers.fine_tuning.resume_state import TrainedWeights
from trainers.fine_tuning.step import Strategy, by_run, fit, trained_parameters
from trainers.preference_settings import PreferenceTune

Outcome = list[str] | UnitError
"""A run's notes, or why it failed."""

_RANK_ALIGNMENT = 8
"""Grouped products need rows of whole multiples of 16 bytes."""
_SAMPLE_RANKS = (3, 8, 12)
_SAMPLE_SCALES = (2.0, 0.5, 1.0)
_SAMPLE_TOKENS = (5, 1, 14)


def train_together(runs: Sequence[tuple[PreferenceTune, TrainingRun]]) -> list[Outcome]:
    """Each run's outcome. Where the model or the device allows no stack, they take turns."""
    first_trainer, first_run = runs[0]
    model = first_run.model
    network = load_network(model)
    layer_names = first_trainer.traits.adapted_layers(model)
    if len(runs) == 1 or not (first_trainer.can_stack(model) and _allows_stack(network, layer_names)):
        return [_train_alone(trainer, run) for trainer, run in runs]

    layers = [StackedLayer(network.get_submodule(name)) for name in layer_names]
    for name, layer in zip(layer_names, layers, strict=True):
        network.set_submodule(name, layer)
    widest_trainer = max((trainer for trainer, _ in runs), key=_rank_of)
    stack = AdapterStack(layers, _rank_of(widest_trainer))

    members: list[_Member] = []
    started: list[_Member | UnitError] = []
    for trainer, run in runs:
        try:
            members.append(_join(trainer, run, stack, run_index=len(members)))
            started.append(members[-1])
        except SweepsError as error:
            started.append(UnitError(str(error)))
    if members:
        strategy = StackStrategy(network, first_trainer, model, stack, members)
        longest = max(member.rows.longest_sequence for member in members)
        memory = Memory.of(widest_trainer, model, longest, on_gpu=strategy.device.type == "cuda")
        tokens = first_trainer.micro_batch_tokens or memory.tokens_now(STACKED_COPIES * memory.trained * len(members))
        fit([member.learner for member in members], strategy, tokens)
    return [start if isinstance(start, UnitError) else start.outcome() for start in started]


@dataclass(frozen=True)
class _Member:
    """One run of a stack."""

    trainer: PreferenceTune
    learner: Learner
    rows: TokenizedRows
    row_notes: list[str]
    flat_adapter: Tensor
    scale: float

    def outcome(self) -> Outcome:
        return self.learner.error or self.trainer.notes_of_run(self.learner.run.model, self.rows, self.row_notes)


def _join(trainer: PreferenceTune, run: TrainingRun, stack: "AdapterStack", run_index: int) -> _Member:
    """A peft network of the run's own draws its first weights, and writes its checkpoints."""
    rows, row_notes = trainer.training_rows(Examples.stream(run.data), run.model)
    peft_network = trainer.trainable_network(run)
    flat_adapter = stack.flatten(trained_parameters(peft_network))
    weights = TrainedWeights([flat_adapter], partial(stack.views, rank=_rank_of(trainer)))

    @torch.no_grad()
    def save(folder: Path) -> None:
        for parameter, view in zip(trained_parameters(peft_network), weights.by_layer([flat_adapter]), strict=True):
            parameter.copy_(view)
        trainer.save_checkpoint(peft_network, run, folder)

    learner = Learner(trainer, run, rows, weights, save, run_index)
    config = peft_network.active_peft_config
    return _Member(trainer, learner, rows, row_notes, flat_adapter, scale=config.lora_alpha / config.r)


def _train_alone(trainer: PreferenceTune, run: TrainingRun) -> Outcome:
    try:
        return trainer.train(run)
    except SweepsError as error:
        return UnitError(str(error))


def _rank_of(trainer: PreferenceTune) -> int:
    return trainer.adapter_rank or 0


class StackStrategy(Strategy):
    def __init__(
        self, network: Network, trainer: PreferenceTune, model: Model, stack: "AdapterStack", members: Sequence[_Member]
    ) -> None:
        super().__init__(network, trainer, model)
        self._stack = stack
        self._members = members

    def forward(self, micro_batch: Sequence[BatchSequence]) -> Tensor:
        members = []
        texts_by_run = []
        for run_index, sequences in by_run(micro_batch).items():
            members.append(self._members[run_index])
            texts_by_run.append([sequence.text for sequence in sequences])
        batch = TokenBatch(self.network, texts_by_run)
        flat_adapters = [member.flat_adapter for member in members]
        self._stack.select(flat_adapters, [member.scale for member in members], batch.ends, self.network.dtype)
        with self._autocast():
            return batch.losses()


class StackedLayer(AdaptedLayer):
    """A linear layer with the adapters that `AdapterStack.select` last gave it."""

    def __init__(self, base_layer: nn.Linear) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.input_width = base_layer.in_features
        self.output_width = base_layer.out_features
        self.selected: Factors | None = None

    def factors(self, dtype: torch.dtype) -> Factors:
        assert self.selected is not None
        return self.selected


class AdapterStack:
    """Gives the layers of a network the adapters of the runs in each pass.

    A run's adapter is one flat tensor, so that its optimizer takes one operation for it: every layer's A, and then
    every layer's B transposed. Ranks are padded to the largest with zeros, whose gradients are zero too.
    """

    def __init__(self, layers: Sequence[StackedLayer], largest_rank: int) -> None:
        self._layers = layers
        self._rank = math.ceil(largest_rank / _RANK_ALIGNMENT) * _RANK_ALIGNMENT
        self._down_sizes = [self._rank * layer.input_width for layer in layers]
        self._up_sizes = [self._rank * layer.output_width for layer in layers]

    def flatten(self, weights: Sequence[Tensor]) -> Tensor:
        """One run's flat tensor, from its weights in peft's order and shapes."""
        flat_adapter = weights[0].new_zeros(sum(self._down_sizes + self._up_sizes), dtype=torch.float32)
        for view, weight in zip(self.views([flat_adapter], rank=len(weights[0])), weights, strict=True):
            view.copy_(weight.detach())
        return flat_adapter.requires_grad_()

    def views(self, parameters: Sequence[Tensor], rank: int) -> list[Tensor]:
        """One run's weights in peft's order and shapes, as views of its one flat tensor."""
        [flat_adapter] = parameters
        pieces = flat_adapter.detach().split(self._down_sizes + self._up_sizes)
        matrices = [piece.view(self._rank, -1)[:rank] for piece in pieces]
        views = []
        for down, up in zip(matrices[: len(self._layers)], matrices[len(self._layers) :], strict=True):
            views += [down, up.T]
        return views

    def select(
        self, flat_adapters: Sequence[Tensor], scales: Sequence[float], run_ends: Sequence[int], dtype: torch.dtype
    ) -> None:
        """Have the next pass use these runs' adapters, each for the tokens up to its end."""
        stacked = torch.stack(list(flat_adapters))
        all_downs, all_ups = stacked.split([sum(self._down_sizes), sum(self._up_sizes)], 1)
        scaled_ups = all_ups * to_device(scales, stacked.device, stacked.dtype)[:, None]
        downs = all_downs.to(dtype).split(self._down_sizes, 1)
        ups = scaled_ups.to(dtype).split(self._up_sizes, 1)
        ends = to_device(run_ends, stacked.device, torch.int32)
        shape = (self._rank, -1)
        for layer, down, up in zip(self._layers, downs, ups, strict=True):
            layer.selected = Factors(down.unflatten(1, shape), up.unflatten(1, shape), run_ends=ends)


def _allows_stack(network: Network, layer_names: Sequence[str]) -> bool:
    """Whether stacked layers in these places give each run what it would get alone."""
    layers = [network.get_submodule(name) for name in layer_names]
    if not (all(type(layer) is nn.Linear for layer in layers) and can_pack(network)):
        return False
    widths = tuple(sorted({(layer.in_features, layer.out_features) for layer in layers}))
    case = (widths, network.device, network.dtype)
    return passes_self_check("stacking", case, lambda: _Sample(*case).together(), lambda: _Sample(*case).in_turn())


class _Sample:
    """Three runs with random adapters and tokens, on a layer for each pair of input and output widths."""

    def __init__(self, widths: Sequence[tuple[int, int]], device: torch.device, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._layers = []
        self._inputs = []
        for input_width, output_width in widths:
            base_layer = nn.Linear(input_width, output_width, device=device, dtype=dtype).requires_grad_(False)
            self._layers.append(StackedLayer(base_layer))
            self._inputs.append(torch.randn(sum(_SAMPLE_TOKENS), input_width).to(device, dtype).requires_grad_())
        self._stack = AdapterStack(self._layers, max(_SAMPLE_RANKS))
        self._adapters = []
        for rank in _SAMPLE_RANKS:
            weights = []
            for input_width, output_width in widths:
                weights.append(torch.randn(rank, input_width).to(device) / input_width**0.5)
                weights.append(torch.randn(output_width, rank).to(device) / rank**0.5)
            self._adapters.append(self._stack.flatten(weights))

    def together(self) -> list[Tensor]:
        self._stack.select(self._adapters, _SAMPLE_SCALES, list(accumulate(_SAMPLE_TOKENS)), self._dtype)
        outputs = [layer(rows) for layer, rows in zip(self._layers, self._inputs, strict=True)]
        return with_gradients(torch.cat(outputs, 1), self._inputs + self._adapters)

    def in_turn(self) -> list[Tensor]:
        """Each run by plain matrix products."""
        outputs = []
        for run, adapter in enumerate(self._adapters):
            self._stack.select([adapter], [_SAMPLE_SCALES[run]], [_SAMPLE_TOKENS[run]], self._dtype)
            run_outputs = []
            for layer, all_rows in zip(self._layers, self._inputs, strict=True):
                rows = all_rows.split(_SAMPLE_TOKENS)[run]
                factors = layer.factors(self._dtype)
                run_outputs.append(layer.base_layer(rows) + rows @ factors.down[0].T @ factors.up[0])
            outputs.append(torch.cat(run_outputs, 1))
        return with_gradients(torch.cat(outputs), self._inputs + self._adapters)
