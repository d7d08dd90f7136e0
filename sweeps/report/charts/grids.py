"""Heat maps of a metric over two settings."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from sweeps.report.charts.drawing import COLOURS, GREY, Chart, label_axis, new_axes, plain_numbers, short
from sweeps.stats import Analysis, Design, Estimate, Measurand, with_means
from sweeps.stats.scores.columns import natural_order, parse_number

_MOST_MAPS, _MOST_LEVELS = 3, 12
_MOST_WITH_BARS, _MOST_SETTINGS, _MOST_TICKS = 30, 8, 8

Point = tuple[Mapping[str, str], float, float | None, float | None]
"""A candidate's settings, its mean, and its interval."""


def heat_maps(analysis: Analysis, design: Design, of: Measurand) -> Iterator[Chart]:
    """A map for the pairs of settings that interact, and then for those that mattered most."""
    interacting = {
        frozenset(one.settings) for one in analysis.interactions if one.of == of and one.verdict != "cannot tell"
    }
    pairs = combinations([one.setting for one in analysis.mattered if one.of == of], 2)
    estimates = [estimate for estimate in analysis.estimates if estimate.of == of]
    for rows, columns in sorted(pairs, key=lambda pair: frozenset(pair) not in interacting)[:_MOST_MAPS]:
        cells = defaultdict(list)
        for estimate in estimates:
            levels = design.settings.get(estimate.candidate, {})
            if {rows, columns} <= levels.keys():
                cells[levels[rows], levels[columns]].append(estimate)
        down, across = (sorted({cell[n] for cell in cells}, key=natural_order) for n in (0, 1))
        if not 1 < min(len(down), len(across)) <= max(len(down), len(across)) <= _MOST_LEVELS:
            continue
        axes = new_axes(1.1 + 0.4 * len(down))
        _draw_cells(axes, of, [[cells.get((row, column), []) for column in across] for row in down])
        slanted = {"rotation": 30, "ha": "right"} if sum(map(len, across)) > 40 else {}
        axes.set_xticks(range(len(across)), [short(level, 18) for level in across], **slanted)
        axes.set_yticks(range(len(down)), [short(level, 18) for level in down])
        axes.set(xlabel=short(columns, 60), ylabel=short(rows, 8 + 6 * len(down)))
        axes.grid(visible=False)
        caption = (
            "Darker is higher." if of.metric.name in design.undirected else "Darker is better. * Could be the best."
        )
        if any(len(cell) > 1 for cell in cells.values()):
            caption += " Other settings are averaged."
        if frozenset((rows, columns)) in interacting:
            caption += " The two interact."
        yield Chart("Settings", f"{of} by {rows} and {columns}", axes.figure, caption)


def _draw_cells(axes: Any, of: Measurand, cells: Sequence[Sequence[Sequence[Estimate]]]) -> None:
    """`cells` holds the estimates at each row and column. Runs that diverged are in no mean, and so in no colour."""
    means = np.array(
        [[fmean([one.mean or 0 for one in with_means(cell)] or [np.nan]) for cell in row] for row in cells]
    )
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


def against_settings(
    points: Sequence[Point],
    of: Measurand,
    caption: str = "",
    curves: Mapping[str, Sequence[Mapping[str, Any]]] | None = None,
    undirected: Container[str] = (),
) -> Iterator[Chart]:
    """A chart for each setting, those of `curves` first. A curve has each level's mean and interval."""
    curves = curves or {}
    for setting in list(dict.fromkeys([*curves, *(name for settings, *_ in points for name in settings)]))[
        :_MOST_SETTINGS
    ]:
        shown = [point for point in points if setting in point[0]]
        if len(levels := list(dict.fromkeys(point[0][setting] for point in shown))) < 2:
            continue
        axes = new_axes(2.8)
        place = _place_levels(axes, levels)
        for settings, _, low, high in shown if len(shown) <= _MOST_WITH_BARS and not curves.get(setting) else ():
            axes.plot([place[settings[setting]]] * 2, [low, high], color=COLOURS[0], alpha=0.3, linewidth=1.2)
        dots = [place[point[0][setting]] for point in shown], [point[1] for point in shown]
        axes.plot(*dots, "o", color=COLOURS[0], markersize=4, alpha=0.7)
        note = "A dot for each candidate."
        if curve := [at for at in curves.get(setting, ()) if at["low"] is not None]:
            xs, (middle, *band) = (
                [place[at["level"]] for at in curve],
                ([at[key] for at in curve] for key in ("mean", "low", "high")),
            )
            axes.plot(xs, middle, color=COLOURS[1], linewidth=1.5)
            axes.fill_between(xs, *band, color=COLOURS[1], alpha=0.15, linewidth=0)
            note += " The line joins each level's mean, and the band its 95% interval."
        elif len(shown) >= 2 * len(levels):
            note += " The line joins each level's mean."
            means = sorted((place[level], fmean(p[1] for p in shown if p[0][setting] == level)) for level in levels)
            axes.plot(*zip(*means, strict=True), color=COLOURS[1], linewidth=1.5)
        axes.set_xlabel(short(setting, 60))
        label_axis(axes.yaxis, of.metric, undirected)
        yield Chart("Settings", f"{of} against {setting}", axes.figure, caption or note)


def _place_levels(axes: Any, levels: Sequence[str]) -> dict[str, float]:
    """The x position of each level: its value if all are numbers, and otherwise its index."""
    numbers = {level: n for level in levels if (n := parse_number(level)) is not None and math.isfinite(n)}
    if len(numbers) < len(levels):
        slanted = {"rotation": 30, "ha": "right"} if sum(map(len, levels)) > 40 else {}
        every = -(-len(levels) // 24)
        axes.set_xticks(range(0, len(levels), every), [short(level, 18) for level in levels[::every]], **slanted)
        return {level: place for place, level in enumerate(levels)}
    if 0 < 8 * min(numbers.values()) <= max(numbers.values()):
        axes.set_xscale("log")
        plain_numbers(axes.xaxis)
        if len(levels) > _MOST_TICKS and 100 * min(numbers.values()) > max(numbers.values()):
            axes.xaxis.get_major_locator().set_params(subs=(1, 2, 5))
    if len(levels) <= _MOST_TICKS:
        axes.set_xticks(list(numbers.values()), [f"{number:g}" for number in numbers.values()])
    return dict(numbers)
