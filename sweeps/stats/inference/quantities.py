"""A quantity is a function of means: a mean itself, a difference, a composite, a main effect."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from sweeps.stats.confounds import Confound, Facts, confounds_between
from sweeps.stats.entries import Measurand
from sweeps.stats.inference.influence import Anova, Influence
from sweeps.stats.inference.intervals import (
    ALPHA,
    TIE_POWER,
    Contribution,
    LabelledRate,
    Noise,
    Side,
    Terms,
    pooled_df,
    stabilized_seed_term,
)
from sweeps.stats.scores.columns import Floats

_LEAST_SKEWED_CLUSTERS = 20
_LEAST_SKEWED_SD = 0.15


@dataclass(frozen=True, eq=False)
class BorrowedVariance:
    """Seed noise that other candidates tell of, beyond what one candidate's own seeds show."""

    run: str
    variance: float
    residual: float
    """For a candidate with one seed: the part of the variance that the noise of single items explains."""
    df: float
    """The degrees of freedom that the other candidates' seeds add."""
    grid_df: float
    """Those that a grid's scatter adds. Every cell has the same scatter, so they do not add up over cells."""


class SeedTerm(NamedTuple):
    """What the seeds of one candidate add to a quantity."""

    variance: float
    residual: float
    df: float
    grid_df: float = 0


@dataclass(frozen=True, eq=False)
class Mean:
    candidate: str
    of: Measurand
    anova: Anova
    hold_items: bool
    missing: tuple[float, float]
    """How far down and up the missing values could move the mean."""
    run: str
    """What tells its training runs from other candidates'. Means of the same runs share their seed noise."""
    collapse_risk: float = 0.0
    """How far the mean could move if runs that collapse were counted, at the rate at which the sweep's did."""
    labelled: tuple[LabelledRate, ...] = ()
    """For a mean that human labels have corrected: the rates that it rests on."""
    made_with: Facts = field(default_factory=dict)

    @cached_property
    def value(self) -> float:
        low, high = self.of.metric.bounds
        return min(max(self.anova.mean, low), high)  # fitting empty cells can overshoot

    def terms_alone(self, borrowed: BorrowedVariance | None, *, held: bool) -> Terms:
        """The terms of its own interval. They are kept, since every quantity that has the mean asks for them."""
        if (borrowed, held) not in self._terms_alone:
            by_run = {self.run: [(1.0, borrowed)]} if borrowed else {}
            self._terms_alone[borrowed, held] = _variances({self: 1.0}, held, by_run).terms
        return self._terms_alone[borrowed, held]

    @cached_property
    def _terms_alone(self) -> dict[tuple[BorrowedVariance | None, bool], Terms]:
        return {}


Slopes = Mapping[Mean, float]
_BorrowedByRun = Mapping[str, Sequence[tuple[float, BorrowedVariance]]]
"""The variances that each candidate's runs borrow, each after its slope."""


