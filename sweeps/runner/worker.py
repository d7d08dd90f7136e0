"""What happens inside a worker's process."""

import faulthandler
import gc
import os
import pickle
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from ray import tune

from sweeps.config.cluster import Cluster
from sweeps.jobs.events import Logged
from sweeps.jobs.executor import JobExecutor, Task
from sweeps.primitives.runtime import trim_heap
from sweeps.primitives.secrets import child_environment
from sweeps.store import Folder

_REAPER = 'read _; kill -KILL -- "-$0"'


def hide_gpus() -> None:
    """Hide all GPUs from a worker that holds none. Ray would still let it see them."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def release_memory() -> None:
    """Return freed memory to the system.

    Tune gives each trial a new thread, and glibc keeps what each thread has freed: gigabytes after ten trials.
    """
    gc.collect()
    trim_heap()


def kill_children_on_exit() -> "subprocess.Popen[bytes]":
    """However this process dies, its later children die too, as long as the result is kept.

    vLLM's would otherwise keep their GPU. A shell kills our process group when its pipe from here closes.
    """
    if os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)
    command = ["bash", "-c", _REAPER, str(os.getpid())]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, env=child_environment())


_REPORT_EVERY_S = 1.0


@dataclass(frozen=True)
class TrialPayload:
    """A trial's tasks as opaque bytes, since Tune copies and prints a trial's config many times."""

    content: bytes = field(repr=False)

    @classmethod
    def of(cls, tasks: Sequence[Task], folder: Folder, cluster: Cluster, gpus: float) -> Self:
        return cls(pickle.dumps((tasks, folder.absolute, cluster, gpus)))


def run_trial(config: Mapping[str, Any]) -> dict[str, Any]:
    """The function that Tune runs: it computes one stack of tasks, and reports their steps as it goes."""
    tasks, location, cluster, gpus = pickle.loads(config["payload"].content)
    if not gpus:
        hide_gpus()
    started_at = reported_at = time.monotonic()
    unreported: list[Logged] = []

    def reset_hang_timer() -> None:
        """A hung trial writes its stack to its log and dies, even inside native code."""
        faulthandler.dump_traceback_later(cluster.hang_s + _REPORT_EVERY_S, exit=True, file=sys.__stderr__ or 2)

    def on_step(key: str, values: Mapping[str, float]) -> None:
        nonlocal reported_at
        unreported.append(Logged(key, dict(values)))
        if time.monotonic() - reported_at >= _REPORT_EVERY_S:  # a report waits for the driver
            tune.report({"steps": list(unreported)})
            unreported.clear()
            reported_at = time.monotonic()
            reset_hang_timer()

    executor = _executor(location, cluster.save_every_s)
    executor.keep_only({attempt for task in tasks for attempt in task.inputs.values()})
    reset_hang_timer()
    try:
        outcomes = executor.compute(tasks, on_step)
        # With `done`, the actor is free before the next trial is made, and Tune does not first ask for a new one.
        return {"steps": unreported, "outcomes": outcomes, "done": True}
    finally:
        faulthandler.cancel_dump_traceback_later()
        if time.monotonic() - started_at > _REPORT_EVERY_S:
            release_memory()


@lru_cache(maxsize=1)
def _executor(location: str, save_every_s: float) -> JobExecutor:
    """This process's executor. It is kept between trials, which mostly read the same data."""
    return JobExecutor(Folder(location), save_every_s)
