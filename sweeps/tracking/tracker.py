"""Telling the trackers that `callbacks` names of a sweep, in such a way that none can hold it up."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self

from sweeps.config import Sweep
from sweeps.core import InputError, first_line
from sweeps.observer import Observer
from sweeps.primitives.secrets import redacted, redacted_message
from sweeps.report import Document
from sweeps.results import Results
from sweeps.store import Failure, Folder, RunRecord, Unit
from sweeps.tracking.client import Client, TrackedRun
from sweeps.tracking.runs import Runs, row_of, summary_of
from sweeps.tracking.sending import Destination
from sweeps.user_code import watching

_SEND_EVERY_S = 5.0
_PATIENCE_S = 120.0
"""At a sweep's end, how long a tracker may take over one run."""
_PATIENCE_AFTER_ERROR_S = 10.0
_PACKAGES = {"tensorboard": "tensorboardX", "mlflow": "mlflow-skinny", "wandb": "wandb"}

Task = Callable[[Destination], None]


class Tracker(Observer):
    """Use it in a `with` block, whose end waits for what is still to be sent. Without `callbacks` it does nothing."""

    def __init__(self, sweep: Sweep, observer: Observer) -> None:
        """Raises InputError for a tracker whose library is missing or whose settings are wrong."""
        self._clients = {}
        for name, given in sweep.callbacks:
            if given is not None:
                self._clients[name] = _client(name, given, sweep.experiment)
        self._folder = Folder(sweep.out)
        self._observer = observer
        self._workers: list[_Worker] = []
        self._runs: Runs | None = None
        self._logged: Counter[str] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_class: object, *_: object) -> None:
        for worker in self._workers:
            worker.stop()
        for worker in self._workers:
            worker.wait(_PATIENCE_AFTER_ERROR_S if error_class else _PATIENCE_S)

    def follow(self, sweep: Sweep, record: RunRecord) -> None:
        """From now on, send the training steps of this plan."""
        if not self._clients:
            return
        models = {candidate.name: candidate.setup.model.to_config(keyed_only=True) for candidate in sweep.candidates}
        if not self._workers:
            for name, client in self._clients.items():
                self._workers.append(_Worker(name, Destination(name, client, self._folder), self._observer))
        with self._at_no_cost():
            self._runs = Runs(record, redacted(models))

    def step(self, unit: Unit, values: Mapping[str, float]) -> None:
        for run in self._runs_of(unit):
            self._logged[run.key] += 1
            row = row_of(values, self._logged[run.key])
            self._send(partial(Destination.add_step, run=run, unit=unit.key, row=row))

    def finished(self, unit: Unit) -> None:
        self._end(unit, failed=False)

    def failed(self, failure: Failure, lost: Sequence[Unit]) -> None:
        for unit in lost:
            self._end(unit, failed=True)

    def send_scores(self, results: Results) -> None:
        """Send each checkpoint's scores, and any training steps that a tracker lacks."""
        if not self._runs:
            return
        with self._at_no_cost():
            for run, stored in self._runs.stored(results, prefix="search" if results.record.round else "eval"):
                self._send(partial(Destination.catch_up, run=run, stored=stored))

    def send_table(self, results: Results, report: Document) -> None:
        if not self._runs or results.scores.empty:
            return
        with self._at_no_cost():
            run, summary = summary_of(results.record, report)
            self._send(partial(Destination.show, run=run, summary=summary))

    @contextmanager
    def _at_no_cost(self) -> Iterator[None]:
        """Results that cannot be put into a tracker's terms must still be reported."""
        try:
            yield
        except Exception as error:
            for worker in self._workers:
                worker.drop(f"{type(error).__name__}: {first_line(error)}")

    def _runs_of(self, unit: Unit) -> Sequence[TrackedRun]:
        return self._runs.of_unit.get(unit.key, ()) if self._runs else ()

    def _end(self, unit: Unit, *, failed: bool) -> None:
        for run in self._runs_of(unit):
            self._send(partial(Destination.end, run=run, unit=unit.key, failed=failed))

    def _send(self, task: Task) -> None:
        for worker in self._workers:
            worker.add(task)


class _Worker:
    """A thread that serves one tracker, until that fails."""

    def __init__(self, name: str, destination: Destination, observer: Observer) -> None:
        self._name = name
        self._destination = destination
        self._observer = observer
        self._tasks: SimpleQueue[Task | None] = SimpleQueue()
        self._is_dropped = False
        self._progress_at = time.monotonic()
        self._thread = threading.Thread(target=self._serve, name=f"callbacks.{name}", daemon=True)
        self._thread.start()

    def add(self, task: Task) -> None:
        if not self._is_dropped:
            self._tasks.put(task)

    def stop(self) -> None:
        self._progress_at = time.monotonic()
        self._tasks.put(None)

    def wait(self, patience_s: float) -> None:
        while self._thread.is_alive():
            left_s = self._progress_at + patience_s - time.monotonic()
            if left_s <= 0:
                self.drop(f"it has not answered for {patience_s:.0f} s")
                return
            self._thread.join(left_s)

    def _serve(self) -> None:
        with watching.unwatched():  # what it reads is no input of the unit that an inline run is computing
            try:
                self._destination.connect()
                self._do_tasks()
                self._destination.close()
            except Exception as error:
                self.drop(f"{type(error).__name__}: {first_line(error)}")
                self._destination.abandon()

    def _do_tasks(self) -> None:
        flushed_at = time.monotonic()
        while not self._is_dropped:
            try:
                task = self._tasks.get(timeout=_SEND_EVERY_S)
            except Empty:
                task = Destination.flush
            if task is None:
                return
            task(self._destination)
            self._progress_at = time.monotonic()
            if self._progress_at - flushed_at >= _SEND_EVERY_S:
                self._destination.flush()
                flushed_at = time.monotonic()

    def drop(self, reason: str) -> None:
        if not self._is_dropped:
            self._is_dropped = True
            self._observer.warning(
                f"callbacks.{self._name} failed, and is told no more ({redacted_message(reason).rstrip('.')}). "
                "The sweep is not affected, and its command will send what is lacking when it is run again."
            )


def _client(name: str, given: Any, experiment: str) -> Client:
    try:
        if name == "tensorboard":
            from sweeps.tracking.tensorboard_client import TensorBoardClient

            return TensorBoardClient(given, experiment)
        if name == "mlflow":
            from sweeps.tracking.mlflow_client import MlflowClient

            return MlflowClient(given, experiment)
        from sweeps.tracking.wandb_client import WandbClient

        return WandbClient(given, experiment)
    except InputError:
        raise
    except ImportError as error:
        raise InputError(f"callbacks.{name} needs a library. Run pip install {_PACKAGES[name]}.") from error
    except Exception as error:
        reason = redacted_message(" ".join(str(error).split()))
        raise InputError(f"callbacks.{name} cannot be set up: {reason}") from error
