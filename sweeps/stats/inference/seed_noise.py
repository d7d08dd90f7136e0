"""Each candidate's seed noise, from its own seeds and from what the other candidates show.

One rule serves for any number of seeds. It is Smyth's (2004) moderated variance: the mean of three variances, each
weighted by its degrees of freedom. They are the candidate's own, that between the seeds of the other candidates, and
the scatter of a grid's cells about a smooth surface. No candidate gets less than its own.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from sweeps.core import Metric
from sweeps.stats.inference.quantities import BorrowedVariance, Quantity
from sweeps.stats.inference.surface import ObservedCell, Region, SumOfSquares, regions_of
from sweeps.stats.scores.grid import Grid

_LEAST_SHARING = 3
"""The fewest candidates with several seeds that can tell how alike their noises are."""
_LEAST_DF_WITH_ONE_SEED = 2
_LACK_OF_FIT_P = 0.05
_MOST_OVER_PRIOR = 6
"""The mean variance guards against seeds that agree by luck, better than Smyth's own estimate of the prior. But where
variances are very unlike, a few noisy candidates would blunt all the quiet ones, so it counts only this far."""
_LEAST_SCALE = 0.01
"""The p(1 − p) of a rate without items that is 0 or 1."""
_NOTHING = SumOfSquares(0, 0)


class _Prior(NamedTuple):
    """What the other candidates of a region tell of the variance of one run."""

    region: Region
    between_seeds: SumOfSquares
    fits_surface: bool
    """Whether the region's scatter is no more than its seeds explain."""


def borrowed_variances(
    values: Mapping[str, Quantity], runs: Mapping[str, str], metric: Metric, grid: Grid, *, shares: bool
) -> dict[str, BorrowedVariance]:
    """What each trained candidate borrows, given the `values` that its own seeds give.

    `runs` tells their checkpoints apart. `grid` has the cells that a surface may be fitted to. Without `shares`,
    a candidate with several seeds neither gives nor borrows.
    """
    scales = {name: _scale(value, metric) for name, value in values.items()}
    squares = {name: _between_seeds(value, runs[name], scales[name]) for name, value in values.items()}
    # Candidates that differ only in how they are evaluated share their runs, and so count once.
    first_of_run: dict[str, str] = {}
    for name in values:
        first_of_run.setdefault(runs[name], name)
    distinct = list(first_of_run.values())
    grid = grid.only(distinct)
    regions = regions_of(grid, [_observed(values[name], squares[name], scales[name], metric) for name in grid.cells])
    in_a_region = {name for region in regions for name in region.members}
    regions.append(Region([name for name in distinct if name not in in_a_region], distinct, _NOTHING, 0))

    priors = {}
    for region in regions:
        prior = _prior_of(region, [squares[name] for name in region.neighbours if shares and squares[name].total])
        for name in region.members:
            priors[runs[name]] = prior
    borrowed = {}
    for name, value in values.items():
        if squares[name].df and not shares:
            continue
        if variance := _borrowed(value, runs[name], squares[name], scales[name], priors[runs[name]]):
            borrowed[name] = variance
    return borrowed


def _prior_of(region: Region, peers: Sequence[SumOfSquares]) -> _Prior:
    between_seeds = _between_others_seeds(peers)
    pooled = SumOfSquares(*np.sum([_NOTHING, *peers], axis=0))
    usual = SumOfSquares((between_seeds.variance or pooled.variance) * pooled.df, pooled.df)
    return _Prior(region, between_seeds, region.scatter.p_of_exceeding(usual) > _LACK_OF_FIT_P)


def _borrowed(value: Quantity, run: str, squares: SumOfSquares, scale: float, prior: _Prior) -> BorrowedVariance | None:
    """How far the moderated variance exceeds what the candidate's own `squares` give."""
    has_seeds = bool(squares.df)
    # Beside a cell's own seeds, the surface counts only if they bear it out.
    of_grid = prior.region.scatter if prior.fits_surface or not has_seeds else _NOTHING
    of_others = prior.between_seeds.plus(of_grid)
    if not of_others.df or (not has_seeds and of_others.df < _LEAST_DF_WITH_ONE_SEED):
        return None
    moderated = squares.plus(of_others).variance * scale / (squares.df + 1)
    return BorrowedVariance(
        run=run,
        variance=max(moderated - value.seed_term(run).variance, 0),
        residual=0 if has_seeds else prior.region.by_cluster * scale,
        df=prior.between_seeds.df,
        grid_df=of_grid.df,
    )


def _between_seeds(value: Quantity, run: str, scale: float) -> SumOfSquares:
    """The variance of one run. Two seeds can agree by chance, so it is at least a quarter of what items cause."""
    term = value.seed_term(run)
    variance = max(term.variance, term.residual / 4) * (term.df + 1) / scale
    return SumOfSquares(variance * term.df, term.df)


def _between_others_seeds(peers: Sequence[SumOfSquares]) -> SumOfSquares:
    """The candidates' mean variance, with as many degrees of freedom as their likeness is sure to be worth.

    Their unlikeness is the variance of their log variances, less what chance gives. It is taken at its upper 95% limit,
    so a few candidates share little.
    """
    if len(peers) < _LEAST_SHARING:
        return _NOTHING
    variances = np.array([peer.variance for peer in peers])
    half_dfs = np.array([peer.df / 2 for peer in peers])
    logs = np.log(variances * half_dfs) - scipy.special.digamma(half_dfs)
    by_chance = float(np.mean(_trigamma(half_dfs)))
    margin = 1.64 * by_chance * math.sqrt(4.4 / len(peers))
    unlikeness = max(float(logs.var(ddof=1)) - by_chance + margin, margin / 2)
    df = 2 * scipy.optimize.brentq(lambda half_df: _trigamma(half_df) - unlikeness, 1e-4, 1e9)
    prior_variance = math.exp(logs.mean() + scipy.special.digamma(df / 2) - math.log(df / 2))
    return SumOfSquares(min(float(variances.mean()), _MOST_OVER_PRIOR * prior_variance) * df, df)


def _trigamma(x: float | np.ndarray) -> np.ndarray:
    return np.asarray(scipy.special.zeta(2, x))


def _scale(value: Quantity, metric: Metric) -> float:
    """What a candidate's seed variance is expected to be proportional to: p(1 − p) for a rate, and its like."""
    low, high = metric.bounds
    if not math.isfinite(high - low):
        return 1.0
    share = _share_of_range(value, metric)
    clusters = len(value.by_cluster.codes)
    least = 1 / clusters if clusters >= 4 else 0
    return (high - low) ** 2 * (max(share * (1 - share), least) or _LEAST_SCALE)


def _share_of_range(value: Quantity, metric: Metric) -> float:
    low, high = metric.bounds
    return min(max((value.value - low) / (high - low), 0), 1)


def _observed(value: Quantity, between_seeds: SumOfSquares, scale: float, metric: Metric) -> ObservedCell:
    """A cell on the scale on which all have the same noise. For a rate, that is twice the arcsine of its root."""
    low, high = metric.bounds
    level = 2 * math.asin(math.sqrt(_share_of_range(value, metric))) if math.isfinite(high - low) else value.value
    influence = value.by_cluster
    seeds = round(between_seeds.df) + 1
    return ObservedCell(
        metric.sign * level, seeds, between_seeds, influence.codes, influence.amounts / math.sqrt(scale)
    )
