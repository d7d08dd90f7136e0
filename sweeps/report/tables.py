"""An analysis as tables of text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from sweeps.core import Metric
from sweeps.report.document import Table
from sweeps.stats import SOURCES, Analysis, Comparison, Difference, Estimate, Measurand
from sweeps.stats.published import Ranking, Replication, Reproduction
from sweeps.stats.results import Finding

F = TypeVar("F", bound=Finding)
Columns = list[tuple[str, list[str]]]

_BEST = "*"
_WORDS = {"candidate", "against", "metric", "setting", "verdict", ""}


def analysis_tables(analysis: Analysis) -> Iterator[Table]:
    comparisons, effects = _by_measurand(analysis.comparisons), _by_measurand(analysis.effects)
    estimates = _by_measurand(analysis.estimates)
    for of, own in estimates.items():
        judged = f", by the {of.judge} judge" if any(str(o) == str(of) and o != of for o in estimates) else ""
        pairs = comparisons[of]
        inline = not {one.a for one in pairs} & {one.b for one in pairs} and len({one.a for one in pairs}) == len(pairs)
        yield _estimates(f"{of}{judged}: {of.metric.better} is better", own, pairs if inline else [])
        if not inline:
            names = [("candidate", [one.a for one in pairs]), ("against", [one.b for one in pairs])]
            yield Table.of(f"{of}{judged}: all pairs", names + _differences(pairs, "difference"), _WORDS)
        if any(effect.pairs > 1 for effect in effects[of]):
            changes = [f"{one.setting}: {one.against} → {one.level}" for one in effects[of]]
            columns = [("setting", changes), *_differences(effects[of], "effect")]
            yield Table.of(f"{of}{judged}: main effects", columns, _WORDS)
    if noisy := [one for one in analysis.estimates if any(one.shares.values()) and not one.of.slice]:
        yield _noise(noisy)


def legend(analysis: Analysis) -> list[str]:
    if not analysis.comparisons:
        return []
    lines = [f"{_BEST} The best mean, or one that cannot be told from it. p is adjusted by Holm's method."]
    if any(one.verdict == "cannot tell" and one.resolvable for one in analysis.comparisons):
        lines.append('After "cannot tell" stands the smallest difference that this design could have shown.')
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


def _estimates(title: str, estimates: Sequence[Estimate], comparisons: Sequence[Comparison]) -> Table:
    metric = estimates[0].of.metric
    columns = [
        ("candidate", [one.candidate for one in estimates]),
        ("mean", [metric.show(one.mean) for one in estimates]),
        ("", [_BEST * (one.near_best and len(estimates) > 1) for one in estimates]),
        ("95% interval", [_interval(one, metric) for one in estimates]),
    ]
    own, others = {one.a: one for one in comparisons}, {one.b for one in comparisons}
    heading = f"vs {min(others)}" if len(others) == 1 else "vs its base"
    columns += _differences([own.get(one.candidate) for one in estimates], heading)
    columns.append(("missing", [f"{one.missing:,}" if one.missing else "" for one in estimates]))
    return Table.of(title, columns, _WORDS)


def _differences(differences: Sequence[Difference | None], heading: str) -> Columns:
    def cells(one: Difference) -> tuple[str, str, str, str]:
        metric, p, verdict = one.of.metric, one.p_adjusted, str(one.verdict)
        if verdict == "cannot tell" and one.resolvable:
            verdict += f" ({metric.show(one.resolvable, signed=True).lstrip('+')})"
        shown_p = "n/a" if p is None else "<.001" if p < 0.001 else f"{p:.3f}".removeprefix("0")
        return metric.show(one.diff, signed=True), _interval(one, metric, signed=True), shown_p, verdict

    rows = [cells(one) if one else ("",) * 4 for one in differences]
    return [(name, [row[n] for row in rows]) for n, name in enumerate([heading, "95% interval", "p", "verdict"])]


def _noise(estimates: Sequence[Estimate]) -> Table:
    firsts = {one.of: one for one in reversed(estimates)}
    columns = [
        ("metric", [str(one.of) if firsts[one.of] is one else "" for one in estimates]),
        ("candidate", [one.candidate for one in estimates]),
    ]
    for source in SOURCES:
        shares = [one.shares[source] for one in estimates]
        columns.append((source.replace("_x_", " × "), ["" if share is None else f"{share:.0%}" for share in shares]))
    blank = "A blank source has one level here, or is counted in another."
    has_blank = any("" in cells and any(cells) for _, cells in columns[2:])
    return Table.of("Where each mean's noise comes from", columns, _WORDS, blank * has_blank)


def _ranking(ranking: Ranking) -> str:
    def listed(pairs: list[list[str]]) -> str:
        return "; ".join(f"{ours} is ahead of {theirs}" for theirs, ours in pairs[:5]) + " and more" * (len(pairs) > 5)

    shown = f"We can tell {ranking.confirmed} of its {ranking.pairs} pairs apart in the published order."
    if ranking.verdict == "holds":
        return f"The ranking holds. {shown}"
    if ranking.verdict == "reversed":
        return f"The ranking does not hold: beyond noise, {listed(ranking.reversed)}."
    return f"The ranking differs, but only within noise: {listed(ranking.swapped)}. {shown}"


def _interval(of: Estimate | Difference | Reproduction, metric: Metric, *, signed: bool = False) -> str:
    if of.low is None or of.high is None:
        return "n/a"
    return f"[{', '.join(metric.show(end, signed=signed).rstrip('%') for end in (of.low, of.high))}]"


def _by_measurand(findings: Iterable[F]) -> defaultdict[Measurand, list[F]]:
    grouped = defaultdict(list)
    for finding in findings:
        grouped[finding.of].append(finding)
    return grouped