@dataclass(frozen=True)
class Quantity:
    value: float
    down: Slopes
    """The slope on each mean towards the interval's lower end. `up` differs only for a curved function."""
    up: Slopes
    bounds: tuple[float, float]
    borrowed: Mapping[BorrowedVariance, float] = field(default_factory=dict)
    """The slope on each borrowed seed variance."""

    @classmethod
    def constant(cls, value: float) -> Self:
        return cls(value, {}, {}, (value, value))

    @classmethod
    def of(cls, mean: Mean) -> Self:
        slopes = {mean: 1.0}
        return cls(mean.value, slopes, slopes, mean.of.metric.bounds)

    @classmethod
    def sum(cls, terms: Iterable[tuple[float, "Quantity"]]) -> Self:
        """The sum of quantities, each after its weight."""
        value = low = high = 0.0
        down: defaultdict[Mean, float] = defaultdict(float)
        up: defaultdict[Mean, float] = defaultdict(float)
        borrowed: defaultdict[BorrowedVariance, float] = defaultdict(float)
        for weight, term in terms:
            value += weight * term.value
            if weight:
                ends = (weight * term.bounds[0], weight * term.bounds[1])
                low += min(ends)
                high += max(ends)
            # A negative weight turns the term's upper end into the sum's lower one.
            to_low, to_high = (term.down, term.up) if weight > 0 else (term.up, term.down)
            for mean, slope in to_low.items():
                down[mean] += weight * slope
            for mean, slope in to_high.items():
                up[mean] += weight * slope
            for variance, slope in term.borrowed.items():
                borrowed[variance] += weight * slope
        return cls(value, dict(down), dict(up), (low, high), dict(borrowed))

    def __sub__(self, other: "Quantity") -> "Quantity":
        return Quantity.sum([(1, self), (-1, other)])

    def __neg__(self) -> "Quantity":
        return Quantity.sum([(-1, self)])

    def noise(self, side: Side) -> Noise:
        down, up = self._noises
        return up if side > 0 else down

    @cached_property
    def is_known(self) -> bool:
        """Whether any noise was measured, so that it has an interval."""
        return self.noise(-1).is_known or self.noise(1).is_known

    @property
    def se(self) -> float | None:
        return (self.noise(-1).se + self.noise(1).se) / 2 if self.is_known else None

    def end(self, side: Side, alpha: float = ALPHA) -> float:
        return self.clipped(self.value + side * self.noise(side).half_width(side, alpha))

    def clipped(self, value: float) -> float:
        """The nearest value within its bounds."""
        low, high = self.bounds
        return min(max(value, low), high)

    @cached_property
    def interval(self) -> tuple[float, float] | tuple[None, None]:
        return (self.end(-1), self.end(1)) if self.is_known else (None, None)

    @property
    def missing_range(self) -> list[float] | None:
        """The least and greatest value, over all that the missing scores could have been."""
        if not any(any(mean.missing) for mean in self.up):
            return None
        fall = sum(slope * mean.missing[1 if slope < 0 else 0] for mean, slope in self.down.items())
        rise = sum(slope * mean.missing[1 if slope > 0 else 0] for mean, slope in self.up.items())
        low, high = self.bounds
        return [max(self.value + min(fall, 0), low), min(self.value + max(rise, 0), high)]

    @cached_property
    def least(self) -> float:
        """Its least value, however the missing scores would have come out, and if collapses were counted."""
        missing_range = self.missing_range
        lowest = missing_range[0] if missing_range else self.value
        risk = sum(slope * mean.collapse_risk for mean, slope in self.down.items())
        return lowest + min(risk, 0)

    @cached_property
    def confounds(self) -> list[Confound]:
        """What else than the candidates divides the means that it adds from those that it subtracts."""
        added: defaultdict[object, list[Facts]] = defaultdict(list)
        subtracted: defaultdict[object, list[Facts]] = defaultdict(list)
        for mean, slope in self.up.items():
            if mean.made_with and slope:
                side = added if slope > 0 else subtracted
                side[mean.of.reference].append(mean.made_with)
        confounds = []
        for metric in dict.fromkeys([*added, *subtracted]):  # a composite's inputs each have two sides
            confounds += confounds_between(added[metric], subtracted[metric])
        return confounds

    def seed_term(self, run: str) -> SeedTerm:
        """What one candidate's own seeds add to it."""
        return _seed_term([(slope, mean.anova) for mean, slope in self.up.items() if mean.run == run])

    def borrowing(self, variance: BorrowedVariance) -> "Quantity":
        return Quantity(self.value, self.down, self.up, self.bounds, {variance: 1.0})

    @property
    def without_borrowing(self) -> "Quantity":
        return replace(self, borrowed={}) if self.borrowed else self

    @property
    def without_seed_noise(self) -> set[str]:
        """The candidates in it that have one seed or none, and borrow no seed noise."""
        borrowers = {variance.run for variance in self.borrowed}
        return {mean.candidate for mean in self.up if not mean.anova.seeds.df and mean.run not in borrowers}

    @property
    def holds_items(self) -> bool:
        return _holds_items(self.up, self.borrowed)

    @cached_property
    def by_cluster(self) -> Influence:
        """Each cluster's influence on it."""
        parts = [(slope, mean.anova.clusters) for mean, slope in self.up.items()]
        return Influence.sum(parts) if parts else Influence(np.zeros(0, np.int64), np.zeros(0), 0)

    @cached_property
    def _noises(self) -> tuple[Noise, Noise]:
        down = _noise_of(self.down, self.borrowed)
        up = down if self.up == self.down else _noise_of(self.up, self.borrowed)
        return down, up


