"""A metric against the swept settings: one at a time, and as heat maps over two."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from sweeps.report.charts.drawing import COLOURS, GREY, Chart, label_axis, new_axes, plain_numbers, short
from sweeps.stats import Analysis, Design, Estimate, Measurand, with_means
from sweeps.stats.scores.columns import natural_order, parse_number

_MOST_MAPS = 3
_MOST_LEVELS_IN_A_MAP = 12
_MOST_WITH_BARS = 30
_MOST_SETTINGS = 8
_MOST_TICKS = 8
_MOST_NAMED_LEVELS = 24

Curve = Sequence[Mapping[str, Any]]
"""Each `level` of a setting, with its `mean`, `low` and `high`."""


class Point(NamedTuple):
    """A candidate."""

    settings: Mapping[str, str]
    mean: float
    low: float | None = None
    high: float | None = None


def heat_maps(analysis: Analysis, design: Design, of: Measurand) -> Iterator[Chart]:
    """A map for the pairs of settings that interact, and then for those that mattered most."""
    interacting = {
        frozenset(interaction.settings)
        for interaction in analysis.interactions
        if interaction.of == of and interaction.verdict != "cannot tell"
    }
    pairs = combinations([entry.setting for entry in analysis.mattered if entry.of == of], 2)
    estimates = [estimate for estimate in analysis.estimates if estimate.of == of]
    for down, across in sorted(pairs, key=lambda pair: frozenset(pair) not in interacting)[:_MOST_MAPS]:
        cells = defaultdict(list)
        for estimate in estimates:
            levels = design.settings.get(estimate.candidate, {})
            if down in levels and across in levels:
                cells[levels[down], levels[across]].append(estimate)
        rows = sorted({row for row, _ in cells}, key=natural_order)
        columns = sorted({column for _, column in cells}, key=natural_order)
        if not all(1 < len(side) <= _MOST_LEVELS_IN_A_MAP for side in (rows, columns)):
            continue
        axes = new_axes(1.1 + 0.4 * len(rows))
        _draw_cells(axes, of, [[cells[row, column] for column in columns] for row in rows])
        axes.set_xticks(range(len(columns)), [short(level, 18) for level in columns], **_slant(columns))
        axes.set_yticks(range(len(rows)), [short(level, 18) for level in rows])
        axes.set(xlabel=short(across, 60), ylabel=short(down, 8 + 6 * len(rows)))
        axes.grid(visible=False)
        is_undirected = of.metric.name in design.undirected
        caption = "Darker is higher." if is_undirected else "Darker is better. * Could be the best."
        if any(len(cell) > 1 for cell in cells.values()):
            caption += " Other settings are averaged."
        if frozenset((down, across)) in interacting:
            caption += " The two interact."
        yield Chart("Settings", f"{of} by {down} and {across}", axes.figure, caption)


def against_settings(
    points: Sequence[Point],
    of: Measurand,
    caption: str = "",
    curves: Mapping[str, Curve] | None = None,
    undirected: Container[str] = (),
) -> Iterator[Chart]:
    """A chart for each setting, those of `curves` first."""
    curves = curves or {}
    settings = dict.fromkeys([*curves, *(setting for point in points for setting in point.settings)])
    for setting in list(settings)[:_MOST_SETTINGS]:
        shown = [point for point in points if setting in point.settings]
        if len({point.settings[setting] for point in shown}) < 2:
            continue
        axes = new_axes(2.8)
        description = _draw_against(axes, setting, shown, curves.get(setting, ()))
        axes.set_xlabel(short(setting, 60))
        label_axis(axes.yaxis, of.metric, undirected)
        yield Chart("Settings", f"{of} against {setting}", axes.figure, caption or description)


def _draw_against(axes: Any, setting: str, points: Sequence[Point], curve: Curve) -> str:
    """Draw the points and the line through their levels. Returns a caption."""
    means_by_level = defaultdict(list)
    for point in points:
        means_by_level[point.settings[setting]].append(point.mean)
    x_of = _place_levels(axes, list(means_by_level))
    xs = [x_of[point.settings[setting]] for point in points]
    if len(points) <= _MOST_WITH_BARS and not curve:
        for x, point in zip(xs, points, strict=True):
            axes.plot([x, x], [point.low, point.high], color=COLOURS[0], alpha=0.3, linewidth=1.2)
    axes.plot(xs, [point.mean for point in points], "o", color=COLOURS[0], markersize=4, alpha=0.7)

    if banded := [entry for entry in curve if entry["low"] is not None]:
        xs = [x_of[entry["level"]] for entry in banded]
        lows = [entry["low"] for entry in banded]
        highs = [entry["high"] for entry in banded]
        axes.plot(xs, [entry["mean"] for entry in banded], color=COLOURS[1], linewidth=1.5)
        axes.fill_between(xs, lows, highs, color=COLOURS[1], alpha=0.15, linewidth=0)
        return "A dot for each candidate. The line joins each level's mean, and the band its 95% interval."
    if len(points) >= 2 * len(means_by_level):
        line = sorted((x_of[level], fmean(means)) for level, means in means_by_level.items())
        axes.plot([x for x, _ in line], [y for _, y in line], color=COLOURS[1], linewidth=1.5)
        return "A dot for each candidate. The line joins each level's mean."
    return "A dot for each candidate."


def _draw_cells(axes: Any, of: Measurand, cells: Sequence[Sequence[Sequence[Estimate]]]) -> None:
    """`cells` holds the estimates at each row and column."""
    means = np.array([[_mean_of_cell(cell) for cell in row] for row in cells])
    image = axes.imshow(of.metric.sign * means, cmap="Blues", aspect="auto")
    for (row, column), mean in np.ndenumerate(means):
        estimates = cells[row][column]
        if np.isnan(mean):
            text = "diverged" if any(estimate.diverged for estimate in estimates) else ""
            colour = GREY
        else:
            text = of.metric.show(mean) + ("*" if any(estimate.near_best for estimate in estimates) else "")
            colour = "white" if image.norm(of.metric.sign * mean) > 0.6 else "black"
        axes.text(column, row, text, ha="center", va="center", color=colour, size=min(9, 56 / means.shape[1]))


def _mean_of_cell(estimates: Sequence[Estimate]) -> float:
    """Runs that diverged are in no mean, and so in no colour."""
    means = [estimate.mean or 0 for estimate in with_means(estimates)]
    return fmean(means) if means else math.nan


def _place_levels(axes: Any, levels: Sequence[str]) -> dict[str, float]:
    """The x position of each level: its value if all are numbers, and otherwise its index."""
    parsed = {level: parse_number(level) for level in levels}
    numbers = {level: number for level, number in parsed.items() if number is not None and math.isfinite(number)}
    if len(numbers) < len(levels):
        stride = math.ceil(len(levels) / _MOST_NAMED_LEVELS)
        names = [short(level, 18) for level in levels[::stride]]
        axes.set_xticks(range(0, len(levels), stride), names, **_slant(levels))
        return {level: place for place, level in enumerate(levels)}
    least = min(numbers.values())
    most = max(numbers.values())
    if 0 < 8 * least <= most:
        axes.set_xscale("log")
        plain_numbers(axes.xaxis)
        if len(levels) > _MOST_TICKS and 100 * least > most:
            axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))
    if len(levels) <= _MOST_TICKS:
        axes.set_xticks(list(numbers.values()), [f"{number:g}" for number in numbers.values()])
    return numbers


def _slant(names: Sequence[str]) -> dict[str, Any]:
    """The style of tick labels, which slant if they would not fit side by side."""
    return {"rotation": 30, "ha": "right"} if sum(map(len, names)) > 40 else {}
