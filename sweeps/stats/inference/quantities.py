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
from sweeps.stats.inference.influence import Influence, Spread
from sweeps.stats.inference.intervals import (
    ALPHA,
    TIE_POWER,
    LabelledRate,
    Noise,
    Part,
    Side,
    Terms,
    pooled_df,
    stabilized_seed_term,
)
from sweeps.stats.scores.columns import Floats

_LEAST_SKEWED_CLUSTERS = 20
_LEAST_SKEWED_SD = 0.15


@dataclass(frozen=True, eq=False)
class Loan:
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


@dataclass(frozen=True, eq=False)
class Mean:
    candidate: str
    of: Measurand
    spread: Spread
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
        return min(max(self.spread.mean, low), high)  # fitting empty cells can overshoot

    def terms_alone(self, loan: Loan | None, *, held: bool) -> Terms:
        """The terms of its own interval. They are kept, since every quantity that has the mean asks for them."""
        if (loan, held) not in self._terms_alone:
            self._terms_alone[loan, held] = _terms({self: 1.0}, held, {self.run: [(1.0, loan)]} if loan else {})[0]
        return self._terms_alone[loan, held]

    @cached_property
    def _terms_alone(self) -> dict[tuple[Loan | None, bool], Terms]:
        return {}


Slopes = Mapping[Mean, float]
LoansByRun = Mapping[str, Sequence[tuple[float, Loan]]]


@dataclass(frozen=True)
class Quantity:
    value: float
    down: Slopes
    """The slope on each mean towards the interval's lower end. `up` differs only for a curved function."""
    up: Slopes
    bounds: tuple[float, float]
    loans: Mapping[Loan, float] = field(default_factory=dict)
    """The slope on each loan of seed noise."""

    @classmethod
    def constant(cls, value: float) -> Self:
        return cls(value, {}, {}, (value, value))

    @classmethod
    def of(cls, mean: Mean) -> Self:
        slopes = {mean: 1.0}
        return cls(mean.value, slopes, slopes, mean.of.metric.bounds)

    @classmethod
    def sum(cls, terms: Iterable[tuple[float, "Quantity"]]) -> Self:
        value = low = high = 0.0
        down: defaultdict[Mean, float] = defaultdict(float)
        up: defaultdict[Mean, float] = defaultdict(float)
        loans: defaultdict[Loan, float] = defaultdict(float)
        for weight, term in terms:
            value += weight * term.value
            ends = sorted(weight * end for end in term.bounds) if weight else [0, 0]
            low, high = low + ends[0], high + ends[1]
            sides = (term.down, term.up) if weight > 0 else (term.up, term.down)
            for total, slopes in zip((down, up), sides, strict=True):
                for mean, slope in slopes.items():
                    total[mean] += weight * slope
            for loan, slope in term.loans.items():
                loans[loan] += weight * slope
        return cls(value, dict(down), dict(up), (low, high), dict(loans))

    def __sub__(self, other: "Quantity") -> "Quantity":
        return Quantity.sum([(1, self), (-1, other)])

    def __neg__(self) -> "Quantity":
        return Quantity.sum([(-1, self)])

    def noise(self, side: Side) -> Noise:
        return self._noises[side > 0]

    @cached_property
    def is_known(self) -> bool:
        """Whether any noise was measured, so that it has an interval."""
        return self.noise(-1).is_known or self.noise(1).is_known

    @property
    def se(self) -> float | None:
        return (self.noise(-1).se + self.noise(1).se) / 2 if self.is_known else None

    def end(self, side: Side, alpha: float = ALPHA) -> float:
        return min(max(self.value + side * self.noise(side).half_width(side, alpha), self.bounds[0]), self.bounds[1])

    @property
    def interval(self) -> tuple[float, float] | tuple[None, None]:
        return (self.end(-1), self.end(1)) if self.is_known else (None, None)

    @property
    def missing_range(self) -> list[float] | None:
        """The least and greatest value, over all that the missing scores could have been."""
        if not any(any(mean.missing) for mean in self.up):
            return None
        least = sum(slope * mean.missing[slope < 0] for mean, slope in self.down.items())
        most = sum(slope * mean.missing[slope > 0] for mean, slope in self.up.items())
        return [max(self.value + min(least, 0), self.bounds[0]), min(self.value + max(most, 0), self.bounds[1])]

    @property
    def least(self) -> float:
        """Its least value, however the missing scores would have come out, and if collapses were counted."""
        risk = sum(slope * mean.collapse_risk for mean, slope in self.down.items())
        return (self.missing_range or [self.value])[0] + min(risk, 0)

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
        return _seed_term([(slope, mean.spread) for mean, slope in self.up.items() if mean.run == run])

    @property
    def without_loans(self) -> "Quantity":
        return replace(self, loans={}) if self.loans else self

    @property
    def without_seed_noise(self) -> set[str]:
        """The candidates in it that have one seed or none, and borrow no seed noise."""
        borrowers = {loan.run for loan in self.loans}
        return {mean.candidate for mean in self.up if not mean.spread.seeds.df and mean.run not in borrowers}

    @property
    def holds_items(self) -> bool:
        return _holds_items(self.up, self.loans)

    @cached_property
    def by_cluster(self) -> Influence:
        """Each cluster's influence on it."""
        parts = [(slope, mean.spread.clusters) for mean, slope in self.up.items()]
        return Influence.sum(parts) if parts else Influence(np.zeros(0, np.int64), np.zeros(0), 0)

    @cached_property
    def _noises(self) -> tuple[Noise, Noise]:
        down = _noise_of(self.down, self.loans)
        return down, down if self.up == self.down else _noise_of(self.up, self.loans)