def mean_of(quantities: Sequence[Quantity]) -> Quantity:
    if len(quantities) == 1:
        return quantities[0]  # with the noise that it has already worked out
    return Quantity.sum((1 / len(quantities), quantity) for quantity in quantities)


def share_tied(values: Floats) -> float:
    """The fraction of the other values that equal the commonest one."""
    ordered = np.sort(values.round(9))
    ties = ordered.searchsorted(ordered, "right") - ordered.searchsorted(ordered)
    return float(ties.max() - 1) / max(len(values) - 1, 1)


class _Variances(NamedTuple):
    terms: Terms
    dfs: list[float]
    """The degrees of freedom of the seed, cluster and repeat terms."""
    total: float
    """The best estimate of the quantity's variance."""


def _holds_items(means: Iterable[Mean], borrowed: Iterable[BorrowedVariance]) -> bool:
    borrowers = {variance.run for variance in borrowed}
    return all(
        mean.hold_items and (mean.run in borrowers or mean.anova.can_hold_items or not mean.anova.clusters.df)
        for mean in means
    )


def _noise_of(slopes: Slopes, borrowed: Mapping[BorrowedVariance, float]) -> Noise:
    """The noise of a weighted sum of means. Seeds are shared within a candidate, and clusters between them."""
    slopes = {mean: slope for mean, slope in slopes.items() if slope}
    if not slopes:
        return Noise([0, 0, 0], [], 0.0)
    held = _holds_items(slopes, borrowed)
    borrowed_by_run: defaultdict[str, list[tuple[float, BorrowedVariance]]] = defaultdict(list)
    for variance, slope in borrowed.items():
        borrowed_by_run[variance.run].append((slope, variance))
    terms, dfs, total = _variances(slopes, held, borrowed_by_run)

    distances = [_distance_to_bounds(mean, slope) for mean, slope in slopes.items()]
    is_bounded = any(distances)
    min_inverse_n = _min_inverse_n(slopes, held, varies=any(terms)) if is_bounded else {}
    shares = _shares(slopes, held, borrowed_by_run, terms) if len(slopes) > 1 else [terms]
    contributions = []
    labelled = []
    for (mean, slope), share, distance in zip(slopes.items(), shares, distances, strict=True):
        contributions.append(Contribution(share, distance, min_inverse_n.get(mean.of, 0), _seed_skew(mean) / slope))
        labelled += [rate._replace(weight=slope * rate.weight) for rate in mean.labelled]
    total += sum(rate.variance for rate in labelled)
    skewness = 0.0 if held or is_bounded else _clear_skewness(slopes)
    return Noise(dfs, contributions, math.sqrt(total), labelled, skewness)


