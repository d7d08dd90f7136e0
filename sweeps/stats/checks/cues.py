"""Which factors of a context move one checkpoint's behaviour. docs/guides/gates.md gives the method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import scipy  # it loads scipy.stats, which is slow, only when that is used
from numpy.typing import NDArray

from sweeps.stats.scores.columns import Floats

Mask = NDArray[np.bool_]
Labels = NDArray[np.str_]
_MOST_CELLS = 100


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


class FactorEffect:
    """A factor's levels, with the other factors' main effects taken out."""

    def __init__(self, levels: Labels, means: Floats, counts: Floats, covariances: Sequence[Floats], df: int) -> None:
        self._levels, self._means, self._counts, self._covariances, self._df = levels, means, counts, covariances, df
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
    coded = {name: np.unique(labels, return_inverse=True) for name, labels in survey.levels.items()}
    coded = {name: pair for name, pair in coded.items() if len(pair[0]) > 1}
    indicators = {name: np.eye(len(levels))[codes] for name, (levels, codes) in coded.items()}
    names, clusters = np.unique(survey.clusters, return_inverse=True)
    rows, free = len(survey.values), sum(matrix.shape[1] - 1 for matrix in indicators.values())
    if not coded or len(names) < 2 or rows <= free + 1:
        return {}
    design = np.hstack([matrix - matrix.mean(0) for matrix in indicators.values()])
    inverse = np.linalg.pinv(design.T @ design, rcond=1e-10, hermitian=True)
    centred = survey.values - survey.values.mean()
    slopes = inverse @ (design.T @ centred)
    residuals = centred - design @ slopes
    cluster_scores = np.zeros((len(names), design.shape[1]))
    np.add.at(cluster_scores, clusters, design * residuals[:, None])
    sandwich = inverse @ cluster_scores.T @ cluster_scores @ inverse
    clustered = sandwich * len(names) / (len(names) - 1) * (rows - 1) / (rows - free - 1)
    # Where a level has few events its clustered variance is too small, so the pooled one is a floor under it.
    cluster_means = (np.bincount(clusters, residuals) / np.bincount(clusters))[clusters]
    pooled = inverse * np.sum((residuals - cluster_means) ** 2) / max(rows - len(names) - free, 1)
    if rows < 2 * len(names):
        pooled = inverse * np.sum(residuals**2) / (rows - free - 1)

    effects, start = {}, 0
    for name, indicator in indicators.items():
        part, counts = slice(start, start + indicator.shape[1]), indicator.sum(0)
        start = part.stop
        means = survey.values.mean() + slopes[part] - counts @ slopes[part] / rows
        covariances = [clustered[part, part], pooled[part, part]]
        effects[name] = FactorEffect(coded[name][0], means, counts, covariances, len(names) - 1)
    return effects


def crossed_effects(survey: Survey) -> dict[str, tuple[float, FactorEffect]]:
    """For each two factors: the p-value of what they do together beyond all main effects, and their cells' effect."""
    coded = (np.unique(labels, return_inverse=True) for labels in survey.levels.values())
    design = np.hstack([np.ones((len(survey.values), 1)), *(np.eye(len(levels))[codes] for levels, codes in coded)])
    left = survey.values - design @ np.linalg.lstsq(design, survey.values)[0]
    found: dict[str, tuple[float, FactorEffect]] = {}
    for (first, rows), (second, columns) in combinations(survey.levels.items(), 2):
        name, cells = f"{first} × {second}", np.char.add(np.char.add(rows, " × "), columns)
        if max(len(set(rows)), len(set(columns))) < len(set(cells)) <= _MOST_CELLS:
            beyond, whole = (factor_effects(Survey(y, survey.clusters, {name: cells})) for y in (left, survey.values))
            found |= {name: (beyond[name].split.p, whole[name])} if beyond else {}
    return found


def worst_levels(
    survey: Survey, factors: int, alpha: float, min_effect: float, *, low_is_bad: bool
) -> dict[str, set[str]]:
    """The worst group of levels of each of the factors that matter most."""
    clearest = sorted(factor_effects(survey).items(), key=lambda pair: pair[1].split.p)[:factors]
    return {name: effect.names(effect.groups(alpha, min_effect)[0 if low_is_bad else -1]) for name, effect in clearest}
