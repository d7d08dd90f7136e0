"""What a run tells its user."""

from collections.abc import Mapping, Sequence

from sweeps.store import Failure, Unit


class Observer:
    """Is told what happens as it happens. This one ignores it all."""

    def note(self, message: str) -> None: ...

    def warning(self, message: str) -> None: ...

    def began(self, todo: Sequence[Unit]) -> None: ...

    def step(self, unit: Unit, values: Mapping[str, float]) -> None: ...

    def finished(self, unit: Unit) -> None: ...

    def failed(self, failure: Failure, lost: Sequence[Unit]) -> None:
        """`lost` holds the unit that failed, and all that needed it."""
