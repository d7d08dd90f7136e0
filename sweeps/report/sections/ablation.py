"""The ablation table, with a row for each candidate and a column for each metric, and the table of a choice."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from sweeps.primitives.names import parts_of, value_text
from sweeps.primitives.text import clipped
from sweeps.report.document import VERSUS, Column, Section, Table
from sweeps.report.wording import WITHOUT_DIRECTION, mean_with_interval
from sweeps.stats import Analysis, Comparison, Design, Estimate, Measurand
from sweeps.stats.analysis.conclusions import ablation_of, decision_of, differences_in_table, reservations_of

Levels = Mapping[str, Mapping[str, str]]
"""Each candidate's value of each setting."""

TITLE = "Ablation table"
_MOST_WITH_BOTH_ENDS = 4
"""With more metrics, a cell shows only the longer side of its interval."""
_MOST_UNSORTED = 24
_MOST_SETTINGS = 6
_MOST_UNLIKE_SETTINGS = 2
"""If candidates change more settings than this, and not the same ones, most cells of their columns say nothing."""
_LEVEL_CHARS = 24
_CHANGES_CHARS = 48
_THE_BASELINE = "the baseline"
_ARROWS = {"higher": "↑", "lower": "↓"}
_MEETS = {"shown": "yes", "by its mean": "likely, but not shown", "not by its mean": "unlikely", "no": "no"}


class _Row(NamedTuple):
    candidate: str
    step: int | str | None


def ablation_section(analysis: Analysis, design: Design, levels: Levels) -> Section:
    return Section(
        tables=list(_ablation_tables(analysis, design, levels)),
        conclusions=[*decision_of(analysis, design), *ablation_of(analysis, design)],
        findings=reservations_of(analysis, design),
    )


def choice_section(analysis: Analysis) -> Section:
    """The choice under constraints, the winner first, and which candidates are off the Pareto front."""
    choice = analysis.choice
    if not choice or not (choice.constraints or choice.front) or len(choice.within) < 2:
        return Section()
    winner = analysis.winner.candidate if analysis.winner else None
    names = sorted(choice.within, key=lambda name: name != winner)
    means: dict[tuple[str, str], str] = {}
    for estimate in analysis.estimates:
        if not choice.of.judge or estimate.of.judge in (None, choice.of.judge):
            means.setdefault((str(estimate.of), estimate.candidate), estimate.of.metric.show(estimate.mean))
    roles = dict.fromkeys(choice.contenders, "not ruled out")
    roles |= {str(winner): "chosen" if choice.shown else "best guess"}
    title = f"The choice: the best {choice.of}"
    if choice.constraints:
        title += f" with {' and '.join(choice.constraints)}"

    columns = [("candidate", names), ("best step", [str(choice.steps.get(name, "")) for name in names])]
    for metric in choice.front_metrics or [str(choice.of)]:
        columns.append((metric, [means.get((metric, name), "") for name in names]))
    words = [
        ("within limits", [_MEETS[choice.within[name]] if choice.constraints else "" for name in names]),
        ("beaten in every column", ["yes" if name in choice.front.get("dominated", ()) else "" for name in names]),
        ("choice", [roles.get(name, "ruled out") for name in names]),
    ]
    return Section([Table.of(title, columns + words, {"candidate", *dict(words)})])


def _ablation_tables(analysis: Analysis, design: Design, levels: Levels) -> Iterator[Table]:
    """The ablation table, and one like it for each metric that has contexts.

    Its rows are in the config's order. A long one is sorted by the objective, unless it has a named baseline.
    """
    whole = [estimate for estimate in analysis.estimates if not estimate.of.slice]
    cells: defaultdict[Measurand, dict[_Row, Estimate]] = defaultdict(dict)
    for estimate in whole:
        cells[estimate.of.at_step(None)][_row_of(estimate)] = estimate
    candidate_places = {name: place for place, name in enumerate(design.candidates)}
    rows = sorted(dict.fromkeys(map(_row_of, whole)), key=lambda row: candidate_places[row.candidate])

    best_first = _best_first(rows, analysis, design)
    on_order = ""
    is_long = len(best_first) > _MOST_UNSORTED and not any(row.step for row in rows)
    if analysis.choice and is_long and not design.set_against:
        rows = best_first
        on_order = f" The best in {analysis.choice.of.metric.name} come first."
    row_places = {row: place for place, row in enumerate(rows)}
    ranking = tuple(row_places[row] for row in best_first or rows)

    names = [
        ("candidate", [row.candidate for row in rows]),
        ("step", ["" if row.step is None else str(row.step) for row in rows]),
    ]
    naming_columns = sum(any(texts) for _, texts in names)
    settings = _setting_columns(rows, design, levels)
    lost_runs = ("runs", _lost_runs(rows, whole))
    differences = differences_in_table(analysis, design)
    objective = analysis.choice.of.reference if analysis.choice else None
    objective_first = sorted(cells, key=lambda of: of.reference != objective)
    for title, measurands in _headed_measurands(objective_first, design).items():
        has_both_ends = len(measurands) <= _MOST_WITH_BOTH_ENDS
        show = _with_both_ends if has_both_ends else _with_longer_side
        columns = [*names, *settings]
        for heading, of in measurands:
            estimates = [cells[of].get(row) for row in rows]
            pairs = [differences.get((estimate.candidate, estimate.of)) if estimate else None for estimate in estimates]
            columns.append((heading, [show(estimate) if estimate else "" for estimate in estimates]))
            if design.set_against:
                columns.append((f"{VERSUS} {_baseline_of(design)}", list(map(_difference, pairs))))
            columns.append(("", [_verdict(pair, design) for pair in pairs]))
        caption = _caption(columns, design, has_both_ends=has_both_ends, has_pairs=bool(differences))
        table = Table.of(title, [*columns, lost_runs], {"candidate", "", "runs", *dict(settings)}, caption + on_order)
        yield replace(table, topic="ablation", naming_columns=naming_columns, best_first=ranking)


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


