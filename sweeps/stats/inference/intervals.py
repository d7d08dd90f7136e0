"""From variances to an interval, and back to a p-value. docs/concepts/method.md derives each rule."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy  # it loads a part only when that is used, and workers use none

ALPHA = 0.05
POWER = 0.8
TIE_POWER = 1.5
"""The power of the fraction of tied clusters, so that a few ties count for little. Chosen by simulation."""
_Z_RANGE = (1e-4, 8.0)
"""The normal quantiles between which a p-value is sought. The least p is about 1e-15."""
_LARGEST_GUESS = 4.0
_MOST_STRETCH = 4
_SEED_SKEW = 0.25
"""Seeds multiply a rare rate more than they add to it, so their noise is more skewed than that of counts.
This much more is allowed towards the far end of the range. Chosen by simulation."""

Side = Literal[-1, 1]


def _larger(first: Any, second: Any) -> Any:
    """The larger of two numbers or arrays. numpy is slow on single numbers."""
    has_array = isinstance(first, np.ndarray) or isinstance(second, np.ndarray)
    return np.maximum(first, second) if has_array else max(first, second)


def stabilized_seed_term(seed: Any, residual: Any, df: float) -> Any:
    """The seed term of an interval. It takes numbers or arrays.

    Seed means cannot truly vary less than the residual, which is known far better than they are. A floor there
    removes the too narrow intervals that Student's large multiplier pays for, and so the rest can be lowered.
    """
    return _larger(residual * df / (df + 2), seed - residual / (2 * df + 2))


def pooled_df(variances: Sequence[Any], dfs: Sequence[float]) -> Any:
    """Satterthwaite's degrees of freedom, drawn back towards the fewest: with two or three seeds his are too many."""
    fewest = min(dfs)
    most = sum(dfs)
    if len(dfs) == 1:
        return fewest
    total = sum(variances) + 1e-300
    inverse = sum((variance / total) ** 2 / df for variance, df in zip(variances, dfs, strict=True))
    satterthwaite = 1 / _larger(inverse, 1 / most)
    gain = _larger(satterthwaite - fewest, 0)
    return fewest + gain**2 / (most - fewest)


class Terms(NamedTuple):
    """The variances that make up an interval, as numbers or arrays."""

    seeds: Any = 0.0
    """The seed term, from `stabilized_seed_term`."""
    clusters: Any = 0.0
    """The cluster term, less the residual."""
    residual: Any = 0.0
    repeats: Any = 0.0
    known: Any = 0.0
    """A variance that is not estimated from these scores."""


class Multipliers(NamedTuple):
    """The squared quantile for each term."""

    seeds: Any
    clusters: Any
    repeats: Any
    known: float
    overlap: Any
    """How much of the cluster term stays beside the seed term. With few seeds, the latter's margin covers some."""

    @classmethod
    def at(cls, alpha: float, seed_df: Any, cluster_df: float, repeat_df: float = 0) -> "Multipliers":
        """`seed_df` may be an array."""
        if isinstance(seed_df, np.ndarray):
            of_seeds = scipy.special.stdtrit(seed_df, alpha / 2) ** 2
        else:
            of_seeds = _squared_t_quantile(seed_df, alpha)
        return cls(
            seeds=of_seeds,
            clusters=_squared_t_quantile(cluster_df, alpha),
            repeats=_squared_t_quantile(repeat_df, alpha),
            known=float(scipy.special.ndtri(alpha / 2)) ** 2,
            overlap=1 - 1 / (1 + seed_df**2),
        )

    def square(self, terms: Terms) -> Any:
        """A half-width, squared: each term at its own quantile (Banerjee's rule), and never less than items alone."""
        with_seeds = self.seeds * terms.seeds + self.overlap * self.clusters * terms.clusters
        items_alone = self.clusters * (terms.clusters + terms.residual)
        return _larger(with_seeds, items_alone) + self.repeats * terms.repeats + self.known * terms.known


@lru_cache(maxsize=1024)
def _squared_t_quantile(df: float, alpha: float) -> float:
    return float(scipy.special.stdtrit(df, alpha / 2)) ** 2 if df else 0.0


class LabelledRate(NamedTuple):
    """The rate of human labels among the replies that got one verdict, and its weight in a quantity."""

    weight: float
    events: float
    labels: float
    rate: float

    @property
    def variance(self) -> float:
        """What its binomial noise adds to the quantity's variance."""
        return self.weight**2 * self.rate * (1 - self.rate) / max(self.labels, 1)

    def half_width(self, side: Side, alpha: float) -> float:
        """How far it could move the quantity to one side, by Jeffreys's interval."""
        non_events = self.labels - self.events
        shape = (self.events + 0.5, non_events + 0.5)
        if side * self.weight > 0:
            upper = scipy.special.betaincinv(*shape, 1 - alpha / 2) if non_events >= 1e-9 else 1.0
            return abs(self.weight) * max(upper - self.rate, 0)
        lower = scipy.special.betaincinv(*shape, alpha / 2) if self.events >= 1e-9 else 0.0
        return abs(self.weight) * max(self.rate - lower, 0)


