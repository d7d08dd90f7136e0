"""Which factors, alone or crossed, move one checkpoint's behaviour. docs/concepts/method.md gives the method."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
import scipy  # it loads scipy.stats, which is slow, only when that is used
from numpy.typing import NDArray

from sweeps.core import InputError
from sweeps.stats.entries import Measurand
from sweeps.stats.scores.columns import HUMAN, Columns, Floats, combine
from sweeps.stats.scores.score_table import COLUMNS

Mask = NDArray[np.bool_]
Labels = NDArray[np.str_]
_MOST_CELLS = 100
_MOST_LEVELS = 30
_FALSE_DISCOVERY_RATE = 0.05
_LEAST_EFFECT_ON_A_RATE = 0.05
"""A smaller difference is no cue, however clear."""


@dataclass(frozen=True)
class Survey:
    """One checkpoint's scores, with the level of each factor drawn or crossed."""

    values: Floats
    clusters: Labels
    levels: Mapping[str, Labels]

    def __getitem__(self, rows: Mask) -> "Survey":
        levels = {name: labels[rows] for name, labels in self.levels.items()}
        return Survey(self.values[rows], self.clusters[rows], levels)


@dataclass(frozen=True)
class Split:
    """Some levels of a factor, cut in two where they differ most clearly."""

    lower: list[int]
    upper: list[int]
    effect: float
    half_width: float
    """Half the effect's 95% interval. It allows for the choice of the cut, and so does `p`."""
    p: float


@dataclass(frozen=True)
class Group:
    """Levels of a factor that act alike."""

    levels: list[str]
    mean: float


@dataclass(frozen=True)
class LoggedCue:
    """A column of a table of scores, or two of them crossed, that moves one checkpoint's scores."""

    candidate: str | None
    seed: str | None
    step: str | None
    factor: str
    p_adjusted: float
    groups: list[Group]
    """The worst first."""


class FactorEffect:
    """A factor's levels, with the other factors' main effects taken out."""

    def __init__(self, levels: Labels, means: Floats, counts: Floats, covariances: Sequence[Floats], df: int) -> None:
        self._levels = levels
        self._means = means
        self._counts = counts
        self._covariances = covariances
        self._df = df
        self.split = self._split(np.argsort(means, kind="stable").tolist())

    def groups(self, alpha: float, min_effect: float) -> list[list[int]]:
        """The two sides of the split, each cut again while it holds a clear difference. The lowest comes first."""

        def cut(members: list[int]) -> list[list[int]]:
            split = self._split(members) if len(members) > 1 else None
            if split and split.p < alpha and split.effect >= min_effect:
                return cut(split.lower) + cut(split.upper)
            return [members]

        return cut(self.split.lower) + cut(self.split.upper)

    def names(self, members: Sequence[int]) -> set[str]:
        return set(self._levels[list(members)].tolist())

    def mean(self, members: Sequence[int]) -> float:
        return float(self._weights(members) @ self._means)

    def _weights(self, members: Sequence[int]) -> Floats:
        weights = self._counts * np.isin(np.arange(len(self._counts)), members)
        return np.asarray(weights / weights.sum())

    def _split(self, ascending: list[int]) -> Split:
        """The clearest cut of these levels into a lower and an upper group, tested by Scheffé's method.

        Scheffé's bound holds for all contrasts of a factor's levels at once, and so for one that the data chose.
        """
        rank = len(self._levels) - 1
        df = self._df - rank + 1  # Hotelling's, since the covariance is estimated from the clusters
        scale = rank * self._df / max(df, 1)
        cuts = []
        for at in range(1, len(ascending)):
            contrast = self._weights(ascending[at:]) - self._weights(ascending[:at])
            effect = float(contrast @ self._means)
            se = max(float(contrast @ covariance @ contrast) for covariance in self._covariances) ** 0.5
            cuts.append((effect / max(se, 1e-12 * np.abs(self._means).max(), 1e-300), at, effect, se))
        t, at, effect, se = max(cuts)
        if df < 1:
            return Split(ascending[:at], ascending[at:], effect, np.inf, 1.0)
        half_width = se * float(np.sqrt(scale * scipy.stats.f.ppf(0.95, rank, df)))
        p = float(scipy.stats.f.sf(min(t, 1e9) ** 2 / scale, rank, df))
        return Split(ascending[:at], ascending[at:], effect, half_width, p)


