"""What a search has suggested, and how it chose.

searches/KEY/NUMBER-TIME+DIGEST.json
"""

import json
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from sweeps.core import Metric
from sweeps.primitives.hashing import short_digest
from sweeps.store.folder import Folder, LinkError, unique_name

CHOOSING = "choosing"
"""The purpose of the slots of rounds that are over."""
Point = dict[str, float]
"""By config key: a number from an interval, or the place of a choice in its list."""
_POINT = TypeAdapter(dict[str, Any])


class Suggestions:
    """The points of one round of a search. They are stored, so that another version of Optuna resumes with the same."""

    def __init__(self, folder: Folder, key: str) -> None:
        """`key` holds all that the sampler was told. If a point is damaged, there are none, and it is asked again."""
        self._folder = folder
        self._path = f"searches/{key}"
        first = {name[:5]: name for name in reversed(folder.names(self._path)) if name.endswith(".json")}
        try:
            self.points = [self._read(name) for _, name in sorted(first.items())]
        except (ValueError, FileNotFoundError, LinkError):
            self.points = []
        self._is_saved = True

    def replace(self, points: list[Point]) -> None:
        self._is_saved = points == self.points
        self.points = points

    def save(self) -> None:
        if not self._is_saved:
            self._folder.delete(self._path)
            for number, point in enumerate(self.points):
                self._folder.write(
                    f"{self._path}/{number:05}-{unique_name()}+{short_digest(point)}.json", json.dumps(point)
                )
        self._is_saved = True

    def _read(self, name: str) -> Point:
        point = _POINT.validate_json(self._folder.read(f"{self._path}/{name}"))
        if "+" in name and not name.endswith(f"+{short_digest(point)}.json"):
            raise ValueError(name)
        return point


@dataclass(frozen=True)
class Contender:
    name: str
    overrides: dict[str, Any]
    value: float | None
    """The objective on the dev items, when it was last measured."""
    seeds: int
    trained_share: float
    outcome: str


@dataclass(frozen=True)
class Selection:
    winner: str | None
    summary: str
    """How the winner was chosen, in a sentence."""
    objective: Metric
    contenders: list[Contender]
    """The candidates that were tried, the best first."""
    constraints: dict[str, dict[str, Any]] = field(default_factory=dict)
    lacking: list[str] = field(default_factory=list)
