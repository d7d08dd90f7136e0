"""A judge's mean, corrected by human labels of a random sample of the same candidate's replies."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sweeps.stats.inference.intervals import LabelledRate
from sweeps.stats.inference.quantities import Mean
from sweeps.stats.scores.columns import Floats
from sweeps.stats.scores.score_table import Rows

LEAST_LABELS = 20


@dataclass(frozen=True)
class Correction:
    """For the judge's verdicts 0 and 1: how many replies are labelled, and how many of those are labelled 1."""

    labels: tuple[float, float]
    events: tuple[float, float]

    @classmethod
    def of(cls, rows: Rows, human: Floats) -> Self | str:
        """The correction that these labels give, or else why they give none. `human` is NaN where there is no label."""
        judged = ~np.isnan(rows.value)
        if not np.isin(rows.value[judged], (0, 1)).all():
            return "its scores are graded, and only verdicts of 0 or 1 can be corrected"
        has_label = judged & ~np.isnan(human)
        labelled, human = rows[has_label], human[has_label]
        replies = np.column_stack([labelled.seed, labelled.item, labelled.generation])
        _, reply, passes = np.unique(replies, axis=0, return_inverse=True, return_counts=True)
        if not len(passes):
            return "it has no labels, and a judge's bias differs from one candidate to the next"
        if len(passes) < LEAST_LABELS:
            return f"it has under {LEAST_LABELS} labels"
        if (human != labelled.value).all():
            return "every label contradicts the judge, so they were picked by hand or are the wrong way round"
        if len(np.unique(labelled.seed)) == 1 and (rows.seed == labelled.seed[0]).mean() ** len(passes) < 1e-4:
            return "all its labels are of one seed, so they are no random sample of its replies"
        weights, said = (
            1 / passes[reply.ravel()],
            labelled.value.astype(int),
        )  # a reply counts once, however often judged
        labels, events = (np.bincount(said, amounts, 2).tolist() for amounts in (weights, weights * human))
        return cls((labels[0], labels[1]), (events[0], events[1]))

    @property
    def count(self) -> int:
        return round(sum(self.labels))

    def applied_to(self, mean: Mean) -> Mean:
        """The mean as people would have judged it. docs/concepts/statistics.md gives the rule."""
        judged, spread = mean.value, mean.spread
        rates = tuple(
            LabelledRate(share, events, labels, events / labels if labels else verdict)
            for verdict, (share, events, labels) in enumerate(
                zip((1 - judged, judged), self.events, self.labels, strict=True)
            )
        )
        corrected, slope = sum(rate.weight * rate.rate for rate in rates), rates[1].rate - rates[0].rate
        # Youden's index. A poor judge hides seed noise, so what it shows of that must grow.
        variance = corrected * (1 - corrected)
        youden = min(max(slope * judged * (1 - judged) / variance, 0.5), 1) if variance > 0 else 1
        seeds, residual = spread.seeds.variance, spread.residuals.variance
        wanted = slope**2 * min(seeds, residual) + max(seeds - residual, 0) / youden**2
        spread = replace(
            spread,
            mean=corrected,
            seeds=spread.seeds.times(math.sqrt(wanted / seeds) if seeds else 1),
            clusters=spread.clusters.times(slope),
            residuals=spread.residuals.times(slope),
            repeats=spread.repeats.times(slope),
        )
        return replace(mean, spread=spread, labelled=rates)
