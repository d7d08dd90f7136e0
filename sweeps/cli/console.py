"""Progress and messages: live bars on a terminal, and plain lines anywhere else."""

import math
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, redirect_stderr, redirect_stdout, suppress
from typing import Self

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.text import Text

from sweeps.core import short_list
from sweeps.observer import Observer
from sweeps.primitives.runtime import every
from sweeps.primitives.secrets import redact_error, redacted_message, redacting
from sweeps.primitives.text import printable
from sweeps.report.wording import time_left
from sweeps.store import Failure, Unit, in_flow_order
from sweeps.store.live import Outlook

_PLAIN_LINE_EVERY_S = 10
_LONGEST_SILENCE_S = 20
_TRIALS_SHOWN = 8
_UNWRAPPED = 10_000


def show(result: RenderableType) -> None:
    Console(width=None if sys.stdout.isatty() else _UNWRAPPED).print(result)


class Terminal(Observer):
    """Within its `with` block, whatever is printed or raised is without secrets."""

    def __init__(self) -> None:
        self._console = Console(file=redacting(sys.stderr), force_jupyter=False)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(24),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]} {task.fields[left]}", "dim", markup=False),
            console=self._console,
            refresh_per_second=2,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._is_debugging = False
        self._planning = ""
        self._bar_of: dict[str, TaskID] = {}
        self._total: Counter[str] = Counter()
        self._ended: Counter[str] = Counter()
        self._messages: set[str] = set()
        self._began_at = self._printed_at = self._said_at = time.monotonic()
        self._outlook = Outlook()
        self._entered = ExitStack()

    def __enter__(self) -> Self:
        self._entered.enter_context(redirect_stdout(redacting(sys.stdout)))
        self._entered.enter_context(redirect_stderr(redacting(sys.stderr)))
        self._entered.enter_context(every(_LONGEST_SILENCE_S / 10, self._break_silence, "terminal"))
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._bars.live.is_started:
            self._bars.stop()  # first, since it puts back the streams that it found
        self._entered.close()
        redact_error(error)

    def note(self, message: str) -> None:
        self._say("", message, "")

    def warning(self, message: str) -> None:
        self._say("warning: ", message, "yellow")

    def error(self, message: str) -> None:
        self._say("error: ", message, "bold red")

    def agrees(self, question: str) -> bool:
        """The user's answer, which is no if there is no terminal to ask at."""
        self._said_at = math.inf  # no line about work may break in while they think
        try:
            return sys.stdin.isatty() and typer.confirm(question, err=True)
        finally:
            self._said_at = time.monotonic()

    def debugging(self) -> None:
        self._is_debugging = True
        self._bars.disable = True

    def planning(self, step: str) -> None:
        self._planning = step

    def began(self, todo: Sequence[Unit]) -> None:
        for bar in self._bar_of.values():
            self._bars.remove_task(bar)
        self._total = Counter(unit.kind for unit in todo)
        self._ended = Counter()
        kinds = in_flow_order(self._total)
        self._bar_of = {kind: self._bars.add_task(kind, total=self._total[kind], detail="", left="") for kind in kinds}
        self._bars.start()

    def step(self, unit: Unit, values: Mapping[str, float]) -> None:
        loss = f"loss {values['loss']:.3f}" if "loss" in values else ""
        if unit.key not in self._bar_of and len(self._bar_of) < len(self._total) + _TRIALS_SHOWN:
            self._bar_of[unit.key] = self._bars.add_task(
                f"  {printable(unit.name)[:40]}", total=None, detail="", left=""
            )
        if unit.key in self._bar_of:
            bar = self._bar_of[unit.key]
            self._bars.update(bar, completed=values.get("step"), total=values.get("steps"), detail=loss)
        self._plain_line(f"{unit.name}: step {values.get('step', '?')} of {values.get('steps', '?')}, {loss}")

    def outlook(self, outlook: Outlook) -> None:
        self._outlook = outlook
        for bar in self._bars.task_ids[:1]:
            with suppress(KeyError):  # a new round has just removed it
                self._bars.update(bar, left=time_left(outlook))

    def finished(self, unit: Unit) -> None:
        self._end(unit)
        ended = self._ended[unit.kind]
        total = self._total[unit.kind]
        self._plain_line(f"{unit.kind}: {ended:,} of {total:,}", always=ended == total)

    def failed(self, failure: Failure, lost: Sequence[Unit]) -> None:
        for unit in lost:
            self._end(unit)
            self._bars.update(self._bar_of[unit.kind], detail="with failures")
        if failure.message not in self._messages:  # an engine that cannot start fails all of its units alike
            self._messages.add(failure.message)
            self._say("failed: ", f"{failure.name}: {failure.message}", "bold red")
            if self._is_debugging:
                print(failure.traceback, end="", file=sys.stderr)

    def _end(self, unit: Unit) -> None:
        self._ended[unit.kind] += 1
        self._bars.advance(self._bar_of[unit.kind])
        if unit.key in self._bar_of:
            self._bars.remove_task(self._bar_of.pop(unit.key))

    def _plain_line(self, line: str, *, always: bool = False) -> None:
        now = time.monotonic()
        if self._bars.disable and (always or now - self._printed_at >= _PLAIN_LINE_EVERY_S):
            self._printed_at = now
            self._timed_line(line)

    def _break_silence(self) -> None:
        has_moving_bars = self._bars.live.is_started and not self._bars.finished
        if time.monotonic() - self._said_at >= _LONGEST_SILENCE_S and not has_moving_bars and not _is_at_breakpoint():
            units = short_list((running.unit for running in self._outlook.running), 2)
            self._timed_line(f"still at work on {units}" if units else self._planning or "still at work")

    def _timed_line(self, line: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._began_at), 60)
        line = line.rstrip(", ")
        if left := time_left(self._outlook):
            line += f" ({left})"
        self.note(f"[{minutes}:{seconds:02}] {line}")

    def _say(self, label: str, message: str, style: str) -> None:
        self._said_at = time.monotonic()
        self._console.print(Text.assemble((label, style), printable(redacted_message(message))), soft_wrap=True)


def _is_at_breakpoint() -> bool:
    frames = traceback.walk_stack(sys._current_frames().get(threading.main_thread().ident or 0))
    return any(frame.f_globals.get("__name__") == "bdb" for frame, _ in frames)
