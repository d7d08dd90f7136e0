"""What workers tell the scheduler."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from sweeps.store import Attempt, Manifest


@dataclass(frozen=True)
class Logged:
    key: str
    values: Mapping[str, float]
    at: float = field(default_factory=time.monotonic)
    """When it was logged, by the worker's own clock."""


@dataclass(frozen=True)
class Finished:
    key: str
    attempt: Attempt
    manifest: Manifest
    rival: Attempt | None = None
    """Another run's attempt at the same unit, which came first and so is the one that counts."""


@dataclass(frozen=True)
class Failed:
    key: str
    message: str
    traceback: str = ""
    process_died: bool = False
    """Whether the worker died. The unit itself may be fine, so it is retried."""
    damaged_input: Attempt | None = None
    stops_run: bool = False
    most_retries: int | None = None
    """A lower limit than `cluster.retries`, for a failure that may well recur."""
    lacks_memory: bool = False
    """Whether its device had too little free memory, as it has while another process holds some."""
    needs_new_process: bool = False
    """Whether an engine only could not change its weights where it ran. `message` is empty unless it met an error."""

    def retries_within(self, retries: int) -> int:
        return retries if self.most_retries is None else min(self.most_retries, retries)


Event = Logged | Finished | Failed
