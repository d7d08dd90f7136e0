"""What a plan's remaining work will take: rows, tokens, memory, disk, time and money."""

from collections.abc import Iterable, Sequence
from typing import Any

from sweeps.core.contracts.engine import HasPrices
from sweeps.jobs.generate import Generate
from sweeps.jobs.judge import Grade
from sweeps.planning.cost.timings import Pace, Timings, labour_of
from sweeps.planning.units.graph import Graph
from sweeps.planning.units.memory import peak_memory
from sweeps.store import Unit

_CHARS_PER_TOKEN = 4
_UNIT_BYTES = 10_000
"""The size of a manifest and of a few small tables."""


def forecast_of(graph: Graph, todo: Sequence[Unit], timings: Timings) -> dict[str, Any]:
    """The `estimate` of `sweeps plan`, as JSON. None stands for what is not known."""
    paces = {key: timings.of(labour) for key, labour in labour_of(graph, todo).items()}
    needs = {unit.key: graph.jobs[unit.key].needs for unit in todo}
    runs = [graph.estimates.get(key) for key in needs if needs[key].trains]
    on_devices = [paces[key] for key in paces if needs[key].holds_device]
    hosted = [unit for unit in todo if needs[unit.key].is_hosted]
    workers = peak_memory(graph, todo)

    def items(kind: str) -> int:
        return sum(graph.slots[unit.key].items or 0 for unit in todo if unit.kind == kind)

    disk_bytes = _total(_disk_bytes(graph, unit, paces.get(unit.key)) for unit in todo)
    return {
        **{f"train_{name}": _total(getattr(run, name, None) for run in runs) for name in ("rows", "tokens", "steps")},
        "replies": items(Generate.kind),
        "verdicts": items(Grade.kind),
        "peak_memory_bytes": max(filter(None, workers.values()), default=None) if workers else 0,
        "disk_bytes": disk_bytes and round(disk_bytes),
        "device_hours": _total(pace.device_seconds / 3600 if pace else None for pace in on_devices),
        "timed_device_hours": sum(pace.device_seconds for pace in on_devices if pace) / 3600,
        "untimed_units": on_devices.count(None),
        "api_cost": _total(_price(graph, unit, paces[unit.key]) for unit in hosted),
        "api_cost_from": (hosted and ("usage" if all(paces[unit.key] for unit in hosted) else "limits")) or None,
        "workers": [{"worker": worker, "peak_memory_bytes": peak} for worker, peak in workers.items()],
    }


def _total(parts: Iterable[float | None]) -> float | None:
    listed = list(parts)
    return None if None in listed else sum(filter(None, listed))


def _disk_bytes(graph: Graph, unit: Unit, pace: Pace | None) -> float | None:
    job, estimate = graph.jobs[unit.key], graph.estimates.get(unit.key)
    if job.needs.trains and estimate and estimate.disk_bytes:
        return _UNIT_BYTES + estimate.disk_bytes
    if pace and pace.disk_bytes:
        return pace.disk_bytes
    if isinstance(job, Generate):
        return _UNIT_BYTES + _CHARS_PER_TOKEN * sum(_most_tokens(graph, unit))
    is_computed_data = unit.kind == "prepare" and job.needs.resources and not graph.slots[unit.key].purpose
    return None if job.needs.trains or is_computed_data else _UNIT_BYTES


def _price(graph: Graph, unit: Unit, pace: Pace | None) -> float | None:
    """By the tokens that like units used, and otherwise as if every reply ran to its limit."""
    job = graph.jobs[unit.key]
    service = job.needs.service
    if not (service and isinstance(service.engine, HasPrices)):
        return None
    if isinstance(job, Generate) and job.suite and not pace:
        return None  # a suite that asks the model itself may take any number of turns
    prompt_tokens, new_tokens = (pace.prompt_tokens, pace.new_tokens) if pace else _most_tokens(graph, unit)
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
