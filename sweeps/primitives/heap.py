"""The memory that a process has freed and still holds."""

import ctypes
import sys


def trim_heap() -> None:
    """Return freed memory to the system. glibc keeps it otherwise, and tensors of varying sizes fragment it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
