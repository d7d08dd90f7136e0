"""Inside a worker's process, a Tune trial or an actor: it computes, tells of its progress, and ends with its Ray."""

import faulthandler
import gc
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, Self

from ray import cloudpickle

from sweeps.config.cluster import Cluster
from sweeps.core import ProcessLostError
from sweeps.jobs.events import Failed, Logged
from sweeps.jobs.executor import JobExecutor, Task
from sweeps.primitives.runtime import PROGRESS, every, run_after_exit, trim_heap
from sweeps.runner.devices import is_gpu_occupied
from sweeps.store import Folder

_REPORT_EVERY_S = 1.0
_CHECK_PARENT_EVERY_S = 0.5
_PATIENCE_WITH_UNREPORTED = 10
"""The multiple of `hang_s` for work that has never reported progress, whose silence tells little."""
LOOK_CLOSER_AFTER = 0.25
"""The share of `hang_s` after which a silent worker is watched for other signs of progress."""


def allowed_silence_s(hang_s: float, *, reports_progress: bool) -> float:
    return hang_s if reports_progress else _PATIENCE_WITH_UNREPORTED * hang_s


class ServiceActor(JobExecutor):
    """A Ray actor that holds one engine, or none for a judge that needs no model."""

    def __init__(self, folder: Folder, gpus: float, threads: str | None) -> None:
        _prepare_process(gpus)
        if threads:
            os.environ["OMP_NUM_THREADS"] = threads
        super().__init__(folder)

    def placed(self) -> None:
        """Returns once Ray has found room for this actor."""

    def start_engine(self, *arguments: Any) -> Failed | None:
        PROGRESS.restart()
        return super().start_engine(*arguments)

    def silence(self) -> tuple[float, bool]:
        """The seconds since its last progress, and whether its work reports progress regularly."""
        _FORWARD_PASSES.notice_next()
        return time.monotonic() - PROGRESS.made_at, PROGRESS.is_reported


@dataclass(frozen=True)
class TrialPayload:
    """A trial's tasks as opaque bytes, since Tune copies and prints a trial's config many times."""

    content: bytes = field(repr=False)

    @classmethod
    def of(cls, tasks: Sequence[Task], folder: Folder, cluster: Cluster, gpus: float) -> Self:
        # cloudpickle also sends the classes of a script or a notebook, which no worker can import.
        return cls(cloudpickle.dumps((tasks, folder.absolute, cluster, gpus)))


def run_trial(config: Mapping[str, Any]) -> dict[str, Any]:
    """The function that Tune runs: it computes one stack of tasks, and reports their steps as it goes."""
    if config["payload"] is None:
        raise ProcessLostError("this trial only ends an idle actor, which Tune would keep.")
    tasks, location, cluster, gpus = cloudpickle.loads(config["payload"].content)
    _prepare_process(gpus)
    executor = _executor(location, cluster.save_every_s)
    executor.keep_only({attempt for task in tasks for attempt in task.inputs.values()})
    started_at = time.monotonic()
    reporter = _TrialReporter(cluster.hang_s)
    try:
        with every(_REPORT_EVERY_S, reporter.report, "progress"):
            outcomes = executor.compute(tasks, reporter.on_step)
    finally:
        reporter.close()
        if time.monotonic() - started_at > _REPORT_EVERY_S:
            _release_memory()
    result = {"steps": reporter.take_steps(), "outcomes": outcomes}
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failed)]
    if any(failed.process_died for failed in failures):
        _report_to_tune(result)
        raise ProcessLostError("this process must not be reused, and Tune reuses none that has raised.")
    if gpus and any(failed.lacks_memory for failed in failures) and is_gpu_occupied(gpus):
        _report_to_tune(result | {"is_occupied": True})
        _wait_for_gpu(gpus)
        return {"done": True}
    # With `done`, the actor is free before the next trial is made, and Tune does not first ask for a new one.
    return result | {"done": True}


