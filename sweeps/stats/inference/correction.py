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
        is_judged = ~np.isnan(rows.value)
        if not np.isin(rows.value[is_judged], (0, 1)).all():
            return "its scores are graded, and only verdicts of 0 or 1 can be corrected"
        has_label = is_judged & ~np.isnan(human)
        labelled = rows[has_label]
        human = human[has_label]
        replies = np.column_stack([labelled.seed, labelled.item, labelled.generation])
        _, reply, passes = np.unique(replies, axis=0, return_inverse=True, return_counts=True)
        if not len(passes):
            return "it has no labels, and a judge's bias differs from one candidate to the next"
        if len(passes) < LEAST_LABELS:
            return f"it has under {LEAST_LABELS} labels"
        if (human != labelled.value).all():
            return "every label contradicts the judge, so they were picked by hand or are the wrong way round"
        chance_of_one_seed = (rows.seed == labelled.seed[0]).mean() ** len(passes)
        if len(np.unique(labelled.seed)) == 1 and chance_of_one_seed < 1e-4:
            return "all its labels are of one seed, so they are no random sample of its replies"
        weights = 1 / passes[reply.ravel()]  # a reply counts once, however often it was judged
        verdicts = labelled.value.astype(int)
        labels = np.bincount(verdicts, weights, 2).tolist()
        events = np.bincount(verdicts, weights * human, 2).tolist()
        return cls((labels[0], labels[1]), (events[0], events[1]))

    @property
    def count(self) -> int:
        return round(sum(self.labels))

    def applied_to(self, mean: Mean) -> Mean:
        """The mean as people would have judged it: the labels' rate under each verdict, weighted by its share."""
        judged = mean.value
        rates = (self._rate(verdict=0, share=1 - judged), self._rate(verdict=1, share=judged))
        corrected = sum(rate.weight * rate.rate for rate in rates)
        slope = rates[1].rate - rates[0].rate
        # A poor judge hides seed noise, so what it shows of that must grow.
        youden = _youden_index(judged, corrected, slope)
        anova = mean.anova
        of_seeds = anova.seeds.variance
        residual = anova.residuals.variance
        wanted = slope**2 * min(of_seeds, residual) + max(of_seeds - residual, 0) / youden**2
        anova = replace(
            anova,
            mean=corrected,
            seeds=anova.seeds.times(math.sqrt(wanted / of_seeds) if of_seeds else 1),
            clusters=anova.clusters.times(slope),
            residuals=anova.residuals.times(slope),
            repeats=anova.repeats.times(slope),
        )
        return replace(mean, anova=anova, labelled=rates)

    def _rate(self, verdict: int, share: float) -> LabelledRate:
        """Where no reply with the verdict has a label, the judge is taken at its word."""
        labels = self.labels[verdict]
        events = self.events[verdict]
        return LabelledRate(share, events, labels, events / labels if labels else verdict)


def _youden_index(judged: float, corrected: float, slope: float) -> float:
    """The judge's sensitivity plus its specificity less 1, and at least a half."""
    variance = corrected * (1 - corrected)
    return min(max(slope * judged * (1 - judged) / variance, 0.5), 1) if variance > 0 else 1
