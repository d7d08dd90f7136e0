"""Which drivers are at work in a folder. This is no lock: attempts never collide, so no run waits for another."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Iterator

import psutil

from sweeps.core import InputError
from sweeps.primitives.runtime import every
from sweeps.store.folder import Folder, unique_name

_DRIVERS = "drivers"
_BEAT_S = 10
FRESH_S = 60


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
    found = []
    for name in folder.names(_DRIVERS):
        with contextlib.suppress(FileNotFoundError, InputError, ValueError):
            at, host, pid = folder.read(f"{_DRIVERS}/{name}").decode().split()
            if is_alive(int(at), host, int(pid)):
                found.append(f"process {pid} on {host}")
    return found


def is_alive(heard_at: float, host: str, pid: int) -> bool:
    """Whether a driver that last wrote at this time is still at work. One on this machine is looked up, too."""
    try:
        is_gone = host == socket.gethostname() and psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    return time.time() - heard_at < FRESH_S and not is_gone