def _report_to_tune(result: Mapping[str, Any]) -> None:
    """It waits for the driver, and ends the trial if the driver has stopped it."""
    from ray import tune  # which an actor would take seconds to import

    tune.report(dict(result))


def _wait_for_gpu(share: float) -> None:
    from sweeps.models.networks import unload_networks

    unload_networks()
    while is_gpu_occupied(share):
        time.sleep(_REPORT_EVERY_S)
        _report_to_tune({"waits": True})


class _TrialReporter:
    """Sends a trial's steps and signs of progress to the driver, and ends the process after too long with none."""

    def __init__(self, hang_s: float) -> None:
        PROGRESS.restart()
        self._hang_s = hang_s
        self._reported_until = PROGRESS.made_at
        self._steps: deque[Logged] = deque()
        self._lock = threading.Lock()
        self._is_closed = False
        self._restart_hang_timer(reports_progress=False)

    def on_step(self, key: str, values: Mapping[str, float]) -> None:
        self._steps.append(Logged(key, dict(values)))
        PROGRESS.report()

    def take_steps(self) -> list[Logged]:
        return [self._steps.popleft() for _ in range(len(self._steps))]

    def report(self) -> None:
        """Call this regularly, from another thread than the work's."""
        made_at = PROGRESS.made_at
        reports_progress = PROGRESS.is_reported
        with self._lock:
            if self._is_closed:
                return
            if made_at > self._reported_until:
                self._reported_until = made_at
                _report_to_tune({"steps": self.take_steps(), "reports_progress": reports_progress})
                self._restart_hang_timer(reports_progress=reports_progress)
            elif time.monotonic() - made_at > LOOK_CLOSER_AFTER * self._hang_s:
                _FORWARD_PASSES.notice_next()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            faulthandler.cancel_dump_traceback_later()

    def _restart_hang_timer(self, *, reports_progress: bool) -> None:
        """A hung trial writes its stack to its log and dies, even inside native code."""
        limit_s = allowed_silence_s(self._hang_s, reports_progress=reports_progress) + 2 * _REPORT_EVERY_S
        faulthandler.dump_traceback_later(limit_s, exit=True, file=sys.__stderr__ or 2)


class _ForwardPasses:
    """Lets a forward pass of any torch module count as progress, for work that reports none itself.

    A global hook slows every module, so it is only there from a long silence until the next pass.
    """

    _hook: Any = None

    def notice_next(self) -> None:
        torch_modules = sys.modules.get("torch.nn.modules.module")
        register = getattr(torch_modules, "register_module_forward_pre_hook", None)  # torch may be half imported
        if register and self._hook is None:
            self._hook = register(self._on_forward)

    def _on_forward(self, *_: object) -> None:
        PROGRESS.notice()
        hook = self._hook
        if hook is not None:
            self._hook = None
            with suppress(KeyError):  # another thread's pass has removed it
                hook.remove()


_FORWARD_PASSES = _ForwardPasses()


def _prepare_process(gpus: float) -> None:
    if not gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray would still let it see them all
    _share_fate()


@cache
def _share_fate() -> None:
    """End this process with the Ray that started it, and its later children with this process, however each dies.

    Ray lets a busy worker outlive a killed driver's local Ray, and vLLM's children would keep their GPU.
    """
    if os.getpgid(0) != os.getpid():
        os.setpgid(0, 0)
    run_after_exit('kill -s KILL -- "-$0"', str(os.getpid()))
    threading.Thread(target=_die_with, args=(os.getppid(),), name="parent", daemon=True).start()


def _die_with(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(_CHECK_PARENT_EVERY_S)
    os.kill(os.getpid(), signal.SIGKILL)


def _release_memory() -> None:
    """Tune gives each trial a new thread, and glibc keeps what each thread has freed: gigabytes after ten trials."""
    gc.collect()
    trim_heap()


@lru_cache(maxsize=1)
def _executor(location: str, save_every_s: float) -> JobExecutor:
    """This process's executor. It is kept between trials, which mostly read the same data."""
    return JobExecutor(Folder(location), save_every_s)
