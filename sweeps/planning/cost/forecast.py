"""What a plan's remaining work will take: rows, tokens, memory, disk, time and money."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from sweeps.core.contracts.engine import HasPrices
from sweeps.jobs.generate import Generate
from sweeps.jobs.judge import Grade
from sweeps.planning.cost.timings import Timing, Timings, profiles_of
from sweeps.planning.units.graph import Graph
from sweeps.planning.units.memory import peak_memory
from sweeps.store import Unit

Expected = Mapping[str, Timing | None]
"""What each unit that a worker computes should take, by its key. None if nothing like it was timed."""

_HOUR_S = 3600
_CHARS_PER_TOKEN = 4
_UNIT_BYTES = 10_000
"""The size of a manifest and of a few small tables."""


def forecast_of(graph: Graph, todo: Sequence[Unit], timings: Timings) -> dict[str, Any]:
    """The `estimate` of `sweeps plan`, as JSON. None stands for what is not known."""
    expected = {key: timings.of(work) for key, work in profiles_of(graph, todo).items()}
    peaks = peak_memory(graph, todo)
    return {
        **_training_totals(graph, todo),
        "replies": _item_count(graph, todo, Generate.kind),
        "verdicts": _item_count(graph, todo, Grade.kind),
        "peak_memory_bytes": _largest_peak(peaks),
        "disk_bytes": _total_disk_bytes(graph, todo, expected),
        **_device_time(graph, expected),
        **_api_cost(graph, todo, expected),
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
    total = _total(_disk_bytes(graph, unit, expected.get(unit.key)) for unit in todo)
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


def _api_cost(graph: Graph, todo: Sequence[Unit], expected: Expected) -> dict[str, Any]:
    hosted = [unit for unit in todo if graph.jobs[unit.key].needs.is_hosted]
    if not hosted:
        basis = None
    elif all(expected[unit.key] for unit in hosted):
        basis = "usage"
    else:
        basis = "limits"
    return {"api_cost": _total(_price(graph, unit, expected[unit.key]) for unit in hosted), "api_cost_from": basis}


def _total(amounts: Iterable[float | None]) -> float | None:
    """None if any amount is not known."""
    listed = list(amounts)
    return None if None in listed else sum(filter(None, listed))


def _disk_bytes(graph: Graph, unit: Unit, timing: Timing | None) -> float | None:
    job = graph.jobs[unit.key]
    estimate = graph.estimates.get(unit.key)
    if job.needs.trains and estimate and estimate.disk_bytes:
        return _UNIT_BYTES + estimate.disk_bytes
    if timing and timing.disk_bytes:
        return timing.disk_bytes
    if isinstance(job, Generate):
        return _UNIT_BYTES + _CHARS_PER_TOKEN * sum(_most_tokens(graph, unit))
    is_computed_data = unit.kind == "prepare" and job.needs.resources and not graph.slots[unit.key].purpose
    return None if job.needs.trains or is_computed_data else _UNIT_BYTES


def _price(graph: Graph, unit: Unit, timing: Timing | None) -> float | None:
    """By the tokens that like units used, and otherwise as if every reply ran to its limit."""
    job = graph.jobs[unit.key]
    service = job.needs.service
    if not (service and isinstance(service.engine, HasPrices)):
        return None
    if timing:
        return service.engine.cost(round(timing.prompt_tokens), round(timing.new_tokens))
    if isinstance(job, Generate) and job.suite:
        return None  # a suite that asks the model itself may take any number of turns
    prompt_tokens, new_tokens = _most_tokens(graph, unit)
    return service.engine.cost(round(prompt_tokens), round(new_tokens))


def _most_tokens(graph: Graph, unit: Unit) -> tuple[float, float]:
    """About how many tokens a block's prompts have, and the most that its replies can have."""
    job = graph.jobs[unit.key]
    if isinstance(job, Grade):
        rubric = len(job.grader.rubric.template) / _CHARS_PER_TOKEN if job.grader.rubric else 0
        shown = sum(sum(_most_tokens(graph, graph.units[key])) for key in unit.inputs.values())
        requests = max(len(job.needs.decodings), 1)
        new_tokens = sum(decoding.max_new_tokens for decoding in job.needs.decodings)
        return requests * (shown + rubric * len(job.items)), new_tokens * len(job.items)
    if isinstance(job, Generate):
        chars = sum(len(str(turn.get("content"))) for item in job.items for turn in item.messages)
        chars += len(job.model.system_prompt or "") * len(job.items)
        return chars / _CHARS_PER_TOKEN, job.decoding.max_new_tokens * len(job.items)
    return 0, 0
