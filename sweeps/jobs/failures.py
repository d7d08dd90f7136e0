"""Exceptions, turned into failures that name their cause."""

import traceback
from bdb import BdbQuit

from sweeps.core import ProcessLostError, RunStoppedError, SweepsError, first_line
from sweeps.jobs.events import Failed
from sweeps.primitives.errors import is_disk_full
from sweeps.primitives.secrets import redacted_message

LESS_MEMORY = "Lower trainer.micro_batch_tokens or the engine's batch, or run fewer at once (resources.max_workers)."


def failure(key: str, error: BaseException) -> Failed:
    trace = redacted_message("".join(traceback.format_exception(error)))
    gist = redacted_message(_gist(error))
    if isinstance(error, SweepsError):
        lost = isinstance(error, ProcessLostError)
        stops = isinstance(error, RunStoppedError)
        return Failed(key, redacted_message(str(error)), trace, process_died=lost, stops_run=stops)
    if isinstance(error, BdbQuit):
        return Failed(key, "the debugger quit.", stops_run=True)
    if is_disk_full(error):
        message = f"a disk is full ({gist}). Make room in the results folder and in TMPDIR; `sweeps clean` may help."
        return Failed(key, message, trace, stops_run=True)
    if _is_out_of_memory(error):
        return Failed(key, f"it ran out of memory ({gist}). {LESS_MEMORY}", trace)
    return Failed(key, gist, trace)


def is_fault_of_unit(error: BaseException) -> bool:
    """Whether an error is about the whole unit or its machine, and so cannot be one item's."""
    return isinstance(error, SweepsError | BdbQuit) or is_disk_full(error) or _is_out_of_memory(error)


def _gist(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(
        sign in _gist(error) for sign in ("OutOfMemory", "can't allocate memory")
    )
