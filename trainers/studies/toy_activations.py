"""Hidden activations of a toy model of superposition, whose true features are known.

The model holds more sparse features than it has dimensions (Elhage et al., 2022).
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from sweeps.core import Activations, ComputedSource, Features, Log, Matrix, derive_seed, row_chunks, write_activations

_STEPS = 2000
_BATCH_SIZE = 500
_BATCHES = 100
_LR = 1e-2
_MIN_RELATIVE_NORM = 0.25


@dataclass(frozen=True)
class Firing:
    """A distribution of sparse features: each fires at the same frequency, with a strength uniform between 0 and 1."""

    features: int
    frequency: float
    groups: int = 0
    group_size: int = 3
    together: float = 0.0
    """The fraction of rows in which one draw decides whether a whole group fires."""

    def draw(self, rng: np.random.Generator, rows: int) -> Matrix:
        """Sample feature strengths, rows × features."""
        fires = rng.random((rows, self.features)) < self.frequency
        is_tied = rng.random((rows, self.groups)) < self.together
        group_fires = rng.random((rows, self.groups)) < self.frequency
        grouped = fires[:, : self.groups * self.group_size]
        np.copyto(grouped, group_fires.repeat(self.group_size, 1), where=is_tied.repeat(self.group_size, 1))
        return fires * rng.random(fires.shape, np.float32)


def learn_directions(firing: Firing, width: int, importance_decay: float, rng: np.random.Generator, log: Log) -> Matrix:
    """Train a toy model to reconstruct x as ReLU(x W Wᵀ + b), and return W, features × width."""
    import torch

    weights = torch.from_numpy(0.2 * rng.standard_normal((firing.features, width), np.float32)).requires_grad_()
    bias = torch.zeros(firing.features, requires_grad=True)
    importance = importance_decay ** torch.arange(firing.features, dtype=torch.float32)
    batches = torch.from_numpy(firing.draw(rng, _BATCHES * _BATCH_SIZE)).split(_BATCH_SIZE)
    optimizer = torch.optim.Adam([weights, bias], _LR, fused=True)
    for step in range(_STEPS):
        optimizer.param_groups[0]["lr"] = _LR * min(1, 2 * (1 - step / _STEPS))
        batch = batches[step % _BATCHES]
        rebuilt = (batch @ weights @ weights.T + bias).relu()
        loss = ((rebuilt - batch).square() @ importance).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (step + 1) % _BATCHES == 0:
            log({"step": step + 1, "steps": _STEPS, "loss": loss.item()})
    return weights.detach().numpy()


def represented(directions: Matrix) -> Matrix:
    """The feature directions as unit rows, without those whose small norm shows that the model did not learn them."""
    norms = np.linalg.norm(directions, axis=1, keepdims=True)
    is_learned = norms[:, 0] >= _MIN_RELATIVE_NORM * norms.max()
    return np.asarray(directions[is_learned] / norms[is_learned], np.float32)


_REGIMES = {
    "A": (Firing(24, 0.04), 0.0),
    "B": (Firing(32, 0.07), 0.0),
    "C": (Firing(24, 0.07, groups=8, together=0.82), 0.0),
    "D": (Firing(22, 0.05), 0.195),
}
"""Each regime's feature distribution, and the standard deviation of its noise."""


class ToyActivations(ComputedSource):
    """A setting that is left out takes its value from `regime`."""

    regime: Literal["A", "B", "C", "D"] = "A"
    """The preset geometry of the features. A: antipodal pairs; B: spread out; C: antipodal, in triples that fire
    together; D: mostly antipodal, with noise."""
    width: Annotated[int, Field(ge=2, le=1024)] = 12
    """The width of the hidden layer."""
    rows: Annotated[int, Field(ge=Activations.MIN_ROWS)] = 20_000
    """The number of activations to sample."""
    features: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The number of features that the toy model has to represent."""
    frequency: Annotated[float, Field(gt=0, le=1)] | None = None
    """The probability that a feature fires on a row."""
    triples: Annotated[int, Field(ge=0)] | None = None
    """The number of groups of three features that fire together, as often as `together` says."""
    together: Annotated[float, Field(ge=0, le=1)] | None = None
    """The fraction of rows in which a triple fires, or stays off, as a whole."""
    noise: Annotated[float, Field(ge=0)] | None = None
    """The standard deviation of measurement noise, in each dimension."""
    importance_decay: Annotated[float, Field(gt=0, le=1)] = 0.99
    """The ratio of each feature's weight in the toy model's loss to that of the feature before it."""
    seed: int = 0
    """The random seed of the toy model and of the sampled activations."""

    @property
    def firing(self) -> Firing:
        """The regime's feature distribution, with the settings that were given."""
        preset, _ = _REGIMES[self.regime]
        return Firing(
            features=self.features or preset.features,
            frequency=self.frequency or preset.frequency,
            groups=preset.groups if self.triples is None else self.triples,
            together=preset.together if self.together is None else self.together,
        )

    @model_validator(mode="after")
    def _check_triples(self) -> Self:
        if 3 * self.firing.groups > self.firing.features:
            raise ValueError(f"{self.firing.groups} triples need more than {self.firing.features} features")
        return self

    def load(self) -> Activations:
        return _PendingActivations(digest="", width=self.width, has_features=True, from_language_model=False)

    def compute(self, loaded: Path, folder: Path, log: Log) -> list[str]:
        firing = self.firing
        _, preset_noise = _REGIMES[self.regime]
        noise = preset_noise if self.noise is None else self.noise
        rng = np.random.default_rng(derive_seed(self.seed, "toy", self.regime))
        directions = learn_directions(firing, self.width, self.importance_decay, rng, log)

        def draw_rows(chunk: slice) -> Matrix:
            count = chunk.stop - chunk.start
            return firing.draw(rng, count) @ directions + noise * rng.standard_normal((count, self.width), np.float32)

        chunks = row_chunks(self.rows, firing.features + self.width)
        write_activations(folder, map(draw_rows, chunks), self.rows)
        features = Features(represented(directions))
        features.write(folder)
        lost = firing.features - len(features.rows)
        note = f"the toy network gave up on {lost} of {firing.features} features, which do not count."
        return [note] if lost else []


class _PendingActivations(Activations):
    def write(self, folder: Path) -> None:
        """Write nothing: `compute` needs only the settings."""
