"""What a tracker is told, and what its client must do."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from sweeps.core import InputError, suggest


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker shows as one run: one seed of a candidate, an earlier stage of training, or the summary."""

    key: str
    """Its identity from one `sweeps run` to the next, even if its candidate is renamed."""
    name: str
    group: str
    """The name of its candidate."""
    kind: Literal["train", "evaluate", "summary"]
    settings: dict[str, str | float | bool]
    units: tuple[str, ...] = ()
    """The keys of the units that train it: one, or in a search one for each rung."""


class Row(NamedTuple):
    step: int
    values: dict[str, float]


@dataclass(frozen=True)
class Summary:
    """A sweep's table."""

    columns: list[str]
    rows: list[list[Any]]
    markdown: str
    """The conclusions and the ablation table."""
    values: dict[str, float]
    """Each mean, and the ends of its interval."""


class OpenRun(Protocol):
    id: str

    def log(self, rows: Sequence[Row]) -> None: ...

    def show(self, summary: Summary, step: int) -> None:
        """Show this table in place of an earlier one."""

    def close(self, *, failed: bool) -> None: ...


class Client(Protocol):
    """Making one checks its settings, and contacts no server. Its methods are all called from one thread."""

    def connect(self) -> Sequence[object]:
        """Returns what tells this destination from others, as plain data."""

    def holds(self, run_id: str) -> bool:
        """False if the run is known to have been deleted."""

    def open(self, run: TrackedRun, run_id: str | None, rows_sent: int) -> OpenRun:
        """Go on with the run of this id, or with None begin one."""


def check_arguments(tracker: str, given: Mapping[str, Any], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"callbacks.{tracker} takes no {name}. {suggest(name, known)}")
