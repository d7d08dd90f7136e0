"""The ablation table: a row for each candidate, with its settings, and a column for each metric."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from sweeps.primitives.text import clipped
from sweeps.report.document import Table
from sweeps.stats import Analysis, Design, Estimate, Measurand

Column = tuple[str, list[str]]
Row = tuple[str, int | str | None]
"""A candidate and a step."""
Levels = Mapping[str, Mapping[str, str]]
"""Each candidate's value of each setting."""

TITLE = "Ablation table"
_MOST_WITH_BOTH_ENDS, _MOST_UNSORTED, _MOST_SETTINGS, _LEVEL_CHARS = 4, 24, 6, 24

_FRONT = {"surely": "on it", "possibly": "possibly", "dominated": "dominated"}


def ablation_tables(analysis: Analysis, design: Design, levels: Levels, objective: Measurand | None) -> Iterator[Table]:
    """The ablation table, and one like it for each metric that has contexts. A long one is sorted by `objective`."""
    whole = [estimate for estimate in analysis.estimates if not estimate.of.slice]
    cells = {((e.candidate, e.of.step), replace(e.of, step=None)): e for e in whole}
    place = {name: number for number, name in enumerate(design.candidates)}
    rows = sorted(dict.fromkeys(row for row, _ in cells), key=lambda row: place[row[0]])
    measurands = list(dict.fromkeys(of for _, of in cells))
    best_first, order = _best_first(rows, analysis, design, objective), ""
    if objective and best_first and len(rows) > _MOST_UNSORTED and not any(step for _, step in rows):
        rows = best_first
        order = f" The best in {objective.metric.name} come first."
    places = {row: place for place, row in enumerate(rows)}
    lost = _lost_runs(rows, whole)
    names = [("candidate", [name for name, _ in rows]), ("step", ["" if at is None else str(at) for _, at in rows])]
    settings, marks = _settings(rows, levels), _marks(analysis, design)
    sections: defaultdict[str, list[tuple[str, Measurand]]] = defaultdict(list)
    for of in sorted(measurands, key=lambda of: bool(of.context)):
        name = _heading(of, measurands)
        arrow = "" if of.metric.name in design.undirected else {"higher": " ↑", "lower": " ↓"}[of.metric.better]
        sections[f"{name}, by context" if of.context else TITLE].append((f"{of.context or name}{arrow}", of))
    for title, headed in sections.items():
        columns, is_narrow = [*names, *settings], len(headed) <= _MOST_WITH_BOTH_ENDS
        for heading, of in headed:
            found = [cells.get((row, of)) for row in rows]
            columns.append((heading, [_with_both_ends(one) if is_narrow else _with_longer_side(one) for one in found]))
            columns.append(("", [marks.get((one.candidate, one.of), "") if one else "" for one in found]))
        shown = "".join(mark for name, column in columns if not name for mark in column)
        caption = _caption(shown, design, is_narrow, has_arrows=any(heading[-1] in "↑↓" for heading, _ in headed))
        table = Table.of(title, [*columns, lost], {"candidate", "", lost[0], *dict(settings)}, caption + order)
        naming_columns = sum(any(cells) for _, cells in names)
        yield replace(
            table,
            topic="summary",
            naming_columns=naming_columns,
            best_first=tuple(map(places.__getitem__, best_first or rows)),
        )


def _best_first(rows: Sequence[Row], analysis: Analysis, design: Design, objective: Measurand | None) -> list[Row]:
    """The baselines, the winner, and then the rest by their means. Empty if there is nothing to rank them by."""
    if not objective or objective.metric.name in design.undirected:
        return []
    baselines = set(design.baselines.values())
    winner = analysis.winner and (analysis.winner.candidate, analysis.winner.of.step)
    ranks = {
        (one.candidate, one.of.step): (not one.has_all_runs, -objective.metric.sign * one.mean)
        for one in analysis.estimates
        if replace(one.of, step=objective.step) == objective and one.mean is not None
    }
    return sorted(rows, key=lambda row: (row[0] not in baselines, row != winner, ranks.get(row, (True, math.inf))))


def _lost_runs(rows: Sequence[Row], estimates: Sequence[Estimate]) -> Column:
    said: dict[Row, str] = {}
    for one in estimates:
        counts = {"diverged": one.diverged, "absent": one.absent}
        runs = one.seeds + one.diverged + one.absent
        parts = [word if runs == 1 else f"{count} of {runs} {word}" for word, count in counts.items() if count]
        if parts:
            said.setdefault((one.candidate, one.of.step), ", ".join(parts))
    return "runs", [said.get(row, "") for row in rows]


