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
    sides: tuple[Side, Side] = (-1, 1)
    low, high = (ours.value + side * _with_theirs(panel, ours, side, figure).half_width(side) for side in sides)
    low, high = max(low - figure.rounding, ours.bounds[0]), min(high + figure.rounding, ours.bounds[1])
    return Reproduction(figure.of, figure.candidate, figure.value, ours.value, low, high, low <= figure.value <= high)


def _with_theirs(panel: Panel, ours: Quantity, side: Side, figure: Figure) -> Noise:
    """The noise of our value plus that of the published figure.

    A figure without a standard error is taken to be one seed, generation and judge pass, on as many items.
    """
    noise, slopes = ours.noise(side), ours.up if side > 0 else ours.down
    parts = []
    for part, (mean, slope) in zip(noise.parts, [pair for pair in slopes.items() if pair[1]], strict=True):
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
    of, theirs = figures[0].of, {figure.candidate: figure.value for figure in figures}
    ours = [estimate for estimate in with_means(estimates) if estimate.of == of and estimate.candidate in theirs]
    compared = compare(panel, ours, "all", None, lambda _: None)
    clear = {frozenset((pair.a, pair.b)) for pair in compared if pair.verdict != "cannot tell"}
    sign = of.metric.sign
    pairs = confirmed = 0
    swapped: list[list[str]] = []
    reversed_: list[list[str]] = []
    for first, second in combinations(sorted(ours, key=lambda estimate: -sign * theirs[estimate.candidate]), 2):
        names = [first.candidate, second.candidate]
        if theirs[names[0]] != theirs[names[1]]:
            pairs += 1
            if sign * ((first.mean or 0) - (second.mean or 0)) >= 0:
                confirmed += frozenset(names) in clear
            else:
                (reversed_ if frozenset(names) in clear else swapped).append(names)
    verdict: RankingVerdict = "reversed" if reversed_ else "cannot tell" if swapped else "holds"
    return Ranking(of, verdict, pairs, confirmed, swapped, reversed_)
