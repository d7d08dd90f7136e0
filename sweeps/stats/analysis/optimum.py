"""Where a grid's optimum lies. All of it is read off the cells that could be the best, so it agrees with the table."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import scipy

from sweeps.primitives.names import is_learning_rate
from sweeps.stats.analysis.comparisons import lead_of
from sweeps.stats.entries import Estimate, Measurand, Ridge, SettingImportance, TunedLevel, best_of
from sweeps.stats.inference.intervals import ALPHA
from sweeps.stats.inference.quantities import Quantity
from sweeps.stats.inference.winners_curse import Expectation
from sweeps.stats.panel import Panel
from sweeps.stats.scores.grid import Grid

_LEVELS_TO_ADD = 2
_BELOW_ONE = re.compile(r"dropout|beta[_ ]?[12]|momentum|share|ratio|fraction|prob|top_p|smoothing", re.I)
_LEAST_RIDGE_CORRELATION = 0.5
_MOST_TUNED_LEVELS = 12


def with_optimum(setting: SettingImportance, grid: Grid, estimates: Mapping[str, Estimate]) -> SettingImportance:
    """A numeric setting with the range of its optimum. `grid` has every cell, also those that diverged."""
    name = setting.setting
    starred = [estimates[cell] for cell in grid.cells if estimates[cell].near_best]
    if name not in grid.numbers or not starred:
        return setting
    levels = list(grid.numbers[name])
    values = list(grid.numbers[name].values())
    top = best_of(starred)
    level_places = {level: place for place, level in enumerate(levels)}
    places = {estimate.candidate: level_places[grid.cells[estimate.candidate][name]] for estimate in starred}
    edge = _edge(name, top, starred, places, values, is_decided=setting.decided)

    def has_diverged(place: int) -> bool:
        return all(estimates[cell].diverged for cell in grid.cells if grid.cells[cell][name] == levels[place])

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
        extend_to=_beyond(name, values, edge) if edge else [],
        diverges_at=diverges_at,
        ridge=_ridge(name, grid, starred),
    )


def tuned_levels(panel: Panel, of: Measurand, estimates: Mapping[str, Estimate]) -> Iterator[TunedLevel]:
    """Each level of a setting at its own best values of the others, if one of those is a number to be tuned.

    A level is worse than the best if none of its cells could be the best.
    """
    grid = panel.design.grid.only(name for name, estimate in estimates.items() if estimate.has_all_runs)
    for setting, levels in grid.levels.items():
        has_number_to_tune = grid.numbers.keys() - {setting}
        if is_learning_rate(setting) or len(levels) > _MOST_TUNED_LEVELS or not has_number_to_tune:
            continue
        best_first = defaultdict(list)
        for name in sorted(grid.cells, key=lambda name: -estimates[name].gain):
            best_first[grid.cells[name][setting]].append(name)
        expected = {}
        for level, names in best_first.items():
            values = [panel.quantity(of, name) for name in names]
            expected[level] = Expectation.of(list(filter(None, values)), of.metric.sign)
        best_level = next(iter(best_first))
        best_cell = best_first[best_level][0]
        for level in levels:
            cell = best_first[level][0]
            at_level = expected[level]
            tuned = TunedLevel(of, setting, level, cell, at_level.value, at_level.low, at_level.high, best_level)
            if level != best_level and (lead := lead_of(panel, of, best_cell, cell)):
                has_star = any(estimates[name].near_best for name in best_first[level])
                is_behind = estimates[best_cell].near_best and not has_star
                tuned = _against_the_best(tuned, lead, at_level, expected[best_level], is_behind=is_behind)
            yield tuned


def _against_the_best(
    tuned: TunedLevel, lead: Quantity, at_level: Expectation, at_best: Expectation, *, is_behind: bool
) -> TunedLevel:
    """`lead` is that of the best cell of all over this level's. Each side's selection bias may be real, or none."""
    sign = tuned.of.metric.sign
    debiased_lead = lead.value - at_best.selection_bias + at_level.selection_bias
    tuned = replace(tuned, diff=-sign * debiased_lead, verdict="cannot tell")
    if not lead.is_known:
        return tuned
    least_lead = lead.end(-1) - at_best.selection_bias
    most_lead = lead.end(1) + at_level.selection_bias
    low, high = sorted([-sign * least_lead, -sign * most_lead])
    tuned = replace(tuned, diff_low=low, diff_high=high)
    return replace(tuned, verdict="worse") if is_behind and least_lead > 0 else tuned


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
    can_extend = _beyond(setting, values, side)
    return side if is_level and can_extend else None


def _beyond(setting: str, values: Sequence[float], side: Literal["low", "high"]) -> list[float]:
    """The next levels on one side, at the grid's own spacing. None reaches zero, or a share's 1."""
    if side == "high":
        values = values[::-1]
    edge, inner = values[:2]
    steps = np.diff(values)
    is_linear = min(edge, inner) <= 0 or (len(values) > 2 and np.allclose(steps, steps[0]))
    counts = range(1, _LEVELS_TO_ADD + 1)
    levels = [edge + (edge - inner) * count if is_linear else edge * (edge / inner) ** count for count in counts]
    if all(value.is_integer() for value in values):
        levels = [float(round(level)) for level in levels]
    else:
        digits = 6 if is_linear else 2
        levels = [float(f"{level:.{digits}g}") for level in levels]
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

    setting_ranks = ranks(setting)
    df = len(starred) - 2
    for other in grid.numbers:
        if other == setting or df < 1 or not (setting_ranks.std() and ranks(other).std()):
            continue
        correlation = float(np.corrcoef(setting_ranks, ranks(other))[0, 1])
        p = scipy.special.betainc(df / 2, 0.5, max(1 - correlation**2, 0))
        best_levels = {}
        for level in grid.numbers[other]:
            if here := [estimate for estimate in starred if grid.cells[estimate.candidate][other] == level]:
                best_levels[level] = grid.cells[best_of(here).candidate][setting]
        first, *_, last = (grid.numbers[setting][level] for level in best_levels.values())
        if abs(correlation) >= _LEAST_RIDGE_CORRELATION and p < ALPHA and correlation * (last - first) > 0:
            return Ridge(other, best_levels)
    return None
