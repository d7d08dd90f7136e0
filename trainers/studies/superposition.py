"""The toy model of superposition, which holds more sparse features than it has dimensions (Elhage et al., 2022)."""

from dataclasses import dataclass

import numpy as np

from sweeps.core import Log, Matrix

_STEPS, _BATCH_SIZE, _BATCHES, _LR = 2000, 500, 100, 1e-2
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
        loss = (((batch @ weights @ weights.T + bias).relu() - batch).square() @ importance).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (step + 1) % _BATCHES == 0:
            log({"step": step + 1, "steps": _STEPS, "loss": loss.item()})
    return weights.detach().numpy()


def represented(directions: Matrix) -> Matrix:
    """The feature directions as unit rows, without those whose small norm shows that the model did not learn them."""
    norms = np.linalg.norm(directions, axis=1, keepdims=True)
    return np.asarray((directions / norms)[norms[:, 0] >= _MIN_RELATIVE_NORM * norms.max()], np.float32)
