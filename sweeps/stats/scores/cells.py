"""Passes averaged into seed × item cells, so that extra passes never give an item more weight."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from sweeps.core import InputError
from sweeps.stats.scores.columns import Codes, Floats
from sweeps.stats.scores.score_table import Rows

_MAX_SPARSE_CELLS = 20_000_000
_ENOUGH_ITEMS = 20


@dataclass(frozen=True)
class PassVariances:
    """The noise inside cells. A variance is None where no cell repeats that level."""

    generation: float | None
    judge: float | None
    per_generation: float
    """The mean over cells of 1 / generations."""
    per_verdict: float
    """The share of one verdict's variance that is left in a cell: 1 / (generations × judge passes), if balanced."""
    most_generations: int
    most_judge_passes: int

    @property
    def in_cell(self) -> float:
        """The variance of a cell's mean that is known to come from passes."""
        return (self.generation or 0) * self.per_generation + (self.judge or 0) * self.per_verdict


@dataclass(frozen=True)
class Cells:
    values: Floats
    """Seeds × items, with NaN where there is no score. Every seed and every item has one."""
    seeds: Codes
    items: Codes
    clusters: Codes
    """The cluster of each item. Items are sorted, and those of a cluster stand together."""
    passes: PassVariances
    repeats: Floats | None
    """For one seed: its generations × items, or a lone item's judge passes. None unless there are several."""

    @classmethod
    def of(cls, rows: Rows) -> Self | None:
        """The cells of one candidate's rows. None if every value is missing."""
        is_missing = np.isnan(rows.value)
        if is_missing.all():
            return None
        if is_missing.any():
            rows = rows[~is_missing]
        opens_cell = _changes(rows.seed) | _changes(rows.item)
        opens_reply = opens_cell | _changes(rows.generation)
        replies = _Groups.of(rows.value, opens_reply)
        cells = _Groups.of(replies.means, opens_cell[opens_reply])
        passes = _pass_variances(replies, cells)

        seeds, items, values = _as_matrix(rows.seed[opens_cell], rows.item[opens_cell], cells.means)
        clusters = np.empty_like(items)
        clusters[items.searchsorted(rows.item[opens_cell])] = rows.cluster[opens_cell]
        repeats = None
        if len(seeds) == 1 and passes.generation is not None:
            _, _, repeats = _as_matrix(rows.generation[opens_reply], rows.item[opens_reply], replies.means)
        elif values.size == 1 and passes.judge is not None:
            repeats = rows.value[:, None]
        return cls(values, seeds, items, clusters, passes, repeats)

    def on(self, items: Codes) -> Self:
        """The cells of these items only."""
        columns = self.items.searchsorted(items)
        rows = ~np.isnan(self.values[:, columns]).all(1)
        repeats = None if self.repeats is None else self.repeats[:, columns]
        values = self.values[np.ix_(rows, columns)]
        return type(self)(values, self.seeds[rows], items, self.clusters[columns], self.passes, repeats)

    @property
    def thin_seeds(self) -> Codes:
        """The seeds with too few scores. Each seed counts alike, so these would add more noise than knowledge."""
        scored = (~np.isnan(self.values)).sum(1)
        return np.asarray(self.seeds[scored < min(_ENOUGH_ITEMS, scored.max() / 4)])

    @cached_property
    def cluster_starts(self) -> Codes:
        return np.flatnonzero(_changes(self.clusters))

    @cached_property
    def cluster_sizes(self) -> Codes:
        return _sizes(self.cluster_starts, len(self.items))

    @property
    def is_clustered(self) -> bool:
        """Whether the noise of clusters can be told from that of items."""
        return 1 < len(self.cluster_starts) < len(self.items)

    @cached_property
    def concentration(self) -> float:
        """The share of a cluster effect's variance that is left in the mean: 1 / clusters, if they are of one size."""
        return float(self.cluster_sizes @ self.cluster_sizes) / len(self.items) ** 2

    @cached_property
    def fit(self) -> "AdditiveFit":
        return AdditiveFit.of(self.values)


