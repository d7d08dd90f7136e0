"""The chance that a design shows a difference, given where its noise comes from."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

from sweeps.stats.columns import Floats
from sweeps.stats.intervals import Multipliers, Noise, Part, Terms, pooled_df, steadied

POWER = 0.8
_NODES = 24


@dataclass(frozen=True, order=True)
class Size:
    seeds: int
    clusters: int
    generations: int
    judge_passes: int


@dataclass(frozen=True)
class PairNoise:
    """The variances behind a difference between two candidates. All but `seed` are those of one cluster's mean."""

    trained: int
    """How many of the two have seeds."""
    seed: float
    paired: float
    """How much the true difference varies from cluster to cluster."""
    seed_x_item: float
    generation: float
    judge: float
    level: tuple[float, float] | None = None
    """For a bounded metric and a pair that holds the base: how far the base is from the best value, and the worst."""

    def from_passes(self, size: Size) -> float:
        return (self.generation + self.judge / size.judge_passes) / size.generations

    def power(self, size: Size, difference: float, alpha: float) -> float:
        """Of our own interval, which is wider than the truth would need when seeds are few."""
        passes, df = self.from_passes(size), size.seeds - 1
        from_clusters = (self.paired + (2 - self.trained) * passes) / size.clusters
        residual = (self.seed_x_item + passes) / (size.seeds * size.clusters)
        from_seeds = self.seed / size.seeds + residual
        seen = steadied(from_seeds * _chi_squares(df), residual, df) if self.trained else np.zeros(1)
        sides = [seen, seen[:, None]][: self.trained]
        multipliers = Multipliers.at(
            alpha, pooled_df(sides, [df] * len(sides)) if sides else 0, max(size.clusters - 1, 1)
        )
        square = multipliers.square(Terms(sum(sides), from_clusters, self.trained * residual))
        if self.level and self.trained == 1 and difference < self.level[0]:
            # Only one of the two has seed noise, so the skew of its interval is not offset by the other's.
            to_best, to_worst = self.level
            base = Part(Terms(clusters=from_clusters - self.paired / size.clusters / 2), (to_worst, to_best), 0)
            own, room = self.paired / size.clusters / 2, (to_best - difference, to_worst + difference)
            parts = ([Part(Terms(one, own, residual), room, 0), base] for one in seen.tolist())
            square = np.array([Noise([df, max(size.clusters - 1, 1), 0], two, 0).reach(1, alpha) for two in parts]) ** 2
        se = np.sqrt(from_clusters + self.trained * from_seeds)
        return float(np.mean(special.ndtr((difference - np.sqrt(square)) / se))) if se else 1.0


@cache
def _chi_squares(df: int) -> Floats:
    """Equally likely values of a variance's estimate over its truth."""
    return np.asarray(special.chdtri(df, (np.arange(_NODES) + 0.5) / _NODES) / df)
