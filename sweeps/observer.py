"""What a run tells its user."""

from collections.abc import Mapping, Sequence

from sweeps.store import Failure, Unit
from sweeps.store.live import Outlook


class Observer:
    """Receives a run's progress and messages. This base class ignores them, and `cli.console.Terminal` shows them."""

    def note(self, message: str) -> None: ...

    def warning(self, message: str) -> None: ...

    def debugging(self) -> None:
        """Plug-ins will run in this process, so show their tracebacks, and draw nothing over a debugger's prompt."""

    def planning(self, step: str) -> None:
        """What a plan is at, in case it takes long."""

    def began(self, todo: Sequence[Unit]) -> None: ...

    def step(self, unit: Unit, values: Mapping[str, float]) -> None: ...

    def outlook(self, outlook: Outlook) -> None:
        """Called every few seconds, from another thread."""

    def finished(self, unit: Unit) -> None: ...

    def failed(self, failure: Failure, lost: Sequence[Unit]) -> None:
        """`lost` holds the unit that failed, and all that needed it."""


class Observers(Observer):
    """Tells each of several observers."""

    def __init__(self, *observers: Observer) -> None:
        self._observers = observers

    def note(self, message: str) -> None:
        for observer in self._observers:
            observer.note(message)

    def warning(self, message: str) -> None:
        for observer in self._observers:
            observer.warning(message)

    def debugging(self) -> None:
        for observer in self._observers:
            observer.debugging()

    def planning(self, step: str) -> None:
        for observer in self._observers:
            observer.planning(step)

    def began(self, todo: Sequence[Unit]) -> None:
        for observer in self._observers:
            observer.began(todo)

    def step(self, unit: Unit, values: Mapping[str, float]) -> None:
        for observer in self._observers:
            observer.step(unit, values)

    def outlook(self, outlook: Outlook) -> None:
        for observer in self._observers:
            observer.outlook(outlook)

    def finished(self, unit: Unit) -> None:
        for observer in self._observers:
            observer.finished(unit)

    def failed(self, failure: Failure, lost: Sequence[Unit]) -> None:
        for observer in self._observers:
            observer.failed(failure, lost)
