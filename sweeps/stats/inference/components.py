"""Variance components by the method of moments (Henderson's first method), and their shares of a mean's variance."""

import numpy as np

from sweeps.stats.entries import SOURCES
from sweeps.stats.scores.cells import Cells
from sweeps.stats.scores.columns import Codes, Floats

Components = dict[str, float | None]


def components(cells: Cells) -> Components:
    """The variance component of each source of noise.

    A source that the design cannot separate is None, and its variance stays in the source above it.
    """
    fit, starts = cells.fit, cells.cluster_starts
    seeds, items = cells.values.shape
    clustered = 1 < len(starts) < items
    found: Components = dict.fromkeys(SOURCES) | {"generation": cells.passes.generation, "judge": cells.passes.judge}

    by_cluster, by_cell = 0.0, cells.passes.in_cell  # what a cell holds beyond its seed and its item
    if seeds > 1 and items > 1:
        by_cluster, by_cell = _one_way(fit.residuals, seeds - 1, starts if clustered else None)
        if clustered and fit.scored < cells.values.size:  # holes in a cluster make part of its effect look like items'
            touched = np.logical_or.reduceat(~np.isnan(cells.values), starts, axis=1)
            hidden = by_cluster * (float((touched * np.diff(starts, append=items)).sum()) / fit.scored - 1)
            by_cluster, by_cell = by_cluster + hidden, by_cell - hidden
        found |= {"seed_x_cluster": by_cluster if clustered else None, "seed_x_item": by_cell - cells.passes.in_cell}
    if seeds > 1:
        inherited = by_cluster * concentration(cells) + by_cell * seeds / fit.scored
        found["seed"] = float(fit.seed_effects.var(ddof=1)) - inherited
    if items > 1:
        between, within = _one_way(fit.item_levels[None] - fit.mean, 1, starts if clustered else None)
        per_item = float(np.mean(1 / (~np.isnan(cells.values)).sum(0)))
        found |= {"cluster": between - by_cluster / seeds if clustered else None, "item": within - by_cell * per_item}
    return {source: variance if variance is None else max(float(variance), 0.0) for source, variance in found.items()}


def shares(cells: Cells, found: Components, *, items_held: bool) -> Components:
    seeds, items = cells.values.shape
    scored = cells.fit.scored
    weights = {
        "seed": 1 / seeds,
        "cluster": 0 if items_held else concentration(cells),
        "item": 0 if items_held else 1 / items,
        "seed_x_cluster": concentration(cells) / seeds,
        "seed_x_item": 1 / scored,
        "generation": cells.passes.per_generation / scored,
        "judge": cells.passes.per_verdict / scored,
    }
    parts = {source: variance * weights[source] for source, variance in found.items() if variance is not None}
    total = sum(parts.values())
    return {source: parts[source] / total if source in parts and total > 0 else None for source in SOURCES}


def concentration(cells: Cells) -> float:
    """The share of a cluster effect's variance that is left in the mean: 1 / clusters, if they are of one size."""
    sizes = np.diff(cells.cluster_starts, append=len(cells.items))
    return float(sizes @ sizes) / len(cells.items) ** 2


def _one_way(centred: Floats, independent_rows: int, starts: Codes | None) -> tuple[float, float]:
    """The variance between clusters and within them, pooled over rows that each sum to zero."""
    items, total = centred.shape[1], float((centred**2).sum()) / independent_rows
    if starts is None:
        return 0.0, total / (items - 1)
    sizes = np.diff(starts, append=items)
    between = float((np.add.reduceat(centred, starts, axis=1) ** 2 / sizes).sum()) / independent_rows
    within = (total - between) / (items - len(starts))
    return (between - (len(starts) - 1) * within) / (items - float(sizes @ sizes) / items), within
