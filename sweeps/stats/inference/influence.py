"""A mean, and the influence of each of its seeds, clusters and repeats on it.

Each influence is scaled so that its squares sum to a variance of the mean. Influences are linear in the scores, so
those of several means can be weighted and added: that pairs items in a difference, and seeds in a composite.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from sweeps.stats.scores.cells import Cells
from sweeps.stats.scores.columns import Codes, Floats

_ROUNDING = 1e-12


@dataclass(frozen=True)
class Influence:
    """The empirical influence values of one source of noise, such as the seeds."""

    codes: Codes
    """Which seed, cluster or cell each amount belongs to."""
    amounts: Floats
    df: float

    @cached_property
    def variance(self) -> float:
        return float(self.amounts @ self.amounts)

    @cached_property
    def _places(self) -> bytes:
        """The codes, in a form that is quick to compare."""
        return self.codes.astype(np.int64, copy=False).tobytes()

    @property
    def skewness(self) -> float:
        """The skewness of the mean that these amounts add up to."""
        return float(((self.amounts / self.variance**0.5) ** 3).sum()) if self.variance else 0.0

    def times(self, factor: float) -> Self:
        return replace(self, amounts=factor * self.amounts)

    @classmethod
    def variance_of(cls, parts: Sequence[tuple[float, "Influence"]]) -> float:
        if len(parts) > 1:
            return cls.sum(parts).variance
        [(weight, influence)] = parts
        return weight**2 * influence.variance

    @classmethod
    def sum(cls, parts: Sequence[tuple[float, "Influence"]]) -> Self:
        """The sum of influences, each after its weight."""
        first_weight, first = parts[0]
        if len(parts) == 1:
            return cls(first.codes, first_weight * first.amounts, first.df)
        df = min((influence.df for _, influence in parts if influence.df), default=0)
        if all(influence._places == first._places for _, influence in parts):
            total = first_weight * first.amounts
            for weight, influence in parts[1:]:
                total += weight * influence.amounts
            return cls(first.codes, total, df)
        codes, places = np.unique(np.concatenate([influence.codes for _, influence in parts]), return_inverse=True)
        amounts = np.bincount(places, np.concatenate([weight * influence.amounts for weight, influence in parts]))
        return cls(codes, amounts.astype(np.float64), df)


@dataclass(frozen=True)
class Anova:
    """A mean with the influence of each source of noise: a two-way ANOVA of seeds × clusters."""

    mean: float
    seeds: Influence
    """The seeds' influence. Its variance is MS_seed / SC, for S seeds and C clusters."""
    clusters: Influence
    """The clusters' influence. Its variance is MS_cluster / SC."""
    residuals: Influence
    """The residuals' influence. Its variance is MS_residual / SC, which both of the above contain."""
    repeats: Influence
    """The noise of passes over the same items, for one seed."""
    cluster_means: Influence
    draws: int
    """The independent draws behind the mean when its items are held fixed."""

    @classmethod
    def of(cls, cells: Cells) -> Self:
        fit = cells.fit
        seeds, items = cells.values.shape
        starts = cells.cluster_starts
        sizes = cells.cluster_sizes
        codes = cells.clusters[starts].astype(np.int64)
        if len(starts) == 1:  # one cluster shows no noise between clusters, so its items are the draws
            starts = np.arange(items)
            sizes = np.ones(items, np.int64)
            codes = -1 - cells.items.astype(np.int64)
        clusters = len(starts)
        rounding_error = _ROUNDING * float(np.abs(fit.item_levels).max())

        def influence(codes: Codes, deviations: Floats, df: int, scale: float) -> Influence:
            if not df:
                return Influence(codes, np.zeros(len(codes)), 0)
            cleaned = np.where(np.abs(deviations) > rounding_error, deviations, 0).ravel()
            return Influence(codes, cleaned * math.sqrt(scale / df), df)

        totals = np.add.reduceat(fit.item_levels, starts)
        # The jackknife: a large cluster draws the mean to itself, which hides how far it lies from the rest.
        leverage = (1 - 1 / clusters) / (1 - sizes / items) if clusters > 1 else np.ones(1)
        by_cluster = influence(codes, leverage * (totals - sizes * fit.mean), clusters - 1, clusters / items**2)
        if by_cluster.df:
            effective_clusters = items**2 / float(sizes @ sizes)
            by_cluster = Influence(codes, by_cluster.amounts, max(effective_clusters - 1, 1))
        repeats = Influence(codes[:0], np.zeros(0), 0)
        if cells.repeats is not None:
            counts = (~np.isnan(cells.repeats)).sum(0)
            deviations = np.nan_to_num(cells.repeats - cells.values) / np.sqrt(counts * np.maximum(counts - 1, 1))
            df = int((counts - 1).sum())
            repeated_items = max(int((counts > 1).sum()), 1)
            places = _pairs(np.arange(len(deviations)), cells.items)
            repeats = influence(places, deviations, df, df / items / repeated_items)
        return cls(
            mean=fit.mean,
            seeds=influence(cells.seeds, fit.seed_effects, seeds - 1, 1 / seeds),
            clusters=by_cluster,
            residuals=influence(
                _pairs(cells.seeds, codes),
                leverage * np.add.reduceat(fit.residuals, starts, axis=1),
                (seeds - 1) * (clusters - 1),
                clusters / (items * fit.scored),
            ),
            repeats=repeats,
            cluster_means=Influence(codes, totals / sizes, 0),
            draws=clusters * (seeds if cells.repeats is None else len(cells.repeats)),
        )

    @property
    def can_hold_items(self) -> bool:
        """Whether anything was repeated on the same items. If not, pass noise and item noise are confounded."""
        return bool(self.seeds.df or self.repeats.df)


def _pairs(rows: Codes, columns: Codes) -> Codes:
    """A code for each pair of a row and a column."""
    return np.asarray((rows.astype(np.int64)[:, None] * 2**33 + columns).ravel())
