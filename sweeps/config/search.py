"""The settings of a search, and the space that it samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import Field

from sweeps.config.overrides import MAX_CANDIDATES, Axis, Change, Interval
from sweeps.core import Settings
from sweeps.stats import Constraint

T = TypeVar("T")


class Search(Settings):
    """A hyperparameter search, which samples the grid in place of crossing it."""

    sampler: Literal["optuna", "random"] = "optuna"
    """How points are drawn. `optuna` is the tree-structured Parzen estimator, after a first round at random."""
    trials: Annotated[int, Field(ge=1, le=MAX_CANDIDATES)] = 20
    """The most candidates to try. Each gets the sweep's repeats."""
    time_s: Annotated[float, Field(gt=0)] | None = None
    """The time budget. No round begins once the search's units have run for this long, over all resumes."""
    per_round: Annotated[int, Field(ge=1)] = 6
    """The number of candidates that are suggested together, and can run at once."""
    rungs: Annotated[int, Field(ge=1, le=8)] = 1
    """The number of rungs.

    With more than 1, candidates are compared part-way through training, and the worse are stopped.
    """
    reduction: Annotated[int, Field(ge=2, le=16)] = 3
    """The reduction factor: one candidate in so many goes on from a rung, and trains so many times as long."""
    stopping: Literal["auto", "asha", "halving"] = "auto"
    """The early-stopping rule.

    `asha` compares with all earlier rounds and `halving` within one. `auto` takes ASHA if there are no suites.
    """
    context: str | None = None
    """In a sweep with contexts: the one in which candidates are chosen. Default: the first gate's, or the first."""
    constraints: dict[str, Constraint] = Field(default_factory=dict)
    """Limits by metric. A candidate that misses one ranks below all that miss none."""


@dataclass(frozen=True)
class Space(Generic[T]):
    axes: Sequence[Axis]
    build: Callable[[Sequence[Change]], T]
    """Builds a point from one value of each axis."""

    def at(self, point: Mapping[str, float]) -> T:
        return self.build([_value_at(axis, point[axis[0].path]) for axis in self.axes])

    def of(self, name: str, overrides: Mapping[str, Any]) -> T:
        """The point that gave the candidate with this name and these overrides."""

        def value_on(axis: Axis) -> Change:
            if axis[0].key == "candidates":
                beginnings = [change for change in axis if f"{name},".startswith(f"{change.value},")]
                return max(beginnings, key=lambda change: len(change.value))  # a name may hold a comma
            return Change(axis[0].key, overrides[axis[0].path])

        return self.build(list(map(value_on, self.axes)))


def _value_at(axis: Axis, coordinate: float) -> Change:
    return Change(axis[0].key, coordinate) if isinstance(axis, Interval) else axis[int(coordinate)]
