"""One value from the levels of a factor: their plain average, or the worst of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sweeps.core import Metric
from sweeps.stats.inference.intervals import ALPHA
from sweeps.stats.inference.quantities import Quantity, mean_of


@dataclass(frozen=True)
class OverLevels:
    """A composite whose inputs are one metric's slices."""

    kind: str
    """`macro` or `worst`."""

    def quantity(
        self, means: Mapping[str, Quantity], baseline: Mapping[str, Quantity], metrics: Mapping[str, Metric]
    ) -> Quantity:
        levels = list(means.values())
        if self.kind == "macro":
            return mean_of(levels)
        is_worst_lowest = next(iter(metrics.values())).better == "higher"
        return _lowest(levels) if is_worst_lowest else -_lowest([-level for level in levels])


def _lowest(levels: Sequence[Quantity]) -> Quantity:
    """The lowest of several means, whose interval is for the lowest of their true values, whichever that is.

    Downwards it reaches as far as any level's does. Upwards it is the lowest mean's own, widened for the number of
    levels that could have been the lowest by bad luck (Bonferroni).
    """
    lowest = min(levels, key=lambda level: (level.value, level.end(1)))
    if not all(level.is_known for level in levels):
        return lowest
    deepest = min(levels, key=lambda level: level.least - level.noise(-1).half_width(-1))
    strict = ALPHA / len(levels)
    rivals = sum(level.end(-1, strict) <= lowest.end(1, strict) for level in levels)
    noise = lowest.noise(1)
    widening = noise.half_width(1, ALPHA / rivals) / noise.half_width(1) if noise.half_width(1) else 1.0
    up = {mean: widening * slope for mean, slope in lowest.up.items()}
    return Quantity(lowest.value, deepest.down, up, lowest.bounds)