def _variances(slopes: Slopes, held: bool, borrowed: _BorrowedByRun) -> _Variances:
    by_run: defaultdict[str, list[tuple[float, Anova]]] = defaultdict(list)
    for mean, slope in slopes.items():
        by_run[mean.run].append((slope, mean.anova))
    seed_terms = []
    repeat_terms = []
    for run, anovas in by_run.items():
        term = _seed_term(anovas)
        if run in borrowed:
            seed_terms.append(_with_borrowed(term, borrowed[run]))
        elif term.df:
            seed_terms.append(term)
        elif repeats := _repeat_term(anovas, held):
            repeat_terms.append(repeats)

    stabilized = [stabilized_seed_term(term.variance, term.residual, term.df + term.grid_df) for term in seed_terms]
    shared_df = min((term.grid_df for term in seed_terms), default=0)
    seed_df = shared_df + _df_of_sum(stabilized, [term.df + term.grid_df - shared_df for term in seed_terms])
    residual = sum((term.residual for term in seed_terms), 0.0)

    of_clusters, cluster_df = (0.0, 0) if held else _cluster_term(slopes, residual)

    repeat_variances = [term.variance for term in repeat_terms]
    of_repeats = sum(repeat_variances, 0.0)
    repeat_df = _df_of_sum(repeat_variances, [term.df for term in repeat_terms])

    of_seeds = sum(max(term.variance, term.residual) for term in seed_terms)
    return _Variances(
        terms=Terms(sum(stabilized, 0.0), of_clusters, residual, of_repeats),
        dfs=[seed_df, cluster_df, repeat_df],
        total=of_seeds + of_clusters + of_repeats,
    )


def _seed_term(anovas: Sequence[tuple[float, Anova]]) -> SeedTerm:
    """The seed term of a weighted sum of means of the same runs."""
    if len(anovas) == 1:
        [(slope, anova)] = anovas
        return SeedTerm(slope**2 * anova.seeds.variance, slope**2 * anova.residuals.variance, anova.seeds.df)
    dfs = [anova.seeds.df for _, anova in anovas if anova.seeds.df]
    if not dfs:
        return SeedTerm(0.0, 0.0, 0)
    variance = Influence.variance_of([(slope, anova.seeds) for slope, anova in anovas])
    residual = Influence.variance_of([(slope, anova.residuals) for slope, anova in anovas])
    return SeedTerm(variance, residual, min(dfs))


def _with_borrowed(term: SeedTerm, borrowed: Sequence[tuple[float, BorrowedVariance]]) -> SeedTerm:
    """What the same runs borrow adds up as one noise would, but is not trusted to cancel."""
    summed_sd = if_independent = residual = 0.0
    for slope, noise in borrowed:
        summed_sd += slope * math.sqrt(noise.variance)
        if_independent += slope**2 * noise.variance
        residual += slope**2 * noise.residual
    return SeedTerm(
        variance=term.variance + max(summed_sd**2, if_independent),
        residual=term.residual + residual,
        df=term.df + min(noise.df for _, noise in borrowed),
        grid_df=min(noise.grid_df for _, noise in borrowed),
    )


def _repeat_term(anovas: Sequence[tuple[float, Anova]], held: bool) -> Influence | None:
    """The noise of one checkpoint's passes, where no cluster term holds it."""
    repeats = [
        (slope, anova.repeats) for slope, anova in anovas if anova.repeats.df and (held or not anova.clusters.df)
    ]
    return Influence.sum(repeats) if repeats else None


def _cluster_term(slopes: Slopes, residual: float) -> tuple[float, float]:
    """The variance from clusters, less the residual that the seed terms hold, and its degrees of freedom."""
    influences = [(slope, mean.anova.clusters) for mean, slope in slopes.items()]
    dfs = [influence.df for _, influence in influences if influence.df]
    if not dfs:
        return 0.0, 0
    variance = Influence.variance_of(influences) - residual
    rounding_error = 1e-20 * sum(slope**2 * influence.variance for slope, influence in influences)
    return variance if variance > rounding_error else 0.0, min(dfs)


def _df_of_sum(variances: Sequence[float], dfs: Sequence[float]) -> float:
    """The degrees of freedom of a sum of variances. 0 if there is none, or one of them has none."""
    if len(dfs) < 2 or not all(dfs):
        return min(dfs, default=0)
    return float(pooled_df(variances, dfs))


