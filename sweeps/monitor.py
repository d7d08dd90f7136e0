"""Keeps a results folder's news current while its run is at work: the live state, the timings and a partial page."""

import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from sweeps.config.cluster import Cluster
from sweeps.core import SweepsError
from sweeps.observer import Observer
from sweeps.primitives.runtime import every
from sweeps.report.saving import PAGE, partial_page
from sweeps.results import Results
from sweeps.runner.activity import Activity
from sweeps.store import Run
from sweeps.store.live import Live

_LIVE_EVERY_S = 2.0
_PAGE_EVERY_S = 5.0
_PAUSE_AFTER_PAGE = 30
"""As a multiple of the time that the page took, so that a large one does not hold up the scheduler."""


class Monitor:
    def __init__(self, run: Run, activity: Activity, observer: Observer) -> None:
        self.run = run
        """A search replaces this in each round."""
        self._activity = activity
        self._observer = observer
        self._started_at = time.time()
        self._next_page_at = 0.0
        self._on_page: object = None
        self._is_over = False

    @contextmanager
    def watching(self, cluster: Cluster, was_stopped: Callable[[], bool]) -> Iterator[None]:
        """Write the news until the `with` block ends, and then how it ended."""
        has_ended = False
        self._write_state()
        try:
            with every(_LIVE_EVERY_S, self._write_state, "state"), every(_PAGE_EVERY_S, self._write_page, "page"):
                yield
            has_ended = not was_stopped()
        finally:
            self._is_over = True
            self._write_state("ended" if has_ended else "stopped")
            learnt = self._activity.learnt
            if learnt.by_digest:
                learnt.save_on_machine(cluster)
                with suppress(OSError, SweepsError):
                    learnt.save_in(self.run)

    def _write_state(self, state: Literal["running", "ended", "stopped"] = "running") -> None:
        outlook = self._activity.outlook()
        self._observer.outlook(outlook)
        with suppress(OSError, SweepsError):  # a full disk is reported by the units
            Live(state, socket.gethostname(), os.getpid(), self._started_at, time.time(), outlook).write(self.run)

    def _write_page(self) -> None:
        began_at = time.monotonic()
        news = (self.run.record.round, self._activity.ended)
        if began_at >= self._next_page_at and news != self._on_page:
            with suppress(OSError, SweepsError):
                self._activity.learnt.save_in(self.run)
                page = partial_page(Results(self.run))
                if self.run.is_latest and not self._is_over:  # or it could replace the final page
                    self.run.folder.write(PAGE, page)
            self._on_page = news
            now = time.monotonic()
            self._next_page_at = now + _PAUSE_AFTER_PAGE * (now - began_at)
