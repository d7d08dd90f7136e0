"""Intervals from seed × cluster cells."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special

Cells = NDArray[np.float64]
"""Seeds × clusters. Each holds a cluster's part of its seed's mean, scaled so that all cells average to the mean."""


@dataclass(frozen=True)
class Term:
    """One independent part of a mean's variance."""

    variance: float
    df: int


def terms(cells: Cells) -> tuple[Term, Term]:
    """The seeds' part, MS_seed / SC, and the clusters' part, max(MS_cluster - MS_residual, 0) / SC."""
    seeds, clusters = cells.shape
    by_seed, by_cluster = cells.mean(1), cells.mean(0)
    seed = by_seed.var(ddof=1) / seeds if seeds > 1 else 0.0
    cluster = by_cluster.var(ddof=1) / clusters if clusters > 1 else 0.0
    return Term(seed, seeds - 1), Term(max(cluster - residual(cells), 0), clusters - 1)


def residual(cells: Cells) -> float:
    """MS_residual / SC."""
    df = (cells.shape[0] - 1) * (cells.shape[1] - 1)
    left = cells - cells.mean(0) - cells.mean(1, keepdims=True) + cells.mean()
    return float((left**2).sum() / df / cells.size) if df else 0.0


def half_width(parts: list[Term], alpha: float = 0.05) -> float:
    """Each part at its own t quantile (Banerjee's rule), which stays valid with two or three seeds."""
    return float(
        np.sqrt(sum(special.stdtrit(part.df, 1 - alpha / 2) ** 2 * part.variance for part in parts if part.df))
    )


def wilson(rate: float, half: float, clusters: int) -> tuple[float, float]:
    """Wilson's interval, at the number of independent items that would give this half-width."""
    z = special.ndtri(0.975)
    n = z**2 * rate * (1 - rate) / half**2 if half > 1e-12 and 0 < rate < 1 else clusters
    centre = (rate + z**2 / (2 * n)) / (1 + z**2 / n)
    reach = z * np.sqrt(rate * (1 - rate) / n + z**2 / (4 * n**2)) / (1 + z**2 / n)
    return max(0.0, min(rate, centre - reach)), min(1.0, max(rate, centre + reach))
