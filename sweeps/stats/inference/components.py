"""Variance components by the method of moments (Henderson's first method), and their shares of a mean's variance."""

import numpy as np

from sweeps.stats.entries import SOURCES
from sweeps.stats.scores.cells import Cells
from sweeps.stats.scores.columns import Floats

Components = dict[str, float | None]


def components(cells: Cells) -> Components:
    """The variance component of each source of noise.

    A source that the design cannot separate is None, and its variance stays in the source above it.
    """
    fit = cells.fit
    seeds, items = cells.values.shape
    is_scored = ~np.isnan(cells.values)
    variances: Components = dict.fromkeys(SOURCES)
    variances["generation"] = cells.passes.generation
    variances["judge"] = cells.passes.judge

    # What a cell holds beyond its seed and its item.
    by_cluster = 0.0
    by_cell = cells.passes.in_cell
    if seeds > 1 and items > 1:
        by_cluster, by_cell = _one_way_anova(fit.residuals, seeds - 1, cells)
        if cells.is_clustered and not is_scored.all():  # holes in a cluster make part of its effect look like items'
            has_scores = np.logical_or.reduceat(is_scored, cells.cluster_starts, axis=1)
            hidden = by_cluster * (float((has_scores * cells.cluster_sizes).sum()) / fit.scored - 1)
            by_cluster += hidden
            by_cell -= hidden
        variances["seed_x_cluster"] = by_cluster if cells.is_clustered else None
        variances["seed_x_item"] = by_cell - cells.passes.in_cell
    if seeds > 1:
        inherited = by_cluster * cells.concentration + by_cell * seeds / fit.scored
        variances["seed"] = float(fit.seed_effects.var(ddof=1)) - inherited
    if items > 1:
        between, within = _one_way_anova(fit.item_levels[None] - fit.mean, 1, cells)
        per_item = float(np.mean(1 / is_scored.sum(0)))
        variances["cluster"] = between - by_cluster / seeds if cells.is_clustered else None
        variances["item"] = within - by_cell * per_item
    return {source: None if variance is None else max(float(variance), 0.0) for source, variance in variances.items()}


def shares(cells: Cells, variances: Components, *, items_held: bool) -> Components:
    seeds, items = cells.values.shape
    scored = cells.fit.scored
    weights = {
        "seed": 1 / seeds,
        "cluster": 0 if items_held else cells.concentration,
        "item": 0 if items_held else 1 / items,
        "seed_x_cluster": cells.concentration / seeds,
        "seed_x_item": 1 / scored,
        "generation": cells.passes.per_generation / scored,
        "judge": cells.passes.per_verdict / scored,
    }
    parts = {source: variance * weights[source] for source, variance in variances.items() if variance is not None}
    total = sum(parts.values())
    return {source: parts[source] / total if source in parts and total > 0 else None for source in SOURCES}


def _one_way_anova(centred: Floats, independent_rows: int, cells: Cells) -> tuple[float, float]:
    """The variance between the cells' clusters and within them, pooled over rows that each sum to zero."""
    items = centred.shape[1]
    total = float((centred**2).sum()) / independent_rows
    if not cells.is_clustered:
        return 0.0, total / (items - 1)
    sizes = cells.cluster_sizes
    between = float((np.add.reduceat(centred, cells.cluster_starts, axis=1) ** 2 / sizes).sum()) / independent_rows
    within = (total - between) / (items - len(sizes))
    return (between - (len(sizes) - 1) * within) / (items - float(sizes @ sizes) / items), within
