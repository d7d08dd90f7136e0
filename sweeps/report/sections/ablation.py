"""The ablation table, with a row for each candidate and a column for each metric, and the table of a choice."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from sweeps.primitives.text import clipped
from sweeps.report.document import Column, Section, Table
from sweeps.report.wording import mean_with_interval
from sweeps.stats import Analysis, Design, Estimate, Measurand
from sweeps.stats.analysis.conclusions import conclusions_of

Levels = Mapping[str, Mapping[str, str]]
"""Each candidate's value of each setting."""

TITLE = "Ablation table"
_MOST_WITH_BOTH_ENDS = 4
"""With more metrics, a cell shows only the longer side of its interval."""
_MOST_UNSORTED = 24
_MOST_SETTINGS = 6
_LEVEL_CHARS = 24
_ARROWS = {"higher": "↑", "lower": "↓"}
_FRONT = {"surely": "on it", "possibly": "possibly", "dominated": "dominated"}


class _Row(NamedTuple):
    candidate: str
    step: int | str | None


def ablation_section(analysis: Analysis, design: Design, levels: Levels) -> Section:
    tables = list(_ablation_tables(analysis, design, levels))
    return Section(tables, conclusions=conclusions_of(analysis, design))


def choice_section(analysis: Analysis) -> Section:
    """The choice under constraints, with the Pareto front."""
    choice = analysis.choice
    if not choice or not (choice.constraints or choice.front) or len(choice.within) < 2:
        return Section()
    names = list(choice.within)
    means: dict[tuple[str, str], str] = {}
    for estimate in analysis.estimates:
        if not choice.of.judge or estimate.of.judge in (None, choice.of.judge):
            means.setdefault((str(estimate.of), estimate.candidate), estimate.of.metric.show(estimate.mean))
    on_front = {name: _FRONT[kind] for kind, members in choice.front.items() for name in members}
    roles = dict.fromkeys(choice.contenders, "contender") | {choice.best_guess: "best guess"}
    title = f"The choice: the best {choice.of}"
    if choice.constraints:
        roles[choice.shown] = "best shown"
        title += f" with {' and '.join(choice.constraints)}"

    columns = [("candidate", names), ("best step", [str(choice.steps.get(name, "")) for name in names])]
    for metric in choice.front_metrics or [str(choice.of)]:
        columns.append((metric, [means.get((metric, name), "") for name in names]))
    if choice.constraints:
        columns.append(("within limits", list(choice.within.values())))
    columns.append(("front", [on_front.get(name, "") for name in names]))
    columns.append(("choice", [roles.get(name, "") for name in names]))
    caption = (
        "The true best is a contender. A dominated candidate has a rival that is shown to be better in every column."
    )
    return Section([Table.of(title, columns, {"candidate", "within limits", "front", "choice"}, caption)])


def _ablation_tables(analysis: Analysis, design: Design, levels: Levels) -> Iterator[Table]:
    """The ablation table, and one like it for each metric that has contexts. A long one is sorted by the objective."""
    whole = [estimate for estimate in analysis.estimates if not estimate.of.slice]
    cells: defaultdict[Measurand, dict[_Row, Estimate]] = defaultdict(dict)
    for estimate in whole:
        cells[estimate.of.at_step(None)][_row_of(estimate)] = estimate
    candidate_places = {name: place for place, name in enumerate(design.candidates)}
    rows = sorted(dict.fromkeys(map(_row_of, whole)), key=lambda row: candidate_places[row.candidate])

    best_first = _best_first(rows, analysis, design)
    on_order = ""
    if analysis.choice and len(best_first) > _MOST_UNSORTED and not any(row.step for row in rows):
        rows = best_first
        on_order = f" The best in {analysis.choice.of.metric.name} come first."
    row_places = {row: place for place, row in enumerate(rows)}
    ranking = tuple(row_places[row] for row in best_first or rows)

    names = [
        ("candidate", [row.candidate for row in rows]),
        ("step", ["" if row.step is None else str(row.step) for row in rows]),
    ]
    naming_columns = sum(any(texts) for _, texts in names)
    settings = _setting_columns(rows, levels)
    lost_runs = ("runs", _lost_runs(rows, whole))
    marks = _marks(analysis, design)
    for title, measurands in _headed_measurands(list(cells), design).items():
        has_both_ends = len(measurands) <= _MOST_WITH_BOTH_ENDS
        show = _with_both_ends if has_both_ends else _with_longer_side
        columns = [*names, *settings]
        used_marks = ""
        for heading, of in measurands:
            estimates = [cells[of].get(row) for row in rows]
            column_marks = [marks[estimate.candidate, estimate.of] if estimate else "" for estimate in estimates]
            columns.append((heading, [show(estimate) if estimate else "" for estimate in estimates]))
            columns.append(("", column_marks))
            used_marks += "".join(column_marks)
        has_arrows = any(heading[-1] in _ARROWS.values() for heading, _ in measurands)
        caption = _caption(used_marks, design, has_both_ends=has_both_ends, has_arrows=has_arrows)
        table = Table.of(title, [*columns, lost_runs], {"candidate", "", "runs", *dict(settings)}, caption + on_order)
        yield replace(table, topic="summary", naming_columns=naming_columns, best_first=ranking)


def _row_of(estimate: Estimate) -> _Row:
    return _Row(estimate.candidate, estimate.of.step)


