"""Sending each step and each score to one tracker just once, however often a sweep is run."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field

from pydantic import TypeAdapter, ValidationError

from sweeps.primitives.hashing import short_digest
from sweeps.primitives.secrets import redacted_message
from sweeps.store import Folder
from sweeps.store.layout import TRACKING
from sweeps.tracking.client import Client, OpenRun, Row, Summary, TrackedRun
from sweeps.tracking.runs import StoredRun


@dataclass
class _Sent:
    """What a tracker has of one run. The results folder keeps this."""

    id: str | None = None
    name: str = ""
    rows: int = 0
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The first and last training step of each stretch that was sent."""
    attempts: dict[str, str] = field(default_factory=dict)
    """For each unit that has ended: the attempt whose whole log was sent, or nothing if that is yet to be done."""
    last_steps: dict[str, int] = field(default_factory=dict)
    """The step at which each of those units ended."""
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    table: str = ""
    """The digest of the summary."""


_SENT = TypeAdapter(_Sent)


class Destination:
    """One tracker's runs."""

    def __init__(self, name: str, client: Client, folder: Folder) -> None:
        self._name = name
        self._client = client
        self._folder = folder
        self._runs: dict[str, _RunSender] = {}

    def connect(self) -> None:
        self._path = f"{TRACKING}/{self._name}-{short_digest(redacted_message(self._client.connect()))}"

    def add_step(self, run: TrackedRun, unit: str, row: Row) -> None:
        """Keep a training step for the next `flush`."""
        self._sender(run).add_step(unit, row)

    def end(self, run: TrackedRun, unit: str, *, failed: bool) -> None:
        self._sender(run).end(unit, failed=failed)

    def catch_up(self, run: TrackedRun, stored: StoredRun) -> None:
        self._sender(run).catch_up(stored)

    def show(self, run: TrackedRun, summary: Summary) -> None:
        self._sender(run).show(summary)

    def flush(self) -> None:
        for sender in self._runs.values():
            sender.flush()

    def close(self) -> None:
        """A run that is still open was interrupted."""
        for sender in self._runs.values():
            sender.close(failed=True)

    def abandon(self) -> None:
        """After a failure: end the open runs if that can still be done, and send them nothing more."""
        with suppress(Exception):
            for sender in self._runs.values():
                if sender.opened:
                    sender.opened.close(failed=True)

    def _sender(self, run: TrackedRun) -> "_RunSender":
        if run.key not in self._runs:
            self._runs[run.key] = _RunSender(run, self._client, self._folder, f"{self._path}/{run.key}.json")
        self._runs[run.key].run = run
        return self._runs[run.key]


