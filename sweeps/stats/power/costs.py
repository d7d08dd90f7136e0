"""The cheapest design that has enough power."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from itertools import product

from sweeps.stats.inference.intervals import POWER
from sweeps.stats.power.designs import PairNoise, Size

MAX_SEEDS, MAX_CLUSTERS = 1000, 1_000_000
_SEEDS = (*range(2, 13), 14, 16, 18, 20, 23, 26, 30, 35, 40, 50, 60, 80, 100, 150, 200, 300, 500, MAX_SEEDS)
_PASSES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)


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
    best, best_cost = None, float("inf")
    seeds = [least.seeds, *(n for n in _SEEDS if n > least.seeds)] if noise.trained else [least.seeds]
    generations = sorted({*_PASSES, least.generations}) if noise.generation else [least.generations]
    judge_passes = sorted({*_PASSES, least.judge_passes}) if noise.judge else [least.judge_passes]

    def enough(size: Size) -> bool:
        return noise.power(size, difference, alpha) >= POWER

    def too_costly(size: Size) -> bool:
        return pricing.cost(size) >= best_cost

    for count in seeds:
        if not enough(Size(count, most_clusters, generations[-1], judge_passes[-1])):
            continue
        for passes in sorted(product(generations, judge_passes), key=lambda pair: pair != astuple(least)[2:]):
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
