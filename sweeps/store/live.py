"""Which drivers are at work in a folder, and what each run is doing right now.

A heartbeat is no lock: attempts never collide, so no run waits for another.
"""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import psutil
from pydantic import TypeAdapter, ValidationError

from sweeps.core import InputError
from sweeps.primitives.runtime import every
from sweeps.store.folder import Folder, unique_name
from sweeps.store.runs import Run

FRESH_S = 60
_BEAT_S = 10
_DRIVERS = "drivers"
_FILE = "live.json"


@dataclass(frozen=True)
class RunningUnit:
    worker: str
    unit: str
    seconds: float
    """The time since it began."""
    silent_s: float
    """The time since it began or last logged a step."""
    step: float | None = None
    steps: float | None = None
    loss: float | None = None
    tokens_per_s: float | None = None
    """The tokens that a training run reads, or that the unit's engine has generated while it was at work."""


@dataclass(frozen=True)
class Outlook:
    """The work that is under way, and the work that is left."""

    running: list[RunningUnit] = field(default_factory=list)
    device_hours: float = 0.0
    """What this run has spent so far."""
    left_s: float | None = None
    """The time until it ends, counting the units that have a timing to go by. None if none has."""
    untimed: int = 0
    """The number of units that `left_s` leaves out."""


@dataclass(frozen=True)
class Live:
    state: Literal["running", "ended", "stopped", "died"]
    """A run that is `stopped` was interrupted, or spent its budget. One that `died` could not say so."""
    host: str
    pid: int
    started_at: float
    written_at: float
    outlook: Outlook

    def write(self, run: Run) -> None:
        run.write(_FILE, _LIVE.dump_json(self, indent=2))


_LIVE = TypeAdapter(Live)


def read_live(run: Run) -> Live | None:
    """The run's state. None if it has kept none."""
    try:
        live = _LIVE.validate_json(run.folder.read(f"{run.path}/{_FILE}"))
    except (FileNotFoundError, ValidationError):
        return None
    if live.state == "running" and not is_alive(live.written_at, live.host, live.pid):
        return replace(live, state="died", outlook=replace(live.outlook, left_s=None))
    return live


@contextlib.contextmanager
def heartbeat(folder: Folder, on_beat: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Show that this process is at work. `on_beat` is called with each beat, and once more at the end."""
    path = f"{_DRIVERS}/{unique_name()}.txt"

    def beat() -> None:
        with contextlib.suppress(OSError):  # a full disk is reported by the units
            folder.write(path, f"{time.time():.0f} {socket.gethostname()} {os.getpid()}\n")
            on_beat()

    beat()
    try:
        with every(_BEAT_S, beat, "heartbeat"):
            yield
    finally:
        with contextlib.suppress(OSError, InputError):
            folder.delete(path)
            on_beat()


def live_drivers(folder: Folder) -> list[str]:
    """The runs with a fresh heartbeat, each as `process PID on HOST`."""
    drivers = []
    for name in folder.names(_DRIVERS):
        with contextlib.suppress(FileNotFoundError, InputError, ValueError):
            at, host, pid = folder.read(f"{_DRIVERS}/{name}").decode().split()
            if is_alive(int(at), host, int(pid)):
                drivers.append(f"process {pid} on {host}")
    return drivers


def is_alive(heard_at: float, host: str, pid: int) -> bool:
    """Whether a driver that last wrote at this time is still at work. One on this machine is looked up, too."""
    try:
        is_gone = host == socket.gethostname() and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    return time.time() - heard_at < FRESH_S and not is_gone
