"""Whether a run is alive, and what its workers are doing."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from sweeps.core import short_list
from sweeps.report.formats.terminal import to_grid
from sweeps.report.table import Table
from sweeps.report.wording import duration, printable, time_left
from sweeps.store.live import Live, RunningUnit

_QUIET_S = 60


def live_view(live: Live) -> Iterator[RenderableType]:
    outlook, ago = live.outlook, duration(max(round(time.time() - live.written_at), 0))
    took, who = duration(round(live.written_at - live.started_at)), f"process {live.pid} on {live.host}"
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

    columns = [
        ("worker", list(by_worker)),
        ("unit", [short_list((unit.unit for unit in units), 1) for units in by_worker.values()]),
        ("for", [duration(round(unit.seconds)) for unit in firsts]),
        ("step", list(map(step, firsts))),
        ("loss", ["" if unit.loss is None else f"{unit.loss:.4g}" for unit in firsts]),
        ("tokens/s", [f"{unit.tokens_per_s:,.0f}" if unit.tokens_per_s else "" for unit in firsts]),
        ("silent for", [duration(round(u.silent_s)) if u.step and u.silent_s > _QUIET_S else "" for u in firsts]),
    ]
    return Table.of("Workers", columns, {"worker", "unit"})
