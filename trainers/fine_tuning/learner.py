"""The progress of one training run: its batches, its optimizer, its log and its checkpoints."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from torch.optim import AdamW

from sweeps.core import TokenizedRows, TokenSequence, TrainingRun, UnitError
from trainers.fine_tuning.batches import batches_of
from trainers.fine_tuning.objectives import CHOSEN, REJECTED, Objective, Part, PreferenceObjective
from trainers.fine_tuning.resume_state import TrainedWeights, load_state, save_state
from trainers.fine_tuning.sharded_tensors import whole
from trainers.preference_settings import PreferenceTune


@dataclass(frozen=True, eq=False)
class StepSequence:
    """One sequence of one run's step."""

    owner: "Learner | None"
    """None outside training, as for a reference."""
    part: Part

    @property
    def learner(self) -> "Learner":
        assert self.owner is not None
        return self.owner

    @property
    def sequence(self) -> TokenSequence:
        return self.part.sequence

    @property
    def bundle(self) -> Hashable:
        """Sequences with equal bundles must share a pass, as the sides of a pair do."""
        return (self.owner, self.part.example) if self.part.side in (CHOSEN, REJECTED) else self


class Learner:
    """The loop calls `next_batch`, `update` and `record` once a step, until the run `is_over`."""

    def __init__(
        self,
        settings: PreferenceTune,
        run: TrainingRun,
        rows: TokenizedRows,
        weights: TrainedWeights,
        save: Callable[[Path], None],
    ) -> None:
        """`save` writes a checkpoint of the weights as they are then."""
        self.settings, self.run, self.weights = settings, run, weights
        self.error: UnitError | None = None
        self._save = save
        self.objective = PreferenceObjective(rows, settings, run.reference) if run.reference else Objective(rows)
        self._optimizer = AdamW(
            weights.parameters, settings.lr, settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        self._steps = settings.total_steps(len(rows))
        settings.check_checkpoint_steps(self._steps)
        self._last_step = run.pause.step(self._steps) if run.pause else self._steps
        self.step = load_state(run.resumes, weights, self._optimizer) if run.resumes else 0
        """The number of steps that have begun."""

        self._groups = groups = [rows.group_names[number] for number in rows.groups]
        self._batches, self._batch = batches_of(groups, settings, run.seed), list[int]()
        self._group_weights = settings.group_weights(rows.group_sizes)
        self._weight_so_far = dict.fromkeys(self._group_weights, 0.0)
        for indices in islice(self._batches, self.step):  # skip the batches that were trained on before resuming
            self._count(groups[index] for index in indices)
        if self.is_over:  # a search's two pauses may round to one step
            self._finish()

    @property
    def is_over(self) -> bool:
        return self.error is not None or self.step >= self._last_step

    def next_batch(self) -> list[StepSequence]:
        """Begin a step."""
        self.step, self._batch = self.step + 1, next(self._batches)
        weights = [self._group_weights[self._groups[index]] / len(self._batch) for index in self._batch]
        return [StepSequence(self, part) for part in self.objective.begin(self._batch, weights)]

    def drop_gradients(self) -> None:
        self._optimizer.zero_grad()

    def update(self) -> Tensor:
        """Take the optimizer's step, and return the gradient's norm. It does not wait for the device."""
        norm = torch.nn.utils.clip_grad_norm_(self.weights.parameters, self.settings.max_grad_norm or math.inf)
        self._optimizer.param_groups[0]["lr"] = self._lr
        self._optimizer.step()
        self.drop_gradients()
        return whole(norm)

    def record(self, losses: Sequence[tuple[StepSequence, float]], grad_norm: float) -> None:
        """Log the step, and save what is due. Raises UnitError if the run has diverged."""
        own_losses, figures = self.objective.summary([each.part for each, _ in losses], [value for _, value in losses])
        loss = figures["loss"]
        if not math.isfinite(loss + grad_norm):
            what = f"loss became {loss}" if not math.isfinite(loss) else f"gradient became {grad_norm}"
            raise UnitError(f"the {what} at step {self.step} of {self._steps}. Try a lower trainer.lr.")
        groups = [self._groups[index] for index in self._batch]
        group_losses: defaultdict[str, float] = defaultdict(float)
        for group, own in zip(groups, own_losses, strict=True):
            group_losses[group] += own
        self._count(groups)
        total = sum(self._weight_so_far.values())
        self.run.log(
            {"step": self.step, "steps": self._steps, "lr": self._lr, "loss": loss, "grad_norm": grad_norm}
            | figures
            | {f"loss/{group}": group_losses[group] / groups.count(group) for group in sorted(group_losses)}
            | {f"gradient_share/{group}": weight / total for group, weight in self._weight_so_far.items()}
        )
        if self.step in self.run.earlier:
            self._save_if_finite(self.run.earlier[self.step])
        if self.is_over:
            self._finish()
        else:
            self.run.offer_state(partial(save_state, step=self.step, weights=self.weights, optimizer=self._optimizer))

    @property
    def _lr(self) -> float:
        settings = self.settings
        return settings.lr * lr_factor(self.step, self._steps, settings.warmup_share, settings.decay_share)

    def _count(self, groups: Iterable[str]) -> None:
        for group in groups:
            self._weight_so_far[group] += self._group_weights[group]

    def _finish(self) -> None:
        if self.run.pause:
            save_state(self.run.pause.state, self.step, self.weights, self._optimizer)
        self._save_if_finite(self.run.checkpoint)

    def _save_if_finite(self, folder: Path) -> None:
        if not all(whole(parameter.detach()).isfinite().all() for parameter in self.weights.parameters):
            raise UnitError(f"the weights overflowed in step {self.step}. Try a lower trainer.lr.")
        self._save(folder)


def lr_factor(step: int, steps: int, warmup_share: float, decay_share: float = 1) -> float:
    """The learning-rate multiplier: linear warmup, a plateau, then cosine decay.

    `step` counts from 1, and no step has a rate of zero.
    """
    warmup = math.ceil(warmup_share * steps)
    decay = round(decay_share * (steps - warmup))
    if step <= steps - decay:
        return min(step / max(warmup, 1), 1)
    return (1 + math.cos(math.pi * (step - (steps - decay) - 1) / decay)) / 2
