"""The running process: its background threads, and the memory that it has freed."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_END_WITHIN_S = 10


@contextmanager
def every(seconds: float, tick: Callable[[], None], name: str) -> Iterator[None]:
    """Call `tick` in a thread of this name, until the `with` block ends."""
    stop = threading.Event()

    def keep_ticking() -> None:
        while not stop.wait(seconds):
            tick()

    thread = threading.Thread(target=keep_ticking, name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(_END_WITHIN_S)


def trim_heap() -> None:
    """Return freed memory to the system. glibc keeps it otherwise, and tensors of varying sizes fragment it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
