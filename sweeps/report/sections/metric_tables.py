"""An analysis as tables of text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import TypeVar

from sweeps.core import Metric, short_list
from sweeps.report.document import Table
from sweeps.report.wording import WITHOUT_DIRECTION
from sweeps.stats import SOURCES, Analysis, Comparison, Difference, Effect, Estimate, Measurand, with_means
from sweeps.stats.analysis.comparisons import Gap
from sweeps.stats.checks.agreement import Agreement
from sweeps.stats.checks.published import Ranking, Replication, Reproduction
from sweeps.stats.entries import Entry, Interaction, Worst
from sweeps.stats.inference.intervals import ALPHA

E = TypeVar("E", bound=Entry)
Columns = list[tuple[str, list[str]]]

_BEST = "*"
_MOST_NOISE_ROWS = 16
_WORDS = {"candidate", "against", "context", "metric", "setting", "level", "judges", "verdict", "change", "with", ""}
_MOST_INTERACTIONS, _MOST_REVERSALS = 8, 4


def analysis_tables(analysis: Analysis) -> Iterator[tuple[Measurand, Table]]:
    """For each measurand its estimates, then its pairs, slices, main effects and interactions."""
    comparisons, effects = _by_measurand(analysis.comparisons), _by_measurand(analysis.effects)
    estimates, interactions = _by_measurand(analysis.estimates), _by_measurand(analysis.interactions)
    for of in (of for of in estimates if not of.slice):
        title = of.title(estimates)
        slices = [other for other in estimates if other.slice and replace(other, slice=None) == of]
        tables = list(_compared(title, [of], estimates, comparisons))
        for factor in dict.fromkeys(sliced.slice[0] for sliced in slices if sliced.slice):
            levels = [sliced for sliced in slices if sliced.slice and sliced.slice[0] == factor]
            tables += _compared(f"{title}, by {factor}", levels, estimates, comparisons)
            if worst := [one for one in analysis.worst if one.of in levels]:
                tables.append(_worst(f"{title}: each candidate's worst {factor}", worst))
        if any(estimate.corrected for estimate in estimates[of]):
            tables.insert(1, _corrected(title, estimates[of], comparisons[of]))
        if any(effect.pairs > 1 for effect in effects[of]):
            tables.append(_effects(title, effects[of], [one.setting for one in analysis.mattered if one.of == of]))
        if interactions[of]:
            tables.append(_interactions(title, interactions[of]))
        if of.metric.name in analysis.undirected:
            tables = list(map(_without_direction, tables))
        yield from ((of, table) for table in tables)


def gap_tables(gaps: Sequence[Gap]) -> Iterator[Table]:
    for of in dict.fromkeys(replace(gap.of, step=None, context=None) for gap in gaps):
        group = [gap for gap in gaps if replace(gap.of, step=None, context=None) == of]
        columns = [
            ("context", [str(gap.of.context) for gap in group]),
            ("against", [gap.against for gap in group]),
            ("candidate", [gap.candidate for gap in group]),
            ("step", [str(gap.of.step or "") for gap in group]),
        ]
        yield Table.of(f"{of}: gaps between contexts", [*columns, *_differences(group, "gap")], _WORDS)


def noise_tables(analysis: Analysis) -> Iterator[Table]:
    noisy = [estimate for estimate in with_means(analysis.estimates) if any(estimate.shares.values())]
    if noisy:
        yield _noise(noisy)


def agreement_table(pairs: Sequence[Agreement]) -> Table:
    columns = [
        ("metric", [f"{pair.metric} on {pair.suite}" for pair in pairs]),
        ("judges", [" and ".join(pair.judges) for pair in pairs]),
        ("replies", [f"{pair.replies:,}" for pair in pairs]),
        ("agreement", [f"{pair.agreement:.1%}" for pair in pairs]),
        ("kappa", ["n/a" if pair.kappa is None else f"{pair.kappa:.2f}" for pair in pairs]),
    ]
    return Table.of("How far the judges agree", columns, _WORDS).about("background")


def legend(analysis: Analysis) -> list[str]:
    if not analysis.comparisons:
        return []
    lines = [f"{_BEST} Could be the best: no other is shown to lead it. p is adjusted for the false discovery rate."]
    undecided = [pair for pair in analysis.comparisons if pair.verdict == "cannot tell" and not pair.held_back]
    if any(pair.resolvable for pair in undecided):
        lines.append('The number after "cannot tell" is the smallest difference that this design could have detected.')
    if any(pair.about == "checkpoints" and pair.verdict != "cannot tell" for pair in analysis.comparisons):
        lines.append(
            "With one seed, a verdict is about these checkpoints, and not about training them again. "
            "A seed sd above the one given would undo it. On a public grid, two runs of one recipe got a verdict "
            "in 59% of pairs."
        )
    return lines


def replication_tables(replication: Replication) -> Iterator[Table]:
    rankings = {ranking.of: _ranking(ranking) for ranking in replication.rankings}
    words = {True: "reproduced", False: "not reproduced", None: "cannot tell"}
    for of, cells in _by_measurand(replication.cells).items():
        columns = [
            ("candidate", [cell.candidate for cell in cells]),
            ("published", [of.metric.show(cell.published) for cell in cells]),
            ("ours", [of.metric.show(cell.mean) for cell in cells]),
            ("within noise", [_interval(cell, of.metric) for cell in cells]),
            ("verdict", [words[cell.reproduced] for cell in cells]),
        ]
        yield Table.of(f"{of}: against the published table", columns, _WORDS, rankings.get(of, ""))


def _compared(
    title: str,
    measurands: Sequence[Measurand],
    all_estimates: Mapping[Measurand, list[Estimate]],
    all_comparisons: Mapping[Measurand, list[Comparison]],
) -> Iterator[Table]:
    """The table of some estimates with their comparisons.

    Comparisons stand beside the estimates if each candidate has at most one, and otherwise in a table of pairs.
    """
    estimates = [estimate for of in measurands for estimate in all_estimates[of]]
    pairs = [pair for of in measurands for pair in all_comparisons[of]]
    pair_of, metric = {(pair.of, pair.a): pair for pair in pairs}, measurands[0].metric
    inline = len(pair_of) == len(pairs)
    columns = [
        ("level", _levels(estimates)),
        ("candidate", [estimate.candidate for estimate in estimates]),
        ("mean", [metric.show(estimate.mean) for estimate in estimates]),
        ("", [_BEST if estimate.near_best and len(all_estimates[estimate.of]) > 1 else "" for estimate in estimates]),
        ("95% interval", [_interval(estimate, metric) for estimate in estimates]),
    ]
    if inline:
        beside = [pair_of.get((estimate.of, estimate.candidate)) for estimate in estimates]
        others = {pair.b for pair in pairs}
        columns += [("against", [pair.b if pair and len(others) > 1 else "" for pair in beside])]
        columns += _differences(beside, f"vs {min(others)}" if len(others) == 1 else "difference")
    columns.append(("missing", [f"{estimate.missing:,}" if estimate.missing else "" for estimate in estimates]))
    columns.append(("diverged", [str(estimate.diverged or "") for estimate in estimates]))
    caption = " ".join(filter(None, [_on_margin(pairs), _on_adjustment(pairs)]))
    yield Table.of(f"{title}: {metric.better} is better", columns, _WORDS, caption if inline else "")
    if not inline:
        names = [("level", _levels(pairs)), ("candidate", [p.a for p in pairs]), ("against", [p.b for p in pairs])]
        yield Table.of(f"{title}: all pairs", names + _differences(pairs, "difference"), _WORDS, caption).about("pairs")


def _without_direction(table: Table) -> Table:
    """The table of a metric whose good direction is not known: its verdicts say higher and lower."""

    def reworded(cell: str) -> str:
        verdict, bracket, rest = cell.partition(" (")
        return WITHOUT_DIRECTION.get(verdict, verdict) + bracket + rest

    is_verdict = [name == "verdict" for name in table.header]
    rows = [[reworded(cell) if hit else cell for hit, cell in zip(is_verdict, row, strict=True)] for row in table.rows]
    return replace(table, title=table.title.removesuffix(": higher is better"), rows=rows)


def _worst(title: str, worst: Sequence[Worst]) -> Table:
    metric = worst[0].of.metric
    columns = [
        ("candidate", [one.candidate for one in worst]),
        ("level", [one.of.slice[1] if one.of.slice else "" for one in worst]),
        ("mean", [metric.show(one.mean) for one in worst]),
        ("95% interval", [metric.show_interval(one.low, one.high) for one in worst]),
    ]
    return Table.of(title, columns, _WORDS, "The worst of many is partly bad luck, which the interval allows for.")


def _on_margin(pairs: Sequence[Comparison]) -> str:
    if not pairs or not pairs[0].margin:
        return ""
    margin = pairs[0].of.metric.show(pairs[0].margin, signed=True).lstrip("+")
    return f'"no worse" and "equivalent" are within a margin of {margin}.'


def _on_adjustment(differences: Sequence[Difference]) -> str:
    """A line on the intervals that leave out zero, although their adjusted test decides nothing."""
    odd = [one for one in differences if one.verdict == "cannot tell" and (one.p or 1) < ALPHA <= (one.p_adjusted or 0)]
    if not odd:
        return ""
    raw = short_list(_shown_p(one.p) for one in odd)
    return f"An interval leaves out zero beside cannot tell: it is for one test (p {raw}), and the verdict for many."


def _corrected(title: str, estimates: Sequence[Estimate], pairs: Sequence[Comparison]) -> Table:
    metric = estimates[0].of.metric
    rows = []
    for estimate in estimates:
        own, compared = estimate.corrected, [pair for pair in pairs if pair.a == estimate.candidate and pair.corrected]
        mean = (
            [metric.show(own.mean), metric.show_interval(own.low, own.high), f"{own.labels:,}"]
            if own
            else ["n/a", "", ""]
        )
        for place, pair in enumerate(compared or [None]):
            cells = [estimate.candidate, metric.show(estimate.mean), *mean] if place == 0 else [""] * 5
            if pair and (one := pair.corrected):
                shown = metric.show(one.diff, signed=True), metric.show_interval(one.low, one.high, signed=True)
                cells += [pair.b, *shown, _shown_p(one.p_adjusted), one.verdict]
            rows.append(cells + [""] * (10 - len(cells)))
    header = [
        "candidate",
        "judge's",
        "corrected",
        "95% interval",
        "labels",
        "against",
        "difference",
        "95% interval",
        "p",
        "verdict",
    ]
    columns = [(name, [row[place] for row in rows]) for place, name in enumerate(header)]
    caption = "These hold if the labelled replies were drawn at random, and the labels are right."
    return Table.of(f"{title}: corrected by human labels", columns, _WORDS, caption)


def _effects(title: str, effects: Sequence[Effect], ranked: Sequence[str]) -> Table:
    """The main effects, the most influential setting first. One that is reversed has its parts beside it."""
    effects, show = sorted(effects, key=lambda effect: ranked.index(effect.setting)), effects[0].of.metric.show
    changes = [f"{effect.setting}: {effect.against} → {effect.level}" for effect in effects]
    reversals = [
        f"{change} is reversed by {other}: "
        + ", ".join(
            f"{show(by[at], signed=True)} at {at}" for at in (max(by, key=by.__getitem__), min(by, key=by.__getitem__))
        )
        + "."
        for change, effect in zip(changes, effects, strict=True)
        for other, by in effect.reversed_by.items()
    ][:_MOST_REVERSALS]
    columns = [("setting", changes), *_differences(effects, "effect")]
    caption = " ".join(filter(None, [*reversals, _on_adjustment(effects)]))
    return Table.of(f"{title}: main effects, the largest first", columns, _WORDS, caption)


def _interactions(title: str, interactions: Sequence[Interaction]) -> Table:
    shown = sorted(interactions, key=lambda one: (one.verdict == "cannot tell", -abs(one.diff)))[:_MOST_INTERACTIONS]
    changes = [[f"{one.settings[n]}: {one.against[n]} → {one.level[n]}" for one in shown] for n in (0, 1)]
    columns = [("change", changes[0]), ("with", changes[1]), *_differences(shown, "adds")]
    caption = "What two changes add together, beyond the sum of each alone."
    caption += f" The largest {len(shown)} of {len(interactions):,}." if len(shown) < len(interactions) else ""
    table = Table.of(f"{title}: interactions", columns, _WORDS, caption)
    return table.as_detail() if all(one.verdict == "cannot tell" for one in shown) else table


def _shown_p(p: float | None) -> str:
    return "n/a" if p is None else "<.001" if p < 0.001 else f"{p:.3f}".removeprefix("0")


def _levels(entries: Sequence[Entry]) -> list[str]:
    """Each slice's level, on its first row only."""
    before = [None, *(entry.of for entry in entries)]
    return [of.slice[1] if of and of.slice and of != last else "" for last, of in pairwise(before)]


