"""How far two graders of the same replies agree."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from sweeps.stats.scores.columns import Floats


@dataclass(frozen=True)
class Agreement:
    suite: str
    metric: str
    judges: tuple[str, str]
    replies: int
    agreement: float
    """The fraction of replies to which the two judges gave the same value."""
    kappa: float | None
    mean_difference: float
    """The mean absolute difference, which says more of a graded score."""


def kappa(first: Floats, second: Floats) -> float | None:
    """Cohen's kappa (1960). None if both raters always give the same value, so that chance alone would agree."""
    by_chance = sum(float(np.mean(first == value) * np.mean(second == value)) for value in np.unique(first))
    return (float(np.mean(first == second)) - by_chance) / (1 - by_chance) if by_chance < 1 else None


def between_judges(scores: pd.DataFrame) -> list[Agreement]:
    """The agreement of each pair of judges, on their first passes, over the replies that both graded."""
    if "judge" not in scores or scores["judge"].nunique() < 2:
        return []
    agreements = []
    for (suite, metric), rows in scores[scores["judge_pass"] == 0].groupby(["suite", "metric"], sort=False):
        reply = rows.groupby(["candidate", "seed", "step", "context", "item", "generation"], dropna=False).ngroup()
        wide = rows.assign(reply=reply).pivot(index="reply", columns="judge", values="value")
        for judges in combinations(rows["judge"].dropna().unique(), 2):
            first, second = wide[list(judges)].dropna().to_numpy(float).T
            if len(first):
                same = float(np.mean(first == second))
                apart = float(np.abs(first - second).mean())
                agreements.append(Agreement(suite, metric, judges, len(first), same, kappa(first, second), apart))
    return agreements