def _settings(rows: Sequence[Row], levels: Levels) -> list[Column]:
    """A column for each setting in which candidates differ. Its heading drops the key's section, as `trainer.`."""
    keys = list(dict.fromkeys(key for own in levels.values() for key in own))
    keys = [key for key in keys if len({own.get(key) for own in levels.values()}) > 1][:_MOST_SETTINGS]

    short = [key.partition(".")[2].removeprefix("groups.") or key for key in keys]
    return [
        (
            heading if short.count(heading) == 1 else key,
            [clipped(levels.get(name, {}).get(key, ""), _LEVEL_CHARS) for name, _ in rows],
        )
        for key, heading in zip(keys, short, strict=True)
    ]


def _marks(analysis: Analysis, design: Design) -> dict[tuple[str, Measurand], str]:
    marks: defaultdict[tuple[str, Measurand], str] = defaultdict(str)
    for pair in analysis.comparisons:
        for name, other, diff in ((pair.a, pair.b, pair.diff), (pair.b, pair.a, -pair.diff)):
            if design.baselines.get(name) == other and pair.verdict in ("better", "worse"):
                marks[name, pair.of] = "▲" if diff > 0 else "▼"
    compared = {pair.of for pair in analysis.comparisons}
    for estimate in analysis.estimates:
        if estimate.near_best and estimate.of in compared:
            marks[estimate.candidate, estimate.of] += "*"
    return marks


def _caption(marks: str, design: Design, has_both_ends: bool, *, has_arrows: bool) -> str:
    baselines = set(design.baselines.values())
    parts = ["Means with 95% intervals." if has_both_ends else "Means ± the longer side of their 95% intervals."]
    if has_arrows:
        parts += ["The arrow is the good direction."]
    if {"▲", "▼"} & set(marks):
        parts += [f"▲▼ Shown to be above or below {min(baselines) if len(baselines) == 1 else 'its baseline'}."]
    return " ".join([*parts, *["* Could be the best."] * ("*" in marks)])


def _with_both_ends(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    metric, has_interval = estimate.of.metric, estimate.low is not None and estimate.high is not None
    return metric.show(estimate.mean) + f" {metric.show_interval(estimate.low, estimate.high)}" * has_interval


def _heading(of: Measurand, all_of: Sequence[Measurand]) -> str:
    """The metric's name, and whatever tells it from others of that name."""
    namesakes = [other for other in all_of if other.metric.name == of.metric.name]
    parts = [
        f"{word} {value}"
        for word, name in (("on", "suite"), ("by", "judge"))
        if (value := getattr(of, name)) and len({getattr(other, name) for other in namesakes}) > 1
    ]
    return " ".join([of.metric.name, *parts])


def _with_longer_side(estimate: Estimate | None) -> str:
    if estimate is None:
        return ""
    mean = estimate.of.metric.show(estimate.mean)
    if estimate.mean is None or estimate.low is None or estimate.high is None:
        return mean
    half_width = max(estimate.mean - estimate.low, estimate.high - estimate.mean)
    decimals = len(mean.partition(".")[2])
    plain = mean.lstrip("-").replace(".", "").isdecimal()
    low, high = estimate.low, estimate.high
    sign = "+" if low == estimate.mean < high else "−" if low < estimate.mean == high else "±"
    return f"{mean} {sign}{f'{half_width:.{decimals}f}' if plain else estimate.of.metric.show(half_width).rstrip('%')}"


def choice_tables(analysis: Analysis) -> list[Table]:
    if not (choice := analysis.choice) or not (choice.constraints or choice.front) or len(choice.within) < 2:
        return []
    names = list(choice.within)
    means = {
        (str(e.of), e.candidate): e.of.metric.show(e.mean)
        for e in reversed(analysis.estimates)
        if e.of.judge in (None, choice.of.judge) or not choice.of.judge
    }
    place = {name: _FRONT[kind] for kind, members in choice.front.items() for name in members}
    roles = dict.fromkeys(choice.contenders, "contender") | {choice.best_guess: "best guess"}
    roles |= {choice.shown: "best shown"} if choice.constraints else {}
    columns = [
        ("candidate", names),
        ("best step", [str(choice.steps.get(name, "")) for name in names]),
        *((of, [means.get((of, name), "") for name in names]) for of in choice.front_metrics or [str(choice.of)]),
        ("within limits", [choice.within[name] if choice.constraints else "" for name in names]),
        ("front", [place.get(name, "") for name in names]),
        ("choice", [roles.get(name, "") for name in names]),
    ]
    title = " with ".join(filter(None, [f"The choice: the best {choice.of}", " and ".join(choice.constraints)]))
    caption = (
        "The true best is a contender. A dominated candidate has a rival that is shown to be better in every column."
    )
    return [Table.of(title, columns, {"candidate", "within limits", "front", "choice"}, caption)]
