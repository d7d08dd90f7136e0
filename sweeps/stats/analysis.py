"""From the long table of scores to estimates and paired comparisons."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize

from sweeps.core import Metric
from sweeps.stats.intervals import Cells, Term, half_width, residual, terms, wilson


@dataclass(frozen=True)
class Measurand:
    """What was measured. Scores of different measurands are never pooled."""

    metric: Metric
    suite: str | None = None
    judge: str | None = None


@dataclass(frozen=True)
class Estimate:
    candidate: str
    of: Measurand
    mean: float | None
    se: float | None
    low: float | None
    high: float | None
    missing: int
    seeds: int
    items: int


@dataclass(frozen=True)
class Comparison:
    a: str
    b: str
    of: Measurand
    diff: float
    low: float | None
    high: float | None
    p_adjusted: float | None


@dataclass(frozen=True)
class Analysis:
    estimates: list[Estimate]
    comparisons: list[Comparison]


def analyze_scores(
    scores: pd.DataFrame, metrics: Mapping[tuple[str, str], Metric], baselines: Mapping[str, str]
) -> Analysis:
    estimates, comparisons = [], []
    for (suite, judge, name), rows in scores.groupby(["suite", "judge", "metric"], sort=False, dropna=False):
        of = Measurand(metrics[suite, name], suite, None if pd.isna(judge) else judge)
        means = {}
        for candidate, own in rows.groupby("candidate", sort=False):
            levels = ["seed", "cluster", "item"]
            by_item = (
                own.groupby([*levels, "generation"], dropna=False)["value"].mean().groupby(levels, dropna=False).mean()
            )
            means[candidate] = by_item.unstack("seed").dropna(how="all").dropna(axis=1, how="all")
            estimates.append(_estimate(candidate, of, means[candidate], int(own["value"].isna().sum())))
        pairs = [(a, b) for a, b in baselines.items() if a in means and b in means]
        found = [(a, b, _compare(means[a], means[b])) for a, b in pairs]
        ranked = sorted((result[2] for _, _, result in found if result and result[2] is not None))
        for a, b, result in found:
            if result:
                diff, half, p = result
                holm = (
                    None if p is None else min(1.0, max((len(ranked) - i) * q for i, q in enumerate(ranked) if q <= p))
                )
                comparisons.append(Comparison(a, b, of, diff, half and diff - half, half and diff + half, holm))
    return Analysis(estimates, comparisons)


def _cells(means: pd.DataFrame) -> Cells:
    filled = means.T.fillna(means.mean(axis=1)).T
    mean = filled.to_numpy().mean()
    totals = (filled - mean).groupby("cluster").sum()
    return np.asarray(mean + totals.to_numpy().T * len(totals) / len(filled))


def _estimate(candidate: str, of: Measurand, means: pd.DataFrame, missing: int) -> Estimate:
    if means.empty:
        return Estimate(candidate, of, None, None, None, None, missing, 0, 0)
    cells = _cells(means)
    mean, parts = float(cells.mean()), list(terms(cells))
    half = half_width(parts)
    low, high = wilson(mean, half, cells.shape[1]) if of.metric.is_rate else (mean - half, mean + half)
    se = float(np.sqrt(sum(part.variance for part in parts)))
    return Estimate(candidate, of, mean, se, low, high, missing, len(cells), len(means))


def _compare(a: pd.DataFrame, b: pd.DataFrame) -> tuple[float, float | None, float | None] | None:
    shared = a.index.intersection(b.index)
    if shared.empty:
        return None
    first, second = _cells(a.loc[shared]), _cells(b.loc[shared])
    paired = terms((first.mean(0) - second.mean(0))[None])[1]
    cluster = Term(max(paired.variance - residual(first) - residual(second), 0), paired.df)
    parts = [terms(first)[0], terms(second)[0], cluster]
    diff, half = float(first.mean() - second.mean()), half_width(parts)
    if half == 0:
        return diff, None, None
    p = (
        1e-12
        if half_width(parts, 1e-12) < abs(diff)
        else optimize.brentq(lambda p: half_width(parts, p) - abs(diff), 1e-12, 1)
    )
    return diff, half, p
