"""The chance that a design shows a difference, and the cheapest design that has enough power."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cache
from itertools import product

import numpy as np
import scipy

from sweeps.stats.inference import intervals
from sweeps.stats.inference.intervals import POWER
from sweeps.stats.scores.columns import Floats

_NODES = 24

MAX_SEEDS = 1000
MAX_CLUSTERS = 1_000_000
_SEEDS = (*range(2, 13), 14, 16, 18, 20, 23, 26, 30, 35, 40, 50, 60, 80, 100, 150, 200, 300, 500, MAX_SEEDS)
_PASSES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)


@dataclass(frozen=True, order=True)
class Size:
    seeds: int
    clusters: int
    generations: int
    judge_passes: int


@dataclass(frozen=True)
class BoundedMeans:
    """Where two means of a bounded metric would lie, as distances from the nearer end of its range."""

    near: float
    far: float
    span: float
    tied: float
    """The share of clusters on which their difference would be the same."""

    def skewed(self, squares: Floats, of_far: float | None, min_inverse_n: float, by_seeds: float) -> Floats:
        """Symmetric half-widths, squared, as the reach of the score interval towards zero, squared."""
        near_variance = self.near * (self.span - self.near)
        far_variance = self.far * (self.span - self.far)

        def towards_zero(square: float) -> float:
            far_part = square * far_variance / (near_variance + far_variance) if of_far is None else min(of_far, square)
            near_part = square - far_part
            rising = intervals.wilson_half_width(near_part, self.span - self.near, self.near, min_inverse_n, by_seeds)
            falling = intervals.wilson_half_width(far_part, self.far, self.span - self.far, min_inverse_n, 0)
            return rising**2 + falling**2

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
    levels: BoundedMeans | None = None

    def from_passes(self, size: Size) -> float:
        return (self.generation + self.judge / size.judge_passes) / size.generations

    def variance(self, size: Size) -> float:
        """The variance of the difference, at this size."""
        passes = self.from_passes(size)
        from_seeds = (self.seed + (self.seed_x_item + passes) / size.clusters) / size.seeds
        return (self.paired + (2 - self.trained) * passes) / size.clusters + self.trained * from_seeds

    def power(self, size: Size, difference: float, alpha: float) -> float:
        """The power of our own interval, which is wider than the truth would need when seeds are few."""
        passes = self.from_passes(size)
        df = size.seeds - 1
        from_clusters = (self.paired + (2 - self.trained) * passes) / size.clusters
        residual = (self.seed_x_item + passes) / (size.seeds * size.clusters)
        from_seeds = self.seed / size.seeds + residual
        sides = []
        if self.trained:  # the seed terms that each trained side could show, each side along an axis of its own
            possible = intervals.stabilized_seed_term(from_seeds * _chi_squares(df), residual, df)
            sides = [possible] if self.trained == 1 else [possible, possible[:, None]]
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


@dataclass(frozen=True)
class Costs:
    """The cost of each piece of work, in seconds of one worker."""

    seed: float
    """The time to train one seed of one candidate."""
    reply: float
    verdict: float


ASSUMED_COSTS = Costs(seed=600, reply=1, verdict=0.5)
"""The default costs for scores that were made elsewhere."""


@dataclass(frozen=True)
class Pricing:
    """The cost of a design in which every candidate gets the same repeats, on every suite."""

    costs: Costs
    trained: int
    untrained: int
    items_per_cluster: float
    other_items: int
    """The items of the other suites, which stay as they are."""
    done: Size | None
    """The repeats that are already computed, and so are free."""

    def cost(self, size: Size) -> float:
        reused = self.done and Size(*map(min, astuple(size), astuple(self.done)))
        return self._from_scratch(size) - (self._from_scratch(reused) if reused else 0)

    def _from_scratch(self, size: Size) -> float:
        items = size.clusters * self.items_per_cluster + self.other_items
        replies = (self.trained * size.seeds + self.untrained) * items * size.generations
        judged = self.costs.reply + size.judge_passes * self.costs.verdict
        return self.trained * size.seeds * self.costs.seed + replies * judged


def cheapest(
    noise: PairNoise, pricing: Pricing, difference: float, alpha: float, least: Size, most_clusters: int
) -> Size | None:
    """The cheapest design with enough power and at least the seeds and clusters of `least`, or None."""
    best = None
    best_cost = float("inf")
    seeds = [least.seeds, *(n for n in _SEEDS if n > least.seeds)] if noise.trained else [least.seeds]
    generations = sorted({*_PASSES, least.generations}) if noise.generation else [least.generations]
    judge_passes = sorted({*_PASSES, least.judge_passes}) if noise.judge else [least.judge_passes]

    def enough(size: Size) -> bool:
        return noise.power(size, difference, alpha) >= POWER

    def too_costly(size: Size) -> bool:
        return pricing.cost(size) >= best_cost

    present = (least.generations, least.judge_passes)
    present_first = sorted(product(generations, judge_passes), key=lambda passes: passes != present)
    for count in seeds:
        if not enough(Size(count, most_clusters, generations[-1], judge_passes[-1])):
            continue
        for passes in present_first:
            size = Size(count, least.clusters, *passes)
            affordable = _first(size, most_clusters, too_costly) - 1
            if affordable >= least.clusters and enough(replace(size, clusters=affordable)):
                best = replace(size, clusters=_first(size, affordable, enough))
                best_cost = pricing.cost(best)
    return best


def _first(size: Size, most: int, holds: Callable[[Size], bool]) -> int:
    """The fewest clusters, from those of `size`, for which something holds. `most + 1` if it never does."""
    counts = range(size.clusters, most + 1)
    return size.clusters + bisect_left(counts, True, key=lambda clusters: holds(replace(size, clusters=clusters)))