def _differences(differences: Sequence[Difference | None], heading: str) -> Columns:
    def cells(difference: Difference) -> tuple[str, str, str, str]:
        metric, p, verdict = difference.of.metric, difference.p_adjusted, str(difference.verdict)
        if difference.held_back:
            verdict += f" ({difference.held_back})"
        elif verdict == "cannot tell" and difference.resolvable:
            verdict += f" ({metric.show(difference.resolvable, signed=True).lstrip('+')})"
        elif isinstance(difference, Comparison) and difference.about == "checkpoints" and verdict != "cannot tell":
            sd = difference.undone_by_seed_sd
            verdict += " (checkpoints" + (f"; sd {metric.show(sd, signed=True).lstrip('+')})" if sd else ")")
        if isinstance(difference, Effect) and difference.reversed_by:
            verdict = f"depends on {short_list(difference.reversed_by)}"
        return (
            metric.show(difference.diff, signed=True),
            _interval(difference, metric, signed=True),
            _shown_p(p),
            verdict,
        )

    rows = [cells(difference) if difference else ("",) * 4 for difference in differences]
    return [(name, [row[n] for row in rows]) for n, name in enumerate([heading, "95% interval", "p", "verdict"])]


def _noise(estimates: Sequence[Estimate]) -> Table:
    """The table of variance shares. A long one is cut to one row for each metric and number of seeds."""
    groups: defaultdict[tuple[Measurand, object], list[Estimate]] = defaultdict(list)
    for estimate in estimates:
        row_name = estimate.seeds if len(estimates) > _MOST_NOISE_ROWS else estimate.candidate
        groups[estimate.of, row_name].append(estimate)
    rows = list(groups.values())
    firsts = {row[0].of: row for row in reversed(rows)}
    columns = [
        ("metric", [str(row[0].of) if firsts[row[0].of] is row else "" for row in rows]),
        ("candidate", [f"mean of {len(row)}" if row[1:] else row[0].candidate for row in rows]),
    ]
    for source in SOURCES:
        shares = [[estimate.shares[source] for estimate in row] for row in rows]
        cells = ["" if set(row) == {None} else f"{fmean(share or 0 for share in row):.0%}" for row in shares]
        columns.append((source.replace("_x_", " × "), cells))
    blank = "A blank source has one level here, or is counted in another."
    has_blank = any("" in cells and any(cells) for _, cells in columns[2:])
    caption = blank if has_blank else ""
    return Table.of("Where each mean's noise comes from", columns, _WORDS, caption).about("background")


def _ranking(ranking: Ranking) -> str:
    def listed(pairs: list[list[str]]) -> str:
        text = "; ".join(f"{ours} is ahead of {theirs}" for theirs, ours in pairs[:5])
        return f"{text} and more" if len(pairs) > 5 else text

    shown = f"{ranking.confirmed} of its {ranking.pairs} pairs differ significantly, in the published order."
    if ranking.verdict == "holds":
        return f"The ranking holds. {shown}"
    if ranking.verdict == "reversed":
        return f"The ranking does not hold: beyond noise, {listed(ranking.reversed)}."
    return f"The ranking differs, but only within noise: {listed(ranking.swapped)}. {shown}"


def _interval(of: Estimate | Difference | Reproduction, metric: Metric, *, signed: bool = False) -> str:
    return metric.show_interval(of.low, of.high, signed=signed)


def _by_measurand(entries: Iterable[E]) -> defaultdict[Measurand, list[E]]:
    grouped = defaultdict(list)
    for entry in entries:
        grouped[entry.of].append(entry)
    return grouped