def mean_of(quantities: Sequence[Quantity]) -> Quantity:
    return Quantity.sum((1 / len(quantities), quantity) for quantity in quantities)


def _holds_items(means: Iterable[Mean], loans: Iterable[Loan]) -> bool:
    borrowers = {loan.run for loan in loans}
    return all(
        mean.hold_items and (mean.run in borrowers or mean.spread.can_hold_items or not mean.spread.clusters.df)
        for mean in means
    )


def _noise_of(slopes: Slopes, loans: Mapping[Loan, float]) -> Noise:
    """The noise of a weighted sum of means. Seeds are shared within a candidate, and clusters between them."""
    slopes = {mean: slope for mean, slope in slopes.items() if slope}
    if not slopes:
        return Noise([0, 0, 0], [], 0.0)
    held = _holds_items(slopes, loans)
    loans_by_run: defaultdict[str, list[tuple[float, Loan]]] = defaultdict(list)
    for loan, slope in loans.items():
        loans_by_run[loan.run].append((slope, loan))
    terms, dfs, variance = _terms(slopes, held, loans_by_run)
    distances = [_distance_to_bounds(mean, slope) for mean, slope in slopes.items()]
    min_inverse_n = _min_inverse_n(slopes, held, any(terms)) if any(distances) else {}
    shares = _shares(slopes, held, loans_by_run, terms) if len(slopes) > 1 else [terms]
    parts = [
        Part(share, distance, min_inverse_n.get(mean.of, 0), _seed_skew(mean) / slope)
        for (mean, slope), share, distance in zip(slopes.items(), shares, distances, strict=True)
    ]
    labelled = [rate._replace(weight=slope * rate.weight) for mean, slope in slopes.items() for rate in mean.labelled]
    variance += sum(rate.weight**2 * rate.rate * (1 - rate.rate) / max(rate.labels, 1) for rate in labelled)
    is_open = not held and not any(distances)
    return Noise(dfs, parts, math.sqrt(variance), labelled, _clear_skewness(slopes) if is_open else 0.0)


