"""What workers tell the scheduler, and what the scheduler tells the user."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sweeps.store import Attempt, Failure, Unit


@dataclass(frozen=True)
class Step:
    key: str
    values: Mapping[str, float]


@dataclass(frozen=True)
class Finished:
    key: str
    attempt: Attempt


@dataclass(frozen=True)
class Failed:
    key: str
    message: str
    traceback: str = ""
    process_died: bool = False
    """The unit itself may be sound, so another try is worth it."""
    damaged_input: Attempt | None = None


Event = Step | Finished | Failed


class Observer:
    """Is told what happens as it happens. This one ignores it all."""

    def note(self, message: str) -> None: ...

    def warning(self, message: str) -> None: ...

    def began(self, todo: Sequence[Unit]) -> None: ...

    def step(self, unit: Unit, values: Mapping[str, float]) -> None: ...

    def finished(self, unit: Unit) -> None: ...

    def failed(self, failure: Failure, lost: Sequence[Unit]) -> None:
        """`lost` holds the unit that failed, and all that needed it."""