def _headed_measurands(measurands: Sequence[Measurand], design: Design) -> dict[str, list[tuple[str, Measurand]]]:
    """By each table's title: its measurands, with their headings."""
    tables = defaultdict(list)
    for of in sorted(measurands, key=lambda of: bool(of.context)):
        name = _name_among(of, measurands)
        title = f"{name}, by context" if of.context else TITLE
        heading = of.context or name
        if of.metric.name not in design.undirected:
            heading += f" {_ARROWS[of.metric.better]}"
        tables[title].append((heading, of))
    return tables


def _name_among(of: Measurand, measurands: Sequence[Measurand]) -> str:
    """The metric's name, and whatever tells it from others of that name."""
    name = of.metric.name
    namesakes = [other for other in measurands if other.metric.name == name]
    if of.suite and any(other.suite != of.suite for other in namesakes):
        name += f" on {of.suite}"
    if of.judge and any(other.judge != of.judge for other in namesakes):
        name += f" by {of.judge}"
    return name


def _best_first(rows: Sequence[_Row], analysis: Analysis, design: Design) -> list[_Row]:
    """The baselines, the winner, and then the rest by their means. Empty if there is nothing to rank them by."""
    if not analysis.choice or analysis.choice.of.metric.name in design.undirected:
        return []
    objective = analysis.choice.of
    winner = analysis.winner and _Row(analysis.winner.candidate, analysis.winner.of.step)
    ranks = {}
    for estimate in analysis.estimates:
        if estimate.mean is not None and estimate.of.at_step(objective.step) == objective:
            ranks[_row_of(estimate)] = (not estimate.has_all_runs, -estimate.gain)

    def order(row: _Row) -> tuple[bool, bool, tuple[bool, float]]:
        return row.candidate not in design.baseline_names, row != winner, ranks.get(row, (True, math.inf))

    return sorted(rows, key=order)


def _lost_runs(rows: Sequence[_Row], estimates: Sequence[Estimate]) -> list[str]:
    """For each row, how many of its runs diverged or are absent."""
    texts: dict[_Row, str] = {}
    for estimate in estimates:
        counts = {"diverged": estimate.diverged, "absent": estimate.absent}
        runs = estimate.seeds + estimate.diverged + estimate.absent
        parts = [word if runs == 1 else f"{count} of {runs} {word}" for word, count in counts.items() if count]
        if parts:
            texts.setdefault(_row_of(estimate), ", ".join(parts))
    return [texts.get(row, "") for row in rows]


def _setting_columns(rows: Sequence[_Row], levels: Levels) -> list[Column]:
    """A column for each setting in which candidates differ. Its heading drops the key's section, as `trainer.`."""
    all_keys = dict.fromkeys(key for settings in levels.values() for key in settings)
    varying = [key for key in all_keys if len({settings.get(key) for settings in levels.values()}) > 1]
    keys = varying[:_MOST_SETTINGS]
    short_keys = [key.partition(".")[2].removeprefix("groups.") or key for key in keys]
    columns = []
    for key, short_key in zip(keys, short_keys, strict=True):
        heading = short_key if short_keys.count(short_key) == 1 else key
        texts = [clipped(levels.get(row.candidate, {}).get(key, ""), _LEVEL_CHARS) for row in rows]
        columns.append((heading, texts))
    return columns


def _marks(analysis: Analysis, design: Design) -> defaultdict[tuple[str, Measurand], str]:
    marks: defaultdict[tuple[str, Measurand], str] = defaultdict(str)
    for pair in analysis.comparisons:
        if pair.verdict not in ("better", "worse"):
            continue
        if design.baselines.get(pair.a) == pair.b:
            marks[pair.a, pair.of] = "▲" if pair.diff > 0 else "▼"
        if design.baselines.get(pair.b) == pair.a:
            marks[pair.b, pair.of] = "▲" if pair.diff < 0 else "▼"
    compared = {pair.of for pair in analysis.comparisons}
    for estimate in analysis.estimates:
        if estimate.near_best and estimate.of in compared:
            marks[estimate.candidate, estimate.of] += "*"
    return marks


def _caption(marks: str, design: Design, *, has_both_ends: bool, has_arrows: bool) -> str:
    sentences = ["Means with 95% intervals." if has_both_ends else "Means ± the longer side of their 95% intervals."]
    if has_arrows:
        sentences.append("The arrow is the good direction.")
    if "▲" in marks or "▼" in marks:
        baseline = min(design.baseline_names) if len(design.baseline_names) == 1 else "its baseline"
        sentences.append(f"▲▼ Shown to be above or below {baseline}.")
    if "*" in marks:
        sentences.append("* Could be the best.")
    return " ".join(sentences)


def _with_both_ends(estimate: Estimate) -> str:
    return mean_with_interval(estimate.of.metric, estimate.mean, estimate.low, estimate.high)


def _with_longer_side(estimate: Estimate) -> str:
    metric = estimate.of.metric
    mean = metric.show(estimate.mean)
    if estimate.mean is None or estimate.low is None or estimate.high is None:
        return mean
    if estimate.low == estimate.mean < estimate.high:
        sign = "+"
    elif estimate.low < estimate.mean == estimate.high:
        sign = "−"
    else:
        sign = "±"
    longer_side = max(estimate.mean - estimate.low, estimate.high - estimate.mean)
    is_plain_decimal = mean.lstrip("-").replace(".", "").isdecimal()
    if is_plain_decimal:
        decimals = len(mean.partition(".")[2])
        return f"{mean} {sign}{longer_side:.{decimals}f}"
    return f"{mean} {sign}{metric.show(longer_side).rstrip('%')}"
