"""Starts the processes of a parallel run with torch's launcher, relays their log and their saves, and ends them."""

import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
from torch.multiprocessing.spawn import start_processes

from sweeps.core import InputError, ProcessLostError, SweepsError, TrainingRun, first_line, torch_device
from sweeps.primitives.runtime import scratch_folder
from sweeps.primitives.secrets import HUB_VARIABLES, withholding_secrets
from trainers.fine_tuning.step import MicroBatchTooLargeError, Work
from trainers.preference_settings import PreferenceTune

# The kinds of message that a process sends. All send the same kinds in the same order, unless one fails.
_LOG = "log"
_OFFER = "offer"
_SAVED = "saved"
_DONE = "done"
_FAILED = "failed"

_DEATH_WITHIN_S = 1.0


@dataclass
class _Progress:
    """What outlasts a start of the processes."""

    resumes: Path | None
    logged_step: float = 0


def run_in_processes(work: Work, trainer: PreferenceTune, run: TrainingRun) -> list[str]:
    """Do the work in one process for each GPU, or in as many on the CPU where there is none. Returns the run's notes.

    A process that runs out of memory leaves the others waiting. So all start again from the last saved state, with
    smaller micro-batches.
    """
    if torch_device() == "cuda" and torch.cuda.device_count() < trainer.processes:
        raise InputError(f"trainer.resources.gpus is {trainer.processes}, and there are {torch.cuda.device_count()}.")
    progress = _Progress(run.resumes)
    while True:
        try:
            return _launch(trainer, run, work, progress)
        except MicroBatchTooLargeError as error:
            trainer = trainer.model_copy(update={"micro_batch_tokens": error.args[0]})


def _launch(trainer: PreferenceTune, run: TrainingRun, work: Work, progress: _Progress) -> list[str]:
    parent_ends, child_ends = zip(*(multiprocessing.Pipe() for _ in range(trainer.processes)), strict=True)
    sent_run = replace(run, log=print, offer_state=print, resumes=progress.resumes)  # each process puts in its own
    threads = max(torch.get_num_threads() // trainer.processes, 1)
    deterministic = torch.are_deterministic_algorithms_enabled()
    with scratch_folder() as scratch:
        rendezvous = Path(scratch, "rendezvous").as_uri()
        arguments = (trainer, sent_run, work, child_ends, rendezvous, threads, deterministic)
        with withholding_secrets(HUB_VARIABLES):
            context: Any = start_processes(_process, arguments, trainer.processes, join=False)
        try:
            return _relay(parent_ends, context.processes, run, progress)
        finally:
            for process in context.processes:
                process.kill()
                process.join()
            for connection in (*parent_ends, *child_ends):
                connection.close()


def _relay(connections: Sequence[Any], processes: Sequence[Any], run: TrainingRun, progress: _Progress) -> list[str]:
    def answer(folder: Path | None) -> None:
        for connection in connections:
            connection.send(folder)

    def save(folder: Path) -> None:
        answer(folder)
        _receive(connections, processes)
        progress.resumes = folder

    while True:
        kind, content = _receive(connections, processes)
        if kind == _DONE:
            return list(content)
        if kind == _OFFER:
            run.offer_state(save)
            answer(None)
        elif content["step"] > progress.logged_step:
            progress.logged_step = content["step"]
            run.log(content)


def _receive(connections: Sequence[Connection], processes: Sequence[Any]) -> tuple[str, Any]:
    """The first process's next message, once all have sent theirs. Raises if any has failed or died."""
    messages: dict[Any, tuple[str, Any]] = {}
    sentinels = [process.sentinel for process in processes]
    while waiting := [connection for connection in connections if connection not in messages]:
        ready = wait([*waiting, *sentinels])
        for connection in waiting:
            if connection in ready:
                messages[connection] = connection.recv()
        errors = [content for kind, content in messages.values() if kind == _FAILED]
        # One process's death makes the others fail, so it is the cause to look for first.
        if wait(sentinels, _DEATH_WITHIN_S if errors else 0):
            raise ProcessLostError("one of the run's processes died.")
        if errors:
            raise errors[0]
    return messages[connections[0]]


def _process(
    rank: int,
    trainer: PreferenceTune,
    run: TrainingRun,
    work: Work,
    connections: Sequence[Connection],
    rendezvous: str,
    threads: int,
    deterministic: bool,
) -> None:
    """One process of the run. It stays until its parent ends it, or has died."""
    watch = threading.Thread(target=_exit_with_parent, daemon=True)
    watch.start()
    connection = connections[rank]

    def log(step: Mapping[str, float]) -> None:
        connection.send((_LOG, step))

    def offer_state(save: Callable[[Path], None]) -> None:
        connection.send((_OFFER, None))
        while folder := connection.recv():
            save(folder)
            connection.send((_SAVED, None))

    try:
        from trainers.fine_tuning.parallel.sharding import run_shard

        torch.set_num_threads(threads)
        torch.use_deterministic_algorithms(deterministic)
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}  # all are on one node
        os.environ["LOCAL_RANK"] = str(rank)  # transformers loads onto that GPU, and not onto the current one
        on_gpu = torch_device() == "cuda"
        if on_gpu:
            torch.cuda.set_device(rank)
        backend = "nccl" if on_gpu else "gloo"
        torch.distributed.init_process_group(backend, rendezvous, world_size=len(connections), rank=rank)
        notes = run_shard(work, trainer, replace(run, log=log, offer_state=offer_state))
        connection.send((_DONE, notes))
    except (SweepsError, MicroBatchTooLargeError) as error:
        connection.send((_FAILED, error))
    except Exception as error:
        failure = RuntimeError(f"{type(error).__name__} in process {rank}: {first_line(error)}")
        failure.add_note(traceback.format_exc())
        connection.send((_FAILED, failure))
    watch.join()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