class _RunSender:
    """It opens its run only when there is something new to send."""

    def __init__(self, run: TrackedRun, client: Client, folder: Folder, path: str) -> None:
        self.run = run
        self.opened: OpenRun | None = None
        self._client = client
        self._folder = folder
        self._path = path
        self._waiting: list[Row] = []
        self._first_step: int | None = None
        self._begin(self._read())

    def add_step(self, unit: str, row: Row) -> None:
        if unit in self._sent.attempts:  # it is being trained again, and its losses may differ
            self._begin(_Sent())
        self._waiting.append(row)

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if rows := self._unsent(waiting):
            steps = [row.step for row in rows] + list(self._last_steps.values())
            self._first_step = min(steps if self._first_step is None else [self._first_step, *steps])
            self._sent.spans = [*self._earlier_spans, (self._first_step, max(steps))]
            self._send(rows)

    def end(self, unit: str, *, failed: bool) -> None:
        self.close(failed=failed)
        if self._sent.id and not failed:
            self._sent.attempts.setdefault(unit, "")
            self._save()

    def catch_up(self, stored: StoredRun) -> None:
        """Send what the results folder has and the tracker lacks."""
        self.close(failed=True)
        if any(self._sent.attempts.get(unit, "") not in ("", name) for unit, name in stored.attempts.items()):
            self._begin(_Sent())
        last_unit = next(reversed(stored.attempts), None)
        if last_unit and last_unit not in self._sent.last_steps:
            self._send_log(stored, last_unit)
        self._send_scores(stored)
        if self._sent.id and self._sent.name != self.run.name:
            self._open()
            self._save()
        self.close(failed=False)

    def show(self, summary: Summary) -> None:
        """Each version of the table is one step of the summary run."""
        table = short_digest(asdict(summary))
        if table != self._sent.table:
            step = self._sent.rows
            self._open().show(summary, step)
            self._sent.table = table
            self._send([Row(step, summary.values)])
            self.close(failed=False)

    def close(self, *, failed: bool) -> None:
        self.flush()
        if opened := self.opened:
            self.opened = None
            opened.close(failed=failed)
        self._begin(self._sent)

    def _begin(self, sent: _Sent) -> None:
        """Begin a stretch of steps."""
        self._sent = sent
        self._earlier_spans = list(sent.spans)
        self._first_step = None
        self._last_steps: dict[str, int] = {}

    def _unsent(self, rows: Iterable[Row]) -> list[Row]:
        """A run that resumes from a snapshot logs the steps since then once more."""
        unsent = []
        for step, values in rows:
            if any(first <= step <= last for first, last in self._earlier_spans):
                continue
            new = {name: value for name, value in values.items() if step > self._last_steps.get(name, step - 1)}
            self._last_steps |= dict.fromkeys(new, step)
            if new:
                unsent.append(Row(step, new))
        return unsent

    def _send_log(self, stored: StoredRun, last_unit: str) -> None:
        log = stored.log()
        rows = self._unsent(log)
        steps = [row.step for row in log] or [0]
        self._sent.spans.append((min(steps), max(steps)))
        self._sent.last_steps[last_unit] = max(steps)
        self._sent.attempts |= stored.attempts
        if rows:
            self._send(rows)
        else:
            self._save()

    def _send_scores(self, stored: StoredRun) -> None:
        """A run's end comes after each of its numbered checkpoints, even if its trainer logged nothing."""
        last_step = max((self._sent.last_steps.get(unit, 0) for unit in stored.attempts), default=0)
        end = max([last_step, *(step + 1 for step in stored.scores if step is not None)])
        rows = []
        for step, values in stored.scores.items():
            at_step = end if step is None else step
            sent = self._sent.scores.setdefault(at_step, {})
            new = {name: value for name, value in values.items() if _is_news(name, value, sent)}
            sent |= new
            if new:
                rows.append(Row(at_step, new))
        if rows:
            self._send(sorted(rows, key=lambda row: row.step))

    def _send(self, rows: Sequence[Row]) -> None:
        self._open().log([Row(row.step, redacted_message(row.values)) for row in rows])
        self._sent.rows += len(rows)
        self._save()

    def _open(self) -> OpenRun:
        if self.opened is None:
            self.opened = self._client.open(self.run, self._sent.id, self._sent.rows)
            if self._sent.id is None:  # so that a failure from here on leaves no second run
                self._folder.write(self._path, _SENT.dump_json(_Sent(self.opened.id, self.run.name)))
            self._sent.id = self.opened.id
            self._sent.name = self.run.name
        return self.opened

    def _read(self) -> _Sent:
        try:
            sent = _SENT.validate_json(self._folder.read(self._path))
        except (FileNotFoundError, ValidationError):
            return _Sent()
        return sent if sent.id and self._client.holds(sent.id) else _Sent()

    def _save(self) -> None:
        self._folder.write(self._path, _SENT.dump_json(self._sent))


def _is_news(name: str, value: float, sent: dict[str, float]) -> bool:
    """That no score is missing is news only where some were."""
    is_count_of_missing = name.partition("/")[0].endswith("_missing")
    return value != sent.get(name, 0 if is_count_of_missing else None)
