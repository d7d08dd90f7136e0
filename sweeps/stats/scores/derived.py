"""Scores that are worked out from others: any or all of k generations, and a win rate at equal lengths.

Each gives rows again, so that every interval and test applies to them as to any score.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from sweeps.core import counted
from sweeps.stats.scores.columns import Codes, Floats
from sweeps.stats.scores.score_table import Rows

LENGTH_GAP = "length_gap"
"""The column with each reply's length less that of the reply which it was set against."""
_LEAST_SHARE_ON_A_SIDE = 0.1
_NEWTON_STEPS = 100
_LONGEST_STEP = 2.0


@dataclass(frozen=True)
class OfDraws:
    """The expected highest (`any`) or lowest (`all`) of k of an item's n generations, without bias.

    For c scores of 1 among 0s, that is 1 − C(n−c, k) / C(n, k) (Chen et al. 2021), or C(c, k) / C(n, k).
    """

    draws: str
    k: int

    def __call__(self, rows: Rows) -> Rows:
        """A row for each seed, item and judge pass. It has no score if fewer than k generations have one."""
        opens_cell = _opens(rows.seed, rows.item)
        cell = np.cumsum(opens_cell)
        judge_pass = _places_in_groups(opens_cell | _opens(rows.generation))
        order = np.lexsort((rows.value if self.draws == "any" else -rows.value, judge_pass, cell))  # NaN comes last
        values = rows.value[order]
        opens_group = _opens(cell[order], judge_pass[order])
        starts = np.flatnonzero(opens_group)
        scored = np.add.reduceat(~np.isnan(values), starts, dtype=np.int64)
        # A score is the extreme of those draws that hold it and k − 1 of the scores before it.
        ways = scipy.special.comb(_places_in_groups(opens_group), self.k - 1)
        totals = np.add.reduceat(ways * np.nan_to_num(values), starts)
        all_ways = np.add.reduceat(ways * ~np.isnan(values), starts)
        expected = totals / np.where(scored >= self.k, all_ways, np.nan)
        return replace(rows[order[starts]], generation=np.zeros(len(starts), np.int8), value=expected)

    def obstacle(self, rows: Rows) -> str | None:
        generations = most_generations(rows)
        return f"it has only {counted(generations, 'generation')} of an item" if generations < self.k else None


def most_generations(rows: Rows) -> int:
    opens_cell = _opens(rows.seed, rows.item)
    opens_reply = opens_cell | _opens(rows.generation)
    return int(_places_in_groups(opens_cell[opens_reply]).max()) + 1


@dataclass(frozen=True, eq=False)
class AtEqualLength:
    """A win rate as it would be if both replies were equally long, after Dubois et al. (2024).

    Wins are regressed on tanh(gap / its sd), and the fit is read at a gap of 0. The regression is Firth's (1993)
    logistic one, which stays finite where a judge always prefers the longer reply.
    """

    gaps: Floats
    """The length gap of each row of the table."""

    def __call__(self, rows: Rows) -> Rows:
        """Each row's influence on the fit, so that their mean is the rate, and their scatter is its noise."""
        is_scored = ~np.isnan(rows.value)
        wins = rows.value[is_scored]
        gaps = np.nan_to_num(self.gaps[rows.position][is_scored])
        if not (len(wins) and np.ptp(wins) and np.ptp(gaps)):
            return rows
        terms = np.column_stack([np.ones(len(gaps)), np.tanh(gaps / gaps.std())])
        weights = np.zeros(2)
        for _ in range(_NEWTON_STEPS):
            chances = scipy.special.expit(terms @ weights)
            variances = chances * (1 - chances)
            pulls = terms @ np.linalg.pinv(terms.T @ (terms * variances[:, None]))
            leverages = variances * (pulls * terms).sum(1)
            residuals = wins - chances + leverages * (0.5 - chances)
            step = residuals @ pulls
            longest = np.abs(step).max()
            if longest < 1e-8:
                break
            weights += step * min(0.75, _LONGEST_STEP / longest)
        rate = scipy.special.expit(weights[0])
        on_intercept = pulls[:, 0] * residuals / np.maximum(1 - leverages, 0.1)
        on_intercept -= on_intercept.mean()
        # Where length all but decides, residuals are too small to show the noise that the model itself implies.
        implied = pulls[:, 0] ** 2 @ np.maximum(variances - wins * (1 - wins), 0)
        on_intercept *= np.sqrt(max(implied / max(on_intercept @ on_intercept, 1e-300), 1))
        values = rows.value.copy()
        values[is_scored] = rate + rate * (1 - rate) * len(wins) * on_intercept
        return replace(rows, value=values)

    def obstacle(self, rows: Rows) -> str | None:
        """Why a candidate's rate cannot be given: the fit would be read far from all of its replies."""
        gaps = self.gaps[rows.position][~np.isnan(rows.value)]
        if np.isnan(gaps).any():
            return f"some of its scores have no {LENGTH_GAP}"
        for side, word in ((1, "longer"), (-1, "shorter")):
            if len(gaps) and (side * gaps <= 0).mean() < _LEAST_SHARE_ON_A_SIDE:
                return f"over 90% of its replies are {word} than the baseline's, so length cannot be told from merit"
        return None


Reducer = OfDraws | AtEqualLength


def _opens(*columns: Codes) -> np.ndarray:
    """Whether each row differs from the one before in any of these columns."""
    changes = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return np.concatenate([[True], changes])


def _places_in_groups(opens: np.ndarray) -> Codes:
    """Each row's place in its run of rows, from 0."""
    places = np.arange(len(opens))
    return np.asarray(places - np.maximum.accumulate(np.where(opens, places, 0)))