@dataclass(frozen=True)
class AdditiveFit:
    """Cells as item level + seed effect + residual, by least squares. An empty cell has no residual."""

    item_levels: Floats
    seed_effects: Floats
    """The effect of each seed. They sum to zero."""
    residuals: Floats
    """The residuals, scaled so that their squares sum to what a grid with no empty cell would give."""
    scored: int

    @classmethod
    def of(cls, values: Floats) -> Self:
        is_scored = ~np.isnan(values)
        scored = int(is_scored.sum())
        if scored == values.size:
            levels = values.mean(0)
            effects = values.mean(1) - values.mean()
            return cls(levels, effects, values - levels - effects[:, None], scored)
        seeds, items = values.shape
        known = np.where(is_scored, values, 0)
        per_item = is_scored.sum(0)
        # The normal equations of the seed effects, with the item levels eliminated.
        normal_matrix = np.diag(is_scored.sum(1)) - (is_scored / per_item) @ is_scored.T
        adjusted_totals = known.sum(1) - is_scored @ (known.sum(0) / per_item)
        effects, _, rank, _ = np.linalg.lstsq(normal_matrix, adjusted_totals, rcond=1e-10)
        if rank < seeds - 1:  # some seeds share no item, so their items' noise must count as theirs
            effects = known.sum(1) / is_scored.sum(1)
        effects = effects - effects.mean()
        levels = (known.sum(0) - effects @ is_scored) / per_item
        df = scored - seeds - items + 1
        scale = np.sqrt((seeds - 1) * (items - 1) / df) if df > 0 else 0
        return cls(levels, effects, np.where(is_scored, known - levels - effects[:, None], 0) * scale, scored)

    @cached_property
    def mean(self) -> float:
        return float(self.item_levels.mean())


def _changes(codes: Codes) -> NDArray[np.bool_]:
    return np.concatenate([[True], codes[1:] != codes[:-1]])


def _sizes(starts: Codes, total: int) -> Codes:
    ends: Codes = np.concatenate([starts[1:], [total]])
    return ends - starts


class _Groups(NamedTuple):
    """Consecutive groups of values."""

    starts: Codes
    sizes: Codes
    means: Floats
    squares: float
    """The sum of squares within the groups."""
    df: int

    @classmethod
    def of(cls, values: Floats, opens_group: NDArray[np.bool_]) -> Self:
        starts = np.flatnonzero(opens_group)
        sizes = _sizes(starts, len(values))
        means = np.add.reduceat(values, starts) / sizes
        within = values - means.repeat(sizes)
        return cls(starts, sizes, means, float(within @ within), len(values) - len(starts))


def _pass_variances(replies: _Groups, cells: _Groups) -> PassVariances:
    """The nested ANOVA of verdicts within replies, and of replies within cells."""
    if not (replies.df or cells.df):
        return PassVariances(None, None, 1.0, 1.0, 1, 1)
    generations = cells.sizes
    inverse_verdicts = np.add.reduceat(1 / replies.sizes, cells.starts)
    judge = replies.squares / replies.df if replies.df else None
    from_judge = (judge or 0) * float((1 - 1 / generations) @ inverse_verdicts)
    return PassVariances(
        generation=(cells.squares - from_judge) / cells.df if cells.df else None,
        judge=judge,
        per_generation=float(np.mean(1 / generations)),
        per_verdict=float(np.mean(inverse_verdicts / generations**2)),
        most_generations=int(generations.max()),
        most_judge_passes=int(replies.sizes.max()),
    )


def _as_matrix(rows: Codes, columns: Codes, values: Floats) -> tuple[Codes, Codes, Floats]:
    """The distinct rows and columns, and the values in their places. Other places hold NaN."""
    row_codes = np.unique(rows)
    column_codes = np.unique(columns)
    if len(row_codes) * len(column_codes) > max(_MAX_SPARSE_CELLS, 4 * len(values)):
        raise InputError(
            f"{len(row_codes):,} seeds or generations and {len(column_codes):,} items have only {len(values):,} "
            "scores among them. A seed is a training run, which is measured on every item."
        )
    grid = np.full((len(row_codes), len(column_codes)), np.nan)
    grid[row_codes.searchsorted(rows), column_codes.searchsorted(columns)] = values
    return row_codes, column_codes, grid