def _shares(slopes: Slopes, held: bool, loans: LoansByRun, terms: Terms) -> list[Terms]:
    """Each mean's part of each term. Its skew then acts on that part, and not on noise that pairing cancelled."""
    alone = []
    for mean, slope in slopes.items():
        loan = loans[mean.run][0][1] if mean.run in loans else None
        alone.append(Terms(*(slope**2 * term for term in mean.terms_alone(loan, held=held))))
    # Seeds that all sit at an end of the range show no noise of their own, but are no surer than the others.
    largest = Terms(*map(max, zip(*alone, strict=True)))
    alone = [largest if _is_pinned(mean) else own for mean, own in zip(slopes, alone, strict=True)]
    columns = []
    for term, column in zip(terms, zip(*alone, strict=True), strict=True):
        total = sum(column)
        columns.append([term * (own / total if total else 1 / len(alone)) for own in column])
    return [Terms(*row) for row in zip(*columns, strict=True)]


def _clear_skewness(slopes: Slopes) -> float:
    """The skewness that the clusters give a weighted sum of means, or 0 if chance could explain it."""
    influence = Influence.sum([(slope, mean.spread.clusters) for mean, slope in slopes.items()])
    count = len(influence.codes)
    is_clear = count >= _LEAST_SKEWED_CLUSTERS and abs(influence.skewness) * count**0.5 > max(1, 3 * (6 / count) ** 0.5)
    return influence.skewness if is_clear else 0.0


def _seed_skew(mean: Mean) -> float:
    """Seeds that differ by a good part of a value that cannot be negative, such as a KL divergence, are skewed."""
    if mean.of.metric.bounds != (0, math.inf) or not mean.value:
        return 0.0
    relative_sd = math.sqrt(mean.spread.seeds.variance * (mean.spread.seeds.df + 1)) / mean.value
    return (1 - _LEAST_SKEWED_SD / relative_sd) / mean.value if relative_sd > _LEAST_SKEWED_SD else 0.0


def _is_pinned(mean: Mean) -> bool:
    return bool(mean.spread.seeds.df) and not mean.spread.clusters.df and mean.value in mean.of.metric.bounds


def _seed_term(spreads: Sequence[tuple[float, Spread]]) -> SeedTerm:
    """The seed term of a weighted sum of means of the same runs."""
    if len(spreads) == 1:
        [(slope, spread)] = spreads
        return SeedTerm(slope**2 * spread.seeds.variance, slope**2 * spread.residuals.variance, spread.seeds.df)
    if not (df := min((spread.seeds.df for _, spread in spreads if spread.seeds.df), default=0)):
        return SeedTerm(0.0, 0.0, 0)
    variance = Influence.variance_of([(slope, spread.seeds) for slope, spread in spreads])
    return SeedTerm(variance, Influence.variance_of([(slope, spread.residuals) for slope, spread in spreads]), df)


def _with_loans(own: SeedTerm, loans: Sequence[tuple[float, Loan]]) -> SeedTerm:
    """Loans to the same runs add up as one noise would, but are not trusted to cancel."""
    summed_sd = apart = residual = 0.0
    for slope, loan in loans:
        summed_sd += slope * math.sqrt(loan.variance)
        apart += slope**2 * loan.variance
        residual += slope**2 * loan.residual
    df = own.df + min(loan.df for _, loan in loans)
    return SeedTerm(own.variance + max(summed_sd**2, apart), own.residual + residual, df)


