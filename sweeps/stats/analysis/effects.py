"""What mattered in a grid: each setting's main effects, and the interactions of two settings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product
from statistics import fmean
from typing import Any

import numpy as np

from sweeps.stats.analysis.optimum import with_optimum
from sweeps.stats.entries import Effect, Estimate, Interaction, Measurand, SettingImportance, best_of
from sweeps.stats.inference.intervals import ALPHA
from sweeps.stats.inference.quantities import Quantity, mean_of
from sweeps.stats.inference.significance import Family, level_of_look
from sweeps.stats.panel import NoCommonItemsError, Panel
from sweeps.stats.scores.columns import Floats

_MOST_INTERACTIONS = 200
Cells = tuple[str, ...]


@dataclass(frozen=True)
class Contrast:
    """One level against another, of one setting or of two, in each group of cells that are alike in all else."""

    settings: tuple[str, ...]
    level: tuple[str, ...]
    against: tuple[str, ...]
    groups: list[Cells]
    values: Floats
    """Groups × cells: each cell's mean."""
    mean: Quantity


def _simple_effects(interaction: Contrast) -> list[float]:
    both, only_first, only_second, neither = interaction.values.mean(0).tolist()
    return [only_second - neither, both - only_first]


class GridAnalysis:
    def __init__(self, panel: Panel, of: Measurand, estimates: Mapping[str, Estimate]) -> None:
        self._panel = panel
        self._of = of
        self._estimates = estimates
        # A cell that lost runs would speak for its levels by its survivors alone.
        whole = (name for name, estimate in estimates.items() if estimate.has_all_runs)
        self._grid = panel.design.grid.only(whole)

    @cached_property
    def effects(self) -> list[Effect]:
        """Each level of a setting against its first."""
        contrasts = [contrast for setting in self._grid.levels for contrast in self._contrasts(setting)]
        return [
            Effect(
                **fields,
                setting=contrast.settings[0],
                level=contrast.level[0],
                against=contrast.against[0],
                pairs=len(contrast.groups),
                reversed_by=self._reversals(contrast, fields["verdict"] != "cannot tell"),
            )
            for fields, contrast in zip(self._tested(contrasts), contrasts, strict=True)
        ]

    @cached_property
    def interactions(self) -> list[Interaction]:
        levels = self._grid.levels
        pairs = [(a, b) for a, b in combinations(levels, 2) if len(levels[a]) * len(levels[b]) <= _MOST_INTERACTIONS]
        contrasts = [contrast for pair in pairs for contrast in self._contrasts(*pair)]
        contrasts = list(filter(self._has_seed_noise, contrasts))
        return [
            Interaction(
                **fields,
                settings=[*contrast.settings],
                level=[*contrast.level],
                against=[*contrast.against],
                pairs=len(contrast.groups),
                effects=_simple_effects(contrast),
            )
            for fields, contrast in zip(self._tested(contrasts), contrasts, strict=True)
        ]

    @property
    def mattered(self) -> list[SettingImportance]:
        """The settings, by the spread of their levels' effects."""
        paired = dict.fromkeys(effect.setting for effect in self.effects)
        settings = [self._by_effects(setting) for setting in paired]
        settings += [self._by_thirds(setting) for setting in self._grid.numbers if setting not in paired]
        every_cell = self._panel.design.grid.only(self._estimates)
        settings = [with_optimum(setting, every_cell, self._estimates) for setting in settings]
        return sorted(settings, key=lambda setting: -setting.spread)

    def _by_effects(self, setting: str) -> SettingImportance:
        """An effect that another setting reverses counts by its larger side."""
        effects = [effect for effect in self.effects if effect.setting == setting]
        gains = {effects[0].against: 0.0} | {effect.level: self._of.metric.sign * effect.diff for effect in effects}
        spread = max(gains.values()) - min(gains.values())
        for effect in effects:
            for by_level in effect.reversed_by.values():
                spread = max(spread, *map(abs, by_level.values()))
        interactions = [interaction for interaction in self.interactions if setting in interaction.settings]
        decided = any(test.verdict != "cannot tell" for test in (*effects, *interactions))
        starred_levels = {cell[setting] for name, cell in self._grid.cells.items() if self._estimates[name].near_best}
        best = max(gains, key=lambda level: (level in starred_levels, gains[level]))
        return SettingImportance(self._of, setting, spread, best, decided, self._curve(setting))

    def _by_thirds(self, setting: str) -> SettingImportance:
        """A number whose levels are in no matched pair, as in a random search, by the thirds of its range."""
        values = self._grid.numbers[setting]
        ordered = sorted(self._grid.cells, key=lambda name: values[self._grid.cells[name][setting]])
        thirds = [[self._estimates[name] for name in part] for part in np.array_split(ordered, 3) if len(part)]
        means = [fmean(estimate.mean or 0 for estimate in third) for third in thirds]
        stars = sum(self._estimates[name].near_best for name in ordered)
        has_star = [any(estimate.near_best for estimate in third) for third in thirds]
        best = best_of(self._estimates[name] for name in ordered).candidate
        decided = not all(has_star) and 3 * (2 / 3) ** stars < ALPHA  # chance seldom keeps so many out of one third
        return SettingImportance(
            self._of, setting, max(means) - min(means), self._grid.cells[best][setting], decided, []
        )

    def _tested(self, contrasts: Sequence[Contrast]) -> list[dict[str, Any]]:
        """A contrast between checkpoints says nothing of a setting, so it gets no interval and no verdict."""
        values = [
            contrast.mean if self._has_seed_noise(contrast) else Quantity.constant(contrast.mean.value)
            for contrast in contrasts
        ]
        family = Family.of(values, level_of_look(self._panel.question.earlier_looks))
        return [family.fields(place, self._of) for place in range(len(values))]

    def _has_seed_noise(self, contrast: Contrast) -> bool:
        """Whether its seed noise is known, or there is none: in a model as it is, or between uses of one checkpoint."""
        design = self._panel.design
        lone = contrast.mean.without_seed_noise - design.untrained
        return all(len({design.run_of(name) for name in group}) == 1 for group in contrast.groups if lone & set(group))

    def _contrasts(self, *settings: str) -> Iterator[Contrast]:
        matched = self._grid.matched(settings)
        against = tuple(self._grid.levels[setting][0] for setting in settings)
        signs = (1, -1) if len(settings) == 1 else (1, -1, -1, 1)
        for level in product(*(self._grid.levels[setting][1:] for setting in settings)):
            corners = list(product(*zip(level, against, strict=True)))
            complete = [cells for cells in matched if all(corner in cells for corner in corners)]
            groups = [tuple(cells[corner] for corner in corners) for cells in complete]
            if values := self._values([name for group in groups for name in group]):
                signed = zip(signs * len(groups), values, strict=True)
                means = np.reshape([value.value for value in values], (len(groups), -1))
                mean = Quantity.sum((sign / len(groups), value) for sign, value in signed)
                yield Contrast(settings, level, against, groups, means, mean)

    def _values(self, names: Sequence[str]) -> list[Quantity] | None:
        with suppress(NoCommonItemsError):
            return self._panel.quantities(self._of, names) if names else None
        return None

    def _reversals(self, effect: Contrast, is_decided: bool) -> dict[str, dict[str, float]]:
        """The effect at each level of another setting, where its sign changes and the two interact.

        To qualify a verdict, the interaction's own p-value will do. Otherwise it takes the adjusted one.
        """
        [setting] = effect.settings
        [level] = effect.level
        reversals = {}
        for interaction in self.interactions:
            levels = dict(zip(interaction.settings, interaction.level, strict=True))
            p = interaction.p if is_decided else interaction.p_adjusted
            if levels.get(setting) != level or p is None or p >= ALPHA:
                continue
            [other] = levels.keys() - {setting}
            simple_effects = self._at_each_level(effect, other)
            if min(simple_effects.values()) < 0 < max(simple_effects.values()):
                reversals[other] = simple_effects
        return reversals

    def _at_each_level(self, effect: Contrast, other: str) -> dict[str, float]:
        """A setting's effect at each level of another."""
        differences = defaultdict(list)
        for group, (changed, unchanged) in zip(effect.groups, effect.values.tolist(), strict=True):
            differences[self._grid.cells[group[0]][other]].append(changed - unchanged)
        return {level: fmean(values) for level, values in differences.items()}

    def _curve(self, setting: str) -> list[dict[str, Any]]:
        levels = list(self._grid.numbers.get(setting, ()))
        complete = [cells for cells in self._grid.matched([setting]) if len(cells) == len(levels)]
        curve = []
        for level in levels:
            values = self._values([cells[level,] for cells in complete])
            if not values:
                return []
            mean = mean_of(values)
            if mean.bounds != self._of.metric.bounds:
                mean = replace(mean, bounds=self._of.metric.bounds)
            low, high = mean.interval
            curve.append({"level": level, "mean": mean.value, "low": low, "high": high})
        return curve