@dataclass(frozen=True)
class Contribution:
    """One mean's contribution to a quantity's noise."""

    terms: Terms
    """The mean's share of each variance, on the quantity's scale."""
    distance_to_bounds: tuple[float, float] | None
    """How far down and up the mean could move the quantity within the mean's range. None: no limit."""
    min_inverse_n: float
    """The least 1 / n for Wilson's interval. Clusters that are all alike say little of those that were not drawn."""
    seed_skew: float = 0.0
    """Where seeds multiply a positive mean: about 1 / the mean, with the sign of the side of the long tail."""

    def squared_half_width(self, side: Side, multipliers: Multipliers) -> float:
        terms = self.terms
        square = float(multipliers.square(terms))
        if self.distance_to_bounds:
            below, above = self.distance_to_bounds
            ahead, behind = (above, below) if side > 0 else (below, above)
            by_seeds = multipliers.seeds * max(terms.seeds - terms.residual, 0) / square if square else 0
            return wilson_half_width(square, ahead, behind, multipliers.known * self.min_inverse_n, by_seeds) ** 2
        if side * self.seed_skew > 0:
            return square + _stretch_upwards(multipliers.seeds * terms.seeds, abs(self.seed_skew))
        return square


@dataclass(frozen=True)
class Noise:
    dfs: Sequence[float]
    """The degrees of freedom of the seed, cluster and repeat terms. 0 where there is no such term."""
    parts: Sequence[Contribution]
    se: float
    labelled: Sequence[LabelledRate] = ()
    skewness: float = 0.0
    """That of the cluster term, where the metric has no bounds and its items are clearly skewed."""

    @property
    def is_known(self) -> bool:
        varies = any(any(part.terms) or (part.distance_to_bounds and part.min_inverse_n) for part in self.parts)
        return varies or bool(self.labelled)

    def grown(self, seeds: float, items: float) -> "Noise":
        """The noise that so many times the seeds and the items would leave."""
        parts = []
        for part in self.parts:
            now = part.terms
            between_seeds = max(now.seeds - now.residual, 0) / seeds
            residual = now.residual / (seeds * items)
            terms = Terms(between_seeds + residual, now.clusters / items, residual, now.repeats / items)
            parts.append(replace(part, terms=terms, min_inverse_n=part.min_inverse_n / items))
        dfs = [df and (df + 1) * growth - 1 for df, growth in zip(self.dfs, (seeds, items, items), strict=True)]
        variance = sum(part.terms.seeds + part.terms.clusters + part.terms.repeats for part in parts)
        return Noise(dfs, parts, math.sqrt(variance), self.labelled, self.skewness / math.sqrt(items))

    def half_width(self, side: Side, alpha: float = ALPHA) -> float:
        """How far the interval extends to one side."""
        multipliers = Multipliers.at(alpha, *self.dfs)
        if side * self.skewness > 0:
            quantile = _hall_quantile(math.sqrt(multipliers.clusters), abs(self.skewness))
            multipliers = multipliers._replace(clusters=quantile**2)
        total = 0.0
        for rate in self.labelled:
            total += rate.half_width(side, alpha) ** 2
        for part in self.parts:
            total += part.squared_half_width(side, multipliers)
        return math.sqrt(total)

    def p_value(self, distance: float, side: Side) -> float:
        """The p-value of a distance: the level at which the interval's half-width equals it."""

        @cache
        def beyond(log_z: float) -> float:  # nearly a straight line of slope 1 or more, so few steps find its root
            return math.log(self.half_width(side, _two_sided_p(log_z)) / distance + 1e-300)

        if distance <= 0:
            return 1.0
        least, most = (math.log(z) for z in _Z_RANGE)
        guess = min(max(math.log(distance / (self.se or distance)), least), math.log(_LARGEST_GUESS))
        end = least if beyond(guess) > 0 else most
        other = min(max(guess - 1.05 * beyond(guess), least), most)
        if beyond(other) * beyond(guess) > 0:
            guess = other
            other = end
        if beyond(other) * beyond(guess) > 0:
            return 1.0 if end == least else _two_sided_p(most)
        return _two_sided_p(scipy.optimize.brentq(beyond, guess, other, xtol=1e-7))


def _two_sided_p(log_z: float) -> float:
    return math.erfc(math.exp(log_z) / math.sqrt(2))


def _stretch_upwards(square: float, inverse_mean: float) -> float:
    """What a squared half-width gains if the sd grows with the mean, and is taken at the interval's upper end."""
    stretch = 1 / max(1 - math.sqrt(square) * inverse_mean, 1 / _MOST_STRETCH)
    return square * (stretch**2 - 1)


def _hall_quantile(quantile: float, skewness: float) -> float:
    """Hall's (1992) quantile on the side of the long tail, and never less than the plain one."""
    return max(3 / skewness * (1 - math.cbrt(1 - skewness * (quantile + skewness / 6))), quantile)


def wilson_half_width(square: float, ahead: float, behind: float, min_z2_over_n: float, by_seeds: float) -> float:
    """Wilson's score interval, for any bounded mean: the variance is taken at the interval's end, not at the mean.

    `square` is the symmetric half-width, squared, and `by_seeds` is the share of it that seeds cause.
    `ahead` and `behind` are the mean's distances to the bound on this side and on the other.
    """
    if ahead <= 0:
        return 0.0
    skew = 1 + _SEED_SKEW * by_seeds * max(ahead - behind, 0) / (ahead + behind)
    z2_over_n = max(skew * square / (ahead * behind) if behind > 0 else 0.0, min_z2_over_n)
    slope = z2_over_n * ahead - square / ahead
    root = math.sqrt(slope**2 + 4 * (1 + z2_over_n) * square)
    return (slope + root) / (2 * (1 + z2_over_n)) if slope >= 0 else 2 * square / (root - slope)
