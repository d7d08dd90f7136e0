"""The grid that candidates' settings form, and the cells of it that are alike in all but some settings."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from sweeps.primitives.names import is_learning_rate
from sweeps.stats.scores.columns import natural_order

_UNSET = "default"
Levels = tuple[str, ...]


@dataclass(frozen=True)
class Grid:
    cells: Mapping[str, Mapping[str, str]]
    """Each candidate's level of every setting."""

    @classmethod
    def of(cls, settings: Mapping[str, Mapping[str, str]]) -> Self:
        """The grid of the candidates that have settings."""
        given = {name: levels for name, levels in settings.items() if levels}
        swept = _swept_settings(given)
        spellings: dict[tuple[str, object], str] = {}

        def level_of(key: str, text: str) -> str:
            """One number is one level, whether it is spelled `1e-3` or `0.001`."""
            kind, value, _ = natural_order(text)
            return spellings.setdefault((key, value if kind == 1 else text), text)

        cells = {}
        for name, levels in given.items():
            cells[name] = {key: level_of(key, levels.get(key, _UNSET)) for key in swept}
        return cls(cells)

    def only(self, names: Iterable[str]) -> Self:
        return type(self)({name: self.cells[name] for name in names if name in self.cells})

    @cached_property
    def levels(self) -> dict[str, list[str]]:
        """The levels of each setting in which the cells differ, in the order of the candidates."""
        seen: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for cell in self.cells.values():
            for setting, level in cell.items():
                seen[setting][level] = None
        return {setting: list(levels) for setting, levels in seen.items() if len(levels) > 1}

    @cached_property
    def numbers(self) -> dict[str, dict[str, float]]:
        """For each setting whose levels are all numbers: the value of each level, in rising order."""
        numbers = {}
        for setting, levels in self.levels.items():
            keys = sorted(map(natural_order, levels))
            if all(kind == 1 and math.isfinite(value) for kind, value, _ in keys):
                numbers[setting] = {level: value for _, value, level in keys}
        return numbers

    @cached_property
    def learning_rates(self) -> dict[str, float]:
        """Each cell's learning rate. Empty if that is not swept."""
        for setting, values in self.numbers.items():
            if is_learning_rate(setting):
                return {name: values[cell[setting]] for name, cell in self.cells.items()}
        return {}

    def matched(self, settings: Sequence[str]) -> list[dict[Levels, str]]:
        """The groups of cells that are alike in all else, each cell under its levels of these settings.

        Comparing only within them, a grid with holes cannot pass one setting's effect off as another's.
        """
        groups: defaultdict[Levels, dict[Levels, str]] = defaultdict(dict)
        for name, cell in self.cells.items():
            others = tuple(level for setting, level in cell.items() if setting not in settings)
            groups[others].setdefault(tuple(cell[setting] for setting in settings), name)
        return list(groups.values())


def _swept_settings(settings: Mapping[str, Mapping[str, str]]) -> list[str]:
    """The settings in which candidates differ, less any that differs for every candidate, such as a path.

    Such a setting would leave no two candidates alike in all else. It counts if there is no other kind, or if it
    is a number in the candidates' names, as a random search's are.
    """
    keys = dict.fromkeys(key for levels in settings.values() for key in levels)
    counts = {key: len({levels.get(key) for levels in settings.values()}) for key in keys}
    swept = [key for key in keys if counts[key] > 1]
    repeated = [key for key in swept if counts[key] < len(settings)]
    if not repeated:
        return swept
    name, levels = next(iter(settings.items()))
    drawn = [key for key in swept if f"{key.rpartition('.')[2]}=" in name and natural_order(levels.get(key))[0] == 1]
    return [key for key in swept if key in repeated or key in drawn]