def factor_effects(survey: Survey) -> dict[str, FactorEffect]:
    """Each factor's effect, by least squares on all factors at once, with cluster-robust covariances.

    Factors with one level are left out. With too few rows, there are no effects.
    """
    indicators = {name: _indicators(labels) for name, labels in survey.levels.items()}
    indicators = {name: matrix for name, matrix in indicators.items() if matrix.shape[1] > 1}
    cluster_names, clusters = np.unique(survey.clusters, return_inverse=True)
    rows = len(survey.values)
    parameters = sum(matrix.shape[1] - 1 for matrix in indicators.values())
    if not indicators or len(cluster_names) < 2 or rows <= parameters + 1:
        return {}
    design = np.hstack([matrix - matrix.mean(0) for matrix in indicators.values()])
    inverse = np.linalg.pinv(design.T @ design, rcond=1e-10, hermitian=True)
    centred = survey.values - survey.values.mean()
    slopes = inverse @ (design.T @ centred)
    residuals = centred - design @ slopes
    clustered = _sandwich_covariance(design, inverse, residuals, clusters, parameters)
    # Where a level has few events its clustered variance is too small, so the pooled one is a floor under it.
    pooled = _pooled_covariance(inverse, residuals, clusters, parameters)

    effects = {}
    start = 0
    for name, matrix in indicators.items():
        columns = slice(start, start + matrix.shape[1])
        start = columns.stop
        counts = matrix.sum(0)
        means = survey.values.mean() + slopes[columns] - counts @ slopes[columns] / rows
        covariances = [clustered[columns, columns], pooled[columns, columns]]
        levels = np.unique(survey.levels[name])
        effects[name] = FactorEffect(levels, means, counts, covariances, len(cluster_names) - 1)
    return effects


def _indicators(labels: Labels) -> Floats:
    """A column for each level, in their sorted order, with 1 in the rows that have it."""
    levels, codes = np.unique(labels, return_inverse=True)
    return np.asarray(np.eye(len(levels))[codes])


def _sandwich_covariance(
    design: Floats, inverse: Floats, residuals: Floats, clusters: NDArray[np.intp], parameters: int
) -> Floats:
    """The cluster-robust covariance of the slopes, with the usual correction for few clusters."""
    rows = len(residuals)
    count = int(clusters.max()) + 1
    cluster_scores = np.zeros((count, design.shape[1]))
    np.add.at(cluster_scores, clusters, design * residuals[:, None])
    sandwich = inverse @ cluster_scores.T @ cluster_scores @ inverse
    return sandwich * count / (count - 1) * (rows - 1) / (rows - parameters - 1)


def _pooled_covariance(inverse: Floats, residuals: Floats, clusters: NDArray[np.intp], parameters: int) -> Floats:
    """The covariance of the slopes if all rows are equally noisy: within clusters, if those have several rows."""
    rows = len(residuals)
    count = int(clusters.max()) + 1
    if rows < 2 * count:
        return inverse * float(np.sum(residuals**2)) / (rows - parameters - 1)
    cluster_means = np.bincount(clusters, residuals) / np.bincount(clusters)
    squares = float(np.sum((residuals - cluster_means[clusters]) ** 2))
    return inverse * squares / max(rows - count - parameters, 1)