def _shares(slopes: Slopes, held: bool, borrowed: _BorrowedByRun, terms: Terms) -> list[Terms]:
    """Each mean's part of each term. Its skew then acts on that part, and not on noise that pairing cancelled."""
    unpaired = []
    for mean, slope in slopes.items():
        variance = borrowed[mean.run][0][1] if mean.run in borrowed else None
        unpaired.append([slope**2 * term for term in mean.terms_alone(variance, held=held)])
    if any(map(_is_pinned, slopes)):
        # Seeds that all sit at an end of the range show no noise of their own, but are no surer than the others.
        largest = [max(column) for column in zip(*unpaired, strict=True)]
        unpaired = [largest if _is_pinned(mean) else row for mean, row in zip(slopes, unpaired, strict=True)]
    totals = [sum(column) for column in zip(*unpaired, strict=True)]
    even = 1 / len(unpaired)
    shares = []
    for row in unpaired:
        fractions = [alone / total if total else even for alone, total in zip(row, totals, strict=True)]
        shares.append(Terms._make([term * fraction for term, fraction in zip(terms, fractions, strict=True)]))
    return shares


def _is_pinned(mean: Mean) -> bool:
    return bool(mean.anova.seeds.df) and not mean.anova.clusters.df and mean.value in mean.of.metric.bounds


def _clear_skewness(slopes: Slopes) -> float:
    """The skewness that the clusters give a weighted sum of means, or 0 if chance could explain it."""
    influence = Influence.sum([(slope, mean.anova.clusters) for mean, slope in slopes.items()])
    count = len(influence.codes)
    if count < _LEAST_SKEWED_CLUSTERS:
        return 0.0
    of_one_cluster = abs(influence.skewness) * count**0.5
    standard_error = (6 / count) ** 0.5
    return influence.skewness if of_one_cluster > max(1, 3 * standard_error) else 0.0


def _seed_skew(mean: Mean) -> float:
    """Seeds that differ by a good part of a value that cannot be negative, such as a KL divergence, are skewed."""
    if mean.of.metric.bounds != (0, math.inf) or not mean.value:
        return 0.0
    relative_sd = math.sqrt(mean.anova.seeds.variance * (mean.anova.seeds.df + 1)) / mean.value
    return (1 - _LEAST_SKEWED_SD / relative_sd) / mean.value if relative_sd > _LEAST_SKEWED_SD else 0.0


def _min_inverse_n(slopes: Slopes, held: bool, *, varies: bool) -> dict[Measurand, float]:
    by_measurand: defaultdict[Measurand, list[tuple[float, Anova]]] = defaultdict(list)
    for mean, slope in slopes.items():
        by_measurand[mean.of].append((slope, mean.anova))
    min_inverse_n = {}
    for of, anovas in by_measurand.items():
        cluster_means = Influence.sum([(slope, anova.cluster_means) for slope, anova in anovas]).amounts
        has_clusters = len(cluster_means) > 1
        if has_clusters:
            span = (of.metric.high or 0) - (of.metric.low or 0)
            scale = max(abs(slope) for slope, _ in anovas) * span
            tied = share_tied(cluster_means / (scale or 1))
        else:  # figures without items may be means of any number of them, unless they are at an end of the range
            tied = float(not varies and all(anova.mean in of.metric.bounds for _, anova in anovas))
        draws = len(cluster_means) if has_clusters and not held else min(anova.draws for _, anova in anovas)
        min_inverse_n[of] = tied**TIE_POWER / draws
    return min_inverse_n


def _distance_to_bounds(mean: Mean, slope: float) -> tuple[float, float] | None:
    low, high = mean.of.metric.bounds
    if not math.isfinite(high - low):
        return None
    below = abs(slope) * (mean.value - low)
    above = abs(slope) * (high - mean.value)
    return (below, above) if slope > 0 else (above, below)
