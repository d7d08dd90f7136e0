"""Exceptions, turned into failures that name their cause."""

import sys
import traceback
from bdb import BdbQuit
from dataclasses import replace

from sweeps.core import InputError, ProcessLostError, RunStoppedError, SweepsError, first_line
from sweeps.jobs.events import Failed
from sweeps.primitives.errors import LackOfMemoryError, is_disk_full
from sweeps.primitives.secrets import redacted_message
from sweeps.store import DamagedError

LESS_MEMORY = "Lower trainer.micro_batch_tokens or the engine's batch, or run fewer at once (resources.max_workers)."


def failure(key: str, error: BaseException) -> Failed:
    trace = redacted_message("".join(traceback.format_exception(error)))
    gist = redacted_message(_gist(error))
    if _is_cuda_broken():  # the unit may be its cause, or only the next to meet it
        message = f"{gist.rstrip('.')}. That left its process unable to use the GPU."
        return Failed(key, message, trace, process_died=True, most_retries=1)
    if isinstance(error, SweepsError):
        return Failed(
            key,
            redacted_message(str(error)),
            trace,
            process_died=isinstance(error, ProcessLostError),
            stops_run=isinstance(error, RunStoppedError),
            lacks_memory=isinstance(error, LackOfMemoryError),
        )
    if isinstance(error, BdbQuit):
        return Failed(key, "the debugger quit.", stops_run=True)
    if is_disk_full(error):
        message = f"a disk is full ({gist}). Make room in the results folder and in TMPDIR; `sweeps clean` may help."
        return Failed(key, message, trace, stops_run=True)
    if _is_out_of_memory(error):
        return Failed(key, f"it ran out of memory ({gist}). {LESS_MEMORY}", trace, lacks_memory=True)
    return Failed(key, gist, trace)


def failed_start(error: BaseException) -> Failed:
    """The failure of an engine's start. It is worth one more try, unless the engine has refused its settings."""
    failed = failure("", error)
    if isinstance(error, InputError | RunStoppedError | DamagedError):
        return replace(failed, most_retries=0)
    return failed if failed.process_died else replace(failed, most_retries=1)


def is_fault_of_unit(error: BaseException) -> bool:
    """Whether an error is about the whole unit or its machine, and so cannot be one item's."""
    is_of_machine = is_disk_full(error) or _is_out_of_memory(error) or _is_cuda_broken()
    return is_of_machine or isinstance(error, SweepsError | BdbQuit)


def _is_cuda_broken() -> bool:
    """After a device-side assert, an illegal access or an ECC error, every CUDA call of a process fails."""
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return False
    try:
        cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _gist(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or any(
        sign in _gist(error) for sign in ("OutOfMemory", "can't allocate memory", "CUDA error: out of memory")
    )