def _setting_columns(rows: Sequence[_Row], design: Design, levels: Levels) -> list[Column]:
    """A column for each setting that varies and that the names leave unsaid, or one that says what each row changed."""
    all_keys = dict.fromkeys(key for settings in design.settings.values() for key in settings)
    short_keys = {key: key.partition(".")[2].removeprefix("groups.") or key for key in all_keys}
    headings = {key: short if list(short_keys.values()).count(short) == 1 else key for key, short in short_keys.items()}
    varying = [key for key in all_keys if len({settings.get(key) for settings in levels.values()}) > 1]
    unsaid = [key for key in varying if not all(_is_in_name(key, name) for name in levels if levels[name])]
    are_changes_alike = len({frozenset(settings) for settings in design.settings.values() if settings}) == 1
    if design.set_against or (len(unsaid) > _MOST_UNLIKE_SETTINGS and not are_changes_alike):
        changes = [_changes(row.candidate, design, levels, headings) for row in rows]
        return [("what changed", changes)] if set(changes) - {"", _THE_BASELINE} else []
    return [
        (headings[key], [_level_text(key, levels.get(row.candidate, {}).get(key, "")) for row in rows])
        for key in unsaid[:_MOST_SETTINGS]
    ]


def _changes(name: str, design: Design, levels: Levels, headings: Mapping[str, str]) -> str:
    """How a candidate differs from the named baseline, or else from the experiment's own settings."""
    baseline = design.set_against.get(name, "")
    if design.set_against and not baseline:
        return _THE_BASELINE if name in design.set_against.values() else ""
    if baseline and name in design.untrained and baseline not in design.untrained:
        return "no training"
    ours = {**levels.get(name, {}), **design.settings.get(name, {})}
    theirs = {**levels.get(baseline, {}), **design.settings.get(baseline, {})}
    changes = []
    for key in {**design.settings.get(name, {}), **design.settings.get(baseline, {})}:
        if ours.get(key) == theirs.get(key) or (not baseline and _is_in_name(key, name)):
            continue
        if key not in ours:
            changes.append(f"{'with' if theirs[key] == 'null' else 'without'} {headings[key]}")
        elif ours[key] == "null":
            changes.append(f"without {headings[key]}")
        else:
            changes.append(f"{headings[key]}={_level_text(key, ours[key])}")
    return clipped(", ".join(changes), _CHANGES_CHARS)


def _is_in_name(key: str, name: str) -> bool:
    """In scores from elsewhere, the setting `name` is the part of a name that has no key."""
    keys = parts_of(name)
    return key in keys or key.rpartition(".")[2] in keys or (key == "name" and "" in keys)


def _level_text(key: str, level: str) -> str:
    """A level as it would be typed. No `target_modules` means all of them."""
    if key.endswith("target_modules") and level == "[]":
        return "all"
    with suppress(ValueError):
        value = json.loads(level)
        if isinstance(value, float | list):
            level = value_text(value, key)
    return clipped(level, _LEVEL_CHARS)


def _baseline_of(design: Design) -> str:
    """The baseline's name. If there are several, the part that their names share."""
    names = set(design.compared_with.values())
    shared = {parts_of(name).get("") for name in names}
    return min(names) if len(names) == 1 else (len(shared) == 1 and shared.pop()) or "its baseline"


def _difference(pair: Comparison | None) -> str:
    if pair is None:
        return ""
    metric = pair.of.metric
    interval = "" if pair.low is None else f" {metric.show_interval(pair.low, pair.high, signed=True)}"
    return metric.show(pair.diff, signed=True) + interval


def _verdict(pair: Comparison | None, design: Design) -> str:
    if pair is None or pair.verdict == "cannot tell":
        return ""
    return (
        WITHOUT_DIRECTION.get(pair.verdict, pair.verdict) if pair.of.metric.name in design.undirected else pair.verdict
    )


def _caption(columns: Sequence[Column], design: Design, *, has_both_ends: bool, has_pairs: bool) -> str:
    sentences = ["Means with 95% intervals." if has_both_ends else "Means ± the longer side of their 95% intervals."]
    arrows = [f"{arrow} {way} is better" for way, arrow in _ARROWS.items() if any(arrow in name for name, _ in columns)]
    if arrows:
        sentences.append(f"{', '.join(arrows)}.")
    baseline = _baseline_of(design) if has_pairs else ""
    if has_pairs and design.set_against:
        sentences.append(f"Differences from {baseline} are paired by item, and for a rate are in points.")
    if any(any(cells) for name, cells in columns if not name):
        sentences.append(f"A word marks each difference from {baseline} that is shown beyond noise.")
    elif has_pairs:
        sentences.append(f"No difference from {baseline} is shown beyond noise.")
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
