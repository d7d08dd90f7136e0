"""What `sweeps plan` and `sweeps status` show: what is done, what the rest will take, and what is running."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from rich import box
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from sweeps.core import counted, short_list
from sweeps.primitives.text import gibibytes, printable
from sweeps.report.document import Table
from sweeps.report.formats.terminal import to_grid
from sweeps.report.wording import duration, time_left
from sweeps.results import Results
from sweeps.store import KINDS, Failure, RunRecord, count_kinds
from sweeps.store.live import Live, RunningUnit, read_live

_PROBE_HINT = "Add --probe to time a few."

_QUIET_S = 60


@dataclass(frozen=True)
class Progress:
    record: RunRecord
    done: Container[str]
    failures: Mapping[str, Failure] = field(default_factory=dict)
    reasons: Mapping[str, Counter[str]] = field(default_factory=dict)
    """Why units would run."""
    copies: Collection[str] = ()
    """The units that a run will put together from stored replies and verdicts. They count as done."""
    estimate: Mapping[str, Any] | None = None
    """What the work still to do will take. Only a plan has it."""
    live: Live | None = None

    @classmethod
    def of_folder(cls, location: str) -> Self:
        results = Results.open(location)
        damage = {key: condition.damage for key, condition in results.conditions.items() if condition.damage}
        reasons = {damage[unit.key]: Counter([unit.kind]) for unit in results.record.units if unit.key in damage}
        done = results.done.keys() - damage
        return cls(results.record, done, results.failures, reasons, live=read_live(results.run))

    def to_dict(self) -> dict[str, Any]:
        """The progress as JSON. A failed unit counts as still to do."""
        content = {
            "units": self._unit_counts(),
            "copied": len(self.copies),
            "candidates": [candidate.name for candidate in self.record.candidates],
            "round": self.record.round,
            "choices": self.record.choices,
            "reasons": [{"reason": reason, "units": dict(kinds)} for reason, kinds in self.reasons.items()],
            "failures": [{"unit": failure.name, "message": failure.message} for failure in self.failures.values()],
            "notes": self.record.notes,
        }
        if self.estimate:
            return content | {"estimate": self.estimate}
        return content | {"live": self.live and asdict(self.live)}

    def _unit_counts(self) -> dict[str, dict[str, int]]:
        counts = {kind: {"done": 0, "todo": 0} for kind in [*KINDS, *(unit.kind for unit in self.record.units)]}
        for unit in self.record.units:
            is_done = unit.key in self.done or unit.key in self.copies
            counts[unit.kind]["done" if is_done else "todo"] += 1
        return counts

    def to_terminal(self) -> RenderableType:
        counts = self._unit_counts()
        names = [candidate.name for candidate in self.record.candidates]
        table = RichTable("units", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        table.add_column("done", justify="right")
        table.add_column("to do", justify="right")
        for kind, count in counts.items():
            if count["done"] or count["todo"]:
                table.add_row(kind, f"{count['done']:,}", f"{count['todo']:,}")
        title = ", ".join(filter(None, [self.record.experiment, self.record.round]))
        heading = f"{title}: {counted(len(names), 'candidate')} ({short_list(names, 6)})"
        parts: list[RenderableType] = [Text(printable(heading), "bold")]
        parts += [Text(printable(f"{name}: {choice}"), "dim") for name, choice in self.record.choices.items()]
        parts += ["", table, ""]
        if self.live:
            parts += _live_view(self.live)
        for reason, kinds in self.reasons.items():
            parts.append(Text(printable(f"{reason}  ({count_kinds(kinds)})")))
        parts += [Text(printable(line)) for line in forecast_lines(self.estimate or {})]
        failures = self.failures.values()
        parts += [Text(printable(f"{failure.name} failed: {failure.message}"), "red") for failure in failures]
        parts += [Text(printable(note)) for note in self.record.notes]
        if self.copies:
            copies = counted(len(self.copies), "unit")
            parts.append(Text(f"{copies} will be copied together from stored ones, at no cost."))
        elif not any(count["todo"] for count in counts.values()):
            parts.append(Text("Everything is done.", "green"))
        return Group(*parts)


def forecast_lines(estimate: Mapping[str, Any]) -> Iterator[str]:
    def amounts(*nouns: str) -> str:
        return ", ".join(counted(estimate[f"train_{noun}s"], noun) for noun in nouns if estimate.get(f"train_{noun}s"))

    if training := " in ".join(filter(None, [amounts("row", "token"), amounts("step")])):
        yield f"Training takes {training}."
    if asked := [f"{estimate[name]:,} {name}" for name in ("replies", "verdicts") if estimate.get(name)]:
        yield f"It asks for {' and '.join(asked)}."
    for worker in estimate.get("workers", ()):
        if peak := worker["peak_memory_bytes"]:
            yield f"Peak memory of {worker['worker']}: about {gibibytes(peak)}."
    if size := estimate.get("disk_bytes"):
        shown = gibibytes(size) if size >= 2**30 else f"{max(size / 2**20, 1):,.0f} MiB"
        yield f"Disk: about {shown}."
    if hardware := estimate.get("hardware"):
        yield from _division_lines(hardware)
    yield from _time_lines(estimate)
    if basis := estimate.get("api_cost_from"):
        if estimate["api_cost"] is None:
            yield "API cost: not known. It needs the engine's prices, and for an Inspect task earlier units."
        else:
            least, most = estimate["api_cost_range"]
            by_usage = f"about {estimate['api_cost']:,.3g} going by earlier units"
            how = by_usage if basis == "usage" else "the most if every reply runs to its limit"
            yield f"API cost: from {least:,.3g} to {most:,.3g}, and {how}."


def _division_lines(hardware: Mapping[str, Any]) -> Iterator[str]:
    if not hardware["workers"]:
        return
    nodes = f" on {hardware['nodes']} nodes" if hardware["nodes"] > 1 else ""
    manner = "work side by side, and training comes first" if hardware["schedule"] == "streaming" else "take turns"
    cards = f"{hardware['gpus']} × {hardware['card']} of {gibibytes(hardware['memory_bytes'])}"
    yield f"On {cards}{nodes}, these {manner}:"
    for worker in hardware["workers"]:
        gpus = f"{worker['gpus_each']:g} {'GPUs' if worker['gpus_each'] > 1 else 'GPU'}"
        yield f"  {worker['worker']}: up to {worker['most_at_once']:,} at once, with {gpus} each"


def _time_lines(estimate: Mapping[str, Any]) -> Iterator[str]:
    untimed = estimate.get("untimed_units")
    arithmetic = estimate.get("arithmetic")
    if hours := estimate.get("timed_device_hours"):
        yield f"Time: about {hours:,.3g} device-hours ({duration(3600 * hours)} on one device), going by earlier units."
        if untimed:
            yield f"That leaves out {counted(untimed, 'unit')} of a kind that has not been timed. {_PROBE_HINT}"
    elif arithmetic and any(arithmetic["device_hours"]):
        least, most = arithmetic["device_hours"]
        span = f"{least:,.2g} to {most:,.2g} GPU-hours" if most < 100 else f"{least:,.0f} to {most:,.0f} GPU-hours"
        if hardware := estimate.get("hardware"):
            shortest, longest = (duration(round(3600 * hours)) for hours in hardware["hours"])
            span = f"{shortest} to {longest} ({span})"
        yield f"Time: {span}. This is arithmetic from the {arithmetic['card']}'s data sheet, and no measurement."
        if left_out := arithmetic["left_out_units"]:
            yield f"That leaves out {counted(left_out, 'unit')} whose components give no rate."
    elif estimate.get("hardware") and untimed:
        yield "Time: not known, as these components give no rate."
    elif untimed:
        yield f"Time: not known, as nothing like {untimed:,} of the units has been timed. {_PROBE_HINT}"


def _live_view(live: Live) -> Iterator[RenderableType]:
    """Whether a run is alive, and what its workers are doing."""
    outlook = live.outlook
    ago = duration(max(round(time.time() - live.written_at), 0))
    took = duration(round(live.written_at - live.started_at))
    who = f"process {live.pid} on {live.host}"
    spent = f"{outlook.device_hours:,.3g} device-hours spent"
    so_far = ", ".join(filter(None, [spent, time_left(outlook)]))
    sentence, style = {
        "running": (f"Running for {took}, as {who}: {so_far}.", "bold green"),
        "ended": (f"The last run ended {ago} ago, after {took}, with {spent}.", ""),
        "stopped": (f"The last run was stopped {ago} ago, with {spent}. The same command goes on.", "yellow"),
        "died": (f"The run has died: {who} was last heard {ago} ago. The same command goes on.", "bold red"),
    }[live.state]
    yield Text(printable(sentence), style)
    if live.state == "running" and not outlook.running:
        yield Text("No unit is being computed: workers are starting, or waiting for room.")
    elif live.state in ("running", "died") and outlook.running:
        yield Padding(to_grid(_workers(outlook.running)), (1, 0), expand=False)


def _workers(running: Sequence[RunningUnit]) -> Table:
    """A row for each worker. One that computes several units at once shows the figures of its first."""
    by_worker = defaultdict(list)
    for unit in running:
        by_worker[unit.worker].append(unit)
    firsts = [units[0] for units in by_worker.values()]

    def step(unit: RunningUnit) -> str:
        return "/".join(f"{number:,.0f}" for number in (unit.step, unit.steps) if number is not None)

    def silence(unit: RunningUnit) -> str:
        return duration(round(unit.silent_s)) if unit.step and unit.silent_s > _QUIET_S else ""

    columns = [
        ("worker", list(by_worker)),
        ("unit", [short_list((unit.unit for unit in units), 1) for units in by_worker.values()]),
        ("for", [duration(round(unit.seconds)) for unit in firsts]),
        ("step", list(map(step, firsts))),
        ("loss", ["" if unit.loss is None else f"{unit.loss:.4g}" for unit in firsts]),
        ("tokens/s", [f"{unit.tokens_per_s:,.0f}" if unit.tokens_per_s else "" for unit in firsts]),
        ("silent for", list(map(silence, firsts))),
    ]
    return Table.of("Workers", columns, {"worker", "unit"})
