"""Keeping an exception with the item that caused it, and stopping when items fail one after another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from sweeps.core import (
    Adapter,
    Decoding,
    LogProbability,
    Reply,
    Request,
    RunningEngine,
    RunStoppedError,
    ScoringEngine,
    TokenSequence,
    UnitError,
    first_line,
)
from sweeps.jobs.failures import is_fault_of_unit
from sweeps.primitives.errors import MOST_FAILURES_IN_A_ROW
from sweeps.primitives.runtime import PROGRESS
from sweeps.primitives.secrets import redacted_message
from sweeps.primitives.text import clipped

T = TypeVar("T")


class BadValueError(UnitError):
    """A plug-in gave a score that its metric does not admit."""


@dataclass(frozen=True)
class Fault:
    reason: str


class ItemFaults:
    """Runs a plug-in on the items of one block, one at a time."""

    def __init__(self, who: str, block_size: int) -> None:
        self._who = who
        self._block_size = block_size
        self._in_a_row = 0

    def attempt(self, work: Callable[[], T]) -> T | Fault:
        """The result for one item, or its fault. Raises if the fault cannot be the item's own."""
        PROGRESS.notice()
        try:
            result = work()
        except Exception as error:
            if is_fault_of_unit(error) and not isinstance(error, BadValueError):
                raise
            self._in_a_row += 1
            if self._in_a_row == self._block_size > 1:
                raise
            gist = f"{self._who} raised {type(error).__name__}: {first_line(error)}"
            reason = redacted_message(str(error) if isinstance(error, BadValueError) else gist).rstrip(".")
            if self._in_a_row >= MOST_FAILURES_IN_A_ROW:
                raise RunStoppedError(f"{self._in_a_row} items in a row failed. The last: {reason}.") from error
            return Fault(clipped(reason, 300))
        self._in_a_row = 0
        return result


class RememberingEngine:
    """An engine that answers a repeated request from memory, so that grading a block item by item costs no more."""

    def __init__(self, engine: RunningEngine) -> None:
        self._engine = engine
        self._replies: dict[str, Reply] = {}
        self.replays = False
        """Whether to answer from memory. Until then a judge that repeats a request means to ask again."""

    def generate(self, requests: Sequence[Request], decoding: Decoding, adapter: Adapter | None = None) -> list[Reply]:
        names = [repr((request, decoding, adapter)) for request in requests]
        known = {
            place: self._replies.pop(name) for place, name in enumerate(names) if self.replays and name in self._replies
        }
        places = [place for place in range(len(requests)) if place not in known]
        replies = self._engine.generate([requests[place] for place in places], decoding, adapter) if places else []
        for place, reply in zip(places, replies, strict=True):
            known[place] = reply
            if not self.replays:
                self._replies[names[place]] = reply
        return [known[place] for place in range(len(requests))]

    def log_probabilities(
        self, sequences: Sequence[TokenSequence], adapter: Adapter | None = None
    ) -> list[LogProbability]:
        return cast(ScoringEngine, self._engine).log_probabilities(sequences, adapter)

    def close(self) -> None:
        self._engine.close()