def _terms(slopes: Slopes, held: bool, loans: LoansByRun) -> tuple[Terms, list[float], float]:
    """The terms of the interval, their degrees of freedom, and the best estimate of the quantity's variance."""
    by_run: defaultdict[str, list[tuple[float, Spread]]] = defaultdict(list)
    for mean, slope in slopes.items():
        by_run[mean.run].append((slope, mean.spread))
    seed_terms: list[SeedTerm] = []
    grid_dfs: list[float] = []
    repeats: list[tuple[float, float]] = []
    for run, spreads in by_run.items():
        term = _seed_term(spreads)
        if borrowed := loans.get(run):
            seed_terms.append(_with_loans(term, borrowed))
            grid_dfs.append(min(loan.grid_df for _, loan in borrowed))
        elif term.df:
            seed_terms.append(term)
            grid_dfs.append(0)
        elif repeated := [
            (slope, one.repeats) for slope, one in spreads if one.repeats.df and (held or not one.clusters.df)
        ]:
            repeat = Influence.sum(repeated)
            repeats.append((repeat.variance, repeat.df))
    shared_df = min(grid_dfs, default=0)
    seeds = [
        (stabilized_seed_term(term.variance, term.residual, term.df + grid_df), term.df + grid_df - shared_df)
        for term, grid_df in zip(seed_terms, grid_dfs, strict=True)
    ]
    in_both = sum((term.residual for term in seed_terms), 0.0)
    from_seeds = sum(max(term.variance, term.residual) for term in seed_terms)
    clusters: list[tuple[float, float]] = []
    if not held and (cluster_df := min((df for mean in slopes if (df := mean.spread.clusters.df)), default=0)):
        left = Influence.variance_of([(slope, mean.spread.clusters) for mean, slope in slopes.items()]) - in_both
        scale = sum(slope**2 * mean.spread.clusters.variance for mean, slope in slopes.items())
        clusters = [(left if left > 1e-20 * scale else 0.0, cluster_df)]
    of_seeds, of_clusters, of_repeats = (sum((one for one, _ in kind), 0.0) for kind in (seeds, clusters, repeats))
    dfs = [shared_df + _pooled_df(seeds), _pooled_df(clusters), _pooled_df(repeats)]
    return Terms(of_seeds, of_clusters, in_both, of_repeats), dfs, from_seeds + of_clusters + of_repeats


def _pooled_df(terms: Sequence[tuple[float, float]]) -> float:
    """The degrees of freedom of a sum of variances. 0 if there is none, or one of them has none."""
    if len(terms) < 2 or not all(df for _, df in terms):
        return min((df for _, df in terms), default=0)
    return float(pooled_df([variance for variance, _ in terms], [df for _, df in terms]))


def _min_inverse_n(slopes: Slopes, held: bool, varies: bool) -> dict[Measurand, float]:
    by_measurand: defaultdict[Measurand, list[tuple[float, Spread]]] = defaultdict(list)
    for mean, slope in slopes.items():
        by_measurand[mean.of].append((slope, mean.spread))
    min_inverse_n = {}
    for of, weighted in by_measurand.items():
        levels = Influence.sum([(slope, spread.cluster_means) for slope, spread in weighted]).amounts
        if len(levels) > 1:
            span = (of.metric.high or 0) - (of.metric.low or 0)
            tied = share_tied(levels / (max(abs(slope) for slope, _ in weighted) * span or 1))
        else:  # figures without items may be means of any number of them, unless they are at an end of the range
            tied = not varies and all(spread.mean in of.metric.bounds for _, spread in weighted)
        draws = min(spread.draws for _, spread in weighted) if held or len(levels) == 1 else len(levels)
        min_inverse_n[of] = float(tied) ** TIE_POWER / draws
    return min_inverse_n


def share_tied(levels: Floats) -> float:
    """The fraction of the other values that equal the commonest one."""
    ordered = np.sort(levels.round(9))
    ends = np.concatenate([[-1], np.flatnonzero(ordered[1:] != ordered[:-1]), [len(levels) - 1]])
    return float((ends[1:] - ends[:-1]).max() - 1) / max(len(levels) - 1, 1)


def _distance_to_bounds(mean: Mean, slope: float) -> tuple[float, float] | None:
    low, high = mean.of.metric.bounds
    if not math.isfinite(high - low):
        return None
    below, above = abs(slope) * (mean.value - low), abs(slope) * (high - mean.value)
    return (below, above) if slope > 0 else (above, below)
