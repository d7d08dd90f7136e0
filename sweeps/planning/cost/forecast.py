"""What a plan's remaining work will take: rows, tokens, memory, disk, time and money."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from sweeps.core import Card, Span
from sweeps.jobs.generate import Generate
from sweeps.jobs.judge import Grade
from sweeps.planning.cost.api_cost import api_costs
from sweeps.planning.cost.arithmetic import worker_seconds
from sweeps.planning.cost.disk import disk_bytes
from sweeps.planning.cost.timings import Timing, Timings, profiles_of
from sweeps.planning.units.graph import Graph
from sweeps.planning.units.memory import peak_memory
from sweeps.store import Unit

Expected = Mapping[str, Timing | None]
"""What each unit that a worker computes should take, by its key. None if nothing like it was timed."""

_HOUR_S = 3600


def forecast_of(graph: Graph, todo: Sequence[Unit], timings: Timings, card: Card | None) -> dict[str, Any]:
    """The `estimate` of `sweeps plan`, as JSON. None stands for what is not known. `card` is the workers' GPU."""
    expected = {key: timings.of(work) for key, work in profiles_of(graph, todo).items()}
    peaks = peak_memory(graph, todo)
    return {
        **_training_totals(graph, todo),
        "replies": _item_count(graph, todo, Generate.kind),
        "verdicts": _item_count(graph, todo, Grade.kind),
        "peak_memory_bytes": _largest_peak(peaks),
        "disk_bytes": _total_disk_bytes(graph, todo, expected),
        **_device_time(graph, expected),
        "arithmetic": _by_arithmetic(graph, todo, card),
        **_api_cost(graph, todo, timings),
        "workers": [{"worker": worker, "peak_memory_bytes": peak} for worker, peak in peaks.items()],
    }


def _training_totals(graph: Graph, todo: Sequence[Unit]) -> dict[str, float | None]:
    estimates = [graph.estimates.get(unit.key) for unit in todo if graph.jobs[unit.key].needs.trains]
    totals = {}
    for name in ("rows", "tokens", "steps"):
        totals[f"train_{name}"] = _total(getattr(estimate, name, None) for estimate in estimates)
    return totals


def _item_count(graph: Graph, todo: Sequence[Unit], kind: str) -> int:
    return sum(graph.slots[unit.key].items or 0 for unit in todo if unit.kind == kind)


def _largest_peak(peaks: Mapping[str, int | None]) -> int | None:
    """0 if there is no worker, and None if no worker's memory is known."""
    if not peaks:
        return 0
    return max(filter(None, peaks.values()), default=None)


def _total_disk_bytes(graph: Graph, todo: Sequence[Unit], expected: Expected) -> int | None:
    total = _total(disk_bytes(graph, unit, expected.get(unit.key)) for unit in todo)
    return None if total is None else round(total)


def _device_time(graph: Graph, expected: Expected) -> dict[str, float | None]:
    on_devices = [timing for key, timing in expected.items() if graph.jobs[key].needs.holds_device]
    timed = [timing for timing in on_devices if timing]
    timed_hours = sum(timing.device_seconds for timing in timed) / _HOUR_S
    untimed_units = len(on_devices) - len(timed)
    return {
        "device_hours": None if untimed_units else timed_hours,
        "timed_device_hours": timed_hours,
        "untimed_units": untimed_units,
    }


def _by_arithmetic(graph: Graph, todo: Sequence[Unit], card: Card | None) -> dict[str, Any] | None:
    """The GPU-hours at a card's rates, and the number of units on a GPU whose components give no rate."""
    if card is None:
        return None
    seconds = Span(0, 0)
    left_out = 0
    for unit in todo:
        needs = graph.jobs[unit.key].needs
        engine = needs.service.engine if needs.service else None
        resources = engine.resources if engine else needs.resources
        if not (needs.holds_device and resources and resources.gpus != 0):
            continue
        if span := worker_seconds(graph, unit):
            seconds = seconds.plus(span.times(max(resources.gpus or 1, 1)))
        else:
            left_out += 1
    return {"card": card.name, "device_hours": list(seconds.times(1 / _HOUR_S)), "left_out_units": left_out}


def _api_cost(graph: Graph, todo: Sequence[Unit], timings: Timings) -> dict[str, Any]:
    costs = api_costs(graph, todo, timings)
    known = list(filter(None, costs))
    if len(known) < len(costs):
        return {"api_cost": None, "api_cost_range": None, "api_cost_from": "limits"}
    basis = "usage" if all(cost.is_from_usage for cost in known) else "limits"
    return {
        "api_cost": sum(cost.expected for cost in known),
        "api_cost_range": list(reduce(Span.plus, (cost.span for cost in known), Span(0, 0))),
        "api_cost_from": basis if known else None,
    }


def _total(amounts: Iterable[float | None]) -> float | None:
    """None if any amount is not known."""
    listed = list(amounts)
    return None if None in listed else sum(filter(None, listed))
