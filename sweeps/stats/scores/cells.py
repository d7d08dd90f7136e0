"""Passes averaged into seed × item cells, so that extra passes never give an item more weight."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sweeps.core import InputError
from sweeps.stats.scores.columns import Codes, Floats
from sweeps.stats.scores.score_table import Rows

_MAX_SPARSE_CELLS = 20_000_000
_ENOUGH_ITEMS = 20


@dataclass(frozen=True)
class Passes:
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
    passes: Passes
    repeats: Floats | None
    """For one seed: its generations × items, or a lone item's judge passes. None unless there are several."""

    @classmethod
    def of(cls, rows: Rows) -> Self | None:
        """The cells of one candidate's rows. None if every value is missing."""
        if (absent := np.isnan(rows.value)).any():
            rows = rows[~absent]
        if not len(rows.value):
            return None
        new_cell = _changes(rows.seed) | _changes(rows.item)
        new_reply = new_cell | _changes(rows.generation)
        verdicts, replies, judge_squares = _average(rows.value, new_reply)
        generations, cells, generation_squares = _average(replies, new_cell[new_reply])
        inverse_verdicts = np.add.reduceat(1 / verdicts, np.flatnonzero(new_cell[new_reply]))

        judge = judge_squares / df if (df := len(rows.value) - len(replies)) else None
        from_judge = (judge or 0) * float((1 - 1 / generations) @ inverse_verdicts)
        generation = (generation_squares - from_judge) / df if (df := len(replies) - len(cells)) else None
        shares = float(np.mean(1 / generations)), float(np.mean(inverse_verdicts / generations**2))
        passes = Passes(generation, judge, *shares, int(generations.max()), int(verdicts.max()))

        seeds, items, values = _spread_out(rows.seed[new_cell], rows.item[new_cell], cells)
        clusters = np.empty_like(items)
        clusters[items.searchsorted(rows.item[new_cell])] = rows.cluster[new_cell]
        repeats = None
        if len(seeds) == 1 and generation is not None:
            repeats = _spread_out(rows.generation[new_reply], rows.item[new_reply], replies)[2]
        elif values.size == 1 and judge is not None:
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
    def fit(self) -> "Fit":
        return Fit.of(self.values)


@dataclass(frozen=True)
class Fit:
    """Cells as item level + seed effect + residual, by least squares. An empty cell has no residual."""

    item_levels: Floats
    seed_effects: Floats
    """The effect of each seed. They sum to zero."""
    residuals: Floats
    """The residuals, scaled so that their squares sum to what a grid with no empty cell would give."""
    scored: int

    @classmethod
    def of(cls, values: Floats) -> Self:
        seen = ~np.isnan(values)
        (seeds, items), scored = values.shape, int(seen.sum())
        if scored == values.size:
            levels, effects = values.mean(0), values.mean(1) - values.mean()
            return cls(levels, effects, values - levels - effects[:, None], scored)
        known, per_item = np.where(seen, values, 0), seen.sum(0)
        normal = np.diag(seen.sum(1)) - (seen / per_item) @ seen.T
        effects, _, rank, _ = np.linalg.lstsq(normal, known.sum(1) - seen @ (known.sum(0) / per_item), rcond=1e-10)
        if rank < seeds - 1:  # some seeds share no item, so their items' noise must count as theirs
            effects = known.sum(1) / seen.sum(1)
        effects = effects - effects.mean()
        levels = (known.sum(0) - effects @ seen) / per_item
        df = scored - seeds - items + 1
        scale = np.sqrt((seeds - 1) * (items - 1) / df) if df > 0 else 0
        return cls(levels, effects, np.where(seen, known - levels - effects[:, None], 0) * scale, scored)

    @property
    def mean(self) -> float:
        return float(self.item_levels.mean())


def _changes(codes: Codes) -> NDArray[np.bool_]:
    return np.concatenate([[True], codes[1:] != codes[:-1]])


def _average(values: Floats, is_first: NDArray[np.bool_]) -> tuple[Codes, Floats, float]:
    """The sizes and means of consecutive groups, and the sum of squares within them."""
    starts = np.flatnonzero(is_first)
    sizes = np.diff(starts, append=len(values))
    means = np.add.reduceat(values, starts) / sizes
    within = values - np.repeat(means, sizes)
    return sizes, means, float(within @ within)


def _spread_out(rows: Codes, columns: Codes, values: Floats) -> tuple[Codes, Codes, Floats]:
    row_codes, column_codes = np.unique(rows), np.unique(columns)
    if len(row_codes) * len(column_codes) > max(_MAX_SPARSE_CELLS, 4 * len(values)):
        raise InputError(
            f"{len(row_codes):,} seeds or generations and {len(column_codes):,} items have only {len(values):,} "
            "scores among them. A seed is a training run, which is measured on every item."
        )
    grid = np.full((len(row_codes), len(column_codes)), np.nan)
    grid[row_codes.searchsorted(rows), column_codes.searchsorted(columns)] = values
    return row_codes, column_codes, grid
