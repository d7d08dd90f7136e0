"""Whether a published table is reproduced: each cell within noise, and each metric's ranking."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal

from sweeps.stats.analysis.comparisons import compare
from sweeps.stats.entries import Entry, Estimate, Measurand, with_means
from sweeps.stats.inference.intervals import Noise, Side, Terms
from sweeps.stats.inference.quantities import Quantity
from sweeps.stats.panel import Panel

RankingVerdict = Literal["holds", "cannot tell", "reversed"]


@dataclass(frozen=True)
class Figure:
    """One cell of a published table, on our scale."""

    candidate: str
    of: Measurand
    value: float
    rounding: float = 0.0
    """Half of the figure's last printed digit."""
    se: float | None = None


@dataclass(frozen=True)
class Reproduction(Entry):
    candidate: str
    published: float
    mean: float | None
    low: float | None
    high: float | None
    """With `low`, where 95% of figures would fall if the published run differed from ours by noise alone."""
    reproduced: bool | None


@dataclass(frozen=True)
class Ranking(Entry):
    verdict: RankingVerdict
    """`holds`: our means stand in the published order. `reversed`: some pair clearly stands the other way round."""
    pairs: int
    confirmed: int
    """The number of pairs that differ significantly, in the published order."""
    swapped: list[list[str]]
    """The pairs whose means are in the other order, each as the published winner and then ours."""
    reversed: list[list[str]]


@dataclass(frozen=True)
class Replication:
    cells: list[Reproduction]
    rankings: list[Ranking]


def check_published(panel: Panel, estimates: Sequence[Estimate], figures: Sequence[Figure]) -> Replication:
    measurands = dict.fromkeys(figure.of for figure in figures)
    rankings = (_ranking(panel, estimates, [figure for figure in figures if figure.of == of]) for of in measurands)
    return Replication([_cell(panel, figure) for figure in figures], [ranking for ranking in rankings if ranking.pairs])


def _cell(panel: Panel, figure: Figure) -> Reproduction:
    ours = panel.quantity(figure.of, figure.candidate)
    if ours is None or not ours.is_known:
        return Reproduction(figure.of, figure.candidate, figure.value, ours.value if ours else None, None, None, None)
    low = ours.clipped(ours.value - _with_theirs(panel, ours, -1, figure).half_width(-1) - figure.rounding)
    high = ours.clipped(ours.value + _with_theirs(panel, ours, 1, figure).half_width(1) + figure.rounding)
    return Reproduction(figure.of, figure.candidate, figure.value, ours.value, low, high, low <= figure.value <= high)


def _with_theirs(panel: Panel, ours: Quantity, side: Side, figure: Figure) -> Noise:
    """The noise of our value plus that of the published figure.

    A figure without a standard error is taken to be one seed, generation and judge pass, on as many items.
    """
    noise = ours.noise(side)
    slopes = ours.up if side > 0 else ours.down
    contributing = [(mean, slope) for mean, slope in slopes.items() if slope]
    parts = []
    for part, (mean, slope) in zip(noise.parts, contributing, strict=True):
        terms = part.terms
        if figure.se is not None:
            terms = terms._replace(known=figure.se**2 / len(noise.parts))
        elif cells := panel.inputs(mean.of, mean.candidate)[0].cells:
            both = 1 + len(cells.seeds)
            one_pass = max(cells.passes.generation or 0, 0) + (cells.passes.judge or 0)
            noisier = slope**2 * max(one_pass - cells.passes.in_cell, 0) / len(cells.items)
            terms = Terms(both * terms.seeds, 2 * terms.clusters, both * terms.residual, 2 * terms.repeats, noisier)
        parts.append(replace(part, terms=terms))
    return replace(noise, parts=parts)


def _ranking(panel: Panel, estimates: Sequence[Estimate], figures: Sequence[Figure]) -> Ranking:
    of = figures[0].of
    theirs = {figure.candidate: of.metric.sign * figure.value for figure in figures}
    ours = [estimate for estimate in with_means(estimates) if estimate.of == of and estimate.candidate in theirs]
    compared = compare(panel, ours, "all", None, lambda _: None)
    significant = {frozenset((pair.a, pair.b)) for pair in compared if pair.verdict != "cannot tell"}
    pairs = confirmed = 0
    swapped = []
    reversed_pairs = []
    for ahead, behind in combinations(sorted(ours, key=lambda estimate: -theirs[estimate.candidate]), 2):
        if theirs[ahead.candidate] == theirs[behind.candidate]:
            continue
        pairs += 1
        names = [ahead.candidate, behind.candidate]
        is_significant = frozenset(names) in significant
        if ahead.gain >= behind.gain:
            confirmed += is_significant
        elif is_significant:
            reversed_pairs.append(names)
        else:
            swapped.append(names)
    verdict: RankingVerdict = "holds"
    if reversed_pairs:
        verdict = "reversed"
    elif swapped:
        verdict = "cannot tell"
    return Ranking(of, verdict, pairs, confirmed, swapped, reversed_pairs)
