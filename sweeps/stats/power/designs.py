"""The chance that a design shows a difference, given where its noise comes from."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import scipy

from sweeps.stats.inference import intervals
from sweeps.stats.scores.columns import Floats

_NODES = 24


@dataclass(frozen=True, order=True)
class Size:
    seeds: int
    clusters: int
    generations: int
    judge_passes: int


@dataclass(frozen=True)
class Levels:
    """Where two means of a bounded metric would lie, as distances from the nearer end of its range."""

    near: float
    far: float
    span: float
    tied: float
    """The share of clusters on which their difference would be the same."""

    def skewed(self, squares: Floats, of_far: float | None, min_inverse_n: float, by_seeds: float) -> Floats:
        """Symmetric half-widths, squared, as the reach of the score interval towards zero, squared."""
        near, far = (level * (self.span - level) for level in (self.near, self.far))

        def towards_zero(square: float) -> float:
            second = square * far / (near + far) if of_far is None else min(of_far, square)
            rising = intervals.wilson_half_width(
                square - second, self.span - self.near, self.near, min_inverse_n, by_seeds
            )
            return (
                rising**2 + intervals.wilson_half_width(second, self.far, self.span - self.far, min_inverse_n, 0) ** 2
            )

        grid = np.linspace(np.min(squares) ** 0.5, np.max(squares) ** 0.5, 6) ** 2
        return np.asarray(np.interp(squares, grid, [towards_zero(square) for square in grid.tolist()]))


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
    levels: Levels | None = None

    def from_passes(self, size: Size) -> float:
        return (self.generation + self.judge / size.judge_passes) / size.generations

    def variance(self, size: Size) -> float:
        """The variance of the difference, at this size."""
        passes = self.from_passes(size)
        from_seeds = (self.seed + (self.seed_x_item + passes) / size.clusters) / size.seeds
        return (self.paired + (2 - self.trained) * passes) / size.clusters + self.trained * from_seeds

    def power(self, size: Size, difference: float, alpha: float) -> float:
        """The power of our own interval, which is wider than the truth would need when seeds are few."""
        passes, df = self.from_passes(size), size.seeds - 1
        from_clusters = (self.paired + (2 - self.trained) * passes) / size.clusters
        residual = (self.seed_x_item + passes) / (size.seeds * size.clusters)
        from_seeds = self.seed / size.seeds + residual
        seen = (
            intervals.stabilized_seed_term(from_seeds * _chi_squares(df), residual, df) if self.trained else np.zeros(1)
        )
        sides = [seen, seen[:, None]][: self.trained]
        seed_df = intervals.pooled_df(sides, [df] * len(sides)) if sides else 0
        multipliers = intervals.Multipliers.at(alpha, seed_df, max(size.clusters - 1, 1))
        square = multipliers.square(intervals.Terms(sum(sides), from_clusters, self.trained * residual))
        if self.levels:
            of_base = multipliers.clusters * (self.paired / 2 + passes) / size.clusters if self.trained == 1 else None
            min_inverse_n = multipliers.known * self.levels.tied**intervals.TIE_POWER / size.clusters
            square = self.levels.skewed(square, of_base, min_inverse_n, 1 - residual / from_seeds if self.seed else 0)
        se = np.sqrt(from_clusters + self.trained * from_seeds)
        return float(np.mean(scipy.special.ndtr((difference - np.sqrt(square)) / se))) if se else 1.0


@cache
def _chi_squares(df: int) -> Floats:
    """Equally likely values of a variance's estimate over its truth."""
    return np.asarray(scipy.special.chdtri(df, (np.arange(_NODES) + 0.5) / _NODES) / df)