def crossed_effects(survey: Survey) -> dict[str, tuple[float, FactorEffect]]:
    """For each two factors: the p-value of what they do together beyond all main effects, and their cells' effect."""
    design = np.hstack([np.ones((len(survey.values), 1)), *map(_indicators, survey.levels.values())])
    residuals = survey.values - design @ np.linalg.lstsq(design, survey.values)[0]
    effects = {}
    for (first, rows), (second, columns) in combinations(survey.levels.items(), 2):
        name = f"{first} × {second}"
        cells = np.char.add(np.char.add(rows, " × "), columns)
        if not max(len(set(rows)), len(set(columns))) < len(set(cells)) <= _MOST_CELLS:
            continue
        if beyond_main_effects := factor_effects(Survey(residuals, survey.clusters, {name: cells})):
            whole = factor_effects(Survey(survey.values, survey.clusters, {name: cells}))
            effects[name] = (beyond_main_effects[name].split.p, whole[name])
    return effects


def worst_levels(
    survey: Survey, factors: int, alpha: float, min_effect: float, *, low_is_bad: bool
) -> dict[str, set[str]]:
    """The worst group of levels of each of the factors that matter most."""
    effects = factor_effects(survey)
    worst = {}
    for name in sorted(effects, key=lambda name: effects[name].split.p)[:factors]:
        groups = effects[name].groups(alpha, min_effect)
        worst[name] = effects[name].names(groups[0] if low_is_bad else groups[-1])
    return worst


def logged_cues(scores: pd.DataFrame, of: Measurand, name: str) -> list[LoggedCue]:
    """Each checkpoint's cues. The false discovery rate is controlled over all of them. `name` is for errors."""
    tests = []
    p_values = []
    for checkpoint, survey in _surveys(scores, of):
        alone = {factor: (effect.split.p, effect) for factor, effect in factor_effects(survey).items()}
        for factor, (p, effect) in (alone | crossed_effects(survey)).items():
            tests.append((checkpoint, factor, effect))
            p_values.append(p)
    if not tests:
        raise InputError(f"--cues needs a column with 2 to {_MOST_LEVELS} levels among a candidate's rows of {name}.")
    least_effect = _LEAST_EFFECT_ON_A_RATE if of.metric.is_rate else 0
    adjusted = scipy.stats.false_discovery_control(p_values).tolist()
    cues = []
    for (checkpoint, factor, effect), p_adjusted in zip(tests, adjusted, strict=True):
        if p_adjusted < _FALSE_DISCOVERY_RATE and effect.split.effect >= least_effect:
            groups = [
                Group(sorted(effect.names(members)), float(np.clip(effect.mean(members), *of.metric.bounds)))
                for members in effect.groups(_FALSE_DISCOVERY_RATE, least_effect)
            ]
            if of.metric.better == "lower":
                groups.reverse()
            cues.append(LoggedCue(*checkpoint, factor, p_adjusted, groups))
    return cues


def _surveys(scores: pd.DataFrame, of: Measurand) -> Iterator[tuple[tuple[str | None, str | None, str | None], Survey]]:
    """Each checkpoint's candidate, seed and step, with its scores and the columns that could be its cues."""
    columns = Columns(scores, "the table")
    values = columns.values()
    is_wanted = ~np.isnan(values)
    for name, label in {"metric": of.metric.name, "suite": of.suite, "judge": of.judge}.items():
        if label in columns[name].labels:
            is_wanted &= columns[name].codes == columns[name].labels.index(label)
    factors = [name for name in columns.names if name == "context" or name not in (*COLUMNS, HUMAN)]
    candidate, seed, step = (columns[name] for name in ("candidate", "seed", "step"))
    checkpoints = combine([candidate, seed, step])
    declared = columns["cluster"] if "cluster" in columns.names else columns["item"]
    clusters = np.where(declared.empty, -1 - np.arange(len(values)), declared.codes)  # a row with none stands alone
    for checkpoint in np.unique(checkpoints[is_wanted]):
        rows = np.flatnonzero(is_wanted & (checkpoints == checkpoint))
        levels = {}
        for factor in factors:
            codes = columns[factor].codes[rows]
            if 1 < len(np.unique(codes)) <= _MOST_LEVELS:
                levels[factor] = np.array([label or "none" for label in columns[factor].labels])[codes]
        first = rows[0]
        survey = Survey(values[rows], clusters[rows].astype(str), levels)
        yield (candidate.at(first), seed.at(first), step.at(first)), survey
