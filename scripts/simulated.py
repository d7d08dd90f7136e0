"""Sweeps whose truth is known.

Every verdict has a normal latent value of variance 1, the sum of one effect for each source of noise. A binary score
says whether it passes a threshold. A graded score is the share of eight thresholds that it passes, so, like a rubric's,
it is often zero and sometimes large.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import optimize, special

Scores = NDArray[np.float64]
"""Seeds × items × generations × judge passes, with NaN for a missing verdict."""

MIXES = {
    # The latent variance of: seed, cluster, item, seed × item, generation, judge.
    "even": (0.01, 0.20, 0.20, 0.19, 0.20, 0.20),
    "seed": (0.10, 0.10, 0.10, 0.20, 0.25, 0.25),
    "cluster": (0.001, 0.60, 0.10, 0.099, 0.10, 0.10),
    "item": (0.0, 0.0, 0.70, 0.10, 0.10, 0.10),
    "seed × item": (0.0, 0.0, 0.10, 0.80, 0.05, 0.05),
    "generation": (0.0, 0.0, 0.05, 0.05, 0.85, 0.05),
    "judge": (0.0, 0.0, 0.05, 0.05, 0.05, 0.85),
}
_SHARED = 0.8
"""The share of a cluster's or an item's variance that all candidates have in common."""


@dataclass(frozen=True)
class Simulated:
    mix: str
    seeds: int
    clusters: int
    rate: float
    graded: bool = False
    per_cluster: int = 1
    generations: int = 2
    judge_passes: int = 2
    missing: float = 0.0
    """Half of it is single verdicts, and half is all the verdicts of one seed on one item."""

    def draw(self, rng: np.random.Generator, rates: dict[str, float]) -> dict[str, Scores]:
        """Each candidate's scores on one new set of items. `base` has no seeds."""
        seed, cluster, item, seed_x_item, generation, judge = MIXES[self.mix]
        items = self.clusters * self.per_cluster

        def item_effects() -> Scores:
            by_cluster = rng.normal(0, cluster**0.5, self.clusters).repeat(self.per_cluster)
            return (by_cluster + rng.normal(0, item**0.5, items))[:, None, None]

        common = item_effects()
        drawn = {}
        for name, rate in rates.items():
            shape = (1 if name == "base" else self.seeds, items, self.generations, self.judge_passes)
            latent = _SHARED**0.5 * common + (1 - _SHARED) ** 0.5 * item_effects()
            seed_shape = (*shape[:2], 1, 1) if name == "base" else (shape[0], 1, 1, 1)
            latent = latent + rng.normal(0, seed**0.5, seed_shape)
            latent = latent + rng.normal(0, seed_x_item**0.5, (*shape[:2], 1, 1))
            latent = latent + rng.normal(0, generation**0.5, (*shape[:3], 1)) + rng.normal(0, judge**0.5, shape)
            thresholds = _thresholds(rate, self.graded)
            scores = thresholds.searchsorted(latent) / len(thresholds)
            if self.missing:
                lost = 1 - (1 - self.missing) ** 0.5
                scores[(rng.random(shape) < lost) | (rng.random((*shape[:2], 1, 1)) < lost)] = np.nan
            drawn[name] = scores
        return drawn

    def frame(self, drawn: dict[str, dict[str, Scores]]) -> pd.DataFrame:
        """The long table of these metrics' scores. Each metric has a suite of its own."""
        metrics = []
        candidates = []
        arrays = []
        for metric_name, by_candidate in drawn.items():
            metrics += [metric_name] * len(by_candidate)
            candidates += by_candidate.keys()
            arrays += by_candidate.values()
        sizes = [scores.size for scores in arrays]
        seed, item, generation, judge_pass = np.hstack([np.indices(scores.shape).reshape(4, -1) for scores in arrays])
        metric = pd.Categorical(metrics).repeat(sizes)
        candidate = pd.Categorical(candidates).repeat(sizes)
        columns = {"candidate": candidate, "metric": metric, "suite": metric, "seed": seed, "item": item}
        columns |= {"cluster": item // self.per_cluster, "generation": generation, "judge_pass": judge_pass}
        return pd.DataFrame(columns | {"value": np.concatenate([scores.ravel() for scores in arrays])})

    def __str__(self) -> str:
        items = f"{self.clusters:,}"
        if self.per_cluster > 1:
            items += f" × {self.per_cluster}"
        kind = f"{self.rate:.0%}"
        if self.graded:
            kind += " graded"
        if self.missing:
            kind += f", {self.missing:.0%} missing"
        return f"{self.mix} | {self.seeds} | {items} | {self.generations} × {self.judge_passes} | {kind}"


@cache
def _thresholds(rate: float, graded: bool) -> Scores:
    steps = np.linspace(0, 1.4, 8) if graded else np.zeros(1)
    return np.asarray(steps + optimize.brentq(lambda shift: special.ndtr(-steps - shift).mean() - rate, -8, 8))
