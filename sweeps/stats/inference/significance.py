"""Verdicts on a family of differences, which control the false discovery rate, and the stricter test of a limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import scipy

from sweeps.stats.entries import Difference, Measurand, NeededRepeats, Verdict
from sweeps.stats.inference.intervals import ALPHA, POWER, Side
from sweeps.stats.inference.quantities import Quantity

_STRICTNESS = (1, 2, 5)
"""The first look at a sweep tests at 5%, the second at 2.5%, and later ones at 1%."""
_SEEDS = (*range(2, 11), 12, 15, 20, 30)
_ITEMS_TIMES = (1, 2, 4, 10)


def level_of_look(earlier_looks: int) -> float:
    """The error rate of a report, if the same runs were tested before with fewer seeds."""
    return ALPHA / _STRICTNESS[min(earlier_looks, len(_STRICTNESS) - 1)]


@dataclass(frozen=True)
class Family:
    """Differences that are tested together, by Benjamini and Hochberg's (1995) method."""

    differences: Sequence[Quantity]
    raw: list[float | None]
    adjusted: list[float | None]
    """Each is significant below 0.05, whatever the level was."""
    step: float
    """How far each discovery raises the level at which a single p-value is significant."""
    discoveries: int

    @classmethod
    def of(cls, differences: Sequence[Quantity], level: float, tests: int = 0) -> "Family":
        """`tests` is the number to adjust for, if more were looked at than are in the family."""
        step = level / max(tests, len(differences), 1)
        raw = list(map(_p_value, differences))
        adjusted = benjamini_hochberg(raw, ALPHA / step)
        return cls(differences, raw, adjusted, step, sum(p is not None and p < ALPHA for p in adjusted))

    def is_significant(self, place: int) -> bool:
        p = self.adjusted[place]
        return p is not None and p < ALPHA

    def is_decided(self, place: int) -> bool:
        """Whether it is significant, and would stay so however missing values and collapses came out."""
        difference = self.differences[place]
        if difference.confounds or not self.is_significant(place):
            return False
        lead = difference if difference.value > 0 else -difference
        return lead.least == lead.value or lead.least > (self.resolvable(place) or 0)

    def resolvable(self, place: int) -> float | None:
        """The smallest difference that would be significant, beside the others as they are."""
        difference = self.differences[place]
        side = _towards_zero(difference)
        discoveries = self.discoveries if self.is_significant(place) else self.discoveries + 1
        return difference.noise(side).half_width(side, discoveries * self.step) if difference.is_known else None

    def fields(self, place: int, of: Measurand) -> dict[str, Any]:
        """The fields of a Difference."""
        difference = self.differences[place]
        low, high = difference.interval
        is_decided = self.is_decided(place)
        held_back = None
        if difference.confounds:
            held_back = "made differently"
        elif self.is_significant(place) and not is_decided:
            held_back = "missing values" if difference.missing_range else "collapses"
        return {
            "of": of,
            "diff": difference.value,
            "se": difference.se,
            "low": low,
            "high": high,
            "p": self.raw[place],
            "p_adjusted": self.adjusted[place],
            "verdict": _direction(of, difference.value) if is_decided else "cannot tell",
            "held_back": held_back,
            "resolvable": self.resolvable(place),
            "missing_range": difference.missing_range,
        }


def benjamini_hochberg(raw: Sequence[float | None], tests: float) -> list[float | None]:
    """The adjusted p-values. Tests that are not listed count as not significant."""
    adjusted: list[float | None] = [None] * len(raw)
    ranked = sorted((p, index) for index, p in enumerate(raw) if p is not None)
    least = 1.0
    for rank, (p, index) in reversed(list(enumerate(ranked, start=1))):
        least = min(least, p * tests / rank)
        adjusted[index] = least
    return adjusted


def is_shown(lead: Quantity, level: float) -> bool:
    """Whether a quantity is above zero at this one-sided level, however missing values and collapses came out."""
    if lead.least <= 0 or lead.confounds:
        return False
    if lead.is_known:
        return lead.least > lead.noise(-1).half_width(-1, 2 * level)
    return (_p_value(lead) or 2) / 2 < level


def repeats_to_show(gap: Quantity, alpha: float) -> NeededRepeats | None:
    """The fewest seeds that would show a gap at this two-sided level, with more items only if seeds cannot.

    None if no practical number would.
    """
    if not gap.is_known:
        return None
    side = _towards_zero(gap)
    noise = gap.noise(side)
    seed_df, cluster_df, _ = noise.dfs
    without_seeds = gap.without_seed_noise
    now = min((len(mean.anova.seeds.codes) for mean in gap.up if mean.candidate not in without_seeds), default=0)
    more_seeds = [count for count in _SEEDS if count > now] if now else []
    item_factors = _ITEMS_TIMES if cluster_df else (1,)
    for items_times, seeds in product(item_factors, [None, *more_seeds]):
        if not seeds and items_times == 1:
            continue
        grown = noise.grown(seeds / now if seeds else 1, items_times)
        if seeds and gap.borrowed:  # what is borrowed does not grow with a candidate's own seeds
            grown = replace(grown, dfs=[seed_df + seeds - now, *grown.dfs[1:]])
        power_quantile = scipy.special.stdtrit(grown.dfs[0] or math.inf, POWER)
        detectable = grown.half_width(side, alpha) + power_quantile * grown.se
        if detectable < abs(gap.value):
            return NeededRepeats(seeds, items_times)
    return None


def verdicts_if_missing(difference: Difference) -> set[Verdict]:
    """The other verdicts that the missing values could bring about, if the noise stayed as it is."""
    needed = difference.resolvable
    if not difference.missing_range or needed is None or difference.verdict in ("no worse", "equivalent"):
        return set()
    least, most = difference.missing_range
    possible = {_direction(difference.of, end) for end in (least, most) if abs(end) > needed}
    if least <= needed and most >= -needed:
        possible.add("cannot tell")
    return possible - {difference.verdict}


def _direction(of: Measurand, difference: float) -> Verdict:
    return "better" if (difference > 0) == (of.metric.better == "higher") else "worse"


def _towards_zero(difference: Quantity) -> Side:
    return -1 if difference.value > 0 else 1


def _p_value(difference: Quantity) -> float | None:
    side = _towards_zero(difference)
    if difference.is_known:
        return difference.noise(side).p_value(abs(difference.value), side)
    # It was the same on every cluster. That leaves no noise to measure, but the sign test still applies.
    other_clusters = min((mean.anova.clusters.df for mean in difference.up), default=0)
    if not other_clusters:
        return None
    rounding_error = 1e-9 * sum(abs(slope * mean.value) for mean, slope in difference.up.items())
    return 0.5**other_clusters if abs(difference.value) > rounding_error else 1.0
