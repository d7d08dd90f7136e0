"""Exceptions and dead workers, turned into failures that name their cause."""

import traceback
from bdb import BdbQuit

from sweeps.core import ProcessLostError, RunStoppedError, SweepsError, first_line
from sweeps.jobs.events import Failed
from sweeps.primitives.errors import is_disk_full
from sweeps.primitives.secrets import redacted_message

_LESS_MEMORY = "Lower trainer.micro_batch_tokens or the engine's batch, or run fewer at once (resources.max_workers)."


def failure(key: str, error: BaseException) -> Failed:
    trace, gist = redacted_message("".join(traceback.format_exception(error))), redacted_message(_gist(error))
    if isinstance(error, SweepsError):
        lost, stops = isinstance(error, ProcessLostError), isinstance(error, RunStoppedError)
        return Failed(key, redacted_message(str(error)), trace, process_died=lost, stops_run=stops)
    if isinstance(error, BdbQuit):
        return Failed(key, "the debugger quit.", stops_run=True)
    if is_disk_full(error):
        message = f"a disk is full ({gist}). Make room in the results folder and in TMPDIR; `sweeps clean` may help."
        return Failed(key, message, trace, stops_run=True)
    if _is_out_of_memory(error):
        return Failed(key, f"it ran out of memory ({gist}). {_LESS_MEMORY}", trace)
    return Failed(key, gist, trace)


def is_fault_of_unit(error: BaseException) -> bool:
    """Whether an error is about the whole unit or its machine, and so cannot be one item's."""
    return isinstance(error, SweepsError | BdbQuit) or is_disk_full(error) or _is_out_of_memory(error)


def death(who: str, error: str, silent_s: float, hang_s: float, logs: str) -> Failed:
    """The failure of a worker that died. `error` is Ray's message, and `silent_s` the time since its last progress."""
    if "ModuleNotFoundError" in error:
        missing = error[error.rindex("ModuleNotFoundError") :].splitlines()[0]
        message = f"{missing}. Every node needs steady-sweeps and the libraries that your modules import."
    elif silent_s >= hang_s:
        message = f"{who} hung: it made no progress for {hang_s:g} s, which is cluster.hang_s."
    elif "OutOfMemoryError" in error or "running low on memory" in error:
        message = f"{who} was killed, because its node ran out of memory. {_LESS_MEMORY}"
    elif "node has died" in error or "node was terminated" in error or "node died" in error:
        message = f"{who} was lost with its node."
    else:
        message = f"{who} died."
    return Failed("", f"{message} Its log is in {logs} on its node.", error, process_died=True)


def _gist(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(
        sign in _gist(error) for sign in ("OutOfMemory", "can't allocate memory")
    )
