"""Where a grid's optimum lies. All of it is read off the cells that could be the best, so it agrees with the table."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import scipy

from sweeps.stats.analysis.comparisons import lead_of
from sweeps.stats.entries import Estimate, Influential, Measurand, Ridge, Tuned, best_of
from sweeps.stats.inference.intervals import ALPHA
from sweeps.stats.inference.quantities import Quantity
from sweeps.stats.inference.winners_curse import Expectation
from sweeps.stats.panel import Panel
from sweeps.stats.scores.grid import Grid, is_learning_rate

_LEVELS_TO_ADD = 2
_BELOW_ONE = re.compile(r"dropout|beta[_ ]?[12]|momentum|share|ratio|fraction|prob|top_p|smoothing", re.I)
_LEAST_RIDGE_CORRELATION = 0.5
_MOST_TUNED_LEVELS = 12


def with_optimum(setting: Influential, grid: Grid, estimates: Mapping[str, Estimate]) -> Influential:
    """A numeric setting with the range of its optimum. `grid` has every cell, also those that diverged."""
    name = setting.setting
    starred = [estimates[cell] for cell in grid.cells if estimates[cell].near_best]
    if name not in grid.numbers or not starred:
        return setting
    levels = list(grid.numbers[name])
    values = list(grid.numbers[name].values())
    top = best_of(starred)
    places = {estimate.candidate: levels.index(grid.cells[estimate.candidate][name]) for estimate in starred}
    edge = _edge(name, top, starred, places, values, is_decided=setting.decided)

    def has_diverged(place: int) -> bool:
        return all(estimates[cell].diverged for cell, own in grid.cells.items() if own[name] == levels[place])

    # A valley can be lopsided, so its floor may lie anywhere between the best cell's neighbours.
    neighbours = [places[top.candidate] + step for step in (-1, 1)]
    sound = [place for place in neighbours if 0 <= place < len(levels) and not has_diverged(place)]
    first = min([*places.values(), *sound])
    last = max([*places.values(), *sound])
    diverges_at = values[last + 1] if last + 1 < len(levels) and has_diverged(last + 1) else None
    return replace(
        setting,
        best_level=levels[places[top.candidate]],
        best_range=[_plain(values[first]), _plain(values[last])],
        at_edge=edge,
        extend_to=_beyond(name, values[::-1] if edge == "high" else values) if edge else [],
        diverges_at=diverges_at,
        ridge=_ridge(name, grid, starred),
    )


def tuned_levels(panel: Panel, of: Measurand, estimates: Mapping[str, Estimate]) -> Iterator[Tuned]:
    """Each level of a setting at its own best values of the others, if one of those is a number to be tuned.

    A level is worse than the best if none of its cells could be the best.
    """
    whole = {name: one for name, one in estimates.items() if one.has_all_runs}
    grid = panel.design.grid.only(whole)
    for setting, levels in grid.levels.items():
        if is_learning_rate(setting) or len(levels) > _MOST_TUNED_LEVELS or not grid.numbers.keys() - {setting}:
            continue
        cells = defaultdict(list)
        for name in sorted(grid.cells, key=lambda name: -of.metric.sign * (whole[name].mean or 0)):
            cells[grid.cells[name][setting]].append(name)
        expected = {
            level: Expectation.of([value for name in names if (value := panel.quantity(of, name))], of.metric.sign)
            for level, names in cells.items()
        }
        best = next(iter(cells))
        for level in levels:
            own = expected[level]
            tuned = Tuned(of, setting, level, cells[level][0], own.value, own.low, own.high, best)
            if level != best and (lead := lead_of(panel, of, cells[best][0], cells[level][0])):
                is_behind = whole[cells[best][0]].near_best and not any(whole[name].near_best for name in cells[level])
                tuned = _against_the_best(tuned, lead, own.luck, expected[best].luck, is_behind=is_behind)
            yield tuned


def _against_the_best(tuned: Tuned, lead: Quantity, own_luck: float, best_s_luck: float, *, is_behind: bool) -> Tuned:
    """`lead` is that of the best cell of all over this level's. Each side's luck may be real, or none."""
    sign = tuned.of.metric.sign
    tuned = replace(tuned, diff=-sign * (lead.value - best_s_luck + own_luck), verdict="cannot tell")
    if not lead.is_known:
        return tuned
    least_lead = lead.end(-1) - best_s_luck
    low, high = sorted([-sign * least_lead, -sign * (lead.end(1) + own_luck)])
    return replace(
        tuned, diff_low=low, diff_high=high, verdict="worse" if is_behind and least_lead > 0 else "cannot tell"
    )


def _edge(
    setting: str,
    top: Estimate,
    starred: Sequence[Estimate],
    places: Mapping[str, int],
    values: Sequence[float],
    *,
    is_decided: bool,
) -> Literal["low", "high"] | None:
    """The end of the grid at which a cell is about as good as the best, unless the setting makes no difference."""
    sides: dict[int, Literal["low", "high"]] = {0: "low", len(values) - 1: "high"}
    at_an_end = [estimate for estimate in starred if places[estimate.candidate] in sides]
    if not at_an_end or (sides.keys() <= set(places.values()) and not is_decided):
        return None
    outermost = best_of(at_an_end)
    side = sides[places[outermost.candidate]]
    is_level = abs((outermost.mean or 0) - (top.mean or 0)) <= (top.se or 0) / 2
    can_extend = _beyond(setting, values[::-1] if side == "high" else values)
    return side if is_level and can_extend else None


def _beyond(setting: str, values: Sequence[float]) -> list[float]:
    """The levels that would come before the first, at the grid's own spacing. None reaches zero, or a share's 1."""
    edge, inner = values[:2]
    steps = np.diff(values)
    is_linear = min(edge, inner) <= 0 or (len(values) > 2 and np.allclose(steps, steps[0]))
    counts = range(1, _LEVELS_TO_ADD + 1)
    levels = [edge + (edge - inner) * count if is_linear else edge * (edge / inner) ** count for count in counts]
    if all(value.is_integer() for value in values):
        levels = [float(round(level)) for level in levels]
    else:
        levels = [float(f"{level:.{6 if is_linear else 2}g}") for level in levels]
    least = -math.inf if min(values) < 0 else 0
    most = 1 if _BELOW_ONE.search(setting) and max(values) <= 1 else math.inf
    return [_plain(level) for level in dict.fromkeys(levels) if least < level < most and level not in values]


def _plain(value: float) -> float:
    return int(value) if value.is_integer() else value


def _ridge(setting: str, grid: Grid, starred: Sequence[Estimate]) -> Ridge | None:
    """The other numeric setting with which this one rises or falls, among the cells that could be the best."""

    def ranks(name: str) -> np.ndarray:
        order = {level: place for place, level in enumerate(grid.numbers[name])}
        return np.array([order[grid.cells[estimate.candidate][name]] for estimate in starred], float)

    own = ranks(setting)
    df = len(starred) - 2
    for other in grid.numbers:
        if other == setting or df < 1 or not (own.std() and ranks(other).std()):
            continue
        correlation = float(np.corrcoef(own, ranks(other))[0, 1])
        p = scipy.special.betainc(df / 2, 0.5, max(1 - correlation**2, 0))
        best_levels = {}
        for level in grid.numbers[other]:
            if here := [estimate for estimate in starred if grid.cells[estimate.candidate][other] == level]:
                best_levels[level] = grid.cells[best_of(here).candidate][setting]
        first, *_, last = (grid.numbers[setting][level] for level in best_levels.values())
        if abs(correlation) >= _LEAST_RIDGE_CORRELATION and p < ALPHA and correlation * (last - first) > 0:
            return Ridge(other, best_levels)
    return None
